"""Gives PettingZoo 1.24 two later names that the tests and mpe2 use, and that fastenv does not."""

import importlib

import pettingzoo


def make(kind, name, **keywords):
    if "spawn_delay" in keywords:
        name, keywords["spawn_rate"] = name.replace("-v11", "-v10"), keywords.pop("spawn_delay")
    module = importlib.import_module("pettingzoo." + name.replace("/", ".").replace("-", "_"))
    return (module.env if kind == "aec" else module.parallel_env)(**keywords)


if pettingzoo.__version__ == "1.24.0":
    pettingzoo.make = make
    selectors = importlib.import_module("pettingzoo.utils.agent_selector")
    selectors.AgentSelector = selectors.agent_selector

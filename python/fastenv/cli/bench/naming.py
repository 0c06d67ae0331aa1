"""From the words on a command line to an env factory."""

from __future__ import annotations

import ast
import difflib
import importlib
import keyword
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs import registration

from fastenv.cli.errors import CommandError

Factory = Callable[[], Any]

_FORMS = "give an id (CartPole-v1), module:id (ale_py:ALE/Pong-v5) or module:factory (my_envs:make)"
_JSON_WORDS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class NamedEnv:
    """An id, ``module:id`` or ``module:factory``, with the keywords to call it with."""

    name: str
    keywords: dict[str, Any] = field(default_factory=dict)

    def load(self) -> Factory:
        """Imports the user's code, so it is called only in the processes that step envs."""
        sys.path.insert(0, os.getcwd())
        module_name, colon, name = self.name.rpartition(":")
        if not name or (colon and not all(module_name.split("."))) or ":" in module_name:
            raise CommandError(f"{self.name!r} does not name an env; {_FORMS}")
        module = _import(module_name) if colon else None
        factory = getattr(module, name, None) if module else None
        if callable(factory):
            return partial(factory, **self.keywords)
        try:
            # The public gymnasium.spec() does not find the newest version.
            registration._find_spec(name)
        except gym.error.Error:
            raise CommandError(_not_found(name, module)) from None
        return partial(gym.make, self.name, **self.keywords)

    def source(self, *, is_id: bool) -> tuple[str, str]:
        """A module to import, and an expression that builds the env. The user's text stays text."""
        arguments = [
            f"{name}={_literal(value)}" if _is_name(name) else f"**{{{name!r}: {_literal(value)}}}"
            for name, value in self.keywords.items()
        ]
        module, _, name = self.name.rpartition(":")
        if is_id:
            module, function = "gymnasium", "gymnasium.make"
            arguments.insert(0, repr(self.name))
        elif all(map(_is_name, [*module.split("."), name])):
            function = f"{module}.{name}"
        else:
            module, function = (
                "importlib",
                f"getattr(importlib.import_module({module!r}), {name!r})",
            )
        return module, f"{function}({', '.join(arguments)})"


def _is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def _literal(value: Any) -> str:
    # Unlike repr, this spells infinity so that it can be read back.
    return ast.unparse(ast.Constant(value))


def _import(name: str) -> ModuleType:
    if name.endswith(".py") or "/" in name:
        dotted = name.removesuffix(".py").strip("./").replace("/", ".")
        raise CommandError(f"{name!r} is a path; give the module as it is imported: {dotted}")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise CommandError(
            f"there is no module {name!r}; install it, or run from the folder that holds it"
        ) from None


def _not_found(name: str, module: ModuleType | None) -> str:
    known = list(gym.registry)
    if module is None:
        problem = f"no env is registered as {name!r}"
        fix = "if a module registers it, give module:id, as in ale_py:ALE/Pong-v5"
    else:
        problem = f"{name!r} is neither a factory in {module.__name__} nor a registered id"
        fix = "after the colon, give a function or class that returns an env, or an id"
        known += [each for each, value in vars(module).items() if callable(value)]
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    return f"{problem}; did you mean {close[0]!r}?" if close else f"{problem}; {fix}"


def parse_keywords(pairs: Iterable[str]) -> dict[str, Any]:
    """Reads each ``NAME=VALUE``. A value that is not a literal is text; none is ever run."""
    keywords = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals or not name.isidentifier():
            raise ValueError(f"{pair!r} is not NAME=VALUE, as in max_episode_steps=100")
        if name in keywords:
            raise ValueError(f"{name} is given twice; give it once")
        try:
            keywords[name] = ast.literal_eval(text)
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            keywords[name] = _JSON_WORDS.get(text, text)
    return keywords

"""The settings that libraries keep behind functions, where no attribute shows a change."""

from __future__ import annotations

import importlib
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastenv._backends.process.carry.reach import Reach
from fastenv._common.errors import summary_of
from fastenv._common.pickling import Pickler
from fastenv._worker.recipe import FORK_ADVICE


class ScriptPickler(Pickler):
    """absl's flags refuse to be pickled. They go by name, and their values go as switches."""

    def __init__(self) -> None:
        super().__init__(to_worker=True)

    def reducer_override(self, value: Any) -> Any:
        if (flags := sys.modules.get("absl.flags")) is not None:
            if value is flags.FLAGS:
                return _absl_flags, ()
            if type(value) is flags.FlagHolder:
                return _absl_holder, (value.name,)
        return super().reducer_override(value)


def _absl_flags() -> Any:
    return importlib.import_module("absl.flags").FLAGS


def _absl_holder(name: str) -> Any:
    flags = importlib.import_module("absl.flags")
    return flags.FlagHolder(flags.FLAGS, _absl_flag(flags, name))


def _absl_flag(flags: Any, name: str) -> Any:
    if name not in flags.FLAGS:  # The script defines it, or a module that is imported later.
        flags.DEFINE(flags.ArgumentParser(), name, None, "", allow_override=True)
    return flags.FLAGS[name]


def _read_absl(flags: Any) -> dict[str, Any]:
    is_parsed = flags.FLAGS.is_parsed()
    return {name: flags.FLAGS[name].value for name in flags.FLAGS} if is_parsed else {}


def _write_absl(flags: Any, name: str, value: Any) -> None:
    flag = _absl_flag(flags, name)
    if flag.value != value:
        flag.value = value
    flags.FLAGS.mark_as_parsed()


def _read_torch(torch: Any) -> dict[str, Any]:
    switches = {
        "set_default_dtype": (torch.get_default_dtype(), torch.float32),
        "set_default_device": (str(torch.empty(0).device), "cpu"),
        "set_grad_enabled": (torch.is_grad_enabled(), True),
        "use_deterministic_algorithms": (torch.are_deterministic_algorithms_enabled(), False),
        "set_float32_matmul_precision": (torch.get_float32_matmul_precision(), "highest"),
    }
    return {setter: value for setter, (value, default) in switches.items() if value != default}


def _write_jax(jax: Any, name: str, value: Any) -> None:
    if jax.config.values.get(name, value) != value:
        jax.config.update(name, value)


def _read_pandas(pandas: Any) -> dict[str, Any]:
    defaults = pandas._config.config._registered_options
    values = {name: pandas.get_option(name) for name in defaults}
    return {name: value for name, value in values.items() if value != defaults[name].defval}


def _read_matplotlib(matplotlib: Any) -> dict[str, Any]:
    # Read as plain dicts, since to look the backend up would choose one.
    original = dict(dict.items(matplotlib.rcParamsOrig))
    return {
        name: value
        for name, value in dict.items(matplotlib.rcParams)
        if value != original.get(name) and (name != "backend" or str(value).lower() == "agg")
    }


def _read_mujoco(mujoco: Any) -> dict[str, Any]:
    getters = [name for name in vars(mujoco) if name.startswith("get_mjcb_")]
    callbacks = {f"set{name[3:]}": getattr(mujoco, name)() for name in getters}
    return {setter: value for setter, value in callbacks.items() if value is not None}


def _call_setter(library: Any, setter: str, value: Any) -> None:
    getattr(library, setter)(value)


# How to read a library's switches, and how to write one.
_LIBRARIES: dict[str, tuple[Callable[[Any], dict[str, Any]], Callable[[Any, str, Any], None]]] = {
    "absl.flags": (_read_absl, _write_absl),
    "jax": (lambda jax: dict(jax.config.values), _write_jax),
    "matplotlib": (
        _read_matplotlib,
        lambda plots, name, value: plots.rcParams.update({name: value}),
    ),
    "mujoco": (_read_mujoco, _call_setter),
    "pandas": (_read_pandas, lambda pandas, name, value: pandas.set_option(name, value)),
    "torch": (_read_torch, _call_setter),
}


@dataclass
class Switches:
    pickled: dict[str, dict[str, bytes]]  # By library and name. Loading one may import its library.
    used: set[str]  # The libraries that the envs' code names, and may import late.
    environ: dict[str, str | None]  # The variables that are named after switches.

    @classmethod
    def capture(cls, reach: Reach) -> Switches:
        """Raises if one that the envs may use cannot be sent."""
        packages = {name.partition(".")[0] for name in reach.modules}
        switches = cls({}, {each for each in _LIBRARIES if each.partition(".")[0] in packages}, {})
        for library in _LIBRARIES.keys() & sys.modules.keys():
            for name, value in _LIBRARIES[library][0](sys.modules[library]).items():
                try:
                    switches.pickled.setdefault(library, {})[name] = ScriptPickler().dumps(value)
                except Exception as error:
                    if library in switches.used and (
                        library != "absl.flags" or name in reach.names
                    ):
                        raise pickle.PicklingError(_problem(library, name, error)) from error
                switches.environ[name] = os.environ.get(name.upper())
        return switches

    def apply(self) -> str | None:
        """Returns why that failed, if it did."""
        for library, values in sorted(self.pickled.items()):
            if library not in self.used and library not in sys.modules:
                continue
            for name, pickled in values.items():
                # A worker's own variable, such as JAX_PLATFORMS, comes before the script's value.
                if os.environ.get(name.upper()) != self.environ[name]:
                    continue
                try:
                    module = importlib.import_module(library)
                    _LIBRARIES[library][1](module, name, pickle.loads(pickled))
                except Exception as error:
                    return _problem(library, name, error)
        return None


def _problem(library: str, name: str, error: Exception) -> str:
    return (
        f"the script set {name} in {library}, and a worker cannot do the same "
        f"({summary_of(error)}). {FORK_ADVICE}"
    )

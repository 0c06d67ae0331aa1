"""What a clean interpreter takes over from the script, in place of running it again."""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import os
import pickle
import re
import sys
import types
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from fastenv._backends.process.carry.modules import apply_changes, pickle_changes
from fastenv._backends.process.carry.reach import Reach
from fastenv._backends.process.carry.settings import Settings
from fastenv._backends.process.carry.switches import ScriptPickler, Switches
from fastenv._common.errors import summary_of
from fastenv._worker.building import Preloaded
from fastenv._worker.main import WORKER_VARIABLE
from fastenv._worker.recipe import FORK_ADVICE, Recipe
from fastenv._worker.script_streams import ScriptSeeds

_ID_WITH_MODULE = re.compile(r"[\w.]+:[\w./-]+-v\d+")
_OVERRIDING = ".*Overriding environment .* already in registry"


class _NotingPickler(ScriptPickler):
    """Notes the modules and the env ids that a factory mentions."""

    def __init__(self) -> None:
        super().__init__()
        self.modules: dict[str, None] = {}
        self.env_ids: dict[str, None] = {}
        self.sets_environment = False

    def persistent_id(self, value: Any) -> None:
        if type(value) is str:
            if value in gym.registry or _ID_WITH_MODULE.fullmatch(value[:200]):
                self.env_ids[value] = None
            self.sets_environment |= value in ("environ", "putenv")
        elif isinstance(value, types.ModuleType):
            self.modules[value.__name__] = None
        elif isinstance(value, (type, types.FunctionType)):
            self.modules[value.__module__] = None
        elif isinstance(value, EnvSpec) and isinstance(value.entry_point, str):
            self.env_ids[value.id] = None


@dataclass
class Inheritance:
    seeds: ScriptSeeds
    settings: Settings
    switches: Switches
    changes: tuple[list[str], bytes]
    argv: list[str] = field(default_factory=lambda: list(sys.argv))
    authkey: bytes = field(default_factory=lambda: bytes(multiprocessing.current_process().authkey))
    modules: dict[str, None] = field(default_factory=dict)
    env_ids: dict[str, None] = field(default_factory=dict)
    pickled_specs: dict[str, bytes] = field(default_factory=lambda: _pickle_registry())

    @classmethod
    def of(cls, recipes: Sequence[Recipe], seeds: ScriptSeeds) -> tuple[Inheritance, list[bytes]]:
        """Also gives each recipe's pickle."""
        _refuse_endless_imports()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Some objects warn when they are merely looked at.
            reach = Reach(recipes)
            changes = pickle_changes(reach)
            switches = Switches.capture(reach)
        inheritance = cls(seeds, Settings.capture(reach.files), switches, changes)
        return inheritance, inheritance._pickle_recipes(recipes)

    def _pickle_recipes(self, recipes: Sequence[Recipe]) -> list[bytes]:
        """Pickles each on its own: an env's copy of what its factory holds is never shared."""
        by_factory: dict[int, bytes] = {}
        for env_id, recipe in enumerate(recipes):
            if id(recipe.factory) not in by_factory:
                by_factory[id(recipe.factory)] = self._pickle_recipe(env_id, recipe)
        return [by_factory[id(recipe.factory)] for recipe in recipes]

    def _pickle_recipe(self, env_id: int, recipe: Recipe) -> bytes:
        pickler = _NotingPickler()
        try:
            pickled = pickler.dumps(recipe)
        except Exception as error:
            raise pickle.PicklingError(
                f"{_unpicklable_part(env_id, recipe)} cannot be pickled for a worker "
                f"({summary_of(error)}). {FORK_ADVICE}"
            ) from error
        self.modules |= pickler.modules
        # A simulator may read, as it is imported, a variable that the factory sets first.
        if not pickler.sets_environment:
            self.env_ids |= pickler.env_ids
        return pickled

    def install(self) -> Preloaded:
        """Makes this process like the main one.

        An import that fails here fails again in the env that needs it, which reports it.
        """
        sys.argv = self.argv
        multiprocessing.current_process().authkey = self.authkey
        # Importing a package registers ids that have already been sent.
        warnings.filterwarnings("ignore", _OVERRIDING)
        for module in self.modules:
            _try_import(module)
        specs = {name: _load_spec(name, pickled) for name, pickled in self.pickled_specs.items()}
        for env_id in self.env_ids:
            module, _, name = env_id.rpartition(":")
            _try_import(module)
            spec = specs.get(name) or gym.registry.get(name)
            if spec is not None and isinstance(spec.entry_point, str):
                _try_import(spec.entry_point.partition(":")[0])
        refusal = apply_changes(*self.changes)
        refusal = self.switches.apply() or refusal
        self.settings.apply()
        warnings.filterwarnings("ignore", _OVERRIDING)
        return Preloaded(self.seeds, specs, refusal=refusal)


def _try_import(module: str | None) -> None:
    if module and module != "__main__":
        with contextlib.suppress(Exception):
            importlib.import_module(module)


def _unpicklable_part(env_id: int, recipe: Recipe) -> str:
    for name in Recipe._fields[1:]:
        try:
            ScriptPickler().dumps(getattr(recipe, name))
        except Exception:
            return f"{name}="
    return f"the factory of env {env_id}, {recipe.factory!r:.120},"


def _refuse_to_make(problem: str, **_: Any) -> NoReturn:
    raise pickle.PickleError(f"{problem}. {FORK_ADVICE}")


def _broken_spec(name: str, error: Exception) -> EnvSpec:
    problem = f"the registration of {name!r} cannot be sent to a worker ({summary_of(error)})"
    return EnvSpec(name, partial(_refuse_to_make, problem))


def _pickle_registry() -> dict[str, bytes]:
    pickled = {}
    for name, spec in list(gym.registry.items()):
        try:
            if isinstance(entry := spec.entry_point, str) and entry.startswith("__main__:"):
                creator: Any = load_env_creator(entry)
                spec = replace(spec, entry_point=creator)
            pickled[name] = ScriptPickler().dumps(spec)
        except Exception as error:
            pickled[name] = ScriptPickler().dumps(_broken_spec(name, error))
    return pickled


def _load_spec(name: str, pickled: bytes) -> EnvSpec:
    try:
        spec: EnvSpec = pickle.loads(pickled)
    except Exception as error:
        return _broken_spec(name, error)
    return spec


def _refuse_endless_imports() -> None:
    """A module that starts a batch as it is imported would have each worker start another."""
    if not os.environ.get(WORKER_VARIABLE, "").endswith(f"-{os.getpid()}"):
        return
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__dict__", {}).get("__spec__")
        if getattr(spec, "_initializing", False):
            raise RuntimeError(
                f"a worker imported {name!r} to build its envs, and that module starts a batch "
                "of its own as it is imported; move that code into a function"
            )

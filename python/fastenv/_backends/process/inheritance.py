"""What a clean interpreter takes over from the caller, in place of running ``__main__`` again."""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import pickle
import re
import sys
import types
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from fastenv._common.errors import summary_of
from fastenv._common.pickling import Pickler, dumps_for_worker
from fastenv._worker.recipe import FORK_ADVICE, Recipe

_ID_WITH_MODULE = re.compile(r"[\w.]+:[\w./-]+-v\d+")


class _NotingPickler(Pickler):
    """Notes the modules and the env ids that a factory mentions."""

    def __init__(self) -> None:
        super().__init__(to_worker=True)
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
    argv: list[str] = field(default_factory=lambda: list(sys.argv))
    authkey: bytes = field(default_factory=lambda: bytes(multiprocessing.current_process().authkey))
    modules: dict[str, None] = field(default_factory=dict)
    env_ids: dict[str, None] = field(default_factory=dict)
    pickled_specs: dict[str, bytes] = field(default_factory=lambda: _pickle_registry())

    def pickle_recipes(self, recipes: Sequence[Recipe]) -> list[bytes]:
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

    def install(self) -> dict[str, EnvSpec]:
        """Makes this process like the caller, and returns the caller's registry.

        An import that fails here fails again in the env that needs it, which reports it.
        """
        sys.argv = self.argv
        multiprocessing.current_process().authkey = self.authkey
        # Importing a package registers ids that the caller has already sent.
        warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
        for module in self.modules:
            _try_import(module)
        specs = {name: _load_spec(name, pickled) for name, pickled in self.pickled_specs.items()}
        for env_id in self.env_ids:
            module, _, name = env_id.rpartition(":")
            _try_import(module)
            spec = specs.get(name) or gym.registry.get(name)
            if spec is not None and isinstance(spec.entry_point, str):
                _try_import(spec.entry_point.partition(":")[0])
        return specs


def _try_import(module: str | None) -> None:
    if module and module != "__main__":
        with contextlib.suppress(Exception):
            importlib.import_module(module)


def _unpicklable_part(env_id: int, recipe: Recipe) -> str:
    for name in Recipe._fields[1:]:
        try:
            dumps_for_worker(getattr(recipe, name))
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
            pickled[name] = dumps_for_worker(spec)
        except Exception as error:
            pickled[name] = dumps_for_worker(_broken_spec(name, error))
    return pickled


def _load_spec(name: str, pickled: bytes) -> EnvSpec:
    try:
        spec: EnvSpec = pickle.loads(pickled)
    except Exception as error:
        return _broken_spec(name, error)
    return spec

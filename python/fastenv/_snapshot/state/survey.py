"""The objects outside an env that its code can name: globals, class attributes and closures."""

from __future__ import annotations

import ast
import collections
import functools
import importlib.util
import io
import random
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fastenv._common.global_streams import NUMPY_GENERATOR, PYTHON_GENERATOR
from fastenv._common.introspection import members_of, module_of, package_of
from fastenv._isolation.libraries import is_library, is_users
from fastenv._isolation.source import last_name, node_of
from fastenv._snapshot.state import places
from fastenv._snapshot.state.bytecode import APPENDS, DottedName, names_in
from fastenv._snapshot.state.places import MISSING, Step

# What a batch, or a library's base class, calls on an env or a wrapper as it plays.
_PLAY_METHODS = re.compile(
    r"(step|reset|observation|reward|action|act|observe)(s|_async|_wait|_model|_masks?)?$"
    r"|__(?!(init|new|del|repr|str|init_subclass)__)\w+__$"
)
# Those that ``dataclass`` and attrs write name every field, though steps may read only some.
_GENERATED = re.compile(r"__(eq|ne|lt|le|gt|ge|hash|setattr|delattr)__")
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_GLOBAL_DRAWS = re.compile(
    r"""random$ | numpy\.random(\.(sample|ranf))?$
    | torch\.(rand\w*|normal|multinomial|bernoulli|poisson|distributions\..*|nn\.init\..*)$""",
    re.VERBOSE,
)
# Those of SciPy's distributions and of tensors.
_DRAWING_METHODS = frozenset({"rvs", "uniform_", "normal_", "random_", "bernoulli_"})
# Each keeps its world in the process, where no attribute of the env shows it.
_PROCESS_SIMULATORS = ("pybullet", "traci", "libsumo")
# What their modules keep is caches and displays, which do not affect an env.
_UNREAD = ("torch", "jax", "jaxlib", "tensorflow", "keras", "numba", "ray", "tqdm", "rich", "wandb")
_MAX_PACKAGE_FUNCTIONS, _MAX_PACKAGE_ITEMS = 200, 32
_LARGE = 1000  # In a container with more items, only instances of the user's classes are followed.
_LOGS = (list, set, collections.deque, io.IOBase)
_GENERATORS = (random.Random, np.random.RandomState)
_CACHE = type(functools.cache(len))
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, _CACHE)


class Survey:
    """Follows names from some classes and functions, first as far as steps and resets reach.

    Args:
        layers: The env and its wrappers.
        held: The objects in their attributes.
        idle: Layers that save their own state. What only they name is not ``played``.
        given: What the env has from its factory and shares, by name.
        reads_packages: Whether to read the other installed packages that steps call, too.

    Attributes:
        objects: All that was reached, by id. A module is its ``__dict__``.
        parts: For each of them, the parts that the code can name.
        roots: The ids of the modules and classes, with the root of a path to each.
        played: The ids of the objects that a step or a reset can reach.
        played_names: The (id, name) of the module and class attributes that they can reach.
        played_attributes: The attribute names that those functions use.
        only_in_constructors: The ids of those that only the layers' constructors name.
        keyed_globals: The (id, name) of the variables that steps reach through ``globals()``.
        packages: Those of the layers' classes, apart from known libraries.
        calls_packages: Whether steps and resets reach the code of any other package.
        function_count: How many of the user's functions were read.
        stored_names: The names that those functions assign.
        stored_by_calls: The names that the other methods assign, such as a curriculum's setter.
        draw: The first use of a global generator in those functions, in words.
        hidden_state: The first state that they use and that cannot be read, in words.
    """

    def __init__(
        self,
        layers: list[Any],
        held: Iterable[Any] = (),
        idle: Iterable[Any] = (),
        given: dict[str, Any] | None = None,
        *,
        reads_packages: bool = False,
    ) -> None:
        self.objects: dict[int, Any] = {}
        self.parts: dict[int, dict[Step, Any]] = {}
        self.roots: dict[int, Step] = {}
        self.stored_names: set[str] = set()
        self._all_stored: set[str] = set()
        self.keyed_globals: set[tuple[int, str]] = set()
        self.function_count = self._package_function_count = 0
        self.calls_packages, self._reads_packages = False, reads_packages
        self._played_functions: list[types.FunctionType] = []
        self._played_by_name: dict[str, list[types.FunctionType]] = {}
        self._tree_of = functools.cache(node_of)
        self.draw: str | None = None
        self.hidden_state: str | None = None
        self.layers = [*layers, *idle]
        self._in_place = set(map(id, self.layers))
        self.packages = {
            package_of(cls)
            for layer in (*layers, *idle)
            for cls in type(layer).__mro__
            if not is_library(module_of(cls))
        }
        self._pending: collections.deque[Any] = collections.deque()
        self._names: set[str] = set()
        self._appended_to: set[str] = set()
        # Members of classes, and of modules that are passed around, wait until code names them.
        self._waiting: dict[str, list[Any]] = collections.defaultdict(list)
        self._classes: set[type] = set()
        self._is_playing = True

        self._samplers: list[str] = []
        self._built = {cls for layer in (*layers, *idle) for cls in type(layer).__mro__}

        if given:
            self._add_root(given, ("factory",))
            for name in given:
                self._name(given, name)
        self._add_held([*layers, *held], {type(layer) for layer in idle})
        self._drain()
        if self._samplers and any(package_of(cls) == "pandas" for cls in self._classes):
            self._note_draw(f"pandas' sample() in {self._samplers[0]}")
        self.played_attributes = set(self._names)
        self.played = set(self.objects)
        self.played_names = {(key, step[1]) for key in self.roots for step in self.parts[key]}
        self._is_playing = False
        if reads_packages:
            return
        for layer in idle:
            self._add_class(type(layer))
        for name in [name for name in self._waiting if name not in _CONSTRUCTORS]:
            self._use_name(name)
        self._drain()
        named_later = set(self.objects)
        self.stored_by_calls = set(self._all_stored)
        for cls in self._built:
            if id(cls) in self.roots:
                self._name(cls, "__init__")
        self._drain()
        self.only_in_constructors = self.objects.keys() - named_later

    def is_users(self, module: str) -> bool:
        """Whether its code is read: it is one of the user's files, or of the env's package."""
        if self._is_own(module):
            return True
        is_package = not (is_library(module) or module.partition(".")[0] in _UNREAD)
        self.calls_packages |= is_package and self._is_playing
        return is_package and self._reads_packages

    def _is_own(self, module: str) -> bool:
        return module.partition(".")[0] in self.packages or _is_users_module(module)

    def trees(self, names: set[str] | None) -> Iterator[tuple[types.FunctionType, ast.AST]]:
        """The functions that steps and resets reach, or those that use one of ``names``."""
        for function in self._played_functions:
            is_wanted = names is None or names & names_in(function.__code__).identifiers
            if is_wanted and (tree := self._tree_of(function)):
                yield function, tree

    def names_without_source(self) -> set[str]:
        """Those used by the functions that ``trees`` cannot give."""
        codes = [each.__code__ for each in self._played_functions if not self._tree_of(each)]
        return {name for code in codes for name in (*names_in(code).identifiers, *code.co_freevars)}

    def callees_of(self, call: ast.Call) -> list[tuple[types.FunctionType, ast.AST]]:
        """The functions that it may call, known by their name alone."""
        functions = self._played_by_name.get(last_name(call.func), ())
        return [(each, tree) for each in functions if (tree := self._tree_of(each))]

    def parameters_for(self, call: ast.Call, argument: ast.AST) -> list[tuple[Any, str]]:
        """Those that may get this argument, and what they call it."""
        found = []
        for function, _ in self.callees_of(call):
            code = function.__code__
            names = [n for n in code.co_varnames[: code.co_argcount] if n not in ("self", "cls")]
            given = [*zip(names, call.args, strict=False)]
            given += [(each.arg, each.value) for each in call.keywords if each.arg in names]
            found += [(function, name) for name, node in given if node is argument]
        return found

    def reaches_torch(self) -> bool:
        """Whether the env holds or names a tensor or a network."""
        return any(package_of(base) == "torch" for cls in self._classes for base in cls.__mro__)

    def _add_held(self, values: list[Any], idle: set[type]) -> None:
        classes = dict.fromkeys(map(type, values))
        for cls in classes:
            if cls not in idle:
                self._add_class(cls)
        kinds = {cls for cls in classes if issubclass(cls, (type, *_CODE, *_GENERATORS))}
        for value in [value for value in values if type(value) in kinds]:
            if is_global_generator(value):
                self._note_draw("a global generator")
            elif issubclass(type(value), type):
                if value not in classes and value not in idle:  # Held to make instances of.
                    self._pending.append(value)
            elif issubclass(type(value), _CODE):
                self._pending.append(value)

    def _drain(self) -> None:
        while self._pending:
            value = self._pending.popleft()
            if isinstance(value, types.ModuleType):
                self._add_module(value)
            elif issubclass(type(value), type):
                self._add_class(value)
                for base in () if value in self._built else value.__mro__:
                    for name in _CONSTRUCTORS if id(base) in self.roots else ():
                        self._name(base, name)
            elif id(value) not in self.objects and id(value) not in self._in_place:
                self._add_object(value)

    def _add_root(self, holder: Any, root: Step) -> None:
        if id(holder) not in self.roots:
            self.objects[id(holder)], self.parts[id(holder)] = holder, {}
            self.roots[id(holder)] = root

    def _name(self, holder: Any, name: str) -> Any:
        """Follows an attribute of a root. One that is absent may be assigned later."""
        value = _members(holder).get(name, MISSING)
        if ("attribute", name) not in self.parts[id(holder)]:
            self.parts[id(holder)]["attribute", name] = value
            if value is not MISSING and not isinstance(value, types.ModuleType):
                self._pending.append(value)
        return value

    def _use_name(self, name: str) -> None:
        self._names.add(name)
        for holder in self._waiting.pop(name, ()):
            self._name(holder, name)

    def _add_members(self, holder: Any, members: dict[str, Any]) -> None:
        for name, value in members.items():
            is_method = callable(value) and _PLAY_METHODS.match(name)
            is_used = name in self._names or (
                name in self._appended_to and not isinstance(value, _LOGS)
            )
            if is_used or is_method or not (self._is_playing or name.startswith("__")):
                self._name(holder, name)
            elif not name.startswith("__"):
                self._waiting[name].append(holder)

    def _add_class(self, cls: type) -> None:
        if cls in self._classes:
            return
        self._classes.add(cls)
        for base in cls.__mro__:
            if package_of(base).startswith(_PROCESS_SIMULATORS):
                self._note_hidden(f"{module_of(base)}, which keeps its world in the process")
            if id(base) not in self.roots and self.is_users(module_of(base)):
                self._add_root(base, ("class", module_of(base), base.__qualname__))
                self._add_members(base, members_of(base))
                if any(is_library(module_of(parent)) for parent in cls.__mro__[:-1]):
                    # A library's base class calls the methods that override its own.
                    for name in _overridden(base):
                        self._name(base, name)

    def _add_module(self, module: types.ModuleType) -> None:
        """One that is passed around as a value, so that any attribute may be its."""
        self._note_library(module.__name__, module)
        if self.is_users(module.__name__) and id(module) not in self.objects:
            self.objects[id(module)], self.parts[id(module)] = module, {}
            self._add_root(vars(module), ("module", module.__name__))
            self._add_members(vars(module), dict(vars(module)))

    def _add_object(self, value: Any) -> None:
        cls = type(value)
        self.objects[id(value)], self.parts[id(value)] = value, {}
        self._note_library("", value)
        if places.is_plain(value) or is_global_generator(_owner_of(value)):
            return
        self._add_class(cls)
        is_function = cls is types.FunctionType
        if (
            is_function
            and value.__code__.co_filename[0] == "<"
            and _GENERATED.match(value.__name__)
        ):
            return
        if is_function and self.is_users(value.__globals__.get("__name__", "__main__")):
            self._read(value)
        elif is_function or cls is _CACHE:  # A decorator may have wrapped the user's function.
            wrapped = vars(value).get("__wrapped__")
            if wrapped is not None:
                self.parts[id(value)]["attribute", "__wrapped__"] = wrapped
                self._pending.append(wrapped)
            if cls is _CACHE and self._is_playing and Survey([], [wrapped]).draw:
                self._note_hidden(f"the cache of {value.__qualname__}, which holds random draws")
            return
        parts = self._parts_to_follow(value)
        self.parts[id(value)] |= parts
        self._pending += (v for v in parts.values() if not isinstance(v, types.ModuleType))

    def _parts_to_follow(self, value: Any) -> dict[Step, Any]:
        cls = type(value)
        if issubclass(cls, (set, frozenset)) or not places.is_open(value, self.is_users):
            return {}
        size = len(value) if issubclass(cls, places.CONTAINERS) else 0
        if self._reads_packages and size > _MAX_PACKAGE_ITEMS:  # Such as a registry of functions.
            return {}
        if size > _LARGE:
            kinds = set(map(type, dict.values(value) if isinstance(value, dict) else value))
            kinds = {kind for kind in kinds if self.is_users(module_of(kind))}
            parts = places.parts_of(value) if kinds else {}
            return {step: part for step, part in parts.items() if type(part) in kinds}
        parts = places.parts_of(value)
        if cls is types.FunctionType:
            used = {
                name.first
                for name in names_in(value.__code__).dotted
                if name.scope == "closure" and not _is_log(_start_of(value, name), name.attributes)
            }
            return {step: v for step, v in parts.items() if step[0] != "cell" or step[1] in used}
        return parts

    def _read(self, function: types.FunctionType) -> None:
        names, namespace = names_in(function.__code__), function.__globals__
        self.function_count += 1
        if self._reads_packages and not self._is_own(module_of(function)):
            self._package_function_count += 1
            if self._package_function_count > _MAX_PACKAGE_FUNCTIONS:  # The nearest came first.
                return
        self._add_root(namespace, ("module", namespace.get("__name__", "__main__")))
        for name in sorted(names.attributes - self._names):
            self._use_name(name)
        self._appended_to |= names.appended_to
        for name in names.appended_to & self._waiting.keys():
            holders = self._waiting[name]
            if any(not isinstance(_members(each).get(name), _LOGS) for each in holders):
                self._use_name(name)
        self._all_stored |= names.stored
        if self._is_playing:
            self._played_functions.append(function)
            self._played_by_name.setdefault(function.__name__, []).append(function)
            self.stored_names |= names.stored
            if DottedName("global", "globals") in names.dotted:
                for name in names.attributes.intersection(function.__code__.co_consts):
                    self._name(namespace, name)
                    self.keyed_globals.add((id(namespace), name))
        if not names.attributes & {"random_state", "generator", "rng"}:
            for name in names.attributes & _DRAWING_METHODS:
                self._note_draw(f"{name}() in {function.__qualname__}")
            if "sample" in names.attributes and not any("space" in n for n in names.attributes):
                self._samplers.append(function.__qualname__)
        for dotted in sorted(names.dotted):
            self._follow(function, dotted, may_draw="generator" not in names.attributes)

    def _follow(self, function: types.FunctionType, dotted: DottedName, *, may_draw: bool) -> None:
        value, rest = _start_of(function, dotted), list(dotted.attributes)
        if dotted.scope == "global" and not _is_log(value, rest):
            self._name(function.__globals__, dotted.first)
        name = ""
        while isinstance(value, types.ModuleType) and rest:
            module, attribute = value, rest.pop(0)
            name = f"{module.__name__}.{attribute}"
            value = vars(module).get(attribute, MISSING)
            if self.is_users(module.__name__) and not _is_log(value, rest):
                self._add_root(vars(module), ("module", module.__name__))
                self._name(vars(module), attribute)
        if isinstance(value, types.ModuleType):
            self._pending.append(value)
        elif may_draw or not name.startswith("torch"):
            self._note_library(name, value)

    def _note_library(self, name: str, value: Any) -> None:
        if not name and isinstance(value, (types.BuiltinFunctionType, types.FunctionType)):
            name = f"{value.__module__}.{value.__name__}"
        owner = _owner_of(value)
        is_method = owner is not value
        if is_global_generator(owner):
            if not (is_method and value.__name__ == "seed"):
                library = "random" if owner is PYTHON_GENERATOR else "np.random"
                self._note_draw(f"{library}.{value.__name__}" if is_method else library)
        elif _GLOBAL_DRAWS.match(name):
            self._note_draw(name)
        if name.startswith(_PROCESS_SIMULATORS):
            self._note_hidden(f"{name.partition('.')[0]}, which keeps its world in the process")

    def _note_draw(self, what: str) -> None:
        if self._is_playing:
            self.draw = self.draw or what

    def _note_hidden(self, what: str) -> None:
        if self._is_playing:
            self.hidden_state = self.hidden_state or what


_is_users_module = functools.lru_cache(4096)(is_users)


def _owner_of(value: Any) -> Any:
    is_method = issubclass(type(value), (types.BuiltinMethodType, types.MethodType))
    return value.__self__ if is_method else value


def is_global_generator(value: object) -> bool:
    return value is PYTHON_GENERATOR or value is NUMPY_GENERATOR


def _members(holder: Any) -> Any:
    return holder if type(holder) is dict else vars(holder)


def _overridden(cls: type) -> list[str]:
    parents = [parent for parent in cls.__mro__[1:] if is_library(module_of(parent))]
    return [
        name
        for name, member in vars(cls).items()
        if isinstance(member, types.FunctionType)
        and name not in ("render", "close", "seed")
        and not name.startswith("__")
        and any(name in vars(parent) for parent in parents)
    ]


def _is_log(value: object, attributes: Iterable[str]) -> bool:
    return isinstance(value, _LOGS) and next(iter(attributes), None) in APPENDS


def _start_of(function: types.FunctionType, dotted: DottedName) -> Any:
    if dotted.scope == "global":
        return function.__globals__.get(dotted.first, MISSING)
    if dotted.scope == "closure":
        cell = places.parts_of(function)["cell", dotted.first]
        return places.parts_of(cell).get(("attribute", "cell_contents"), MISSING)
    try:
        name = importlib.util.resolve_name(dotted.first, function.__globals__.get("__package__"))
    except ImportError:
        return MISSING
    return sys.modules.get(name, MISSING)

"""What a vector wrapper last returned as its observations, worked out from its state.

Wrappers do not keep that, and a restore must return it.
"""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from fastenv._common.errors import SnapshotError
from fastenv._common.introspection import package_of
from fastenv._snapshot import state

HOOK = "get_snapshot_observations"

_METHODS = ("reset", "step", "step_wait")


def last_observations(wrapper: Any, inner: Any, observations: Any) -> Any:
    """``observations`` are those of ``inner``, the wrapper or batch that ``wrapper`` wraps.

    Raises:
        SnapshotError: They cannot be known.
    """
    if hasattr(type(wrapper), HOOK):
        return getattr(wrapper, HOOK)(observations)
    bypasses_base = False
    for cls in type(wrapper).__mro__:
        if known := _KNOWN.get((package_of(cls), cls.__name__)):
            if bypasses_base:
                raise _unknown(wrapper)
            return known(wrapper, inner, observations)
        if cls.__name__ in ("VecEnvWrapper", "VectorWrapper"):
            break
        for name in _METHODS & vars(cls).keys():
            sources = _sources_of_observations(vars(cls)[name])
            if not sources:
                raise _unknown(wrapper)
            bypasses_base |= sources != {"super()"}
    return observations


def _unknown(wrapper: Any) -> SnapshotError:
    name = type(wrapper).__name__
    return SnapshotError(
        f"{name} changes the observations, and a restore could not tell what it last returned. "
        f"Give {name} the method {HOOK}(self, observations), which returns that, given those of "
        "the batch inside it."
    )


def _stacked(stack: Any) -> Any:
    if parts := getattr(stack, "sub_stacked_observations", None):
        return {key: _stacked(part) for key, part in parts.items()}
    return stack.stacked_obs


def _transformed(wrapper: Any, inner: Any, observations: Any) -> Any:
    """Calls ``observations()`` again, which is right only if that changes nothing."""
    surroundings = state.Surroundings()
    before = state.capture_wrappers([wrapper], inner, surroundings)
    result = wrapper.observations(copy.deepcopy(observations))
    if state.capture_wrappers([wrapper], inner, surroundings) != before:
        state.prepare_wrappers([wrapper], inner, before, surroundings)()
        raise _unknown(wrapper)
    return result


def _normalized(wrapper: Any, inner: Any, observations: Any) -> Any:
    updates, wrapper.update_running_mean = wrapper.update_running_mean, False
    try:
        return _transformed(wrapper, inner, observations)
    finally:
        wrapper.update_running_mean = updates


def _converted(wrapper: Any, _: Any, observations: Any) -> Any:
    from gymnasium.wrappers.array_conversion import array_conversion

    return array_conversion(observations, xp=wrapper._target_xp, device=wrapper._target_device)


_KNOWN: dict[tuple[str, str], Callable[[Any, Any, Any], Any]] = {
    ("stable_baselines3", "VecFrameStack"): lambda own, _, __: _stacked(own.stacked_obs),
    ("stable_baselines3", "VecNormalize"): lambda own, _, given: own.normalize_obs(given),
    ("stable_baselines3", "VecExtractDictObs"): lambda own, _, given: given[own.key],
    ("stable_baselines3", "VecTransposeImage"): (
        lambda own, _, given: own.transpose_observations(given)
    ),
    ("gymnasium", "NormalizeObservation"): _normalized,
    ("gymnasium", "VectorizeTransformObservation"): _transformed,
    ("gymnasium", "VectorObservationWrapper"): _transformed,
    ("gymnasium", "ArrayConversion"): _converted,
}


@functools.lru_cache(256)
def _sources_of_observations(method: Any) -> set[str]:
    """Whose observations a method returns untouched, such as "self.venv". Empty if it may not."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))))
    except (OSError, TypeError, SyntaxError):
        return set()
    assignments = [
        (_first(node.targets[0]), node.value) for node in nodes if isinstance(node, ast.Assign)
    ]

    def sources(value: ast.expr | None) -> set[str | None]:
        first = _first(value)
        if isinstance(first, ast.Call) and ast.unparse(first.func).endswith("cast"):
            return sources(first.args[-1])
        if isinstance(first, ast.Call) and isinstance(first.func, ast.Attribute):
            owner = ast.unparse(first.func.value)
            owner = "super()" if owner.startswith("super(") else owner
            is_inner = first.func.attr in _METHODS and owner in ("self.venv", "self.env", "super()")
            return {owner if is_inner else None}
        if not isinstance(first, ast.Name):
            return {None}
        given = [v for target, v in assignments if getattr(target, "id", None) == first.id]
        stores = [node for node in nodes if _stores_into(node, first.id)]
        if len(stores) != len(given) or not all(isinstance(each, ast.Call) for each in given):
            return {None}
        return {source for each in given for source in sources(each)} or {None}

    found = {s for node in nodes if isinstance(node, ast.Return) for s in sources(node.value)}
    return set() if None in found else {source for source in found if source}


def _first(node: ast.expr | None) -> ast.expr | None:
    return node.elts[0] if isinstance(node, ast.Tuple) and node.elts else node


def _stores_into(node: ast.AST, name: str) -> bool:
    """Whether it assigns to the variable, or to an item of it."""
    if not isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
        return False
    while isinstance(node, (ast.Subscript, ast.Attribute)):
        node = node.value
    return isinstance(node, ast.Name) and node.id == name

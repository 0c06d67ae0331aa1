"""Turns a live env into the record that ``capture`` stores."""

from __future__ import annotations

import pickle
import sys
from typing import Any

from fastenv._adapters.asyncio import resolved
from fastenv._common.errors import SnapshotError
from fastenv._snapshot.state import (
    adapters,
    code,
    constants,
    given,
    monitors,
    set_order,
    sets,
    sharing,
    simulators,
)
from fastenv._snapshot.state.arrays import Views
from fastenv._snapshot.state.graph import Writer
from fastenv._snapshot.state.layers import GETTER, SETTER, Layer, outline_of
from fastenv._snapshot.state.objects import full_name, native_base
from fastenv._snapshot.state.outside import Outside
from fastenv._snapshot.state.references import UncapturableError
from fastenv._snapshot.state.sharing import Surroundings
from fastenv._snapshot.state.survey import Survey

_MAX_PASSES = 8
_LOWEST_ADDRESS = 2**32  # An env's ordinary numbers could equal a lower one by chance.


def save(layers: list[Layer], surroundings: Surroundings, batch: object = None) -> dict[str, Any]:
    """``batch`` is what the layers wrap, if they are vector wrappers."""
    for layer in layers:
        layer.start_generators()
    contents = [_contents_of(layer) for layer in layers]
    held, simulator_records = _save_simulators(layers)
    generators, generator_records = _save_generators(layers)
    in_place = {
        "layer": [layer.target for layer in layers],
        "simulator": held,
        "generator": generators,
        "batch": [] if batch is None else [batch],
    }
    writer, outside, met = _write_all(layers, contents, in_place, surroundings)
    everything = [*writer.met.values(), *outside.objects]
    _refuse_addresses(everything, layers[-1])
    kinds = {cls for cls in set(map(type, everything)) if issubclass(cls, (set, frozenset))}
    writer.write([(each, sets.layout_of(each)) for each in everything if type(each) in kinds])
    read = _save_constants(layers, outside, met)
    has_globals = bool(outside.entries) or any(is_changed for _, is_changed, *_ in read)
    held = [*everything, *in_place["layer"]]
    kept = {id(None), *map(id, outside.objects), *map(id, in_place["layer"])}

    def is_copied(value: Any) -> bool:
        return id(value) in writer.met and id(value) not in kept and not callable(value)

    return {
        "python": code.PYTHON,
        "outline": outline_of(layers[0].target),
        "layers": [
            {
                "class": layer.label,
                "own functions": layer.has_own_functions,
                "names": list(content),
                "viewers": layer.viewer_names(),
                "log": monitors.save(layer.target),
            }
            for layer, content in zip(layers, contents, strict=True)
        ],
        "simulators": simulator_records,
        "generators": generator_records,
        "global generators": {
            index: adapters.save_global_generators(layer.target)
            for index, layer in enumerate(layers)
            if layer.is_adapter
        },
        "outside": outside.entries,
        "constants": read,
        "set order": set_order.describe(outside.survey, held, is_copied),
        "sharing": sharing.describe(layers, outside, met, surroundings, has_globals=has_globals),
        "values": writer.file.getvalue(),
        "definitions": writer.definitions,
    }


def _write_all(
    layers: list[Layer],
    contents: list[dict[str, Any]],
    in_place: dict[str, list[Any]],
    surroundings: Surroundings,
) -> tuple[Writer, Outside, dict[int, Any]]:
    """Also returns the objects in the layers' attributes, by id.

    What is shared, with other values or with the process, is known only after a pass over the
    state. So this writes it until a pass finds nothing new, which is usually the first or second.
    """
    views, outside = Views(in_place["simulator"]), None
    for _ in range(_MAX_PASSES):
        writer = Writer(in_place, views, outside)
        _write_layers(layers, contents, writer)
        met, is_first = dict(writer.met), outside is None
        if outside is None:
            outside = _outside_of(layers, met, surroundings)
            outside.add_all(met.values())
        else:
            _write_outside(outside, writer, layers[-1])
        try:
            has_new_views = views.end_pass(writer.met, outside.objects)
        except UncapturableError as error:
            raise SnapshotError(
                f"Cannot capture the env: it holds {error}. {_fix_for(layers[-1])}"
            ) from None
        if not has_new_views and not (is_first and outside.entries):
            return writer, outside, met
    raise SnapshotError(
        f"Cannot capture the env: its arrays move while they are saved. {_fix_for(layers[-1])}"
    )


def _refuse_addresses(values: list[Any], innermost: Layer) -> None:
    """A restored object has another ``id``, so a table of them would find nothing."""
    tables = (each for each in values if issubclass(type(each), (dict, set, frozenset)))
    keys = {key for table in tables for key in table if type(key) is int and key > _LOWEST_ADDRESS}
    for value in values if keys else ():
        if id(value) in keys:
            raise SnapshotError(
                f"Cannot capture the env: it keys a table by the id() of a {full_name(type(value))}"
                f", which a restore would change. {_fix_for(innermost)}"
            )


def _survey_of(layers: list[Layer], met: dict[int, Any], **keywords: Any) -> Survey:
    automatic = [layer.target for layer in layers if not layer.has_own_functions]
    own = [layer.target for layer in layers if layer.has_own_functions]
    return Survey(automatic, met.values(), own, **keywords)


def _outside_of(layers: list[Layer], met: dict[int, Any], surroundings: Surroundings) -> Outside:
    env, envs, factory = layers[0].target, surroundings.envs, surroundings.factory
    shared = {}
    if surroundings.may_share_objects:
        shared = given.shared(factory, met, envs.values(), surroundings.notes)
    while True:
        module_count = len(sys.modules)
        survey = _survey_of(layers, met)
        shared = {name: value for name, value in shared.items() if id(value) not in survey.played}
        # Only a path into one needs the slow analysis of what the env changes.
        if opened := {name: v for name, v in shared.items() if given.holds_part_of(env, v)}:
            survey = _survey_of(layers, met, given=opened)
        if survey.hidden_state and not any(layer.has_own_functions for layer in layers):
            raise SnapshotError(
                f"Cannot capture the env: it uses {survey.hidden_state}. {_fix_for(layers[-1])}"
            )
        outside = Outside(env, factory, survey, met, is_shared=len(envs) > 1)
        if len(sys.modules) == module_count:  # Or it has imported what the env imports late.
            outside.add_given(shared)
            return outside


def _save_constants(layers: list[Layer], outside: Outside, met: dict[int, Any]) -> list[Any]:
    packages = None
    if outside.survey.calls_packages:
        packages = _survey_of(layers, met, reads_packages=True)
    try:
        return constants.save(outside, packages)
    except UncapturableError as error:
        raise SnapshotError(
            f"Cannot capture the env: it uses {error}. {_fix_for(layers[-1])}"
        ) from None


def _fix_for(layer: Layer) -> str:
    return (
        f"Give {layer.name} the methods {GETTER}(self) and {SETTER}(self, state), in a subclass "
        "if the class is not yours."
    )


def _contents_of(layer: Layer) -> dict[str, Any]:
    if layer.has_own_functions:
        seed = layer.attributes.get("_np_random_seed")
        return {"state": resolved(getattr(layer.target, GETTER)()), "seed": seed}
    base = native_base(type(layer.target))
    if base is not object:
        raise SnapshotError(
            f"Cannot capture {layer.name}: its base {full_name(base)} keeps its state outside "
            f"Python's attributes. {_fix_for(layer)}"
        )
    return layer.state_attributes()


def _write_layers(layers: list[Layer], contents: list[dict[str, Any]], writer: Writer) -> None:
    for layer, content in zip(layers, contents, strict=True):
        for name, value in content.items():
            try:
                writer.write(value, vouched_for=layer.has_own_functions)
            except UncapturableError as error:
                if layer.has_own_functions:
                    where, fix = f"{GETTER}() returned", "Return plain data in its place."
                else:
                    where, fix = f"{name} holds", _fix_for(layer)
                message = f"Cannot capture the env: {layer.name}.{where} {error}. {fix}"
                raise SnapshotError(message) from error.__cause__


def _write_outside(outside: Outside, writer: Writer, innermost: Layer) -> None:
    for name, value in outside.values():
        try:
            writer.write(value)
        except UncapturableError as error:
            raise SnapshotError(
                f"Cannot capture the env: it uses {name}, which holds {error}. "
                + _fix_for(innermost)
            ) from error.__cause__


def _save_simulators(layers: list[Layer]) -> tuple[list[Any], list[dict[str, Any]]]:
    found: dict[int, tuple[Any, dict[str, Any]]] = {}
    for index, layer in enumerate(layers):
        for name, value in () if layer.has_own_functions else layer.attributes.items():
            if kind := simulators.kind_of(value):
                # The innermost holder wins: a wrapper may get its reference only at a reset.
                found[id(value)] = value, {"layer": index, "attribute": name, "kind": kind}
    saved_with_data = {id(v.model) for v, record in found.values() if record["kind"] == "MjData"}
    for value, record in found.values():
        handler = simulators.handler(record["kind"])
        record["identity"] = handler.identity(value)
        record["state"] = None if id(value) in saved_with_data else handler.save(value)
    return [value for value, _ in found.values()], [record for _, record in found.values()]


def _save_generators(layers: list[Layer]) -> tuple[list[Any], list[dict[str, Any]]]:
    """Those of layers with their own functions. Any other layer's are among its attributes."""
    found: dict[int, tuple[Any, dict[str, Any]]] = {}
    for index, layer in enumerate(layers):
        if layer.has_own_functions:
            for path, (holder, name) in layer.generator_holders().items():
                generator = getattr(holder, name)
                record = {"places": [], "state": pickle.dumps(generator, 5)}
                found.setdefault(id(generator), (generator, record))[1]["places"] += [(index, path)]
    return [value for value, _ in found.values()], [record for _, record in found.values()]

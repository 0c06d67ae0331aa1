"""Turns a live env into the record that ``capture`` stores."""

from __future__ import annotations

import pickle
from typing import Any

import gymnasium

from fastenv._adapters.asyncio import resolved
from fastenv._common.errors import SnapshotError
from fastenv._snapshot.state import adapters, code, simulators
from fastenv._snapshot.state.arrays import Views
from fastenv._snapshot.state.graph import UncapturableError, Writer
from fastenv._snapshot.state.layers import GETTER, SETTER, Layer, layers_of, outline_of
from fastenv._snapshot.state.objects import full_name, native_base


def save(env: gymnasium.Env[Any, Any]) -> dict[str, Any]:
    layers = layers_of(env)
    for layer in layers:
        layer.start_generators()
    contents = [_contents_of(layer) for layer in layers]
    held, simulator_records = _save_simulators(layers)
    generators, generator_records = _save_generators(layers)
    in_place = {
        "layer": [layer.target for layer in layers],
        "simulator": held,
        "generator": generators,
    }
    views = Views(held)
    writer = _write(layers, contents, Writer(in_place, views))
    if views.needs_another_pass:
        writer = _write(layers, contents, Writer(in_place, views))
    return {
        "python": code.PYTHON,
        "outline": outline_of(env),
        "layers": [
            {
                "class": layer.label,
                "own functions": layer.has_own_functions,
                "names": list(content),
                "viewers": layer.viewer_names(),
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
        "values": writer.file.getvalue(),
        "definitions": writer.definitions,
    }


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


def _write(layers: list[Layer], contents: list[dict[str, Any]], writer: Writer) -> Writer:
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
    return writer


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

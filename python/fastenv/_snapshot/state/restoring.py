"""Checks a saved record against a live env, and plans the writes that restore it."""

from __future__ import annotations

import functools
import pickle
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from fastenv._adapters.asyncio import resolved
from fastenv._common.errors import SnapshotError, summary_of
from fastenv._snapshot import labels
from fastenv._snapshot.state import (
    adapters,
    code,
    constants,
    monitors,
    outside,
    set_order,
    sets,
    sharing,
    simulators,
)
from fastenv._snapshot.state.graph import Reader
from fastenv._snapshot.state.layers import GETTER, SETTER, Layer, outline_of
from fastenv._snapshot.state.objects import replace_attributes
from fastenv._snapshot.state.sharing import Surroundings

Action = Callable[[], None]

_FIX = "Restore it into an env that is built as the saved one was."


def plan_restore(
    layers: list[Layer], record: dict[str, Any], surroundings: Surroundings, batch: object = None
) -> list[Action]:
    """Changes nothing: that is left to the actions, in order. ``batch`` is as for ``save``."""
    _check_layers(layers, record["layers"])
    held = [_live_simulator(layers, saved) for saved in record["simulators"]]
    outline = outline_of(layers[0].target)
    if None in (outline["id"], record["outline"]["id"]):  # Built by its class, not by an id.
        outline["id"] = record["outline"]["id"]
    _check_same(record["outline"], outline)

    generators = [_Generator(layers, saved) for saved in record["generators"]]
    targets = [layer.target for layer in layers]
    finder = code.Finder(targets, record["definitions"], record["python"])
    set_order.check(record.get("set order"))
    follow = outside.Follower(finder, surroundings.factory)
    in_place = {
        "layer": targets,
        "simulator": held,
        "generator": [generator.live for generator in generators],
        "batch": [batch],
        "outside": outside.find(record.get("outside", []), follow),
    }
    reader = Reader(record["values"], in_place, finder)
    contents = [
        {name: _load(reader, _describe(layer, name)) for name in saved["names"]}
        for layer, saved in zip(layers, record["layers"], strict=True)
    ]
    actions: list[Action] = [
        simulators.handler(saved["kind"]).prepare(simulator, saved["state"])
        for simulator, saved in zip(held, record["simulators"], strict=True)
        if saved["state"] is not None
    ]
    streams: list[Action] = []
    if "sharing" in record:  # Format 1 has none of this.
        actions += _plan_outside(record, reader, in_place["outside"], follow, surroundings)
        streams = sharing.plan_streams(layers, record["sharing"], surroundings)
    # A layer's own function runs after all that it might read, and inner ones before outer.
    for index in sorted(range(len(layers)), key=lambda i: (layers[i].has_own_functions, -i)):
        viewers = record["layers"][index]["viewers"]
        actions.append(functools.partial(_restore_layer, layers[index], contents[index], viewers))
        # A few states, such as starts that an earlier run found, do not resume that run.
        if surroundings.is_whole and (log := record["layers"][index].get("log")):
            actions.append(functools.partial(monitors.restore, targets[index], log))
    # Last, since such a function may draw numbers, as one that calls reset() does.
    actions += [generator.restore for generator in generators]
    actions += [
        adapters.prepare_global_generators(targets[index], saved)
        for index, saved in record["global generators"].items()
    ]
    return actions + streams


def _plan_outside(
    record: dict[str, Any],
    reader: Reader,
    objects: list[Any],
    follow: outside.Follower,
    surroundings: Surroundings,
) -> list[Action]:
    """Reads the rest of the values: what is outside the env, and the order of every set."""
    saved = record["sharing"]
    rewrites = saved["holds part of a table"] and len(saved["envs"]) == 1
    load = functools.partial(_load, reader)
    trained = functools.partial(sharing.is_trained, surroundings)
    writes = outside.plan_writes(
        record["outside"], objects, load, trained, rewrites_tables=rewrites
    )
    writes += constants.plan_writes(record.get("constants", []), follow, surroundings.notes)
    sharing.check_writes(writes, saved, surroundings)
    return [write for _, _, write in writes] + [
        functools.partial(sets.arrange, *each) for each in load("order of its sets")
    ]


def _check_layers(layers: list[Layer], saved_layers: list[dict[str, Any]]) -> None:
    saved, live = [s["class"] for s in saved_layers], [layer.label for layer in layers]
    if saved != live:
        short = [[label.rpartition(".")[2] for label in labels] for labels in (saved, live)]
        then, now = map(" > ".join, (saved, live) if short[0] == short[1] else short)
        raise SnapshotError(f"The state is of {then}, but this env is {now}. {_FIX}")
    for layer, saved_layer in zip(layers, saved_layers, strict=True):
        if layer.has_own_functions != saved_layer["own functions"]:
            then, now = ("without", "has") if layer.has_own_functions else ("by", "lacks")
            raise SnapshotError(
                f"{layer.name} was saved {then} {GETTER}(), which it now {now}. {_FIX}"
            )


def _check_same(saved: dict[str, Any], live: dict[str, Any]) -> None:
    for fact, then in saved.items():
        if then != live[fact]:
            shown = reprlib.Repr()
            shown.maxstring = shown.maxdict = shown.maxlist = 40
            raise SnapshotError(
                f"The state does not fit this env: its {fact} is {shown.repr(then)}, and this "
                f"env's is {shown.repr(live[fact])}. {_FIX}"
            )


def _live_simulator(layers: list[Layer], saved: dict[str, Any]) -> Any:
    layer = layers[saved["layer"]]
    simulator = layer.attributes.get(saved["attribute"])
    if simulators.kind_of(simulator) != saved["kind"]:
        raise SnapshotError(
            f"The state needs an {saved['kind']} in {layer.name}.{saved['attribute']}, and this "
            "env has none there. If the env builds it in reset(), reset the env first."
        )
    _check_same(saved["identity"], simulators.handler(saved["kind"]).identity(simulator))
    return simulator


def _describe(layer: Layer, name: str) -> str:
    return f"{layer.name}.{GETTER}()" if layer.has_own_functions else f"{layer.name}.{name}"


def _load(reader: Reader, what: str) -> Any:
    try:
        return reader.load()
    except SnapshotError:
        raise
    except Exception as error:
        raise SnapshotError(
            f"Cannot load the saved {what} ({summary_of(error)}). It needs the "
            "modules and classes that it was saved with."
        ) from error


def _restore_layer(layer: Layer, content: dict[str, Any], viewers: list[str]) -> None:
    if not layer.has_own_functions:
        content = labels.upgraded(type(layer.target), content)
        replace_attributes(layer.target, layer.attributes_after(content, viewers))
        return
    resolved(getattr(layer.target, SETTER)(content["state"]))
    if content["seed"] is not None:
        layer.target._np_random_seed = content["seed"]


class _Generator:
    """A generator of a layer with its own functions.

    It is rewound in place, since the layer may have handed it to parts that we do not see.
    """

    def __init__(self, layers: list[Layer], saved: dict[str, Any]) -> None:
        self._places = [(layers[index], path) for index, path in saved["places"]]
        self._saved = pickle.loads(saved["state"])
        now = getattr(*self._holders()[0], None) if self._holders() else None
        self.live: Any = now if _algorithm(now) == _algorithm(self._saved) else self._saved
        self._state = _state_of(self._saved)

    def _holders(self) -> list[tuple[Any, str]]:
        found = (
            Layer(layer.target).generator_holders().get(path)
            or ((layer.target, path) if path in ("np_random", "_np_random") else None)
            for layer, path in self._places
        )
        return [holder for holder in found if holder is not None]

    def restore(self) -> None:
        if isinstance(self.live, np.random.Generator):
            self.live.bit_generator.state = self._state
        else:
            self.live.set_state(self._state)
        for holder, name in self._holders():
            setattr(holder, name, self.live)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def _algorithm(generator: object) -> object:
    if isinstance(generator, np.random.Generator | np.random.RandomState):
        return isinstance(generator, np.random.Generator), _state_of(generator)["bit_generator"]
    return None

"""The public surface is the one on record, so that it cannot change by accident.

After an addition, `python tests/project/test_public_names.py` rewrites the record. That of
`fastenv.tianshou` is kept by hand, and checked by `make test-trainers`.
"""

import dataclasses
import importlib
import inspect
import pickle
import typing
from pathlib import Path

import typer

import fastenv
from fastenv.cli.app import app

RECORD = Path(__file__).parents[1] / "data/public-names.txt"
SUBMODULES = ["aio", "games", "loggers", "remote", "sb3"]


def parameters(function):
    try:
        signature = inspect.signature(function)
    except ValueError:  # A class that takes whatever its built-in base takes.
        return ""
    kept = [each for each in signature.parameters.values() if each.name != "self"]
    bare = [each.replace(annotation=each.empty) for each in kept]
    return str(inspect.Signature(bare))


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("fastenv")]
    declared = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    for name in sorted(name for name in declared if not name.startswith("_")):
        member = getattr(kind, name, None)
        if type(member).__name__ == "_Absent":
            continue
        yield name + (parameters(member) if inspect.isroutine(member) else "")


def names_in(path):
    module = importlib.import_module(path)
    for name in sorted(set(module.__all__) - set(SUBMODULES)):
        value = getattr(module, name)
        yield f"{path}.{name}{parameters(value)}"
        if inspect.isclass(value):
            yield from (f"{path}.{name}.{member}" for member in members(value))


def surface():
    for path in ["fastenv", *(f"fastenv.{name}" for name in SUBMODULES)]:
        yield from names_in(path)
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield f"fastenv {name} {' '.join(parameter.opts + parameter.secondary_opts)}"


def test_the_surface_is_the_one_on_record():
    assert list(surface()) == RECORD.read_text().splitlines()


def public_classes():
    for path in ["fastenv", *(f"fastenv.{name}" for name in SUBMODULES)]:
        module = importlib.import_module(path)
        values = [getattr(module, name) for name in module.__all__]
        yield from ((path, value) for value in values if inspect.isclass(value))


def test_a_public_class_names_its_public_module_and_keeps_its_type_hints():
    for path, kind in public_classes():
        assert kind.__module__ == path
        assert pickle.loads(pickle.dumps(kind)) is kind
        if dataclasses.is_dataclass(kind) or issubclass(kind, (tuple, dict)):
            assert typing.get_type_hints(kind).keys() >= inspect.get_annotations(kind).keys()
    assert typing.get_type_hints(fastenv.Episode)["info"] == dict[str, typing.Any]


def test_every_public_method_has_a_docstring():
    undocumented = [
        f"{path}.{kind.__name__}.{name}"
        for path, kind in public_classes()
        for name, member in inspect.getmembers(kind)
        if not name.startswith("_")
        and inspect.isfunction(function := getattr(member, "fget", member))
        and function.__module__.startswith("fastenv")
        and not inspect.getdoc(member)
    ]
    assert undocumented == []


def test_importing_the_package_is_enough_to_reach_its_submodules(monkeypatch):
    for name in ("aio", "games", "loggers", "sb3"):
        module = importlib.import_module(f"fastenv.{name}")
        monkeypatch.delattr(fastenv, name)
        assert getattr(fastenv, name) is module
    assert not hasattr(fastenv, "sb4")


if __name__ == "__main__":
    RECORD.write_text("\n".join(surface()) + "\n")

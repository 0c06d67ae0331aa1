"""Files of every format go on as they did when they were written, and name nothing private."""

import json
import pickletools
import re
import zlib
from pathlib import Path

import pytest

import fastenv
import stored_runs
from fastenv import games
from fastenv._snapshot import format_1, labels
from rigs import Clock

FOLDERS = sorted((Path(__file__).parents[1] / "data/snapshots").iterdir())


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", stored_runs.RUNS)
def test_a_stored_file_goes_on_bit_for_bit(folder, name):
    expected = json.loads((folder / "continuations.json").read_text())[name]
    with stored_runs.build(name) as envs:
        envs.restore(folder / f"{name}.snapshot")
        saved_again = envs.snapshot()
        assert stored_runs.play(envs, stored_runs.STEPS) == expected
        envs.restore(saved_again)
        assert stored_runs.play(envs, stored_runs.STEPS) == expected


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_stored_variables_hold_todays_objects(folder):
    with stored_runs.build("variables") as envs:
        envs.restore(folder / "variables.snapshot")
        kept = envs.variables[0]
        assert kept["episode"] == fastenv.Episode(0, 1, 2.0, 3, True, False, 0.5, 4)
        assert type(kept["error"]) is fastenv.SnapshotError
        assert kept["function"] is games.with_opponents
        assert isinstance(kept["results"], games.Results)
        assert kept["results"].standings["first_legal"].games == 2
        assert "first_legal" in str(kept["results"])
        shown = envs.restore(kept["snapshot"], indices=[0])
        assert shown[0] == shown[1]


def texts_in(data):
    """The strings of some pickles, and of the pickles and env states nested in them."""
    if data.startswith(b"ENVSTATE"):
        data = zlib.decompress(data[10:])
    while data.startswith(b"\x80\x05"):
        for _, argument, position in pickletools.genops(data):
            end = position + 1
            if isinstance(argument, str):
                yield argument
            elif isinstance(argument, bytes):
                yield from texts_in(argument)
        data = data[end:]


def paths_in(file):
    texts = texts_in(file.read_bytes()[63:])
    return {text for text in texts if re.match(r"fastenv\.(?!(aio|games|sb3)(:|$))", text)}


@pytest.mark.parametrize("name", stored_runs.RUNS)
def test_a_snapshot_names_no_private_path(tmp_path, name):
    with stored_runs.start(name) as envs:
        envs.snapshot().save(tmp_path / "saved")
    assert not paths_in(tmp_path / "saved")


def test_the_search_for_private_paths_finds_those_of_format_1():
    assert "fastenv.seating.seat" in paths_in(FOLDERS[0] / "parallel.snapshot")
    assert "fastenv.episode" in paths_in(FOLDERS[0] / "variables.snapshot")


def test_every_label_leads_to_what_is_stored_under_it():
    for label in labels.PRIVATE:
        assert labels.label_of(labels.resolve(label)) == label
    for label in format_1.LABELS.values():
        assert callable(labels.resolve(label))


def test_a_private_class_without_a_label_is_refused():
    class Holder(Clock):
        def __init__(self):
            super().__init__()
            self.held = labels.Pickler

    with fastenv.VectorEnv([Holder, Clock], workers=0) as envs:
        envs.reset()
        pytest.raises(fastenv.SnapshotError, envs.snapshot, 0).match("held.*fastenv's Pickler")
        envs.variables[1]["held"] = labels.Pickler
        pytest.raises(fastenv.SnapshotError, envs.snapshot, 1).match("fastenv's Pickler")
    pytest.raises(fastenv.SnapshotError, labels.resolve, "later").match("upgrade fastenv")

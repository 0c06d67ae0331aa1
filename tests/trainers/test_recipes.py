"""Each recipe of docs/trainers.md, as written, against the same trainer on its own vector class.

A recipe runs in a script of its own, between the two halves of its file in `programs/`.
"""

import os
import pickle
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

import ray_harness
from compare import assert_same

HERE = Path(__file__).parent
PAGE = HERE.parents[1] / "docs/trainers.md"
MARK = "# The recipe goes here.\n"

GYMNASIUM = {"fastenv.VectorEnv": "gym.vector.SyncVectorEnv"}
SB3 = {"fastenv.sb3.VecEnv": "DummyVecEnv"}


class Trainer(NamedTuple):
    program: str
    without_fastenv: dict[str, str]  # What to replace in the recipe.
    venv: str = "trainers"


TRAINERS = {
    "RL Zoo": Trainer("with_zoo.py", {"fastenv.sb3.VecEnv": "None"}),
    "SBX": Trainer("with_sbx.py", SB3),
    "CleanRL": Trainer("with_cleanrl.py", GYMNASIUM),
    "TorchRL": Trainer("with_torchrl.py", GYMNASIUM),
    "skrl": Trainer("with_skrl.py", GYMNASIUM),
    "RLlib": Trainer(
        "with_rllib.py", {'"vector_entry_point"': '"sync"', '("mine")': '("own")'}, "rllib"
    ),
    "Tianshou": Trainer("with_tianshou.py", {"fastenv.tianshou.VectorEnv": "DummyVectorEnv"}),
}


def code_by_heading():
    """The headings lose their version numbers. The page's opening code is under ""."""
    parts = ["", *re.split(r"(?m)^## (.*?)[ \d.]*\n", PAGE.read_text())]
    return {
        heading: "".join(re.findall(r"(?ms)^```python\n(.*?)^```", text))
        for heading, text in zip(parts[::2], parts[1::2], strict=True)
    }


def outcome(trainer, recipe, folder):
    ray_harness.require_isolation()  # No trainer can then reach another host.
    before, after = (HERE / "programs" / trainer.program).read_text().split(MARK)
    folder.mkdir()
    (folder / "script.py").write_text(before + code_by_heading()[""] + recipe + after)
    python = Path(os.environ["FASTENV_VENVS"], trainer.venv, "bin/python")
    paths = os.pathsep.join(map(str, [HERE / "programs", HERE.parent / "support"]))
    environ = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    run = subprocess.run(
        [python, "script.py"], cwd=folder, env=environ, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-8000:]
    return pickle.loads((folder / "outcome.pickle").read_bytes())


def test_every_recipe_is_run():
    assert list(code_by_heading()) == ["", *TRAINERS]


@pytest.mark.parametrize("name", TRAINERS)
def test_a_recipe_gives_what_the_trainers_own_class_gives(name, tmp_path):
    trainer, recipe = TRAINERS[name], code_by_heading()[name]
    found = outcome(trainer, recipe, tmp_path / "ours")
    for ours, theirs in trainer.without_fastenv.items():
        assert ours in recipe
        recipe = recipe.replace(ours, theirs)
    expected = outcome(trainer, recipe, tmp_path / "theirs")
    assert found["steps in fastenv"] >= 2000
    assert expected["steps in fastenv"] is None
    assert len(found["values"]) > 0
    assert_same(found["values"], expected["values"])

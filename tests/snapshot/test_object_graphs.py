"""Objects that share memory or depend on their history go on as they would have."""

import json
import pickle
from pathlib import Path

import mujoco
import numpy as np
import pandas
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import outside_envs
from fastenv import SnapshotError
from fastenv._snapshot.state import capture, prepare
from outside_envs import Graph, play_alone
from rigs import run_script
from state_envs import Walk

picks = st.integers(0, 9)
recipes = st.lists(st.tuples(st.sampled_from(Graph.KINDS), picks, picks), min_size=3, max_size=12)


def restored(**attributes):
    env = Walk()
    prepare(env, capture(Walk(**attributes)))()
    return env


@pytest.mark.slow
def test_any_graph_goes_on_in_a_new_process_or_is_refused(tmp_path):
    saved, futures = [], []

    @settings(max_examples=150, phases=[Phase.generate], report_multiple_bugs=False)
    @given(recipes)
    def save(recipe):
        env = Graph(recipe)
        env.reset(seed=0)
        play_alone(env, 3)
        try:
            state = capture(env)
        except SnapshotError:
            assert any(kind == "python generator" for kind, *_ in recipe)
            return
        future = play_alone(env)
        prepare(env, state)()
        assert play_alone(env) == future
        saved.append(state)
        futures.append(future)

    save()
    (tmp_path / "states").write_bytes(pickle.dumps(saved))
    source = f"""
        import pathlib, pickle, sys
        sys.path.append({str(Path(outside_envs.__file__).parent)!r})
        from fastenv._snapshot.state import prepare
        from outside_envs import Graph, play_alone
        futures = []
        for state in pickle.loads(pathlib.Path("states").read_bytes()):
            env = Graph([])
            prepare(env, state)()
            futures.append(play_alone(env))
        print(futures)
        """
    assert len(futures) > 100
    assert json.loads(run_script(tmp_path, source)) == futures


@given(st.lists(st.tuples(st.sampled_from(["add", "discard", "pop"]), st.integers(-2, 300))))
def test_a_set_keeps_its_order_through_later_changes(changes):
    def change(cells):
        for name, number in changes:
            if name != "pop":
                getattr(cells, name)((number, 0))
            elif cells:
                cells.pop()
        return list(cells)

    cells = {(number, 0) for number in range(0, len(changes) ** 2, 3)}
    change(cells)
    frozen = frozenset(cells)
    env = restored(cells=cells, frozen=frozen)
    assert (list(env.cells), list(env.frozen)) == (list(cells), list(frozen))
    changes.reverse()
    assert change(env.cells) == change(cells)


@pytest.mark.parametrize(
    "view", [lambda a: a[1:3], lambda a: a.numpy(), lambda a: torch.nn.Parameter(a[1:])]
)
def test_views_of_a_tensor(view):
    whole = torch.zeros(4)
    env = restored(whole=whole, view=view(whole))
    env.whole[1] = 5
    assert type(env.view) is type(view(whole))
    assert env.view.sum() == 5


def test_a_parameter_keeps_its_gradient():
    weight = torch.nn.Parameter(torch.ones(2))
    (weight * 3).sum().backward()
    assert restored(weight=weight).weight.grad.tolist() == [3, 3]


def test_a_masked_array_keeps_its_mask_shared_or_absent():
    whole = np.ma.array([1.0, 2.0, 3.0], mask=[0, 0, 1], fill_value=7)
    env = restored(whole=whole, part=whole[1:], unmasked=np.ma.array([1.0]))
    env.whole.mask[1] = True
    assert env.part.filled().tolist() == [7, 7]
    assert env.unmasked.mask is np.ma.nomask


def test_a_view_keeps_its_strides_and_stays_read_only():
    env = restored(column=np.zeros((3, 4))[:, 1], same=np.broadcast_to(np.ones(2), (99, 2)))
    assert (env.column.strides, env.same.strides) == ((32,), (0, 8))
    assert not env.same.flags.writeable


def test_a_lazy_copy_of_a_frame_stays_a_copy():
    whole = pandas.DataFrame({"price": [1.0, 2.0, 3.0]})
    env = restored(whole=whole, part=whole.iloc[1:])
    env.part.iloc[0, 0] = 9.0
    assert env.whole["price"].tolist() == [1, 2, 3]


def test_views_that_cannot_be_rebuilt_are_refused():
    class Tagged(torch.Tensor):
        pass

    whole, records = torch.zeros(4), np.zeros(3, [("owner", object)])
    for pair in [(whole, whole.as_subclass(Tagged)), (records, records[1:])]:
        pytest.raises(SnapshotError, capture, Walk(pair=pair)).match("share")


def test_a_tensor_that_looks_into_mujoco_and_the_models_visual_settings():
    def make():
        model = mujoco.MjModel.from_xml_string(
            "<mujoco><worldbody><body><freejoint/><geom size='1'/></body></worldbody></mujoco>"
        )
        data = mujoco.MjData(model)
        mujoco.mj_forward(model, data)
        return Walk(model=model, data=data, position=torch.from_numpy(data.qpos)[2:3])

    source, env = make(), make()
    source.model.vis.global_.fovy, source.model.vis.headlight.ambient[0] = 20, 0.75
    prepare(env, capture(source))()
    mujoco.mj_step(env.model, env.data)
    assert env.position.item() == env.data.qpos[2] < 0
    assert (env.model.vis.global_.fovy, env.model.vis.headlight.ambient[0]) == (20, 0.75)


def test_a_compiled_enum():
    assert restored(kind=mujoco.mjtObj.mjOBJ_BODY).kind == mujoco.mjtObj.mjOBJ_BODY

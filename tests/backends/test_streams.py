"""Each env has its own global random streams, whatever the number of workers."""

import os
import random
import signal
from functools import partial

import numpy as np
import pytest
import torch

import fastenv
from looking import Looker, looks
from rigs import run_script

forked = partial(looks, context="fork")
DRAWS = {
    "random": (random.seed, lambda: random.gauss(0, 1)),
    "numpy": (np.random.seed, lambda: np.random.randn()),
    "torch": (torch.manual_seed, lambda: torch.randn(1).item()),
}
libraries = pytest.mark.parametrize(("seed", "draw"), DRAWS.values(), ids=DRAWS)


class Drawer(Looker):
    def __init__(self, draw, seed=None):
        if seed is not None:
            seed()
        self.draw, self.first = draw, draw()

    def look(self):
        return self.draw()


def stream(seed, draw, value, count):
    seed(value)
    return [draw() for _ in range(count)]


@libraries
@pytest.mark.parametrize("workers", [1, 2, None])
def test_a_seeded_reset_gives_the_stream_of_that_seed(seed, draw, workers):
    shown = forked([partial(Drawer, draw)] * 4, steps=2, seed=7, workers=workers)
    assert shown == [stream(seed, draw, 7 + env_id, 3)[-1] for env_id in range(4)]


@libraries
def test_a_seed_that_the_factory_sets_is_kept(seed, draw):
    env_fns = [partial(Drawer, draw, partial(seed, 100 + rank)) for rank in range(3)]
    expected = [stream(seed, draw, 100 + rank, 4)[-1] for rank in range(3)]
    assert forked(env_fns, steps=2, workers=1) == expected


@libraries
def test_construction_follows_the_scripts_seed_and_draws_nothing_from_it(seed, draw):
    runs = []
    for value, workers in ((0, 1), (0, 3), (1, 1)):
        seed(value)
        with fastenv.VectorEnv(
            [partial(Drawer, draw)] * 3, workers=workers, context="fork"
        ) as envs:
            runs.append(envs.get_attr("first"))
        assert [draw()] == stream(seed, draw, value, 1)
    assert runs[0] == runs[1]
    assert len({*runs[1], *runs[2]}) == 6


def test_two_open_batches_differ_unless_the_script_seeds_again():
    batch = partial(fastenv.VectorEnv, [partial(Drawer, np.random.rand)], context="fork")
    np.random.seed(0)
    with batch() as train, batch() as evaluation:
        np.random.seed(0)
        with batch() as again:
            assert (
                train.get_attr("first") == again.get_attr("first") != evaluation.get_attr("first")
            )


def test_transforms_draw_from_their_envs_stream():
    def noisy(observation):
        return observation + np.random.rand()

    runs = [forked([Looker] * 4, 2, transform_obs=noisy, workers=each) for each in (1, None)]
    assert runs[0] == runs[1] == [np.random.RandomState(each).rand(3)[-1] for each in range(4)]


def _opponent():
    return np.random.randn()


class Player(Looker):
    def reset(self, *, seed=None, options=None):
        self.meet(options and options["opponent"])
        return super().reset(seed=seed)

    def meet(self, opponent):
        self.opponent = opponent

    def look(self):
        return self.opponent() if self.opponent else 0


@pytest.mark.parametrize("how", ["set_attr", "call", "options"])
def test_code_that_an_env_is_handed_later_draws_from_its_stream(how):
    opponent = _opponent
    with fastenv.VectorEnv([Player] * 3, workers=1, context="fork") as envs:
        shown = envs.reset(seed=4, options={"opponent": opponent} if how == "options" else None)[0]
        if how != "options":
            getattr(envs, how)("meet" if how == "call" else "opponent", opponent)
            shown = envs.step([0] * 3)[0]
    assert shown[:, 0].tolist() == [np.random.RandomState(4 + at).randn() for at in range(3)]


def test_those_streams_are_restored_in_a_new_batch():
    batch = partial(fastenv.VectorEnv, [Player] * 2, workers=1, context="fork")
    with batch() as envs, batch() as resumed:
        envs.reset(seed=4, options={"opponent": _opponent})
        resumed.restore(envs.snapshot())
        assert resumed.step([0, 0])[0].tolist() == envs.step([0, 0])[0].tolist()


def test_with_no_workers_the_envs_share_the_scripts_streams():
    np.random.seed(3)
    assert looks([partial(Drawer, np.random.rand)] * 2, workers=0) == list(
        np.random.RandomState(3).rand(4)[2:]
    )


def test_a_rebuilt_env_is_built_alike_but_does_not_repeat_its_episodes():
    make = partial(Drawer, np.random.rand, partial(np.random.seed, 5))
    with fastenv.VectorEnv([make], on_failure="restart", context="fork") as envs:
        first, shown = envs.get_attr("first"), {envs.reset(seed=0)[0].item()}
        shown |= {envs.step([0])[0].item() for _ in range(3)}
        os.kill(envs.worker_pids[0], signal.SIGKILL)
        envs.step([0])
        assert envs.step([0])[0].item() not in shown
        assert envs.get_attr("first") == first


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_only_unseeded_generators_are_moved_apart(make):
    seeded, unseeded = make(3), make()
    assert len(set(forked([lambda: Drawer(unseeded.random)] * 4))) == 4
    assert forked([lambda: Drawer(seeded.random)] * 4) == [make(3).random(2)[1]] * 4


@pytest.mark.parametrize(("seed", "streams"), [("", 4), ("1", 1)])
def test_a_random_of_a_module_is_moved_apart_unless_it_was_seeded(tmp_path, seed, streams):
    source = f"""
        import random
        from looking import Looker, looks
        NOISE = random.Random({seed})
        class Noisy(Looker):
            def look(self): return NOISE.random()
        print(len(set(looks([Noisy] * 4))))
        """
    assert run_script(tmp_path, source) == f"{streams}\n"

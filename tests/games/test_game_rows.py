"""Parallel games, with a row for each seat, through every API."""

import functools
import os
import signal

import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import MaskablePPO

import fastenv
import fastenv.sb3
import toy_games as toys
from compare import assert_same
from fastenv import games
from placements import IN_MAIN, IN_WORKERS, every_placement, in_main_and_slowly_in_workers
from toy_games import Shifts, shifts

MODES = ["NextStep", "SameStep", "Disabled"]


GAMES = {"spread": toys.spread, "adversary": toys.adversary, "zombies": toys.zombies}


class Plain:
    """One game in a plain loop, with what each of its rows should show."""

    def __init__(self, game, shape):
        self.game, self.shape, self.seats = game, shape, game.possible_agents

    def show(self, observations):
        for seat, own in observations.items():
            padded = np.pad(own, [(0, n - m) for n, m in zip(self.shape, own.shape, strict=True)])
            self.observations[self.seats.index(seat)] = padded

    def reset(self, seed=None):
        dtype = self.game.observation_space(self.seats[0]).dtype
        self.observations = np.zeros((len(self.seats), *self.shape), dtype)
        self.show(self.game.reset(seed=seed)[0])

    def step(self, actions, mode):
        """Returns the rewards, terminations and truncations, and the final observations."""
        results = [{}] * 3
        if self.game.agents:
            own = {seat: actions[self.seats.index(seat)] for seat in self.game.agents}
            observations, *results, _ = self.game.step(own)
            self.show(observations)
        elif mode == "NextStep":
            self.reset()
        final = self.observations.copy()
        if mode == "SameStep" and not self.game.agents:
            self.reset()
        return *([each.get(seat, 0) for seat in self.seats] for each in results), final

    @property
    def alive(self):
        return [seat in self.game.agents for seat in self.seats]


def plain_games(game_fn, envs, seed):
    shape = getattr(envs, "single_observation_space", None) or envs.observation_space
    plain = [Plain(game_fn(), shape.shape) for _ in range(envs.game_ids[-1] + 1)]
    for number, each in enumerate(plain):
        each.reset(seed + number)
    return plain


def joined(plain, name):
    return np.concatenate([getattr(each, name) for each in plain])


def step_all(plain, actions, mode):
    shares = np.split(actions, len(plain))
    steps = [each.step(own, mode) for each, own in zip(plain, shares, strict=True)]
    rewards, terminated, truncated, final = map(np.concatenate, zip(*steps, strict=True))
    return rewards.astype(float), terminated.astype(bool), truncated.astype(bool), final


def random_actions(generator, envs):
    """Mostly "up", so that the knights and archers reach a wall."""
    count = getattr(envs, "single_action_space", None) or envs.action_space
    return generator.integers(count.n, size=envs.num_envs) % generator.choice([2, count.n])


def check_rollout(game_fn, mode, where, steps):
    generator, saw_a_dead_row, ends = np.random.default_rng(0), False, 0
    with fastenv.VectorEnv([game_fn] * 3, autoreset_mode=mode, **where) as envs:
        plain = plain_games(game_fn, envs, 7)
        assert_same(envs.reset(seed=7)[0], joined(plain, "observations"))
        for _ in range(steps):
            actions = random_actions(generator, envs)
            observations, *results, infos = envs.step(actions)
            *expected, final = step_all(plain, actions, mode)
            assert_same(results, expected)
            assert_same(observations, joined(plain, "observations"))
            assert_same(envs.alive, joined(plain, "alive"))
            ended = expected[1] | expected[2]
            ends += ended.sum()
            saw_a_dead_row |= any(0 < sum(each.alive) < len(each.seats) for each in plain)
            if mode == "SameStep":
                assert_same(infos.get("_final_obs", ended & False), ended)
                assert_same([infos["final_obs"][r] for r in np.flatnonzero(ended)], [*final[ended]])
            over = [each for each in plain if not each.game.agents]
            if mode == "Disabled" and over:
                mask = np.array([plain[game] in over for game in envs.game_ids])
                for each in over:
                    each.reset()
                observations, _ = envs.reset(options={"reset_mask": mask})
                assert_same(observations, joined(plain, "observations"))
        assert envs.episode_counts.sum() == ends >= envs.num_envs
    return saw_a_dead_row


@in_main_and_slowly_in_workers
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "name", ["spread", "adversary", pytest.param("zombies", marks=pytest.mark.slow)]
)
def test_rollouts_equal_a_plain_loop(name, mode, where):
    has_deaths = name == "zombies"
    assert check_rollout(GAMES[name], mode, where, 32 if has_deaths else 15) == has_deaths


@every_placement
def test_in_every_placement(placement):
    assert check_rollout(shifts, "SameStep", placement.options(3), 12)


@in_main_and_slowly_in_workers
@pytest.mark.parametrize("game_fn", [toys.adversary, shifts, toys.blast])
def test_the_sb3_class_equals_a_plain_loop(game_fn, where):
    generator = np.random.default_rng(0)
    with fastenv.sb3.VecEnv([game_fn] * 3, record_episodes=True, **where) as envs:
        plain = plain_games(game_fn, envs, 7)
        envs.seed(7)
        assert_same(envs.reset(), joined(plain, "observations"))
        returns = np.zeros(envs.num_envs)
        for _ in range(22):
            actions = random_actions(generator, envs)
            observations, rewards, dones, infos = envs.step(actions)
            expected, terminated, truncated, final = step_all(plain, actions, "SameStep")
            assert_same(observations, joined(plain, "observations"))
            assert_same((rewards, dones), (expected.astype(np.float32), terminated | truncated))
            assert ["terminal_observation" in info for info in infos] == dones.tolist()
            returns += expected
            for row in np.flatnonzero(dones):
                assert_same(infos[row]["terminal_observation"], final[row])
                assert infos[row]["TimeLimit.truncated"] == (truncated[row] and not terminated[row])
                assert infos[row]["episode"]["r"] == pytest.approx(returns[row], abs=1e-5)
                returns[row] = 0


@in_main_and_slowly_in_workers
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("game_fn", [toys.adversary, shifts])
def test_each_game_of_a_pool_equals_a_plain_loop(game_fn, mode, where):
    generator, ends = np.random.default_rng(0), 0
    with fastenv.Pool([game_fn] * 3, autoreset_mode=mode, **where) as pool:
        plain = plain_games(game_fn, pool, 7)
        expected = [np.zeros((3, 3))] * 3
        pool.start(seed=7)
        for _ in range(40):
            batch = pool.recv(2)
            game = pool.game_ids[batch.env_ids[0]]
            assert batch.env_ids.tolist() == [3 * game, 3 * game + 1, 3 * game + 2]
            assert_same(batch.obs, plain[game].observations)
            found = [batch.rewards, batch.terminated, batch.truncated]
            assert np.array_equal(found, expected[game])
            assert pool.alive[batch.env_ids].tolist() == plain[game].alive
            ends += np.sum(found[1:])
            if mode == "Disabled" and not plain[game].game.agents:
                plain[game].reset()
                expected[game] = np.zeros((3, 3))
                pool.reset(batch.env_ids)
                continue
            actions, order = generator.integers(4, size=3), generator.permutation(3)
            expected[game] = plain[game].step(actions, mode)[:3]
            pool.send(actions[order], batch.env_ids[order])
        assert ends >= 9
        rows = pool.recv(1).env_ids
        pytest.raises(ValueError, pool.send, [0], rows[:1]).match("all of a game's rows")
        pytest.raises(ValueError, pool.reset, rows[:2]).match("all of a game's rows")


@in_main_and_slowly_in_workers
def test_rows_map_to_games_and_calls_run_once_per_game(where):
    game_fns = [shifts, lambda: Shifts((0, 3), (0, 3)), shifts]
    with fastenv.VectorEnv(game_fns, **where) as envs:
        assert envs.game_ids.tolist() == [0, 0, 0, 1, 1, 2, 2, 2]
        assert envs.agents == [f"worker_{n}" for n in (0, 1, 2, 0, 1, 0, 1, 2)]
        envs.reset(seed=10)
        assert envs.get_attr("seed") == (10, 10, 10, 11, 11, 12, 12, 12)
        for seeds in ([4, 5, 6], [4, 0, 0, 5, 0, 6, 0, 0]):
            _, infos = envs.reset(seed=seeds)
            assert envs.get_attr("seed", [7, 0, 3]) == (6, 4, 5)

        assert envs.call("raise_bonus") == (1,) * 8
        assert envs.call_on([4, 3, -1], "raise_bonus") == (2, 2, 2)
        envs.set_attr("bonus", [7, 7, 9], [0, 1, 4])
        assert envs.get_attr("bonus") == (7, 7, 7, 9, 9, 2, 2, 2)
        pytest.raises(ValueError, envs.set_attr, "bonus", [1, 2], [0, 1]).match("game 0")

        masks = np.stack(envs.call("action_masks"))
        assert_same(masks, infos["action_mask"].astype(bool) | ~envs.alive[:, None])
        assert_same(envs.call_on([4, 1], "action_masks"), (masks[4], masks[1]))
        envs.step([0] * 8)
        envs.call_async("state")
        assert_same(np.stack(envs.call_wait()), np.ones((8, 1), np.float32))
        mask = envs.game_ids == 1
        envs.reset(options={"reset_mask": mask})
        assert envs.get_attr("now") == tuple(~mask)
        with pytest.raises(ValueError, match="all of a game's rows"):
            envs.reset(options={"reset_mask": np.arange(8) < 2})


@pytest.mark.slow
def test_sb3s_calls_and_masks():
    with fastenv.sb3.VecEnv([toys.speaker_listener] * 2, workers=0) as envs:
        envs.set_options({"level": 2})
        observations = envs.reset()
        assert np.sum(envs.env_method("action_masks"), axis=1).tolist() == [3, 5, 3, 5]
        assert envs.get_attr("render_mode") == [None] * 4
        again = envs.env_method("reset", indices=[3, 2], seed=1)
        assert not np.array_equal(again[0][0], observations[3])
        assert not again[1][0][3:].any()  # The speaker's padding.
        model = MaskablePPO("MlpPolicy", envs, n_steps=32, batch_size=128, n_epochs=1, seed=0)
        actions = model.learn(128).rollout_buffer.actions.reshape(4, 32)
        assert actions.max(axis=1).tolist() == [2, 4, 2, 4]


@in_main_and_slowly_in_workers
def test_episodes_are_each_agents_own(where):
    episodes, asked = [], []

    def schedule(game, episode):
        asked.append((game, episode))
        return {"seed": 100 * game + episode}

    options = {"on_episode_end": episodes.append, "reset_schedule": schedule, **where}
    with fastenv.VectorEnv([shifts] * 2, autoreset_mode="SameStep", **options) as envs:
        envs.reset()
        envs.variables[4]["note"] = "dies early"
        envs.variables[3]["note"] = "stays"
        for _ in range(5):
            envs.step([1, 2, 3] * 2)
        assert envs.get_attr("seed") == (1, 1, 1, 101, 101, 101)
    assert asked == [(0, 0), (1, 0), (0, 1), (1, 1)]
    found = [(e.env_id, e.agent, e.reward, e.length, e.variables) for e in episodes if e.game_id]
    assert found == [
        (4, "worker_1", 4, 2, {"note": "dies early"}),
        (5, "worker_2", 9, 3, {}),
        (3, "worker_0", 5, 5, {"note": "stays"}),
    ]


def test_time_limits_and_transforms():
    options = {"transform_obs": lambda o: o[:1] * 2, "transform_reward": lambda r: -r}
    with fastenv.VectorEnv([shifts], max_episode_steps=3, workers=0, **options) as envs:
        assert envs.reset()[0].tolist() == [[2], [2], [0]]
        steps = [envs.step([1, 2, 3]) for _ in range(4)]
    assert [step[1].tolist() for step in steps] == [[-1, -2, 0], [-1, -2, -3], [-1, 0, -3], [0] * 3]
    assert [step[3].tolist() for step in steps[1:3]] == [[False] * 3, [True, False, True]]
    assert steps[3][0].tolist() == [[2], [2], [0]]


class Fragile(Shifts):
    def step(self, actions):
        if actions["worker_0"] == 3:
            raise OSError("the simulator fell over")
        return super().step(actions)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("how", ["raises", "dies"])
def test_a_restart_truncates_those_who_were_alive(how, mode):
    episodes = []
    options = {"on_failure": "restart", "on_episode_end": episodes.append, **IN_WORKERS}
    game_fn = functools.partial(Fragile, (0, 5), (0, 1), (0, 5))
    with fastenv.VectorEnv([game_fn] * 2, autoreset_mode=mode, **options) as envs:
        envs.reset(seed=0)
        envs.set_attr("bonus", 10)
        envs.step([0] * 6)
        if how == "dies":
            os.kill(envs.worker_pids[1], signal.SIGKILL)
        _, rewards, _, truncated, _ = envs.step([0, 0, 0, 3, 0, 0])
        assert truncated.tolist() == [False, False, False, True, False, True]
        assert rewards.tolist() == [10, 0, 10, 0, 0, 0]
        assert [(e.env_id, e.length) for e in episodes if e.failure] == [(3, 2), (5, 2)]
        if mode == "NextStep":
            envs.step([0] * 6)
        assert envs.alive[3:].all()
        assert envs.step([0] * 6)[1][3:].tolist() == [10, 10, 10]


@pytest.mark.parametrize("mode", MODES)
def test_a_pool_restarts_a_game_too(mode):
    game_fn = functools.partial(Fragile, (0, 5), (0, 1), (0, 5))
    options = {"autoreset_mode": mode, "on_failure": "restart", "record_episodes": True}
    with fastenv.Pool([game_fn] * 2, **options, **IN_WORKERS) as pool:
        pool.start(seed=0)
        pool.recv(6)
        for action in (0, 3):
            pool.send([action, 0, 0], [3, 4, 5])
            batch = pool.recv(1)
    assert batch.truncated.tolist() == batch.infos["_episode"].tolist() == [True, False, True]
    final = batch.obs if mode != "SameStep" else batch.infos["final_obs"]
    assert final[2].tolist() == [2, 3]


def test_spares_take_over_whole_games():
    game_fns = [lambda: games.with_opponents(shifts(), "random", [1, 2])] * 2
    with fastenv.VectorEnv(game_fns, spare_fns=game_fns, **IN_WORKERS) as envs:
        envs.reset(seed=0)
        envs.call("set_game", lambda: Shifts((0, 5), (0, 2), (1, 4), bonus=1))
        rewards = [envs.step([1, 2] * 2)[1][2:].tolist() for _ in range(15)]
    episode = [[2, 0], [2, 3], [0, 3], [0, 3], [0, 0]]
    assert rewards == [[1, 0], [1, 2], [0, 2], [0, 2], [0, 0], *episode, *episode]


class Rich(Shifts):
    """Its observations have a leaf that is leased and one that is no array."""

    def observation_space(self, agent):
        return spaces.Dict(image=spaces.Box(0, 99, (128, 128)), text=spaces.Text(9, min_length=0))

    def _show(self, acted):
        observations, infos = super()._show(acted)
        return {
            name: {"image": np.full((128, 128), own @ [10, 1], np.float32), "text": str(own[0])}
            for name, own in observations.items()
        }, infos


@in_main_and_slowly_in_workers
def test_dead_rows_keep_large_and_odd_observations(where):
    with fastenv.VectorEnv([lambda: Rich((0, 4), (0, 1), (2, 3))] * 2, **where) as envs:
        held = [envs.reset()[0], *(envs.step([0] * 6)[0] for _ in range(3))]
        held.append(envs.restore(envs.snapshot()))
        held += [envs.step([0] * 6)[0] for _ in range(2)]
    expected = [[11, 12, 0], [21, 22, 0], [31, 22, 33], *[[41, 22, 43]] * 2, [51, 22, 43]]
    assert [each["image"][3:, -1, -1].tolist() for each in held] == [*expected, expected[0]]
    assert held[5]["text"][3:] == ("5.0", "2.0", "4.0")


def test_games_that_have_finished_can_wait_for_the_others():
    game_fns = [lambda: Shifts((0, 1), (0, 2)), lambda: Shifts((0, 1), (0, 3))]
    with fastenv.VectorEnv(
        game_fns, autoreset_mode="Disabled", skip_finished=True, workers=0
    ) as envs:
        envs.reset()
        found = [(envs.step([1] * 4)[1].tolist(), envs.finished.tolist()) for _ in range(3)]
    assert found == [([1] * 4, [0] * 4), ([0, 1, 0, 1], [1, 1, 0, 0]), ([0, 0, 0, 1], [1] * 4)]


class Careless(Shifts):
    """Goes on listing agents that have finished, as hand-written games often do."""

    def step(self, actions):
        self.agents = list(actions)
        results = super().step(actions)
        self.agents = list(self.possible_agents)
        return results


def test_the_flags_end_an_agent_that_is_still_listed():
    game_fn = functools.partial(Careless, (0, 1), (0, 2))
    with fastenv.VectorEnv([game_fn], workers=0) as envs:
        envs.reset()
        assert [envs.step([1, 1])[2].tolist() for _ in range(4)] == [[1, 0], [0, 1], [0, 0], [1, 0]]
    assert games.tournament(game_fn, ["random"] * 2, episodes=2, workers=0).matches[0].length == 2
    env = fastenv.adapt(games.with_opponents(game_fn(), "random", 1))
    env.reset()
    assert [env.step(1)[2] for _ in range(2)] == [False, True]


def test_a_game_that_raises_is_named():
    with fastenv.VectorEnv([lambda: Fragile((0, 5), (0, 5))] * 3, **IN_WORKERS) as envs:
        envs.reset()
        pytest.raises(OSError, envs.step, [0, 0, 0, 0, 3, 0]).match("env 2")


@pytest.mark.slow
@pytest.mark.parametrize("learners", [[0], [0, 1]])
def test_swaps_outlast_recycling(learners):
    def game_fn(bonus=0):
        return Shifts((0, 2), (0, 2), (0, 2), bonus=bonus)

    def idle(observation):
        return 0

    game_fns = [lambda: games.with_opponents(game_fn(), "random", learners)] * 2
    with fastenv.sb3.VecEnv(game_fns, recycle_after_episodes=2, **IN_WORKERS) as envs:
        envs.reset()
        pids, actions = set(envs.worker_pids), np.zeros(envs.num_envs, int)
        envs.env_method("set_opponents", idle)
        envs.env_method("set_game", game_fn=functools.partial(game_fn, 5))
        steps = [envs.step(actions) for _ in range(12)]
        assert pids.isdisjoint(envs.worker_pids)
    assert [set(step[1]) for step in steps] == [{0}] * 2 + [{5}] * 10
    assert [step[3][-1]["opponents"][-1] for step in steps[1::2]] == ["random"] + ["idle"] * 5


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("game_fn", [shifts, toys.adversary, toys.blast])
def test_a_snapshot_resumes_in_another_placement(game_fn, mode, tmp_path):
    make = functools.partial(fastenv.VectorEnv, [game_fn] * 3, autoreset_mode=mode)
    with make(**IN_MAIN) as first, make(**IN_WORKERS) as second:
        actions = np.arange(first.num_envs) % 4
        first.reset(seed=0)
        for steps in (3, 2):  # For `shifts`: with a dead row, then as it ends.
            for _ in range(steps):
                observations = first.step(actions)[0]
            first.variables[4]["note"] = steps
            first.snapshot().save(tmp_path / "games")
            assert_same(second.restore(tmp_path / "games"), observations)
            assert_same(second.alive, first.alive)
            assert second.variables == first.variables
        for _ in range(12):
            assert_same(second.step(actions)[:4], first.step(actions)[:4])
        assert_same(second.episode_returns, first.episode_returns)
        assert_same(second.episode_counts, first.episode_counts)


def test_one_games_snapshot_goes_into_many_with_its_clock():
    with fastenv.VectorEnv([toys.spread] * 3, workers=0, max_episode_steps=3) as envs:
        envs.reset(seed=0)
        observations = envs.step([1] * 9)[0]
        snapshot = envs.snapshot([4, 5])
        envs.reset()
        assert_same(envs.restore(snapshot, range(9)), np.tile(observations[3:6], (3, 1)))
        assert [envs.step([1] * 9)[3].all() for _ in range(2)] == [False, True]
    with fastenv.VectorEnv([lambda: toys.spread(N=2)], workers=0) as other:
        pytest.raises(fastenv.SnapshotError, other.restore, snapshot, 0)


def test_what_cannot_share_a_batch_is_refused():
    with pytest.raises(ValueError, match="env 1 has one row"):
        fastenv.VectorEnv([shifts, lambda: Shifts((0, 1))], workers=0)
    with fastenv.VectorEnv([shifts] * 2, workers=0) as envs:
        envs.reset()
        pytest.raises(ValueError, envs.step, [0, 0]).match("6")
        pytest.raises(ValueError, envs.reset, seed=[1, 2, 3]).match("3 seeds")


@pytest.mark.parametrize("game_fn", [shifts, lambda: games.with_opponents(shifts(), "random")])
def test_sb3s_set_attr_reaches_the_game(game_fn):
    with fastenv.sb3.VecEnv([game_fn], **IN_MAIN) as envs:
        envs.reset()
        envs.set_attr("bonus", 5)
        assert envs.step(np.zeros(envs.num_envs, int))[1][0] == 5


@pytest.mark.parametrize("how", ["in place", "spares", "recycling"])
def test_an_attribute_that_is_set_after_a_swap_reaches_the_new_game(how):
    def game_fn(bonus=0):
        return Shifts((0, 1), (0, 1), bonus=bonus)

    game_fns = [lambda: games.with_opponents(game_fn(), "random")]
    options = {"spares": {"spare_fns": game_fns}, "recycling": {"recycle_after_episodes": 2}}
    with fastenv.sb3.VecEnv(game_fns, **IN_WORKERS, **options.get(how, {})) as envs:
        envs.reset()
        envs.set_wrapper_attr("bonus", 1)
        envs.env_method("set_game", functools.partial(game_fn, 2))
        assert [envs.step(np.zeros(1, int))[1][0] for _ in range(3)] == [1, 2, 2]
        envs.env_method("set_game", functools.partial(game_fn, 3))
        envs.set_wrapper_attr("bonus", 4)
        assert [envs.step(np.zeros(1, int))[1][0] for _ in range(4)] == [4] * 4

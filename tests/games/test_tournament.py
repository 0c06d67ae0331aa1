"""fastenv.games.tournament."""

import collections
import functools
import itertools
import json
import random

import cv2
import numpy as np
import pytest
import torch
from pettingzoo.utils import parallel_to_aec
from scipy.stats import binomtest

import toy_games as toys
from compare import assert_same, error_text
from fastenv import games
from toy_games import Shifts, blast, connect_four, first_legal, last_legal

tournament = functools.partial(games.tournament, seed=0, workers=0)


def test_results_are_those_of_a_plain_loop():
    results = tournament(connect_four, [first_legal, last_legal], episodes=4)
    for match in results.matches:
        first = match.agents["player_0"]  # Whoever starts stacks four first.
        assert match.outcomes == {"player_0": "win", "player_1": "loss"}
        assert match.returns == {"player_0": 1, "player_1": -1}
        assert (match.length, match.moves) == (7, {"player_0": 4, "player_1": 3})
        assert match.eliminations == {"player_1": 7}
        assert results.by_seat[first]["player_0"].wins == 2
    standing = results.standings["last_legal"]
    assert (standing.games, standing.wins, standing.ties, standing.losses) == (4, 2, 0, 2)
    assert (standing.mean_length, standing.mean_return, standing.eliminations) == (7, 0, (2, 0))
    assert standing.seconds_per_move > 0


@pytest.mark.parametrize(("count", "episodes"), [(2, 5), (3, 6), (5, 20), (4, 9)])
def test_every_agent_takes_every_seat_equally(count, episodes):
    agents = {f"agent {number}": "random" for number in range(count)}
    results = tournament(lambda: Shifts((0, 1), (0, 1)), agents, episodes=episodes)
    each = -(-episodes // count)
    assert [s.games for seats in results.by_seat.values() for s in seats.values()] == [
        each
    ] * count * 2
    pairings = collections.Counter(tuple(match.agents.values()) for match in results.matches)
    assert set(pairings) == set(itertools.permutations(agents, 2))


class Dicey:
    def __init__(self):
        self.generator = random.Random(0)

    def act(self, observation):
        return self.generator.randrange(6)


def noisy(observation):
    return (random.randrange(6) + np.random.randint(6) + int(torch.randint(6, ()))) % 6


@pytest.mark.slow
def test_any_number_of_workers_gives_the_same_results():
    def run(workers, seed=5):
        agents = [Dicey(), noisy, "builtin", "random"]
        keywords = {"workers": workers, "start_method": "fork", "demonstrations": True}
        return tournament(blast, agents, episodes=36, seed=seed, **keywords)

    expected = run(0)
    assert len({str(match.eliminations) for match in expected.matches}) > 30
    for found in map(run, (1, 3)):
        assert found == expected
        assert_same(found.demonstrations, expected.demonstrations)
    assert run(0, seed=6) != expected


def test_an_agents_own_generator_does_not_repeat_one_game():
    class Stubborn(Dicey):
        def act(self, observation):
            return self.generator.choice(np.flatnonzero(observation["action_mask"]))

    results = tournament(connect_four, [Stubborn(), first_legal], episodes=20)
    assert len({match.length for match in results.matches}) > 4


def test_the_table_says_when_games_repeat():
    def table(agents, episodes):
        return str(tournament(connect_four, agents, episodes=episodes))

    assert "too narrow" in table([first_legal, last_legal, "random"], 30)
    assert "too narrow" not in table([first_legal, "random"], 20)
    assert "too narrow" not in table([first_legal, last_legal], 2)


def test_the_table_and_the_data():
    results = tournament(blast, ["random", "builtin", "builtin", "builtin"], episodes=40)
    assert [each.games for each in results.standings.values()] == [40, 120]
    standing = results.standings["random"]
    for count, interval in (
        (standing.wins, standing.win_interval),
        (standing.ties, standing.tie_interval),
        (standing.losses, standing.loss_interval),
    ):
        assert interval == pytest.approx(tuple(binomtest(count, 40).proportion_ci(method="wilson")))
    for match in results.matches:
        steps = list(match.eliminations.values())
        assert steps == sorted(steps)
        assert all(match.moves[seat] == step for seat, step in match.eliminations.items())
    assert sum(each.eliminations[0] for each in results.standings.values()) >= 39

    row = next(line for line in str(results).splitlines() if line.startswith("random"))
    assert row.split()[:4] == ["random", "all", "40", f"{standing.win_rate:.0%}"]
    data = json.loads(json.dumps(results.as_dict()))
    assert data["format_version"] == 1
    assert data["standings"]["random"]["wins"] == standing.wins
    assert data["by_seat"]["builtin"]["player_3"]["games"] == 30
    assert len(data["matches"]) == 40


def test_teams_win_together_and_a_tie_is_a_tie_for_their_dead_too():
    def game():
        return blast(teams=True, max_steps=8)

    results = tournament(game, ["random", "builtin"], episodes=30, teams=[[0, 2], [1, 3]])
    kinds = collections.Counter(tuple(match.outcomes.values()) for match in results.matches)
    assert set(kinds) == {("tie",) * 4, ("win", "loss") * 2, ("loss", "win") * 2}
    assert results.standings["random"].ties == kinds[("tie",) * 4]
    ties = [match for match in results.matches if "tie" in match.outcomes.values()]
    assert any(match.eliminations for match in ties)
    assert all(set(match.returns.values()) == {-1} for match in ties)


def test_a_game_that_is_cut_short_is_a_tie_for_those_left():
    results = tournament(lambda: Shifts((0, 2), (0, 99), (0, 99)), ["random"] * 3, max_steps=4)
    assert list(results.matches[0].outcomes.values()) == ["loss", "tie", "tie"]
    assert results.matches[0].length == 4
    assert tournament(connect_four, ["random"] * 2, episodes=2, max_steps=3).matches[0].length == 3


@pytest.mark.parametrize("kind", [lambda game: game, parallel_to_aec], ids=["parallel", "turns"])
@pytest.mark.parametrize("winners", [None, lambda returns, infos: [max(returns, key=returns.get)]])
def test_a_nan_return_does_not_decide_a_tournament(kind, winners):
    def game_fn():
        return kind(Shifts((0, 1), (0, 1), bonus=float("nan")))

    with pytest.raises(ValueError, match=r"'worker_0' of shifts has a return of NaN"):
        tournament(game_fn, ["random"] * 2, winners=winners)


def test_demonstrations_replay_to_a_win():
    agents = {"teacher": "random", "other": first_legal}
    results = tournament(toys.tictactoe, agents, episodes=20, demonstrations="teacher")
    assert len(results.demonstrations) == results.standings["teacher"].wins > 0
    for shown in results.demonstrations:
        game = games.with_opponents(toys.tictactoe(), first_legal, shown.seat)
        game.reset()
        for step, action in enumerate(shown.actions):
            assert_same(game.last()[0]["observation"], shown.observations["observation"][step])
            game.step(action)
            assert game.last()[1] == shown.rewards[step]
        assert (shown.agent, shown.rewards[-1]) == ("teacher", 1)


@pytest.mark.parametrize("suffix", ["gif", "mp4"])
@pytest.mark.old_releases
def test_a_video_has_a_frame_for_every_step(suffix, tmp_path):
    results = tournament(blast, ["builtin"] * 4, episodes=4)
    match = max(results.matches, key=lambda each: each.length)
    results.save_video(path := tmp_path / f"game.{suffix}", match, fps=5)
    video = cv2.VideoCapture(str(path))
    frames = [frame for _, frame in itertools.takewhile(lambda r: r[0], iter(video.read, None))]
    video.release()
    assert len(frames) == match.length + 1
    assert frames[0].max() > 150 > np.median(frames[0])


def test_a_video_is_refused_rather_than_wrong(tmp_path):
    path, turns = tmp_path / "game.gif", itertools.count()
    with pytest.raises(ValueError, match='render_mode="rgb_array"'):
        tournament(connect_four, ["random"] * 2, episodes=2).save_video(path)
    results = tournament(lambda: blast(max_steps=1 + next(turns)), ["builtin"] * 4, episodes=4)
    pytest.raises(RuntimeError, results.save_video, path).match("went differently")
    assert not path.exists()


@pytest.mark.parametrize(
    ("agents", "keywords", "words"),
    [
        (["random"], {}, ["connect_four", "'player_1'", "no agent"]),
        ({"a": "random", "b": "sly"}, {}, ["connect_four", "every seat", "'sly'", "'b'"]),
        (["random"] * 2, {"teams": [[0]]}, ["connect_four", "'player_1'", "no one agent"]),
        (["random"] * 2, {"teams": [[0], [5]]}, ["connect_four", "no seat 5"]),
        (["random"] * 2, {"demonstrations": "me"}, ["connect_four", "'me'"]),
        (["random"] * 2, {"episodes": 0}, ["episodes=0"]),
        (["random"] * 2, {"winners": lambda returns, infos: ["x"]}, ["no seat 'x'"]),
        ("random", {}, ["give a list"]),
        (
            {"cheat": lambda _: 9, "fair": "random"},
            {"workers": 1, "start_method": "fork"},
            ["connect_four", "'player_0'", "'cheat'", "action 9", "game 0"],
        ),
    ],
)
def test_errors(agents, keywords, words):
    with pytest.raises((ValueError, TypeError)) as caught:
        tournament(connect_four, agents, **keywords)
    assert [word for word in words if word not in error_text(caught.value)] == []

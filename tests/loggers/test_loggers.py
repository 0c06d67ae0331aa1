"""The loggers, checked by reading their files with SB3's and TensorBoard's own readers."""

import csv
import enum
import json
import logging
import math
import pickle
import signal
import subprocess
import sys
import textwrap
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.results_plotter import ts2xy

import fastenv
import fastenv.sb3
from event_files import scalars, served
from fastenv.loggers import Console, MonitorCSV, TensorBoard

PRELUDE = """
import os, sys, time
import fastenv
from fastenv.loggers import Console, MonitorCSV, TensorBoard

def episode(number):
    return fastenv.Episode(0, number, float(number), 1, True, False, 0.5, number)
"""


def episode(number=1, reward=1.5, **fields):
    return fastenv.Episode(2, number, reward, 7, True, False, 0.25, 10 * number, **fields)


def command(script):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]


def run(script, folder):
    result = subprocess.run(command(script), cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("vector_class", [fastenv.VectorEnv, fastenv.sb3.VecEnv])
@pytest.mark.old_releases
def test_every_logger_records_every_episode_of_a_batch(vector_class, tmp_path, caplog):
    episodes = []
    with MonitorCSV(tmp_path) as monitor, TensorBoard(tmp_path) as board, Console() as console:
        hooks = [episodes.append, monitor, board, console]
        for _ in range(2):  # The first batch must leave them open.
            make = partial(gym.make, "CartPole-v1", max_episode_steps=15)
            with vector_class([make] * 3, workers=2, on_episode_end=hooks) as envs:
                envs.reset()
                for actions in np.random.default_rng(0).integers(2, size=(60, 3)):
                    envs.step(actions)
    assert len(episodes) >= 18

    results = load_results(str(tmp_path))
    assert results[
        ["r", "l", "env_id", "total_steps", "terminated", "truncated"]
    ].values.tolist() == [
        [each.reward, each.length, each.env_id, each.total_steps, each.terminated, each.truncated]
        for each in episodes
    ]
    assert ts2xy(results, "timesteps")[0][-1] == sum(each.length for each in episodes)

    groups = {f"env_{i}": [each for each in episodes if each.env_id == i] for i in range(3)}
    assert {tag: [value for _, value in points] for tag, points in scalars(tmp_path).items()} == {
        f"{group}/{name}": [getattr(each, name) for each in members]
        for group, members in (groups | {"episode": episodes}).items()
        for name in ("reward", "length")
    }
    assert len(caplog.messages) == len(episodes)


def test_vector_rewards_give_their_sum_and_their_parts(tmp_path, caplog):
    with MonitorCSV(tmp_path) as monitor, TensorBoard(tmp_path, per_env=False) as board:
        for number in (1, 2):
            for logger in (monitor, board, Console()):
                logger(episode(number, np.array([number, -0.5])))
        with pytest.raises(ValueError, match="size 2, and this episode's has size 1"):
            monitor(episode(3))
    rows = load_results(str(tmp_path))[["r", "r_0", "r_1"]].values.tolist()
    assert rows == [[0.5, 1, -0.5], [1.5, 2, -0.5]]
    assert scalars(tmp_path) == {
        "episode/reward": [(10, 0.5), (20, 1.5)],
        "episode/reward_0": [(10, 1), (20, 2)],
        "episode/reward_1": [(10, -0.5), (20, -0.5)],
        "episode/length": [(10, 7), (20, 7)],
    }
    assert "reward [2, -0.5]" in caplog.messages[1]


def test_rewards_that_are_not_finite_are_kept(tmp_path):
    with MonitorCSV(tmp_path) as monitor, TensorBoard(tmp_path) as board:
        for number, reward in enumerate([-math.inf, math.nan, 1e300]):
            monitor(episode(number, reward))
            board(episode(number, reward))
    np.testing.assert_equal(list(load_results(str(tmp_path))["r"]), [-math.inf, math.nan, 1e300])
    values = [value for _, value in scalars(tmp_path)["episode/reward"]]
    np.testing.assert_equal(values, [-math.inf, math.nan, math.inf])  # They are float32.


@pytest.mark.parametrize("make", [lambda _: Console(), MonitorCSV, TensorBoard])
def test_a_logger_refuses_pickling_and_use_after_close(make, tmp_path):
    logger = make(tmp_path)
    with pytest.raises(TypeError, match="out of the factories"):
        pickle.dumps(logger)
    logger.close()
    logger.close()
    with pytest.raises(ValueError, match="is closed"):
        logger(episode())


# Kills, forks and full disks


def test_a_kill_loses_no_episode(tmp_path):
    script = """
        loggers = [MonitorCSV("."), TensorBoard(".")]
        for number in (1, 2, 3):
            for logger in loggers:
                logger(episode(number))
        print("logged", flush=True)
        time.sleep(60)
    """
    with subprocess.Popen(command(script), cwd=tmp_path, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"logged\n"
            time.sleep(0.1)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert list(load_results(str(tmp_path))["r"]) == [1, 2, 3]
    assert scalars(tmp_path)["episode/reward"] == [(1, 1), (2, 2), (3, 3)]


@pytest.mark.parametrize("reward", [-1234.5678, math.nan, -math.inf])
def test_a_write_that_a_kill_ends_at_a_page_leaves_only_whole_rows(tmp_path, reward):
    with MonitorCSV(tmp_path, info_keys=["note"]) as monitor:
        for number in range(200):
            monitor(episode(number, reward, info={"note": "a,\n" * 50}))
    data = monitor.path.read_bytes()
    for size in [*range(4096, len(data), 4096), len(data)]:
        monitor.path.write_bytes(data[:size])
        rows = load_results(str(tmp_path))
        np.testing.assert_array_equal(rows["r"], np.full(len(rows), reward), strict=True)
        assert set(rows["note"]) == {"a,\n" * 50}
    assert len(rows) == 200


def test_a_forked_child_repeats_nothing(tmp_path):
    script = """
        with MonitorCSV(".") as monitor, TensorBoard(".") as board, Console(every=5) as console:
            for number in (1, 2):
                for logger in (monitor, board, console):
                    logger(episode(number))
                if os.fork() == 0:
                    sys.exit()  # Closes the loggers and runs the exit handlers.
                os.wait()
    """
    errors = run(script, tmp_path).stderr
    assert [line for line in errors.splitlines() if line.startswith("episode")] == [
        "episodes 1-2, step 2: mean reward 1.5, mean length 1"
    ]
    assert list(load_results(str(tmp_path))["r"]) == [1, 2]
    assert scalars(tmp_path)["episode/reward"] == [(1, 1), (2, 2)]


def test_a_write_that_fails_leaves_no_half_record(tmp_path):
    script = """
        import resource
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        for logger in (MonitorCSV("."), TensorBoard(".")):
            logger(episode(1))
            limit = logger.path.stat().st_size + 9
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, unlimited[1]))
            try:
                logger(episode(2))
            except OSError as error:
                print(error.filename == str(logger.path))
            resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
            logger(episode(3))
    """
    assert run(script, tmp_path).stdout.split() == ["True", "True"]
    assert list(load_results(str(tmp_path))["r"]) == [1, 3]
    assert scalars(tmp_path)["episode/reward"] == [(1, 1), (3, 3)]


def test_a_full_disk_leaves_no_file_or_header_that_spoils_the_folder(tmp_path):
    script = """
        import resource, numpy as np
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        monitor, vector = MonitorCSV("."), episode(1)
        vector.reward = np.ones(2)
        for limit, write in [
            (0, lambda: MonitorCSV(".", resume=True)),
            (9, lambda: MonitorCSV(".", resume=True)),
            (monitor.path.stat().st_size + 3, lambda: monitor(vector)),
        ]:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, unlimited[1]))
            try:
                write()
            except OSError as error:
                print(error.filename)
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        monitor(vector)
    """
    assert run(script, tmp_path).stdout.split() == ["1.monitor.csv"] * 2 + ["monitor.csv"]
    assert [each.name for each in tmp_path.iterdir()] == ["monitor.csv"]
    assert load_results(str(tmp_path))[["r", "r_1"]].values.tolist() == [[2, 1]]


# MonitorCSV


def test_a_monitor_file_has_a_version_and_is_readable_when_empty(tmp_path):
    with MonitorCSV(tmp_path / "new" / "run") as monitor:
        header = json.loads(monitor.path.read_text().splitlines()[0].removeprefix("#"))
        assert load_results(str(tmp_path / "new" / "run")).empty
    assert header["fastenv_format"] == 1
    assert header["t_start"] == pytest.approx(time.time(), abs=60)


def test_episodes_that_end_together_keep_their_order(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 5.0)
    with MonitorCSV(tmp_path) as monitor:
        for number in range(300):
            monitor(episode(number, float(number)))
    assert list(load_results(str(tmp_path))["r"]) == list(range(300))


def test_extra_columns_come_from_the_info_and_the_variables(tmp_path):
    info = {
        "speed": np.float32(-2.5),
        "won": np.True_,
        "result": enum.IntEnum("Result", "WIN TIE").TIE,
        "parts": {"goal": np.array([1, 2])},
    }
    with MonitorCSV(tmp_path, info_keys=[*info, "absent"], variable_keys=["level"]) as monitor:
        monitor(episode(info=info, variables={"level": 3}, failure="the worker died"))
    (row,) = load_results(str(tmp_path)).to_dict("records")
    assert [row[key] for key in ("speed", "won", "result", "level")] == [-2.5, True, "TIE", 3]
    assert json.loads(row["parts"]) == {"goal": [1, 2]}
    assert math.isnan(row["absent"])
    assert row["failure"] == "the worker died"


PLAIN_TEXTS = ["go to the door", 'say "a, b"; stop', "two\nlines\n#three", "né 東", "nano", "a=1"]
MISREAD_TEXTS = ["=1+1", "+1", "-A1", "@SUM(A1)", "\t=1", "007", "1e5", "NA", "True", "", "'a"]


@pytest.mark.parametrize("text", PLAIN_TEXTS + MISREAD_TEXTS)
def test_text_stays_text(text, tmp_path):
    with MonitorCSV(tmp_path, info_keys=["note"]) as monitor:
        monitor(episode(info={"note": text}))
    assert list(load_results(str(tmp_path))["note"]) == [
        text if text in PLAIN_TEXTS else "'" + text
    ]


def test_control_characters_and_column_names_do_not_break_a_row(tmp_path):
    with MonitorCSV(tmp_path, info_keys=["=a,b"]) as monitor:
        monitor(episode(info={"=a,b": "a\rb\0c\udc80"}))
    with monitor.path.open(newline="") as file:
        file.readline()
        (row,) = csv.DictReader(file)
    assert row["'=a,b"] == "a\rb\\x00c\\udc80"


def test_an_existing_file_is_never_changed(tmp_path):
    with MonitorCSV(tmp_path) as first:
        first(episode(1, 1.0))
    content = first.path.read_bytes()
    for path in (tmp_path, first.path):
        with pytest.raises(FileExistsError, match="resume=True"):
            MonitorCSV(path)
    for reward in (2.0, 3.0):
        with MonitorCSV(tmp_path, resume=True) as later:
            later(episode(1, reward))
    assert first.path.read_bytes() == content
    assert later.path.name == "2.monitor.csv"
    assert list(load_results(str(tmp_path))["r"]) == [1, 2, 3]


@pytest.mark.parametrize(
    ("name", "keywords", "error", "message"),
    [
        ("run.csv", {}, ValueError, "name it run.monitor.csv"),
        ("run", {"info_keys": "speed"}, TypeError, "a list of strings"),
        ("run", {"info_keys": ["r"]}, ValueError, "'r' is taken"),
        ("run", {"info_keys": ["r_1"]}, ValueError, "'r_1' is taken"),
        ("run", {"info_keys": ["a"], "variable_keys": ["a"]}, ValueError, "'a' is taken"),
    ],
)
def test_bad_monitor_arguments_leave_no_file(name, keywords, error, message, tmp_path):
    with pytest.raises(error, match=message):
        MonitorCSV(tmp_path / name, **keywords)
    assert not list(tmp_path.iterdir())


# TensorBoard


def ending(number, total_steps, reward=0.0):
    return fastenv.Episode(0, number, reward, 1, True, False, 0.5, total_steps)


@pytest.mark.parametrize(
    ("loggers", "steps"),
    [
        ([[(1, 8), (2, 8), (3, 8), (4, 16)]], [8, 9, 10, 16]),
        ([[(1, 10), (2, 30), (1, 5), (2, 20), (3, 25)]], [10, 30, 35, 50, 55]),
        ([[(1, 100), (1, 5), (2, 200), (2, 9)]], [100, 105, 205, 209]),
        ([[(1, 10), (2, 30)], [], [(1, 5), (2, 20)]], [10, 30, 35, 50]),
        ([[(1, 10), (2, 30)], [(3, 45), (4, 50)]], [10, 30, 45, 50]),
        ([[(1, 10), (2, 30), (3, 45)], [(2, 30), (3, 45)]], [10, 30, 45, 46, 60]),
    ],
    ids=["ties", "two-batches", "taking-turns", "a-new-run", "resumed", "resumed-earlier"],
)
def test_steps_rise_and_count_the_steps_of_every_batch(loggers, steps, tmp_path):
    for episodes in loggers:
        with TensorBoard(tmp_path) as board:
            for number, total_steps in episodes:
                board(ending(number, total_steps))
    assert [step for step, _ in scalars(tmp_path)["episode/reward"]] == steps


def test_a_real_tensorboard_shows_every_episode(tmp_path):
    episodes = []
    for batches in (2, 1):
        with TensorBoard(tmp_path) as board:
            for _ in range(batches):
                make = partial(gym.make, "Pendulum-v1", max_episode_steps=5)
                hooks = [board, episodes.append]
                with fastenv.VectorEnv([make] * 8, workers=0, on_episode_end=hooks) as envs:
                    envs.reset()
                    for _ in range(12):
                        envs.step(envs.action_space.sample())
        with board.path.open("ab") as file:
            file.write(b"\x40" + bytes(15))  # Half a record, as a power cut leaves.
    with TensorBoard(tmp_path / "both") as first, TensorBoard(tmp_path / "both") as second:
        for number in (1, 2):
            first(ending(number, number, 1.0))
            second(ending(number, number, 2.0))
    expected = {
        ".": [float(np.float32(each.reward)) for each in episodes],
        "both": [1, 1],
        str(second.path.parent.relative_to(tmp_path)): [2, 2],
    }
    assert len(episodes) == 48
    assert served(tmp_path, "episode/reward", expected) == expected


def test_a_file_is_not_a_folder_to_log_in(tmp_path):
    with TensorBoard(tmp_path) as board, pytest.raises(NotADirectoryError, match="give a folder"):
        TensorBoard(board.path)


def test_tensorboard_is_imported_late_and_without_torch_or_threads(tmp_path):
    script = """
        import threading
        print("tensorboard" in sys.modules)
        TensorBoard(".")(episode(1))
        print("tensorboard" in sys.modules, "torch" in sys.modules, threading.active_count())
    """
    assert run(script, tmp_path).stdout.split() == ["False", "True", "False", "1"]


def test_a_missing_tensorboard_is_named_with_its_install_command(tmp_path):
    script = """
        sys.modules["tensorboard"] = None
        try:
            TensorBoard("run")
        except ModuleNotFoundError as error:
            print(error)
    """
    assert "pip install tensorboard" in run(script, tmp_path).stdout
    assert not list(tmp_path.iterdir())


# Console


def test_console_gives_one_line_an_episode(caplog):
    console = Console()
    console(episode())
    console(episode(2, failure="100%s\nbroken"))
    assert caplog.record_tuples == [
        ("fastenv.episodes", logging.INFO, line)
        for line in (
            "episode 1, step 10, env 2: reward 1.5, length 7, 0.25 s, terminated",
            r"episode 2, step 20, env 2: reward 1.5, length 7, 0.25 s, failed: '100%s\nbroken'",
        )
    ]


def test_console_gives_means_to_the_logger_it_is_given(caplog):
    logger = logging.getLogger("experiment")
    Console(logger)(episode())  # Its level is WARNING.
    with caplog.at_level(logging.INFO, "experiment"), Console(logger, every=3) as console:
        for number in range(1, 6):
            console(episode(number, float(number)))
    assert caplog.messages == [
        "episodes 1-3, step 30: mean reward 2, mean length 7",
        "episodes 4-5, step 50: mean reward 4.5, mean length 7",
    ]


def test_console_prints_once_before_and_after_logging_is_set_up(tmp_path):
    script = """
        import logging
        console = Console()
        console(episode(1))
        logging.basicConfig(format="log: %(message)s")
        console(episode(2))
    """
    lines = run(script, tmp_path).stderr.splitlines()
    assert [line.split(",")[0] for line in lines] == ["episode 1", "log: episode 2"]


def test_bad_console_arguments_are_named():
    with pytest.raises(ValueError, match="every=0"):
        Console(every=0)
    with pytest.raises(TypeError, match="getLogger"):
        Console("experiment")

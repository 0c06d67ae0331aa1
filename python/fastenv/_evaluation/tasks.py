"""The tasks of a run, their episodes, and which env plays which."""

from __future__ import annotations

import inspect
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fastenv._common.errors import marking
from fastenv._common.options import Rule, whole_number
from fastenv._common.seeds import check_seed
from fastenv._common.signatures import has_parameter

_DEFAULT_EPISODES = 100
_FACTORY = Rule(callable, 'a function such as `lambda: gymnasium.make("CartPole-v1")`')


class Task(NamedTuple):
    name: str | None  # None in a run of one factory.
    env_fn: Callable[..., Any]
    takes_seed: bool

    def __str__(self) -> str:
        return "the env" if self.name is None else f"task {self.name!r}"


class Start(NamedTuple):
    """All that an episode depends on."""

    task: int  # An index into the run's tasks.
    seed: int
    options: Any = None


def checked_tasks(env_fn: Any) -> list[Task]:
    if not isinstance(env_fn, Mapping):
        _FACTORY.require("env_fn", env_fn)
        return [Task(None, env_fn, _takes_seed(env_fn))]
    if not env_fn:
        raise ValueError("env_fn has no tasks; give a dict of factories by name")
    for name, factory in env_fn.items():
        if not isinstance(name, str):
            raise TypeError(f"the task name {name!r:.80} is not valid; give text")
        _FACTORY.require(f"env_fn[{name!r}]", factory)
    return [Task(name, factory, _takes_seed(factory)) for name, factory in env_fn.items()]


def _takes_seed(env_fn: Callable[..., Any]) -> bool:
    """A default other than None, as ``functools.partial`` sets, is a seed that the user chose."""
    if not has_parameter(env_fn, "seed"):
        return False
    default = inspect.signature(env_fn).parameters["seed"].default
    return default is None or default is inspect.Parameter.empty


def checked_seeds(seed: Any, episodes: int | None, reset_options: Any) -> Sequence[int]:
    """The seeds of each task's episodes. A list of seeds or of options says how many there are."""
    whole_number(1).check("episodes", episodes)
    counts = {} if episodes is None else {"episodes": int(episodes)}
    if isinstance(reset_options, (list, tuple)):
        counts["reset_options"] = len(reset_options)
    elif not (reset_options is None or callable(reset_options)):
        wanted = "a dict, a list with one for each episode, or a function of (task, index)"
        Rule(lambda value: isinstance(value, Mapping), wanted).require(
            "reset_options", reset_options
        )
    seeds: Sequence[int]
    if isinstance(seed, Iterable) and getattr(seed, "ndim", 1) != 0:
        seeds = _distinct(list(seed))
        counts["seed"] = len(seeds)
    else:
        if (first := check_seed(seed)) is None:
            first = secrets.randbits(30)
        seeds = range(first, first + next(iter(counts.values()), _DEFAULT_EPISODES))
    if not seeds or len(set(counts.values())) > 1:
        asked = " and ".join(f"{name}= asks for {count}" for name, count in counts.items())
        raise ValueError(f"{asked} episodes; give one entry for each episode, and at least one")
    return seeds


def _distinct(given: list[Any]) -> list[int]:
    seeds = [seed for seed in map(check_seed, given) if seed is not None]
    if len(seeds) < len(given):
        raise TypeError("the list of seeds holds None; give a whole number for each episode")
    if repeated := [seed for seed, times in Counter(seeds).items() if times > 1]:
        raise ValueError(
            f"the list of seeds repeats {repeated[0]}, so one episode would be counted twice; "
            "give each episode its own"
        )
    return seeds


class EpisodeQueue:
    """Hands out each episode once, so that as few envs as possible have to be built."""

    def __init__(self, tasks: list[Task], seeds: Sequence[int], reset_options: Any) -> None:
        self.tasks, self.seeds = tasks, seeds
        self.total = len(tasks) * len(seeds)
        self._reset_options = reset_options
        self._remaining = [len(seeds)] * len(tasks)
        self._envs = [0] * len(tasks)  # How many have been given each task.

    def take(self, task: int | None) -> Start | None:
        """The next episode for an env that holds this task, or None if none is left."""
        if task is None or not self._remaining[task]:
            task = max(range(len(self.tasks)), key=self._priority)
            if not self._remaining[task]:
                return None
            self._envs[task] += 1
        index = len(self.seeds) - self._remaining[task]
        self._remaining[task] -= 1
        return Start(task, self.seeds[index], self._options(task, index))

    def _priority(self, task: int) -> tuple[bool, float]:
        """Tasks that no env has come first, and then the one that would end last.

        The first task gets two envs, so that ``RepeatCheck`` can refuse a run as it starts.
        """
        remaining, envs = self._remaining[task], self._envs[task]
        if remaining and envs < (2 if task == 0 else 1):
            return True, 0
        return False, remaining / (envs + 1)

    def _options(self, task: int, index: int) -> Any:
        given = self._reset_options
        if not callable(given):
            return given[index] if isinstance(given, (list, tuple)) else given
        with marking(f"reset_options, for episode {index} of {self.tasks[task]}"):
            return given(self.tasks[task].name, index)


def describe_episode(task: str | None, seed: int | None) -> str:
    return f"the episode with seed {seed}" + ("" if task is None else f" of task {task!r}")

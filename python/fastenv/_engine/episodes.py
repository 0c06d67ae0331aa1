"""Episode events in the caller: hooks, users' variables, and the schedule of resets."""

from __future__ import annotations

import operator
import time
from collections.abc import Iterable, Mapping
from typing import Any

import fastenv._core as _core
from fastenv._backends.rows import Rows
from fastenv._common.episode import Episode
from fastenv._common.errors import mark
from fastenv._common.options import Hook, Options
from fastenv._common.pickling import copy_if_possible

FAILURE_KEY = "env_failure"


def check_seed(seed: Any) -> int | None:
    if seed is None:
        return None
    try:
        number = operator.index(seed)
    except TypeError:
        raise TypeError(f"the seed {seed!r} is not valid; give a whole number or None") from None
    if number < 0:
        raise ValueError(f"the seed {number} is negative; give 0 or more")
    return number


def listed_hooks(hooks: Hook | Iterable[Hook] | None) -> list[Hook]:
    return [hooks] if callable(hooks) else list(hooks or ())


def run_hooks(hooks: list[Hook], ended: Iterable[Episode]) -> None:
    """Every hook gets every episode, even after one has raised; the first error is raised."""
    first_error = None
    for episode in ended:
        for hook in hooks:
            try:
                hook(episode)
            except Exception as error:
                if first_error is None:
                    first_error = error
                    name = getattr(hook, "__qualname__", type(hook).__qualname__)
                    mark(error, f"on_episode_end hook {name}, for env {episode.env_id}")
    if first_error is not None:
        raise first_error


class Episodes:
    def __init__(self, driver: _core.Driver, rows: Rows, options: Options) -> None:
        self._hooks = listed_hooks(options.get("on_episode_end"))
        self._schedule = options.get("reset_schedule")
        self._driver = driver
        self._ledger = driver.ledger
        self._rows = rows
        self._variables: list[dict[str, Any]] | None = None
        self.records = bool(options.get("record_episodes"))
        self.recorded: list[Episode] = []
        self.began_at = time.monotonic()
        self.is_scheduled = self._schedule is not None
        if self._hooks or self.records or self.is_scheduled:
            driver.watch_episodes()

    @property
    def variables(self) -> list[dict[str, Any]]:
        if self._variables is None:
            self._variables = [{} for _ in range(self._rows.count)]
            self._driver.watch_episodes()
        return self._variables

    def variables_of(self, row: int) -> dict[str, Any]:
        return {} if self._variables is None else self._variables[row]

    def set_variables(self, row: int, variables: dict[str, Any]) -> None:
        if variables or self._variables is not None:
            self.variables[row] = variables

    def clear_variables(self, env_ids: Iterable[int]) -> None:
        if self._variables is not None:
            for row in self._rows.of_all(env_ids):
                self._variables[row] = {}

    def take_ended(self, causes: Mapping[int, str]) -> list[Episode]:
        """The episodes that the open batch has ended, in the order of their rows."""
        ended = []
        variables, total_steps = self._variables, self._ledger.total_steps
        taken = self._driver.take_episodes()
        number = self._ledger.total_episodes - len(taken)
        for row, reward, length, terminated, truncated, seconds, info in taken:
            number += 1
            env_id = self._rows.env_ids[row]
            own: dict[str, Any] = {}
            if variables is not None:
                own, variables[row] = variables[row], own
            ended.append(
                Episode(
                    row,
                    number,
                    reward,
                    length,
                    terminated,
                    truncated,
                    seconds,
                    total_steps,
                    info,
                    own,
                    causes.get(env_id),
                    env_id,
                    self._rows.agents[row],
                )
            )
        if self.records:
            self.recorded += ended
        return ended

    def take_recorded(self) -> list[Episode]:
        recorded, self.recorded = self.recorded, []
        return recorded

    def announce(self, ended: list[Episode]) -> None:
        run_hooks(self._hooks, ended)

    def scheduled(self, env_id: int, episode: int) -> dict[str, Any]:
        """The schedule's keywords for the reset that begins one of an env's episodes."""
        if self._schedule is None:
            return {}
        try:
            keywords = self._schedule(env_id, episode)
            if keywords is None:
                return {}
            if not isinstance(keywords, Mapping) or not keywords.keys() <= {"seed", "options"}:
                raise TypeError(
                    f'it returned {keywords!r:.80}; return None or a dict of "seed" and "options"'
                )
            # A copy, as the schedule may be asked again before these are used.
            return {
                name: check_seed(value) if name == "seed" else copy_if_possible(value)
                for name, value in keywords.items()
            }
        except Exception as error:
            mark(error, f"reset_schedule, for env {env_id}, episode {episode}")
            raise

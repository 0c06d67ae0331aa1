"""Episode events in the main process: hooks, users' variables, and the schedule of resets."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

import fastenv._core as _core
from fastenv._backends.rows import Rows
from fastenv._common.episode import FAILURE_KEY, Episode
from fastenv._common.errors import mark
from fastenv._common.hooks import listed_hooks, run_hooks
from fastenv._common.interrupts import interrupts_deferred
from fastenv._common.options import Options
from fastenv._common.pickling import copy_if_possible
from fastenv._common.seeds import check_seed
from fastenv._engine import blocks
from fastenv._engine.record import Keywords, Records
from fastenv._spaces.infos import add_column


class Episodes:
    def __init__(
        self, driver: _core.Driver, rows: Rows, records: Records, options: Options
    ) -> None:
        self._hooks = listed_hooks(options.get("on_episode_end"))
        self._schedule = options.get("reset_schedule")
        self._driver = driver
        self._ledger = driver.ledger
        self._rows = rows
        self._variables: list[dict[str, Any]] | None = None
        self._records = records
        self._restarts = options.get("on_failure") == "restart"
        self.are_recorded = bool(options.get("record_episodes"))
        self.recorded: dict[int, Episode] = {}  # Each row's latest.
        self.began_at = time.monotonic()
        self.is_scheduled = self._schedule is not None
        if self._hooks or self.are_recorded or (self._restarts and not rows.has_blocks):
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

    def clear_variables(self, resets: Mapping[int, Keywords]) -> None:
        if self._variables is not None:
            for env_id, keywords in resets.items():
                mask = keywords.get("mask") if self._rows.has_blocks else None
                rows = self._rows.of(env_id)
                for row in rows if mask is None else itertools.compress(rows, mask):
                    self._variables[row] = {}

    def announce(self) -> None:
        """Gives the hooks each episode that has ended since the last call, in the order of rows."""
        if not self._driver.has_events():
            return
        if not self._hooks:
            self._take_ended()
            return
        with interrupts_deferred():
            run_hooks(self._hooks, self._take_ended())

    def _take_ended(self) -> list[Episode]:
        ended = []
        variables, total_steps = self._variables, self._ledger.total_steps
        taken = self._driver.take_episodes()
        if taken and self._rows.has_blocks:
            infos = blocks.last_infos(self._driver, self._rows, [each[0] for each in taken])
            taken = [(*each[:-1], info) for each, info in zip(taken, infos, strict=True)]
        number = self._ledger.total_episodes - len(taken)
        for row, reward, length, terminated, truncated, seconds, info in taken:
            number += 1
            env_id = self._rows.env_ids[row]
            failure = None
            if self._restarts:
                record = self._records[env_id]
                failure = info.get(FAILURE_KEY) if truncated and record.failure else None
                if failure is None and not self._rows.has_blocks:  # Some row is always ending.
                    record.failures_in_a_row = 0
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
                    failure,
                    env_id,
                    self._rows.agents[row],
                )
            )
        if self.are_recorded:
            self.recorded |= {episode.env_id: episode for episode in ended}
        return ended

    def take_recorded(self) -> dict[int, Episode]:
        recorded, self.recorded = self.recorded, {}
        return recorded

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


def add_episode_infos(
    infos: dict[str, Any], ended: Mapping[int, Episode], count: int, autoreset: _core.Autoreset
) -> None:
    """Adds the episodes at these positions, in the form of ``RecordEpisodeStatistics``."""
    rows = list(ended)
    is_same_step = autoreset is _core.Autoreset.SAME_STEP and "final_info" in infos
    for target in (infos, infos["final_info"]) if is_same_step else (infos,):
        columns: dict[str, Any] = {}
        for key, name in (("r", "reward"), ("l", "length"), ("t", "seconds")):
            values = np.array([getattr(episode, name) for episode in ended.values()])
            column = np.zeros((count, *values.shape[1:]), values.dtype)
            column[rows] = values
            add_column(columns, key, rows, column, count)
        add_column(target, "episode", rows, columns, count)

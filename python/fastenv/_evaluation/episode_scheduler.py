"""Starting episodes in a pool's envs, until each has been played whole exactly once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from fastenv._api.base import poller_of
from fastenv._api.pool import Pool
from fastenv._backends.placement import place_workers
from fastenv._common.batch import Batch
from fastenv._common.episode import Episode
from fastenv._common.errors import WorkerError, add_note, marking
from fastenv._common.limits import DEFAULT_MAX_RESTARTS, check_env_count
from fastenv._common.options import Options
from fastenv._evaluation.episode_runner import Spaces, build_later, build_now
from fastenv._evaluation.players import Player
from fastenv._evaluation.repeats import RepeatCheck
from fastenv._evaluation.report import REPORT_KEY, Report, Trajectory
from fastenv._evaluation.success import Success, SuccessKeyCheck
from fastenv._evaluation.tasks import EpisodeQueue, Start, describe_episode


class Played(NamedTuple):
    episode: Episode
    trajectory: Trajectory | None
    video: bytes | None


class EpisodeScheduler:
    """Makes ``pool``, which whoever made the scheduler must close."""

    def __init__(
        self,
        queue: EpisodeQueue,
        player: Player,
        success: Success | None,
        num_envs: int | None,
        options: dict[str, Any],
    ) -> None:
        self._queue, self._player, self._success = queue, player, success
        self._max_losses = options.get("max_restarts", DEFAULT_MAX_RESTARTS)
        count = num_envs or len(place_workers(queue.total, cast("Options", options))) or 1
        count = min(count, queue.total)
        check_env_count(count)
        # By env: its latest episode, and the steps that it has taken in that.
        self._starts = cast("list[Start]", [queue.take(None) for _ in range(count)])
        self._steps = np.zeros(count, np.int64)
        self._steps_of_past_episodes = 0
        self._building: set[int] = set()
        self._trajectories: dict[int, Trajectory] = defaultdict(Trajectory)
        self._losses: Counter[tuple[int, int]] = Counter()  # By task and seed.
        self._finished: Counter[int] = Counter()  # By task, as are the checks.
        self._repeat_checks = [RepeatCheck(task) for task in queue.tasks]
        self._key_checks = [
            SuccessKeyCheck(task, success) for task in queue.tasks if isinstance(success, str)
        ]
        self._ended: dict[int, Episode] = {}
        self._task_spaces: Spaces | None = None
        self.pool = self._make_pool(options)

    def _make_pool(self, options: dict[str, Any]) -> Pool:
        make_runner, tasks, ended = self._player.make_runner, self._queue.tasks, self._ended
        factories: list[Any] = [
            partial(build_now, make_runner, tasks[0], Start(0, start.seed))
            for start in self._starts
        ]
        if len(tasks) > 1:
            with marking(str(tasks[0])), Pool(factories[:1], **options) as first:
                self._task_spaces = first.call_on(0, "played_spaces")[0]
            factories = [partial(build_later, make_runner, self.spaces())] * len(factories)
            self._building.update(range(len(factories)))
            # Placement cannot judge envs that are yet to be built, so none shares a process.
            if options.get("workers", "auto") == "auto":
                options = options | {"workers": len(factories)}
        return Pool(
            factories,
            autoreset_mode="Disabled",
            # It is called before the pool hands out the episode's last row.
            on_episode_end=lambda episode: ended.update({episode.env_id: episode}),
            **options,
        )

    def spaces(self) -> Spaces:
        """Those of the observations that a policy sees, and of single actions."""
        return self._task_spaces or self.pool.call_on(0, "played_spaces")[0]

    def env_spec(self) -> str | None:
        return None if self._task_spaces else self.pool.call_on(0, "spec_as_json")[0]

    def play(self) -> Iterator[Played]:
        pool, player = self.pool, self._player
        player.attach(pool, self._starts, self._steps)
        self._has_own_processes = len(pool.worker_pids) == pool.num_envs
        running = pool.num_envs
        self._reset(list(range(running)))
        while running:
            batch = self._receive(max(running - len(self._building), 1))
            is_over = batch.terminated | batch.truncated
            rows = np.flatnonzero(~is_over)
            if len(rows) < len(is_over):
                ended = [self._end(env_id) for env_id in batch.env_ids[is_over].tolist()]
                started = [each.episode.env_id for each in ended if self._assign(each.episode)]
                self._reset(started)
                running -= len(ended) - len(started)
                # Before the policy is called: it may raise, or depend on what the user's loop does.
                yield from (each for each in ended if each.episode.failure is None)
            if len(rows):
                player.send(batch, rows)

    def _receive(self, expected: int) -> Batch:
        try:
            batch = self._player.receive(expected)
        except Exception as error:
            latest = ", ".join(
                f"{env_id}: {start.seed}" + (f" of {task}" if task.name is not None else "")
                for env_id, start in enumerate(self._starts)
                for task in [self._queue.tasks[start.task]]
            )
            add_note(error, f"The envs' latest seeds were {{{latest:.2000}}}.")
            raise
        if self._building:
            self._building.difference_update(batch.env_ids.tolist())
        if REPORT_KEY in batch.infos:
            for env_id, report in zip(batch.env_ids.tolist(), batch.infos[REPORT_KEY], strict=True):
                if report is not None:
                    self._steps[env_id] = report.length
                    if report.trajectory is not None:
                        self._trajectories[env_id].extend(report.trajectory)
        return batch

    def _end(self, env_id: int) -> Played:
        """Turns the pool's record of an episode into the user's."""
        episode, start = self._ended.pop(env_id), self._starts[env_id]
        episode.seed, episode.task = start.seed, self._queue.tasks[start.task].name
        episode.total_steps = self._steps_of_past_episodes + int(self._steps.sum())
        self._steps_of_past_episodes += int(self._steps[env_id])
        self._steps[env_id] = 0
        trajectory = self._trajectories.pop(env_id, None)
        if episode.failure is not None:
            return Played(episode, None, None)
        report: Report = episode.info.pop(REPORT_KEY)
        episode.reward, episode.length = report.reward, report.length
        episode.success = None if self._success is None else bool(report.success)
        self._check(episode, report, start.task)
        return Played(episode, trajectory, report.video)

    def _check(self, episode: Episode, report: Report, task: int) -> None:
        def test(**keywords: bool) -> bool:
            return bool(self.pool.call_on(episode.env_id, "copies_repeat", **keywords)[0])

        self._finished[task] += 1
        is_last = self._finished[task] == len(self._queue.seeds)
        if self._key_checks:
            self._key_checks[task].add(episode, has_key=report.success is not None, is_last=is_last)
        if report.fingerprint is not None:
            self._repeat_checks[task].add(report.fingerprint, test, is_last=is_last)

    def _assign(self, ended: Episode) -> bool:
        """Chooses the next episode of this one's env. Returns False if none is left."""
        env_id = ended.env_id
        before = self._starts[env_id]
        if ended.failure is not None:
            self._count_loss(ended, before)
            return True
        start = self._queue.take(before.task)
        if start is None:
            return False
        self._starts[env_id] = start
        if start.task != before.task:
            self._building.add(env_id)
            if self._has_own_processes:  # So that nothing of the last task's env is left.
                poller_of(self.pool).recycle([env_id])
        return True

    def _count_loss(self, lost: Episode, start: Start) -> None:
        """The pool forgives an env that lasts a while, so it would replay a late crash for ever."""
        self._losses[start.task, start.seed] += 1
        if (losses := self._losses[start.task, start.seed]) > self._max_losses:
            raise WorkerError(
                f"{describe_episode(lost.task, lost.seed)} was lost {losses} times, so playing it "
                "again does not help; fix the cause, or raise max_restarts. The last failure was "
                f"{lost.failure}",
                env_ids=[lost.env_id],
            )

    def _reset(self, env_ids: list[int]) -> None:
        """A pool's reset takes one set of options, so only envs that need none share a call."""
        plain = {}
        for env_id in env_ids:
            task, seed, options = self._starts[env_id]
            if task == 0 and options is None:
                plain[env_id] = seed
            else:
                self.pool.reset([env_id], [seed], {"task": task, "options": options})
        if plain:
            self.pool.reset(list(plain), list(plain.values()))

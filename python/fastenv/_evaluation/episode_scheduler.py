"""Dealing seeds to a pool's envs, until each seed has had one whole episode."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import cast

import numpy as np

from fastenv._api.pool import Pool
from fastenv._backends.placement import place_workers
from fastenv._common.episode import Episode
from fastenv._common.errors import WorkerError, add_note
from fastenv._common.limits import DEFAULT_MAX_RESTARTS, check_env_count
from fastenv._common.options import Options, StartMethod
from fastenv._evaluation.players import Player
from fastenv._evaluation.trajectory import Trajectory


class EpisodeScheduler:
    def __init__(
        self, player: Player, seeds: range, num_envs: int | None, start_method: StartMethod | None
    ) -> None:
        most = min(num_envs or len(seeds), len(seeds))
        workers = len(place_workers(most, cast("Options", player.options)))
        num_envs = most if num_envs else max(workers, 1)
        check_env_count(num_envs)
        player.options["workers"] = workers  # is_alone would be wrong if "auto" then gave fewer.
        self.player = player
        self._playing = list(seeds[:num_envs])  # By env.
        self._undealt = iter(seeds[num_envs:])
        self._losses: Counter[int] = Counter()
        # The pool announces an episode before it hands out the last row.
        ended: dict[int, Episode] = {}
        self._ended = ended
        self.pool = Pool(
            [partial(player.factory, is_alone=num_envs <= workers)] * num_envs,
            autoreset_mode="Disabled",
            start_method=start_method,
            on_episode_end=lambda episode: ended.update({episode.env_id: episode}),
            **player.options,
        )

    def play(self) -> Iterator[tuple[Episode, Trajectory | None]]:
        pool, player = self.pool, self.player
        running = pool.num_envs
        player.take_seat(pool)
        pool.start(self._playing)
        while running:
            try:
                batch = player.receive(pool, running)
            except Exception as error:
                seeds = ", ".join(f"{at}: {seed}" for at, seed in enumerate(self._playing))
                add_note(error, f"The envs' latest seeds were {{{seeds:.2000}}}.")
                raise
            is_over = batch.terminated | batch.truncated
            rows = np.flatnonzero(~is_over)
            if len(rows) < len(is_over):
                ended = [self._end(env_id) for env_id in batch.env_ids[is_over].tolist()]
                running -= len(ended) - self._deal([episode for episode, _ in ended])
                # Before the policy's turn, which may raise, and should see what the loop changes.
                yield from (each for each in ended if each[0].failure is None)
            if len(rows):
                player.answer(pool, batch, rows, self._playing)

    def _end(self, env_id: int) -> tuple[Episode, Trajectory | None]:
        episode = self._ended.pop(env_id)
        episode.seed = self._playing[env_id]
        if episode.failure is None:
            self.player.complete(episode)
        return episode, self.player.trajectories.pop(env_id, None)

    def _deal(self, ended: list[Episode]) -> int:
        """Starts another episode in each of these episodes' envs, and returns how many it did."""
        env_ids = []
        for episode in ended:
            seed = next(self._undealt, None) if episode.failure is None else self._again(episode)
            if seed is not None:
                self._playing[episode.env_id] = seed
                env_ids.append(episode.env_id)
        if env_ids:
            self.pool.reset(env_ids, [self._playing[env_id] for env_id in env_ids])
        return len(env_ids)

    def _again(self, lost: Episode) -> int:
        """The pool forgives an env that lasts a while, so it would replay a late crash for ever."""
        seed = self._playing[lost.env_id]
        self._losses[seed] += 1
        if self._losses[seed] > self.player.options.get("max_restarts", DEFAULT_MAX_RESTARTS):
            raise WorkerError(
                f"the episode with seed {seed} was lost {self._losses[seed]} times, so playing it "
                "again does not help; mend the cause, or raise max_restarts. The last failure was "
                f"{lost.failure}",
                env_ids=[lost.env_id],
            )
        return seed

"""The episodes of a server's envs, as the learner has been given them."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator, Sequence

from fastenv._common.episode import FAILURE_KEY, Episode
from fastenv._common.hooks import listed_hooks, run_hooks
from fastenv._common.interrupts import interrupts_deferred
from fastenv._common.options import Hook
from fastenv.remote._dial_in import infos
from fastenv.remote._dial_in.registry import RemoteEnv


class Accounts:
    def __init__(self, hooks: Hook | Sequence[Hook] | None) -> None:
        self._hooks = listed_hooks(hooks)
        self._announcer: int | None = None
        self.total_steps = 0
        self._total_episodes = 0
        self.unannounced: deque[Episode] = deque()

    def count(self, env_ids: list[int], remotes: list[RemoteEnv]) -> None:
        """Counts each env's row once, and keeps the episodes that are due to the hooks."""
        ended = []
        for env_id, remote in zip(env_ids, remotes, strict=True):
            if remote.is_counted:
                continue
            assert remote.source is not None
            results, row = remote.source
            remote.is_counted = True
            if not remote.is_in_episode:
                remote.is_in_episode = True
                remote.reward, remote.length, remote.began_at = 0.0, 0, results.made_at
                continue
            remote.reward += results.rewards[row]
            remote.length += 1
            self.total_steps += 1
            if results.terminated[row] or results.truncated[row]:
                remote.is_in_episode = False
                ended.append((env_id, remote))
        if self._hooks:
            self.unannounced += [self._episode(*each) for each in ended]

    def _episode(self, env_id: int, remote: RemoteEnv) -> Episode:
        assert remote.source is not None
        results, row = remote.source
        info = infos.row_of(results.entries, row)
        self._total_episodes += 1
        return Episode(
            env_id,
            self._total_episodes,
            remote.reward,
            remote.length,
            results.terminated[row],
            results.truncated[row],
            results.made_at - remote.began_at,
            self.total_steps,
            info,
            failure=str(info[FAILURE_KEY]) if FAILURE_KEY in info else None,
            game_id=env_id,
        )

    @property
    def is_in_hook(self) -> bool:
        return self._announcer == threading.get_ident()

    def announce(self) -> None:
        """A first Ctrl-C waits until every hook has had every episode."""
        try:
            self._announcer = threading.get_ident()
            with interrupts_deferred():
                run_hooks(self._hooks, self._take_unannounced())
        finally:
            self._announcer = None

    def _take_unannounced(self) -> Iterator[Episode]:
        while self.unannounced:
            episode = self.unannounced[0]
            del self.unannounced[0]  # Ctrl-C could fall just after a call of popleft().
            yield episode

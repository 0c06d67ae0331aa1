"""Some rows of one client, between a pool's batch, a message and the learner's batch."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastenv._common.batch import Batch
from fastenv._common.episode import FAILURE_KEY
from fastenv.remote._dial_in import infos, messages
from fastenv.remote._dial_in.messages import Refusal
from fastenv.remote._dial_in.spaces import Leaves
from fastenv.remote._dial_in.values import Array


@dataclass(slots=True)
class ClientRows:
    """``envs`` are the client's own numbers. Nothing here is changed once it is made."""

    envs: list[int]
    observations: list[Array]
    rewards: list[float]
    terminated: list[bool]
    truncated: list[bool]
    entries: infos.Entries
    made_at: float = field(default_factory=time.monotonic)

    @classmethod
    def of_one(
        cls,
        observation: list[Array],
        info: dict[Any, Any],
        reward: float = 0.0,
        terminated: bool = False,
        truncated: bool = False,
    ) -> ClientRows:
        return cls([0], observation, [reward], [terminated], [truncated], infos.from_row(info))

    @classmethod
    def of_batch(cls, batch: Batch, leaves: Leaves) -> ClientRows:
        count = len(batch.env_ids)
        if batch.rewards.ndim != 1:
            raise ValueError(
                f"the env's rewards have shape {batch.rewards.shape[1:]}, and a server takes one "
                "number a step; combine them in a wrapper, and put the parts in the info"
            )
        return cls(
            batch.env_ids.tolist(),
            leaves.split(batch.obs, count),
            batch.rewards.tolist(),
            batch.terminated.tolist(),
            batch.truncated.tolist(),
            infos.from_batch(batch.infos, count),
        )

    @classmethod
    def read(cls, message: Any, leaves: Leaves) -> ClientRows:
        count = len(message.envs)
        if not count:
            raise Refusal("the results name no env")
        for name in ("rewards", "terminated", "truncated"):
            if (found := len(getattr(message, name))) != count:
                raise Refusal(f"the results name {count} envs, but have {found} of {name}")
        return cls(
            list(message.envs),
            leaves.read(message.observations, count),
            list(message.rewards),
            list(message.terminated),
            list(message.truncated),
            infos.read(message.infos, count),
        )

    def written(self, leaves: Leaves, max_bytes: int) -> Iterator[bytes]:
        """As many messages as it takes to keep each within ``max_bytes``."""
        count = len(self.envs)
        if count == 1 or sum(column.nbytes for column in self.observations) <= max_bytes:
            data = self._written(leaves)
            if len(data) <= max_bytes:
                yield data
                return
            if count == 1:
                raise ValueError(
                    f"one env's observation and info take {len(data):,} bytes, and the server's "
                    f"limit is {max_bytes:,}; raise its max_message_bytes=, or shrink them"
                )
        for half in (slice(0, count // 2), slice(count // 2, count)):
            yield from self._sliced(half).written(leaves, max_bytes)

    def _written(self, leaves: Leaves) -> bytes:
        message = messages.FromClient()
        results = message.results
        results.envs.extend(self.envs)
        leaves.write(results.observations, self.observations)
        results.rewards.extend(self.rewards)
        results.terminated.extend(self.terminated)
        results.truncated.extend(self.truncated)
        infos.write(results.infos, self.entries)
        return message.SerializeToString()  # type: ignore[no-any-return]

    def _sliced(self, rows: slice) -> ClientRows:
        return ClientRows(
            self.envs[rows],
            [column[rows] for column in self.observations],
            self.rewards[rows],
            self.terminated[rows],
            self.truncated[rows],
            self.entries_of(range(len(self.envs))[rows], 0),
        )

    def entries_of(self, rows: Sequence[int], first_place: int) -> infos.Entries:
        places = np.full(len(self.envs), -1)
        places[rows] = np.arange(first_place, first_place + len(rows))
        return infos.moved(self.entries, places)

    def cut_short(self, row: int, cause: str) -> ClientRows:
        """The row that ends a lost episode, as a restart does."""
        observation = [column[row : row + 1] for column in self.observations]
        return ClientRows.of_one(observation, {FAILURE_KEY: cause}, truncated=True)


def gather(env_ids: list[int], sources: list[tuple[ClientRows, int]], leaves: Leaves) -> Batch:
    """A batch of new arrays, with a row from each source."""
    runs: list[tuple[ClientRows, list[int]]] = []
    for results, row in sources:
        if runs and runs[-1][0] is results:
            runs[-1][1].append(row)
        else:
            runs.append((results, [row]))
    columns = []
    for index in range(len(leaves.parts)):
        pieces = [results.observations[index].take(rows, 0) for results, rows in runs]
        column = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        # If the client is lost, its last observation is handed out again.
        columns.append(copy.deepcopy(column) if column.dtype == object else column)
    parts, count = [], 0
    for results, rows in runs:
        if results.entries:
            parts.append(results.entries_of(rows, count))
        count += len(rows)
    return Batch(
        np.array(env_ids, np.int64),
        leaves.join(columns),
        np.array([results.rewards[row] for results, row in sources], np.float64),
        np.array([results.terminated[row] for results, row in sources], np.bool_),
        np.array([results.truncated[row] for results, row in sources], np.bool_),
        infos.to_batch(parts, count),
    )

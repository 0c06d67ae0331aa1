"""The client's side of simulator.proto: each env calls under an id of its own."""

from __future__ import annotations

import json
import queue
from functools import partial
from typing import Any

import numpy as np

from fastenv._common.batch import Batch
from fastenv.remote._dial_in import infos, messages
from fastenv.remote._dial_in.client_rows import ClientRows
from fastenv.remote._dial_in.dialer import Dialer, LinkLost
from fastenv.remote._dial_in.local_envs import LocalEnvs
from fastenv.remote._dial_in.parl_format import (
    FIRST,
    LAST_OBS,
    TIMEOUT,
    Flat,
    info_as_json,
    read_json,
)

# A plain gRPC server hangs up on a client that pings it more often than every five minutes.
_LEAST_PING_TIMEOUT = 3 * 310.0


class ParlClient:
    """Its envs must use same-step autoreset."""

    def __init__(self, envs: LocalEnvs, dialer: Dialer, first_id: int) -> None:
        self._envs = envs
        self._dialer = dialer
        self._first_id = first_id
        self._observations = Flat(envs.observations)
        self._actions = Flat(envs.actions)
        self._running = set(range(envs.count))

    def play(self) -> None:
        """One connection. It returns when every env is shut down, and raises LinkLost otherwise."""
        inbox: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        calls = {}  # gRPC cancels a call that nothing refers to.
        new = set(self._running)
        self._envs.begin(sorted(new))
        with self._dialer.open(max(self._dialer.link_timeout, _LEAST_PING_TIMEOUT)) as channel:
            send: Any = channel.unary_unary(messages.PARL_SEND)
            for event in self._envs.events(inbox):
                if not isinstance(event, Batch):
                    self._apply_reply(*event)
                    if not self._running:
                        return
                    continue
                results = ClientRows.of_batch(event, self._envs.observations)
                for row, env in enumerate(results.envs):
                    request = self._request(results, row, env in new)
                    new.discard(env)
                    calls[env] = send.future(request, metadata=self._dialer.metadata)
                    calls[env].add_done_callback(partial(self._post, inbox, env))

    def _request(self, results: ClientRows, row: int, is_first: bool) -> bytes:
        is_done = results.terminated[row] or results.truncated[row]
        own = infos.row_of(results.entries, row)
        info = info_as_json(own.get("final_info", {}) if is_done else own)
        if is_first:
            info[FIRST] = True
        if is_done:
            last = [leaf.find(own["final_obs"]) for leaf in self._envs.observations.layout.leaves]
            info[LAST_OBS] = self._observations.flatten(last)
            info[TIMEOUT] = not results.terminated[row]
        request = messages.ParlRequest(
            observation=self._observations.flatten([each[row] for each in results.observations]),
            reward=results.rewards[row],
            done=is_done,
            info=json.dumps(info),
            id=self._first_id + results.envs[row],
        )
        return request.SerializeToString()  # type: ignore[no-any-return]

    def _apply_reply(self, env: int, call: Any) -> None:
        if call.exception() is not None:
            raise LinkLost(call.code(), call.details())
        self._dialer.succeeded()
        reply = messages.parse(messages.ParlReply, call.result())
        extra = read_json(reply.extra, "the server's extra")
        if extra.get("reset"):
            self._envs.reset([env])
        elif extra.get("shutdown"):
            self._running.remove(env)
        else:
            columns = self._actions.columns(np.array(reply.action), "the server's action")
            self._envs.step([env], self._envs.actions.join(columns))

    def _post(self, inbox: queue.SimpleQueue[tuple[int, Any]], env: int, call: Any) -> None:
        self._envs.post(inbox, (env, call))

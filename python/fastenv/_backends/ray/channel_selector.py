"""Waiting on many channels at once."""

from __future__ import annotations

import selectors
from typing import Generic, TypeVar

import fastenv._core as _core

Owner = TypeVar("Owner")


class ChannelSelector(Generic[Owner]):
    """A channel signals once, and again only after its hub's ``collect`` or an explicit wake-up.

    One thread may wait while another adds and removes.
    """

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._descriptors: dict[_core.Channel, int] = {}

    def add(self, channel: _core.Channel, owner: Owner) -> None:
        self._descriptors[channel] = descriptor = channel.begin_sleep()
        self._selector.register(descriptor, selectors.EVENT_READ, (channel, owner))

    def remove(self, channel: _core.Channel) -> None:
        if (descriptor := self._descriptors.pop(channel, None)) is not None:
            self._selector.unregister(descriptor)

    def wait(self, timeout: float | None) -> list[tuple[Owner, bool]]:
        """The owners of the channels that have signalled, and whether the peer is still there."""
        signalled = [key.data for key, _ in self._selector.select(timeout)]
        return [(owner, channel.end_sleep(True)) for channel, owner in signalled]

    def close(self) -> None:
        self._selector.close()
        self._descriptors.clear()

"""The file in which a worker tells its supervisor how its close is going, or why it died."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from dataclasses import asdict, dataclass, field

_STATUS_BYTES = 4096  # The rest is for a stack trace.
_MAX_STACK_BYTES = 32_000
MAX_SIGNALLED = 300


@dataclass
class Status:
    closing: str = ""  # What it is waiting for, once it has begun to close.
    # When its envs had been built and first reset, and the last process id that was given by then.
    ready_at: float = 0.0
    ready_pid: int = 0
    signalled: list[int] = field(default_factory=list)  # By its envs, as they closed.

    def mark_ready(self) -> None:
        thread = threading.Thread()  # It takes the next id, as a process would.
        thread.start()
        thread.join()
        self.ready_at, self.ready_pid = time.time(), thread.native_id or 0


class Report:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        os.lseek(descriptor, _STATUS_BYTES, os.SEEK_SET)

    def write_status(self, status: Status) -> None:
        os.pwrite(self.descriptor, json.dumps(asdict(status)).encode().ljust(_STATUS_BYTES), 0)

    def read_status(self) -> Status:
        for _ in range(3):  # One that is being written may be read half old and half new.
            with contextlib.suppress(ValueError):  # Or none has been written.
                return Status(**json.loads(os.pread(self.descriptor, _STATUS_BYTES, 0)))
        return Status()

    def write_stack(self, text: str) -> None:
        os.write(self.descriptor, text.encode(errors="replace"))

    def read_stack(self) -> str:
        return os.pread(self.descriptor, _MAX_STACK_BYTES, _STATUS_BYTES).decode(errors="replace")

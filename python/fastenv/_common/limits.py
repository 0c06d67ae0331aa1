"""Sizes past which a batch is refused, before it can exhaust the machine."""

from __future__ import annotations

import os

from fastenv._common.cgroups import memory_quota

MAX_ENVS = 2**20
MAX_SPACE_DEPTH = 32
MAX_BATCH_BYTES = 2**35
# How long a close waits for an env that is still in a step.
CLOSE_SECONDS = 3.0
DEFAULT_MAX_RESTARTS = 5
# Starting Python and importing are not an env's doing, so they get at least this long.
START_SECONDS = 60.0

# A batch is in shared memory, in the array being returned, and in the one the user still holds.
_COPIES_OF_A_BATCH = 3


def check_env_count(count: int) -> None:
    if count > MAX_ENVS:
        raise ValueError(
            f"{count} envs exceed the limit of {MAX_ENVS} a batch; use several batches"
        )


def max_batch_bytes() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(MAX_BATCH_BYTES, min(memory, memory_quota() or memory) // _COPIES_OF_A_BATCH)


def check_batch_bytes(row_bytes: int, rows: int) -> None:
    limit = max_batch_bytes()
    if row_bytes * rows > limit:
        raise ValueError(
            f"{rows} observations of {row_bytes:,} bytes exceed the limit of {limit:,} bytes a "
            "batch (32 GiB, or a third of the memory of this machine or cgroup); use fewer envs, "
            "or shrink the observation with transform_obs="
        )

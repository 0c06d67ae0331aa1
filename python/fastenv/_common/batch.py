"""What a pool's ``recv`` returns."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Batch(NamedTuple):
    """Some envs' results, in the forms that ``VectorEnv.step`` gives. All are yours to keep.

    A row that follows a reset has reward 0 and no flags.

    Attributes:
        env_ids: Which env each row comes from. Give them back to ``send`` with the actions.
    """

    env_ids: NDArray[np.int64]
    obs: Any
    rewards: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    infos: dict[str, Any]

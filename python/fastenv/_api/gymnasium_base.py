"""What the classes with Gymnasium's API share: their calls and seeds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from fastenv._api.base import BatchBase, Indices
from fastenv._backends.base import Call
from fastenv._backends.rows import Rows
from fastenv._common.seeds import seeds_for

Infos = dict[str, Any]
Seed = int | np.integer[Any] | Sequence[int | None] | NDArray[np.integer[Any]] | None


class GymnasiumBase(BatchBase):
    autoreset_mode: AutoresetMode

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of every env, or reads an attribute that is not callable.

        Arguments and results are copied. If an env raises, so does this, and the batch goes on.
        A method whose name begins with ``set_`` is also called on the envs' spares, and on any env
        that is rebuilt later.
        """
        return self.call_on(None, name, *args, **kwargs)

    def call_on(self, indices: Indices, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """As ``call``, for the chosen envs, in the order given."""
        return tuple(self._ask(self._call(indices, name, args, kwargs)))

    def _call(self, indices: Indices, name: str, args: tuple[Any, ...], kwargs: Infos) -> Call:
        if name in ("reset", "step", "close"):
            raise ValueError(
                f"call({name!r}) would bypass the batch's ledger; use {name}() directly"
            )
        return Call("get_or_invoke", self._chosen(indices), (name, args, kwargs), name)

    def get_attr(self, name: str, indices: Indices = None) -> tuple[Any, ...]:
        """As in Gymnasium, a method is called."""
        return self.call_on(indices, name)

    def set_attr(self, name: str, values: Any, indices: Indices = None) -> None:
        """Sets the attribute on the wrapper or env that has it. A list or tuple gives one each.

        Spares, and envs that are rebuilt later, get the value too.
        """
        env_ids = self._chosen(indices)
        arguments: Any = (name, values)
        if isinstance(values, (list, tuple)):
            if len(values) != len(env_ids):
                raise ValueError(
                    f"set_attr got {len(values)} values for {len(env_ids)} envs; give one for "
                    "each, and repeat a list that all envs should get"
                )
            arguments = [(name, value) for value in values]
        self._ask(Call("set_inner", env_ids, arguments, "set_attr"))

    def render(self, indices: Indices = None) -> tuple[Any, ...]:
        """What ``render()`` of each chosen env returns."""
        return self.call_on(indices, "render")


def checked_autoreset_mode(mode: str | AutoresetMode) -> AutoresetMode:
    try:
        return AutoresetMode(mode)
    except ValueError:
        choices = [each.value for each in AutoresetMode]
        raise ValueError(f"autoreset_mode={mode!r} is not valid: give one of {choices}") from None


def seeds_by_env(seed: Any, chosen: Sequence[int], rows: Rows) -> dict[int, int | None]:
    """For the envs that own the chosen rows. Of a seed for each row, a game takes its first's."""
    env_ids = rows.whole_owners(chosen, "a reset")
    if rows.has_games and np.ndim(seed) == 1 and len(seed) == len(chosen):
        by_row = dict(zip(chosen, seed, strict=True))
        seed = [by_row[rows.firsts[env_id]] for env_id in env_ids]
    return dict(zip(env_ids, seeds_for(seed, env_ids), strict=True))

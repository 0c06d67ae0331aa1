"""Replacing a method of one model, in a way that ``model.save`` leaves out of its file."""

from __future__ import annotations

from typing import Any

_EXCLUDED = "_excluded_save_params"


class _Excluded:
    """Takes the place of the model's list of what not to save, and adds the replaced methods."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.names: set[str] = set()

    def __call__(self) -> list[str]:
        return [*getattr(type(self._model), _EXCLUDED)(self._model), _EXCLUDED, *self.names]


def add(model: Any, name: str, method: Any) -> None:
    vars(model).setdefault(_EXCLUDED, _Excluded(model)).names.add(name)
    vars(model)[name] = method


def remove(model: Any, name: str) -> None:
    names = vars(model)[_EXCLUDED].names
    names.remove(name)
    del vars(model)[name]
    if not names:
        del vars(model)[_EXCLUDED]

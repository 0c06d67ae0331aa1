"""Whether a batch's workers are forks of the main process."""

from __future__ import annotations

import pickle
from collections.abc import Sequence

from fastenv._backends.process.forking import CUDA, live_runtime
from fastenv._backends.process.inheritance import Inheritance
from fastenv._common.errors import add_note
from fastenv._isolation import inspect_factory, inspection_key
from fastenv._worker.building import Preloaded
from fastenv._worker.recipe import Recipe
from fastenv._worker.script_streams import ScriptSeeds


def prepare_start(
    recipes: Sequence[Recipe], seeds: ScriptSeeds, *, forks: bool | None
) -> tuple[Preloaded | Inheritance, list[bytes] | None]:
    """What the workers start from, and the pickled recipes of those that are not forks.

    If ``forks`` is None, they are forks unless this process runs something that a fork breaks.
    """
    inherited = Preloaded(seeds, recipes=recipes), None
    runtime = live_runtime() if forks is None else None
    if forks or (forks is None and runtime is None):
        return inherited
    if runtime == CUDA and _are_all_known(recipes):
        return inherited
    try:
        return Inheritance.of(recipes, seeds)
    except pickle.PicklingError as error:
        if runtime == CUDA:  # An env that does use it gets CUDA's own error about forks.
            return inherited
        if runtime is not None:
            add_note(
                error,
                f"The workers cannot be forks, as {runtime} has started in this process. "
                "Creating the batch before that would do too.",
            )
        raise


def _are_all_known(recipes: Sequence[Recipe]) -> bool:
    """Whether their code is seen to use only libraries that have no need of the GPU."""
    functions = [(each.factory, each.transform_obs, each.transform_reward) for each in recipes]
    distinct = {inspection_key(each): each for each in functions}.values()
    findings = (inspect_factory(each, may_import=False) for each in distinct)
    return all(each.is_complete and not each.reasons for each in findings)

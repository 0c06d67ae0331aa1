"""Running ``on_episode_end`` hooks."""

from __future__ import annotations

from collections.abc import Iterable

from fastenv._common.episode import Episode
from fastenv._common.errors import mark
from fastenv._common.options import Hook


def listed_hooks(hooks: Hook | Iterable[Hook] | None) -> list[Hook]:
    return [hooks] if callable(hooks) else list(hooks or ())


def run_hooks(hooks: list[Hook], ended: Iterable[Episode]) -> None:
    """Gives every episode to every hook, even after one has raised, and then raises.

    ``KeyboardInterrupt`` and ``SystemExit`` come before other errors. A second one of these is
    raised at once, so that hooks which hang can be left.
    """
    first_error: Exception | None = None
    interrupt: BaseException | None = None
    for episode in ended:
        for hook in hooks:
            try:
                hook(episode)
            except Exception as error:
                if first_error is None:
                    first_error = error
                    name = getattr(hook, "__qualname__", type(hook).__qualname__)
                    seed = "" if episode.seed is None else f", the episode with seed {episode.seed}"
                    mark(error, f"on_episode_end hook {name}, for env {episode.env_id}{seed}")
            except BaseException as error:
                if interrupt is not None:
                    raise
                interrupt = error
    if (raised := interrupt or first_error) is not None:
        raise raised

"""``run_episodes``, and the run that it returns."""

from __future__ import annotations

import inspect
import os
import secrets
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from fastenv._agents import as_model
from fastenv._common.episode import Episode
from fastenv._common.errors import mark
from fastenv._common.hooks import listed_hooks
from fastenv._common.options import Hook, Options, Rule, StartMethod, check_options, whole_number
from fastenv._common.seeds import check_seed
from fastenv._evaluation.agent_env import AgentConfig
from fastenv._evaluation.episode_scheduler import EpisodeScheduler
from fastenv._evaluation.players import AgentPlayer, Player, PolicyPlayer
from fastenv._evaluation.progress import progress_bar
from fastenv._evaluation.summary import Summary, summed_up
from fastenv._worker.recipe import Recipe

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from fastenv._evaluation.recording import Recorder

_REFUSED = {
    "autoreset_mode": "it resets each env itself, with the next episode's seed",
    "reset_schedule": "it gives episode k the seed `seed + k`; pass reset options in a wrapper",
    "spare_fns": "no env waits for another's reset; raise num_envs instead",
    "record_episodes": "it yields each Episode; to save a dataset, pass record=",
}
# With these, what is played is not what the env's spec would make.
_CHANGING_THE_ENV = ("transform_obs", "transform_reward", "observation_space", "max_episode_steps")
_FLAG = Rule(lambda value: isinstance(value, bool), "True or False")
_PATH = Rule(lambda value: isinstance(value, (str, os.PathLike)), "the path of a new folder")


class Run:
    """Yields each ``Episode`` as it ends. Nothing starts until the first is asked for.

    It closes when it ends or raises, when a loop over it is left, and when it is dropped.
    """

    def __init__(self, episodes: Generator[Episode, None, None]) -> None:
        self._episodes = episodes
        self._scores: dict[int, tuple[Any, int]] = {}
        self._is_in_loop = False

    def __next__(self) -> Episode:
        episode = next(self._episodes)
        assert episode.seed is not None
        self._scores[episode.seed] = episode.reward * 1, episode.length  # A vector is copied.
        return episode

    def __iter__(self) -> Iterator[Episode]:
        """Not the run itself, so that ``break`` drops it even if the run has a name."""
        self._is_in_loop = True
        try:
            while (episode := next(self, None)) is not None:
                yield episode
        finally:
            self._is_in_loop = False
            self.close()

    def summary(self) -> Summary:
        """Sums up the episodes yielded. Outside a loop over the run, first plays any still due."""
        if not self._is_in_loop:
            for _ in self:
                pass
        if not self._scores:
            raise ValueError("the run was stopped before any episode ended, so it has no summary")
        return summed_up(self._scores)

    def close(self) -> None:
        """Closes the envs. Episodes that are still being played are dropped."""
        self._episodes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def run_episodes(
    env_fn: Callable[[], Any],
    policy: Any = None,
    *,
    episodes: int = 100,
    seed: int | None = None,
    num_envs: int | None = None,
    agent_fn: Callable[..., Any] | None = None,
    deterministic: bool = True,
    record: str | os.PathLike[str] | None = None,
    record_if: Callable[[Episode], Any] | None = None,
    progress: bool = True,
    start_method: StartMethod | None = None,
    **options: Unpack[Options],
) -> Run:
    """Plays exactly ``episodes`` episodes, episode *k* with the seed ``seed + k``.

    Args:
        env_fn: Makes one env.
        policy: An SB3 model, or a function from a batch of observations to a batch of actions.
            It also gets ``seeds``, ``steps`` and ``infos``, if it has parameters of those names.
        seed: None draws one.
        num_envs: How many episodes are played at once; by default, one a worker.
        agent_fn: In place of ``policy``, makes an agent beside each env, from nothing or from the
            env. An agent is a function of one observation, an object with ``act``, or an SB3 model.
        deterministic: For an SB3 model's ``predict``.
        record: A new folder for a Minari dataset. Its name is the id, such as ``expert-v0``.
        record_if: Says from its ``Episode`` whether to record each one.
        progress: Whether a terminal shows a bar.
        start_method, options: As for ``Pool``.
    """
    for name, reason in _REFUSED.items():
        if options.pop(name, None) is not None:  # type: ignore[misc]
            raise ValueError(f"run_episodes takes no {name}=, because {reason}")
    checked = check_options(options, start_method)
    Rule(callable, 'a function such as `lambda: gymnasium.make("CartPole-v1")`').require(
        "env_fn", env_fn
    )
    whole_number(1).require("episodes", episodes)
    whole_number(1).check("num_envs", num_envs)
    _FLAG.require("deterministic", deterministic)
    _FLAG.require("progress", progress)
    if (first := check_seed(seed)) is None:
        first = secrets.randbits(30)
    hooks = listed_hooks(checked.pop("on_episode_end", None))
    for name, function in {
        "the policy": policy,
        "agent_fn": agent_fn,
        "record_if": record_if,
    }.items():
        if inspect.iscoroutinefunction(function):
            raise TypeError(
                f"{name} is `async def`, and run_episodes awaits only envs; "
                "give a plain function, or drive the envs through fastenv.aio.Pool"
            )
    player = _player(env_fn, policy, agent_fn, dict(checked), deterministic, record is not None)
    seeds = range(first, first + int(episodes))
    return Run(
        _episodes(
            partial(EpisodeScheduler, player, seeds, num_envs, start_method),
            partial(progress_bar, len(seeds), is_wanted=progress),
            hooks,
            _recorder(record, record_if),
            keeps_spec=checked.keys().isdisjoint(_CHANGING_THE_ENV),
        )
    )


def _player(
    env_fn: Callable[[], Any],
    policy: Any,
    agent_fn: Any,
    options: dict[str, Any],
    deterministic: bool,
    records: bool,
) -> Player:
    if (policy is None) == (agent_fn is None):
        raise TypeError(
            "run_episodes needs either a policy, which acts on batches in this process, or "
            "agent_fn=, which makes an agent beside each env; give one of the two"
        )
    if agent_fn is None:
        model = as_model(policy, deterministic=deterministic)
        if model is None:
            wanted = "an SB3 model, or a function of a batch of observations"
            Rule(callable, wanted).require("policy", policy)
        return PolicyPlayer(env_fn, model or policy, options, records=records)
    Rule(callable, "a function that makes an agent").require("agent_fn", agent_fn)
    limit = options.pop("max_episode_steps", None)
    config = AgentConfig(agent_fn, deterministic, limit, records, options.get("env_timeout"))
    recipe = Recipe(env_fn, *(options.pop(name, None) for name in Recipe._fields[1:]))
    return AgentPlayer(recipe, config, options)


def _recorder(record: Any, record_if: Any) -> Recorder | None:
    _PATH.check("record", record)
    Rule(callable, "a function of an Episode").check("record_if", record_if)
    if record is None:
        if record_if is not None:
            raise ValueError("record_if= chooses what record= saves; give record= a folder too")
        return None
    from fastenv._evaluation.recording import Recorder

    return Recorder(record, record_if)


def _episodes(
    start: Callable[[], EpisodeScheduler],
    bar: Callable[[], Any],
    hooks: list[Hook],
    recorder: Recorder | None,
    *,
    keeps_spec: bool,
) -> Generator[Episode, None, None]:
    scheduler = start()
    with scheduler.pool as pool, bar() as advance:
        if recorder is not None:
            spec = pool.call_on(0, "spec_as_json")[0] if keeps_spec else None
            recorder.create(scheduler.player.spaces(pool), spec)
        for number, (episode, trajectory) in enumerate(scheduler.play(), 1):
            episode.number = number
            if recorder is not None and trajectory is not None:
                recorder.add(episode, trajectory)
            advance()
            _announce(episode, hooks)
            yield episode


def _announce(episode: Episode, hooks: list[Hook]) -> None:
    errors = []
    for hook in hooks:
        try:
            hook(episode)
        except Exception as error:
            mark(error, f"an on_episode_end hook, for the episode with seed {episode.seed}")
            errors.append(error)
    if errors:
        raise errors[0]

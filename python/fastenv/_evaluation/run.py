"""``run_episodes``, and the run that it returns."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fastenv._agents import as_model
from fastenv._common.episode import Episode
from fastenv._common.errors import marking
from fastenv._common.hooks import listed_hooks, run_hooks
from fastenv._common.options import (
    FLAG,
    Options,
    Rule,
    StartMethod,
    check_options,
    whole_number,
)
from fastenv._evaluation.agent_runner import AgentConfig
from fastenv._evaluation.episode_runner import EpisodeConfig
from fastenv._evaluation.episode_scheduler import EpisodeScheduler
from fastenv._evaluation.players import AgentPlayer, Player, PolicyPlayer
from fastenv._evaluation.progress import progress_bar
from fastenv._evaluation.report import InvalidResultsError
from fastenv._evaluation.success import Success
from fastenv._evaluation.summary import Score, Summary, summarize
from fastenv._evaluation.tasks import EpisodeQueue, checked_seeds, checked_tasks, describe_episode
from fastenv._evaluation.video import VideoFolder

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

ResetOptions = Mapping[str, Any] | None

_REFUSED = {
    "autoreset_mode": "it resets each env itself, with the next episode's seed",
    "reset_schedule": "episodes are not tied to envs; pass a list as seed=, or reset_options=",
    "spare_fns": "no env waits for another's reset; raise num_envs instead",
    "record_episodes": "it yields each Episode; to save a dataset, pass record=",
}
_APPLIED_TO_EACH_STEP = (
    "max_episode_steps",
    "transform_obs",
    "transform_reward",
    "observation_space",
)
_FOLDER = Rule(lambda value: isinstance(value, (str, os.PathLike)), "the path of a folder")
_SUCCESS = Rule(
    lambda value: isinstance(value, str) or callable(value),
    'an info key such as "is_success", or a function of a step\'s info',
)


class Run:
    """Yields each ``Episode`` as it ends. Nothing starts until the first is asked for.

    It closes when it ends or raises, when a loop over it is left, and when it is dropped.
    """

    def __init__(
        self, episodes: Generator[Episode, None, None], task_names: Iterable[str | None]
    ) -> None:
        self._episodes = episodes
        self._scores: dict[str | None, list[Score]] = {name: [] for name in task_names}
        self._is_in_loop = False
        self._why_invalid: str | None = None

    def __next__(self) -> Episode:
        try:
            episode = next(self._episodes)
        except InvalidResultsError as error:
            self._why_invalid = str(error)
            raise
        assert episode.seed is not None
        reward = episode.reward * 1  # A vector is copied.
        score = Score(episode.seed, reward, episode.length, episode.success)
        self._scores[episode.task].append(score)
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
        if self._why_invalid is not None:
            raise InvalidResultsError(self._why_invalid)
        if not any(self._scores.values()):
            raise ValueError("the run was stopped before any episode ended, so it has no summary")
        return summarize(self._scores)

    def close(self) -> None:
        """Closes the envs. Episodes that are still being played are dropped."""
        self._episodes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def run_episodes(
    env_fn: Callable[..., Any] | Mapping[str, Callable[..., Any]],
    policy: Any = None,
    *,
    episodes: int | None = None,
    seed: int | Iterable[int] | None = None,
    reset_options: ResetOptions | Sequence[ResetOptions] | Callable[..., ResetOptions] = None,
    num_envs: int | None = None,
    agent_fn: Callable[..., Any] | None = None,
    deterministic: bool = True,
    chunks: bool = False,
    success: Success | None = None,
    record: str | os.PathLike[str] | None = None,
    record_if: Callable[[Episode], Any] | None = None,
    videos: str | os.PathLike[str] | None = None,
    video_if: Callable[[Episode], Any] | None = None,
    progress: bool = True,
    start_method: StartMethod | None = None,
    **options: Unpack[Options],
) -> Run:
    """Plays exactly ``episodes`` episodes of each task, episode *k* with the seed ``seed + k``.

    A policy gets the envs that are ready, after waiting for the others as long as its last call
    took. If most take longer, half of the envs step while it runs on the other half.

    An agent gets uncast observations, and ``info`` if it has that parameter. Its ``reset`` follows
    each of the env's, with ``seed`` if it takes one. It may read or copy the env, but not change
    it. Its errors count as the env's. Its time does not count towards ``env_timeout``, and holds
    up its worker's other envs, async ones too.

    Only ``num_envs`` envs exist at once. Each plays out its task and then takes another, in a new
    process unless ``workers`` is below ``num_envs``. The first task is built once more for its
    spaces. To find copies that replay one another, one env may get extra resets or be rebuilt.

    Within a chunk, an env or wrapper that has the attribute ``needs_observation`` finds it False
    when nobody will read the observation, and may return None for it. It stays True with
    ``record``, and beneath a wrapper with its own ``step``, other than those of ``gym.make``,
    ``RecordEpisodeStatistics``, and action and reward wrappers.

    A dataset has seeds, tasks, success, observations (images uncompressed), actions, rewards and
    flags, after transforms, in the order in which episodes ended. It has no infos or reset options,
    and has the env's spec only if that is plain data and there is one task, no transform and no
    ``max_episode_steps``. Episodes are linked files in ``data/episodes`` until the run closes and
    joins them, if the disk has room for a second copy.

    Args:
        env_fn: Makes one env, or is a dict of such factories by task name. A factory with a
            ``seed`` parameter, whose default is None or missing, is called for each episode.
        policy: An SB3 model, or a function from a batch of observations to a batch of actions. It
            also gets ``seeds``, ``steps``, ``tasks`` and ``infos``, if it has such parameters.
        episodes: By default 100, or the length of a list given as ``seed`` or ``reset_options``.
        seed: The first seed, or a list with each episode's. None draws one.
        reset_options: For each ``reset``: a dict, a list with one for each episode, or a function
            of the task's name and the episode's index.
        num_envs: How many episodes are played at once; by default, one per worker.
        agent_fn: In place of ``policy``, makes an agent beside each env, from the env if it needs
            an argument or names ``env``, and from ``task`` if it names that. An agent is a function
            of one observation, an object with ``act``, or an SB3 model.
        deterministic: For an SB3 model's ``predict``.
        chunks: Whether the policy returns K actions for each observation, as ``(n, K, ...)``.
        success: An info key, or a function of a step's info. True at any step is a success. The
            function also gets ``reward`` and ``terminated``, if it has such parameters.
        record: A new folder for a Minari dataset. Its name is the id, such as ``expert-v0``.
        record_if: Says from its ``Episode`` whether to record each one.
        videos: A folder for one MP4 file per episode. The env must render RGB arrays.
        video_if: Says from its ``Episode`` whether to keep each one's video.
        progress: Whether a terminal shows a bar.
        start_method, options: As for ``Pool``.
    """
    for name, reason in _REFUSED.items():
        if options.pop(name, None) is not None:  # type: ignore[misc]
            raise ValueError(f"run_episodes takes no {name}=, because {reason}")
    pool_options: dict[str, Any] = dict(check_options(options, start_method))
    pool_options["start_method"] = start_method
    hooks = listed_hooks(pool_options.pop("on_episode_end", None))
    per_step = {name: pool_options.pop(name, None) for name in _APPLIED_TO_EACH_STEP}
    tasks = checked_tasks(env_fn)
    queue = EpisodeQueue(tasks, checked_seeds(seed, episodes, reset_options), reset_options)
    whole_number(1).check("num_envs", num_envs)
    FLAG.require("deterministic", deterministic)
    FLAG.require("chunks", chunks)
    FLAG.require("progress", progress)
    _SUCCESS.check("success", success)
    _check_output("record", record, "record_if", record_if)
    _check_output("videos", videos, "video_if", video_if)
    _refuse_async(
        {"the policy": policy, "agent_fn": agent_fn, "reset_options": reset_options}
        | {"success": success, "record_if": record_if, "video_if": video_if}
    )
    fuse = pool_options.get("fuse", True)
    config = EpisodeConfig(
        tasks, chunks, success, record is not None, videos is not None, fuse, **per_step
    )
    player = _player(config, policy, agent_fn, deterministic, pool_options.get("env_timeout"))
    recorder = None
    if record is not None:
        from fastenv._evaluation.recording import Recorder

        recorder = Recorder(record)
    folder = None if videos is None else VideoFolder(videos, queue)

    def play() -> Generator[Episode, None, None]:
        scheduler = EpisodeScheduler(queue, player, success, num_envs, pool_options)
        bar = progress_bar(queue.total, is_wanted=progress)
        with scheduler.pool, bar as advance, contextlib.ExitStack() as outputs:
            if folder is not None:
                folder.create()
            if recorder is not None:
                outputs.callback(recorder.close)
                # With any of these, what is played is not what the env's spec would make.
                keeps_spec = all(value is None for value in per_step.values())
                recorder.create(scheduler.spaces(), scheduler.env_spec() if keeps_spec else None)
            for number, (episode, trajectory, video) in enumerate(scheduler.play(), 1):
                episode.number = number
                if recorder and trajectory and _is_kept(episode, "record_if", record_if):
                    recorder.add(episode, trajectory)
                if folder and video and _is_kept(episode, "video_if", video_if):
                    folder.add(episode, video)
                advance()
                run_hooks(hooks, [episode])
                yield episode

    return Run(play(), [task.name for task in tasks])


def _is_kept(episode: Episode, name: str, keep: Callable[[Episode], Any] | None) -> bool:
    with marking(f"{name}, for {describe_episode(episode.task, episode.seed)}"):
        return keep is None or bool(keep(episode))


def _check_output(name: str, folder: Any, filter_name: str, keep: Any) -> None:
    _FOLDER.check(name, folder)
    Rule(callable, "a function of an Episode").check(filter_name, keep)
    if folder is None and keep is not None:
        raise ValueError(f"{filter_name}= chooses what {name}= saves; give {name}= a folder too")


def _refuse_async(functions: dict[str, Any]) -> None:
    for name, function in functions.items():
        if inspect.iscoroutinefunction(function):
            raise TypeError(
                f"{name} is `async def`, and run_episodes awaits only envs; "
                "give a plain function, or drive the envs through fastenv.aio.Pool"
            )


def _player(
    config: EpisodeConfig, policy: Any, agent_fn: Any, deterministic: bool, env_timeout: Any
) -> Player:
    if (policy is None) == (agent_fn is None):
        raise TypeError(
            "run_episodes needs either a policy, which acts on batches in this process, or "
            "agent_fn=, which makes an agent beside each env; give one of the two"
        )
    if agent_fn is not None:
        Rule(callable, "a function that makes an agent").require("agent_fn", agent_fn)
        return AgentPlayer(config, AgentConfig(agent_fn, deterministic, env_timeout))
    model = as_model(policy, deterministic=deterministic)
    if model is None:
        wanted = "an SB3 model, or a function of a batch of observations"
        Rule(callable, wanted).require("policy", policy)
    return PolicyPlayer(config, model or policy)

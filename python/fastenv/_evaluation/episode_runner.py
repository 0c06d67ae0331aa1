"""What a row of an evaluation's pool has: it holds the user's env, and keeps episodes' totals."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from fastenv._adapters import conventions
from fastenv._adapters.adapt import as_gymnasium_env, innermost
from fastenv._adapters.asyncio import resolved, then
from fastenv._adapters.pettingzoo import padding
from fastenv._adapters.pettingzoo.protocol import game_name, has_several_rows, mask_in, tell_index
from fastenv._common.errors import SpaceMismatchError
from fastenv._common.global_streams import GlobalStreams
from fastenv._common.seeds import derived_seed
from fastenv._evaluation import repeats
from fastenv._evaluation.chunks import SKIP_ATTRIBUTE, layer_that_can_skip
from fastenv._evaluation.report import REPORT_KEY, Fingerprint, Report, Trajectory
from fastenv._evaluation.success import Success, SuccessReader
from fastenv._evaluation.tasks import Start, Task
from fastenv._evaluation.video import VideoEncoder
from fastenv._fusion.plan import FusedEnv
from fastenv._spaces.checks import are_alike, differences
from fastenv._spaces.layout import Layout, Leaf, spell
from fastenv._worker.deadline import restart_deadline
from fastenv._worker.recipe import Transform, transformed_space

Info = dict[str, Any]
Spaces = tuple[Space[Any], Space[Any]]

_MAX_TRIAL_STEPS = 1000
_USUAL_TYPES = bool, bool, dict  # Of the last three values of a step, which then need no reading.

# By the identity of the innermost env.
_holders: weakref.WeakValueDictionary[int, EpisodeRunner] = weakref.WeakValueDictionary()


class EpisodeConfig(NamedTuple):
    tasks: list[Task]
    chunks: bool
    success: Success | None
    records: bool
    makes_videos: bool
    fuse: bool
    # The pool's options of these names apply to each step of the user's env, so it gets none.
    max_episode_steps: int | None
    transform_obs: Transform | None
    transform_reward: Transform | None
    observation_space: Space[Any] | None


def build_now(make: Callable[[], EpisodeRunner], task: Task, start: Start) -> Any:
    """A pool's factory. It is async if the user's is, so that a worker overlaps its envs."""

    def hold(made: Any) -> EpisodeRunner:
        runner = make()
        runner.hold(made, start)
        return runner

    if task.takes_seed:  # With the streams that it gets for every later episode.
        return then(hold, GlobalStreams(start.seed).run(_call_factory, task, start.seed))
    return then(hold, task.env_fn())


def build_later(make: Callable[[], EpisodeRunner], spaces: Spaces) -> EpisodeRunner:
    """A pool's factory for a runner that builds each task's env in a reset, while others play."""
    runner = make()
    runner.set_spaces(spaces)
    return runner


def _call_factory(task: Task, seed: int) -> Any:
    return task.env_fn(seed=seed) if task.takes_seed else task.env_fn()


def agent_seed(seed: int) -> int:
    """For agents and action spaces, which the env's own seed would let guess what it draws."""
    return derived_seed(seed, 0, 0)


class EpisodeRunner:
    """A subclass says where actions come from. Results go in a ``Report``, never in the reward."""

    def __init__(self, config: EpisodeConfig) -> None:
        self.env: Any = None
        self._fused: Any = None  # What steps and resets it.
        self._config = config
        self._spaces: Spaces | None = None
        self._streams = GlobalStreams()
        self._success = None if config.success is None else SuccessReader(config.success)
        self._video: VideoEncoder | None = None

    # Building

    def set_spaces(self, spaces: Spaces) -> None:
        self._spaces = spaces
        if self._config.records:
            self._observation_leaves, self._action_leaves = (Layout(s).leaves for s in spaces)

    def played_spaces(self) -> Spaces:
        """Those of the observations that a policy sees, and of single actions."""
        assert self._spaces is not None
        return self._spaces

    def spec_as_json(self) -> str | None:
        with contextlib.suppress(TypeError, ValueError):  # Its keywords need not be plain data.
            if self.env.spec is not None:
                return str(self.env.spec.to_json())
        return None

    def hold(self, made: Any, start: Start) -> None:
        """Takes what a task's factory returned, and closes it if it is refused."""
        if has_several_rows(made):
            made.close()
            raise TypeError(
                f"{game_name(made)} has several seats to play, and run_episodes plays one; compare "
                "agents with fastenv.games.tournament, or fill all seats but one with "
                "fastenv.games.with_opponents"
            )
        env = as_gymnasium_env(made)
        if _holders.setdefault(id(innermost(env)), self) is not self:
            raise ValueError(
                "the factory returned the same object as another env's did; create a new env on "
                "each call, as in `lambda: gymnasium.make(...)`"
            )
        self.env, self._built_for, self._resets = env, start, 0
        try:
            self._check_spaces(self._config.tasks[start.task])
            self._skipping_layer = layer_that_can_skip(env)
            self._prepare(self._config.tasks[start.task])
        except BaseException:
            self.close()
            raise

    def _prepare(self, task: Task) -> None:
        """Called for each new env."""

    def _check_spaces(self, task: Task) -> None:
        config, space = self._config, self.env.observation_space
        if config.observation_space is not None:
            space = config.observation_space
        elif config.transform_obs is not None:
            space = transformed_space(space, config.transform_obs)
        own = space, self.env.action_space
        if self._spaces is None:
            self.set_spaces(own)
            return
        names = "observation_space", "action_space"
        for name, found, wanted in zip(names, own, self._spaces, strict=True):
            for path, part, other in differences(found, wanted):
                if name == "observation_space" and are_alike(part, other):
                    continue  # Only the bounds differ, as between Meta-World's tasks.
                first = "an earlier copy" if task is config.tasks[0] else config.tasks[0]
                raise SpaceMismatchError(
                    f"{spell(name, path)} of {task} is {part}, but that of {first} is {other}; "
                    "give every task the same spaces, with a wrapper if need be, or evaluate "
                    "those that differ in separate runs"
                )

    def _rebuild(self, start: Start) -> None:
        self.close()
        restart_deadline()
        task = self._config.tasks[start.task]
        # Another seed than the episode's, unless the factory is meant to depend on that.
        own_seed = start.seed if task.takes_seed else derived_seed(start.seed, 1, start.task)
        self._streams.seed(own_seed)
        self.hold(resolved(_call_factory(task, start.seed)), start)
        restart_deadline()

    def _can_play(self, start: Start) -> bool:
        if self.env is None or self._built_for.task != start.task:
            return False
        takes_seed = self._config.tasks[start.task].takes_seed
        return not takes_seed or (self._built_for.seed == start.seed and not self._resets)

    def close(self) -> None:
        self._discard_video()
        env, self.env, self._fused = self.env, None, None
        if env is not None:
            _holders.pop(id(innermost(env)), None)
            resolved(env.close())

    def _discard_video(self) -> None:
        video, self._video = self._video, None
        if video is not None:
            video.discard()

    # Playing

    def begin(self, seed: int, options: Any) -> tuple[Any, Info]:
        """``options`` is None, or has the other fields of a ``Start``."""
        start = Start(0, seed) if options is None else Start(seed=seed, **options)
        result: tuple[Any, Info] = self._streams.run(self._begin, start)
        return result

    def _begin(self, start: Start) -> tuple[Any, Info]:
        self._discard_video()
        if not self._can_play(start):
            self._rebuild(start)
        config, self._start = self._config, start
        self._report = Report(0.0, 0, Trajectory() if config.records else None)
        observation, self._info = self._reset_env(start.seed)
        self._start_checksum = repeats.checksum(observation)
        self._observe(observation)
        if config.makes_videos:
            # Streams of its own, so that a video changes no episode.
            self._video_streams = GlobalStreams(start.seed)
            self._video = self._video_streams.run(VideoEncoder, self.env)
        return self._observation, self._info

    def _reset_env(self, seed: int) -> tuple[Any, Info]:
        if self._fused is None:
            self._fused = FusedEnv(self.env, is_enabled=self._config.fuse).fastest
        self._resets += 1
        self._streams.seed(seed)
        self.env.action_space.seed(agent_seed(seed))
        tell_index(self.env, seed)  # A seat that rotates by env must rotate by episode here.
        result = resolved(self._fused.reset(seed=seed, options=copy.deepcopy(self._start.options)))
        return conventions.read_reset(result, self.env.observation_space)

    def _play_chunk(self, actions: Sequence[Any]) -> tuple[bool, bool]:
        """Stops at the end of the episode. Only the last observation is needed."""
        layer = None if self._config.records else self._skipping_layer
        for number, action in enumerate(actions, 1):
            is_needed = layer is None or number == len(actions)
            if layer is not None:
                setattr(layer, SKIP_ATTRIBUTE, is_needed)
            restart_deadline()
            ends = self._play_step(action, observes=is_needed)
            if any(ends):
                break
        if layer is not None:
            setattr(layer, SKIP_ATTRIBUTE, True)
        return ends

    def _play_step(self, action: Any, *, observes: bool = True) -> tuple[bool, bool]:
        """Steps the user's env once, and returns ``terminated`` and ``truncated``."""
        config, report = self._config, self._report
        if report.trajectory is not None:
            report.trajectory.actions.append([_copy(x.find(action)) for x in self._action_leaves])
        result = self._fused.step(action)
        if type(result) is not tuple or tuple(map(type, result[2:])) != _USUAL_TYPES:
            result = conventions.read_step(resolved(result))
        observation, reward, terminated, truncated, self._info = result
        report.reward = report.reward + (reward if type(reward) is float else _as_numbers(reward))
        report.length += 1
        if self._success is not None and not report.success:
            said = self._success.read(self._info, reward, terminated)
            report.success = report.success if said is None else said
        if config.transform_reward is not None:
            reward = config.transform_reward(reward)
        if report.trajectory is not None:
            report.trajectory.rewards.append(_as_numbers(reward))
        if observes:
            self._observe(observation)
        if self._video is not None:
            self._video_streams.run(self._video.add_frame)
        return terminated, truncated or report.length == config.max_episode_steps

    def _observe(self, observation: Any) -> None:
        self._raw_observation = observation
        if self._config.transform_obs is not None:
            observation = self._config.transform_obs(observation)
        self._observation = observation
        if (trajectory := self._report.trajectory) is not None:
            leaves = self._observation_leaves
            trajectory.observations.append([_recorded(leaf, observation) for leaf in leaves])

    def _with_report(self, info: Info, *, is_last: bool) -> Info:
        report = copy.copy(self._report)
        self._report.trajectory = report.trajectory and Trajectory()
        if is_last and self._video is not None:
            report.video, self._video = self._video.finish(), None
        if is_last and self._resets <= repeats.FINGERPRINTED_EPISODES:
            ending = report.reward, report.length, self._observation
            whole = repeats.checksum(ending, self._start_checksum)
            report.fingerprint = Fingerprint(self._resets - 1, self._start_checksum, whole)
        return {**info, REPORT_KEY: report}

    def _action_mask(self) -> Any:
        if self.env.has_wrapper_attr("action_masks"):
            mask = resolved(self.env.get_wrapper_attr("action_masks")())
        else:
            mask = mask_in(self._raw_observation, self._info)
        if mask is None:
            raise TypeError(
                "the model takes action masks, and the env has none; give it an action_masks() "
                'method, or put "action_mask" in its observation or its info'
            )
        space = self.env.action_space
        return padding.flat_mask(mask, space, space) if padding.has_choices(space) else mask

    # Testing for repeats

    def copies_repeat(self, *, with_steps: bool, varies: bool) -> bool:
        """See ``repeats.copies_repeat``. Call it between episodes."""
        start, steps = self._start, min(self._report.length, _MAX_TRIAL_STEPS)
        return bool(
            self._streams.run(
                repeats.copies_repeat,
                partial(self._trial, steps if with_steps else 0),
                lambda seed: self._rebuild(start._replace(seed=seed)),
                start.seed,
                None if with_steps else self._start_checksum,
                varies=varies,
            )
        )

    def _trial(self, steps: int, seed: int) -> int:
        """The checksum of a reset, and of some steps whose actions are the same every time."""
        restart_deadline()
        value = repeats.checksum(self._reset_env(seed)[0])
        self.env.action_space.seed(0)
        with contextlib.suppress(Exception):  # A random action may be illegal.
            for _ in range(steps):
                restart_deadline()
                step = resolved(self.env.step(self.env.action_space.sample()))
                observation, reward, terminated, truncated, _ = conventions.read_step(step)
                value = repeats.checksum((observation, reward), value)
                if terminated or truncated:
                    break
        return value


def _copy(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else copy.deepcopy(value)


def _recorded(leaf: Leaf, observation: Any) -> Any:
    if leaf.dtype is None:
        return _copy(leaf.find(observation))
    array, lost_value = leaf.cast(leaf.find(observation))
    if lost_value:
        raise TypeError(
            f"{leaf.name} cannot be recorded as its space's {leaf.dtype} without changing it; "
            "correct the env or the space"
        )
    return array


def _as_numbers(reward: Any) -> Any:
    """A float, or a new array of them."""
    if isinstance(reward, (float, int)) or not hasattr(reward, "__len__"):
        if hasattr(reward, "__float__"):
            return float(reward)
    elif (array := np.asarray(reward)).dtype.kind in "biuf":
        if array.size == 1:
            return float(array.item())
        if array.ndim == 1 and array.size:
            return array.astype(np.float64)
    raise TypeError(f"the reward is {reward!r:.80}; return a number, or a vector of them")

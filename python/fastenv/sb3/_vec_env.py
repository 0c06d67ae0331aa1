"""The batch as a Stable-Baselines3 ``VecEnv``."""

from __future__ import annotations

import functools
import inspect
import time
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, VectorizeMode
from numpy.typing import NDArray
from stable_baselines3.common.vec_env import base_vec_env

from fastenv._api import wrapped
from fastenv._api.base import Indices, LockStepBase
from fastenv._api.planning import Wrap, plan_batch
from fastenv._backends.base import Call
from fastenv._common.options import Options, StartMethod, check_options
from fastenv._common.seeds import DrawnSeed, check_seed
from fastenv._core import Autoreset
from fastenv._engine import blocks
from fastenv._engine.engine import BLOCKING, RESET, SPLIT, STEP
from fastenv._engine.lock_step_engine import LockStepEngine
from fastenv._engine.setup import ApiConfig
from fastenv.sb3._idle_rows import refuse_learning

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["VecEnv", "make_vec"]

_CONFIG = ApiConfig(
    Autoreset.SAME_STEP,
    observation_strictness="bounds",
    mapping=OrderedDict,
    takes_action_rows=True,
    allows_lossy_casts=True,
)


class VecEnv(LockStepBase, base_vec_env.VecEnv):
    """Stands in for ``DummyVecEnv`` and ``SubprocVecEnv``, and returns what the first does.

    Whatever is returned belongs to the caller: it is writable, and no later call changes it.
    After Ctrl-C in a wait on workers, the wait can be resumed, or the batch reset or closed.
    After an env raises in a step or a reset, the batch must be reset. Use a batch from one thread
    at a time.

    Args:
        env_fns: One factory per env, or per batched env. Each is called in the process that
            steps its env.
        start_method: How workers start: "fork", "forkserver" or "spawn". See docs/reference.md.
        options: See ``fastenv.Options``.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        start_method: StartMethod | None = None,
        **options: Unpack[Options],
    ) -> None:
        checked = check_options(options, start_method)
        self._engine = engine = LockStepEngine(env_fns, checked, start_method, _CONFIG)
        with engine.closing_on_error():
            super().__init__(engine.rows.count, engine.observation_space, engine.action_space)
        self.metadata = engine.descriptions[0].metadata
        self._seeds_were_drawn = False
        self._has_seats = engine.rows.has_games

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        self._seeds_were_drawn = seed is None
        seeds = super().seed(check_seed(seed))
        if self._has_seats:
            self._seeds = [seeds[env_id] for env_id in self._engine.rows.env_ids]
        elif self._engine.rows.has_blocks and seed is None:  # ALE's seeds have 31 bits.
            super().seed((seeds[0] or 0) % 2**30)
        return self._seeds

    def reset(self) -> base_vec_env.VecEnvObs:
        if len(self._options) != self.num_envs:
            raise ValueError(
                f"set_options got {len(self._options)} dicts for {self.num_envs} envs; "
                "call it again with one each, or with one dict for all"
            )
        keywords: dict[int, dict[str, Any]] = {}
        rows = self._engine.rows
        if rows.has_blocks:  # It refuses options that differ within a block.
            rows.by_env(Call("", self._chosen(None), list(zip(self._options)), "set_options"))
        for env_id, row in enumerate(rows.firsts[:-1]):
            seed, options = self._seeds[row], self._options[row]
            is_drawn = self._seeds_were_drawn and seed is not None
            keywords[env_id] = {"seed": DrawnSeed(seed or 0) if is_drawn else check_seed(seed)}
            if options:
                keywords[env_id]["options"] = options
        with self._engine.exclusive("reset"):
            self._engine.start_reset(keywords, BLOCKING, abandons=True)
            observations: base_vec_env.VecEnvObs = self._engine.finish(RESET, self._collect)
        self._reset_seeds()
        self._reset_options()
        return observations

    def step(self, actions: NDArray[Any]) -> base_vec_env.VecEnvStepReturn:
        try:
            return super().step(actions)
        except KeyboardInterrupt:
            self._engine.note_interruption()  # It may have come between the two halves.
            raise

    def step_async(self, actions: NDArray[Any]) -> None:
        if self._has_seats and not self.alive.all():
            refuse_learning(self)
        with self._engine.exclusive("step"):
            self._engine.start_step(actions, SPLIT)

    def step_wait(self) -> base_vec_env.VecEnvStepReturn:
        with self._engine.exclusive("wait"):
            return self._engine.finish(STEP, self._collect)  # type: ignore[no-any-return]

    def _collect(self) -> Any:
        engine = self._engine
        result = self._collect_rows(self.reset_infos)
        if engine.episodes.recorded:
            # As Monitor gives it: "t" counts from the creation of the envs.
            seconds = round(time.monotonic() - engine.episodes.began_at, 6)
            for episode in engine.episodes.take_recorded().values():
                reward = episode.reward
                reward = round(reward, 6) if isinstance(reward, float) else reward.copy()
                summary = {"r": reward, "l": episode.length, "t": seconds}
                result[-1][episode.env_id]["episode"] = summary
        return result

    def _collect_rows(self, reset_infos: list[dict[str, Any]]) -> Any:
        driver, rows = self._engine.driver, self._engine.rows
        if rows.has_blocks:
            return blocks.collect_sb3(driver, rows, reset_infos)
        return driver.collect_sb3(reset_infos)

    def close(self, timeout: float | None = None) -> None:
        """Closes each env once, and waits for as long as that takes.

        With ``timeout``, workers that are still running after that many seconds are killed.
        """
        self._engine.close(timeout)

    def getattr_recursive(self, name: str) -> Any:
        """Where SB3's wrappers send a name that they lack. Their snapshots include the wrappers."""
        if name not in ("snapshot", "restore"):
            return getattr(self, name)
        # SB3 does not pass on which wrapper was asked, but each has a frame of this same method.
        outermost, frame = self, inspect.currentframe()
        while frame is not None and frame.f_code.co_name == "getattr_recursive":
            outermost, frame = frame.f_locals["self"], frame.f_back
        return functools.partial(getattr(wrapped, name), outermost)

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        return self._ask(Call("get", self._chosen(indices), (attr_name,), "get_attr"))

    def has_attr(self, attr_name: str) -> bool:
        return all(self._ask(Call("has", self._chosen(None), (attr_name,), "has_attr")))

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        """As in SB3, this sets the outermost wrapper only. See ``set_wrapper_attr``."""
        self._ask(Call("set_outer", self._chosen(indices), (attr_name, value), "set_attr"))

    def set_wrapper_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        """Sets the attribute on the wrapper or the env that has it."""
        self._ask(Call("set_inner", self._chosen(indices), (attr_name, value), "set_attr"))

    def env_method(
        self, method_name: str, *method_args: Any, indices: Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        env_ids = self._chosen(indices)
        arguments = (method_name, method_args, method_kwargs)
        if method_name == "reset":
            if method_args:
                raise TypeError('reset takes keywords only, as in env_method("reset", seed=0)')
            return self._reset_chosen(env_ids, method_kwargs)
        return self._ask(Call("invoke", env_ids, arguments, method_name))

    def _reset_chosen(self, env_ids: Sequence[int], keywords: dict[str, Any]) -> list[Any]:
        """Goes through the engine, so that the ledger and the rows stay true."""
        engine = self._engine

        def collect() -> list[Any]:
            leaves = engine.driver.copy_leaves()
            infos: list[dict[str, Any]] = [{}] * self.num_envs
            self._collect_rows(infos)
            return [(engine.layout.row(leaves, env_id), infos[env_id]) for env_id in env_ids]

        games = engine.rows.whole_owners(env_ids, "a reset")
        if "seed" in keywords:
            keywords["seed"] = check_seed(keywords["seed"])
        with engine.exclusive("reset"):
            engine.start_reset(dict.fromkeys(games, keywords), BLOCKING)
            return engine.finish(RESET, collect)

    def env_is_wrapped(
        self, wrapper_class: type[gym.Wrapper[Any, Any, Any, Any]], indices: Indices = None
    ) -> list[bool]:
        call = Call("is_wrapped", self._chosen(indices), (wrapper_class,), "env_is_wrapped")
        return self._ask(call)

    def get_images(self, indices: Indices = None) -> Sequence[NDArray[Any] | None]:
        if self.render_mode != "rgb_array":
            warnings.warn(
                f"the envs' render mode is {self.render_mode}, so they give no images; "
                'create them with render_mode="rgb_array"',
                stacklevel=2,
            )
            return [None for _ in self._chosen(indices)]
        return self.env_method("render", indices=indices)


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: VectorizeMode | str | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Wrap] | None = None,
    **kwargs: Any,
) -> VecEnv:
    """As ``fastenv.make_vec``, with ``vector_kwargs`` for ``VecEnv``.

    No ``Monitor`` is added: ``record_episodes=True`` in ``vector_kwargs`` gives its infos.
    """
    plan = plan_batch(id, num_envs, vectorization_mode, vector_kwargs, wrappers, kwargs)
    return VecEnv(plan.env_fns, **plan.keywords)

"""Classes for asyncio programs. They never block the event loop. See docs/asyncio.md.

Construction, calls, restarts and closing run on the batch's own thread. A ``CancelledError`` or a
``StopIteration`` from an env or a hook becomes a ``RuntimeError``.

After a cancelled ``step``, another is refused until ``step_wait``, or until a ``reset`` drops the
result. ``call_wait`` has a cancelled call's outcome until the next call starts. If opening is
cancelled, the factories run to their end or to ``env_timeout``, and what they built is closed.

``close`` goes on if it is cancelled, and never raises: it logs errors to the "fastenv" logger.
Other tasks' waits end in ``ClosedEnvironmentError``. With ``workers=0``, a busy env cannot be
stopped, and closes when it returns.
"""

from fastenv._common import packaging as _packaging
from fastenv.aio._env import Env
from fastenv.aio._pool import Pool
from fastenv.aio._vector_env import VectorEnv

__all__ = ["Env", "Pool", "VectorEnv"]

_packaging.publish(__name__, map(globals().get, __all__))

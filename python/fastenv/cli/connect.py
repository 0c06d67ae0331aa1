"""``fastenv connect``: ``fastenv.remote.connect`` for an env that is named on the command line."""

from __future__ import annotations

import contextlib
import logging
import pkgutil
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import fastenv.remote
from fastenv._common.limits import MAX_ENVS
from fastenv.cli.bench.naming import NamedEnv, parse_keywords
from fastenv.cli.errors import TRACEBACK_HINT, CommandError, describe
from fastenv.cli.flags import EnvKeywords, EnvName, parsed, worker_options


def connect(
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The server's address.")],
    env: EnvName,
    num_envs: Annotated[
        int, typer.Option("--num-envs", "-n", min=1, max=MAX_ENVS, metavar="N", help="How many.")
    ] = 1,
    workers: Annotated[
        str, typer.Option("--workers", "-w", metavar="N", help="Processes: auto, 0 or a number.")
    ] = "auto",
    env_kwarg: EnvKeywords = None,
    wrapper: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE:NAME", help="A function or class of an env. Repeatable."),
    ] = None,
    identity: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Its name at the server, which also gives its seeds."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Mixed with the identity.")] = 0,
    token_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", readable=False, help="Holds the token, if $FASTENV_TOKEN does not."
        ),
    ] = None,
    tls_ca: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Use TLS, and trust this PEM certificate."),
    ] = None,
    allow_plaintext: Annotated[
        bool, typer.Option("--allow-plaintext", help="Send the token over a network without TLS.")
    ] = False,
    parl: Annotated[bool, typer.Option("--parl", help="Speak PARL's Simulator.Send.")] = False,
    retry_for: Annotated[
        float,
        typer.Option(metavar="S", help="Give up after this long with no link; inf for never."),
    ] = 600,
    link_timeout: Annotated[
        float, typer.Option(metavar="S", help="The server is lost after this long with no answer.")
    ] = 60,
    restart: Annotated[
        bool, typer.Option("--restart", help="Rebuild an env that fails, and carry on.")
    ] = False,
    env_timeout: Annotated[
        float | None, typer.Option(metavar="S", help="An env fails if one call takes this long.")
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show an error's traceback.")] = False,
) -> None:
    """Run envs here for a learner's fastenv.remote.Server, until it says to shut down.

    [bold]Examples[/bold]
      fastenv connect 127.0.0.1:7000 CartPole-v1 --num-envs 64
      fastenv connect learner:7000 my_envs:make_env -n 8 --token-file token --restart
      fastenv connect learner:7000 Pendulum-v1 --wrapper gymnasium.wrappers:ClipAction
    """
    named_env = NamedEnv(env, parsed("--env-kwarg", parse_keywords, env_kwarg or []))
    options = parsed("--workers", worker_options, workers)
    options |= {"on_failure": "restart" if restart else None, "env_timeout": env_timeout}
    try:
        run = fastenv.remote.connect
    except ImportError as error:
        raise CommandError(str(error)) from None
    try:
        with _logging_to_stderr():
            run(
                address,
                [named_env.load()] * num_envs,
                identity=identity,
                seed=seed,
                wrappers=[_load_wrapper(name) for name in wrapper or []],
                token_file=token_file,
                tls_ca=tls_ca,
                allow_plaintext=allow_plaintext,
                parl=parl,
                retry_for=None if retry_for == float("inf") else retry_for,
                link_timeout=link_timeout,
                **options,
            )
    except CommandError:
        raise
    except Exception as error:
        if verbose:
            traceback.print_exception(error)
        is_plain = verbose or isinstance(error, ConnectionError)
        raise CommandError(describe(error) + ("" if is_plain else f" ({TRACEBACK_HINT})")) from None


def _load_wrapper(name: str) -> Callable[[Any], Any]:
    advice = "give module:name, as in gymnasium.wrappers:ClipAction"
    try:
        found: object = pkgutil.resolve_name(name)
    except (ValueError, ImportError, AttributeError) as error:
        raise CommandError(f"--wrapper {name!r} is not found ({error}); {advice}") from None
    if not callable(found):
        raise CommandError(f"--wrapper {name!r} is not a function or a class; {advice}")
    return found


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("fastenv"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s fastenv: %(message)s"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)

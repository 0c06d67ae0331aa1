"""The options of ``fastenv bench``, and its run from top to bottom."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import psutil
import typer
from rich.console import Console
from rich.progress import Progress

from fastenv._backends.placement import usable_cpus
from fastenv._common.limits import MAX_ENVS
from fastenv.cli.bench import batched, contenders, plot, split, sweep
from fastenv.cli.bench.comparison import Setup, compare, count_turns
from fastenv.cli.bench.contenders import Contender
from fastenv.cli.bench.inspection import inspect
from fastenv.cli.bench.naming import NamedEnv, parse_keywords
from fastenv.cli.bench.report import make_report, print_report
from fastenv.cli.bench.results import ResultSet
from fastenv.cli.errors import TRACEBACK_HINT, CommandError
from fastenv.cli.flags import EnvKeywords, EnvName, parsed, worker_options

_LONGEST_WAIT = 86_400
_SPLIT = "split"
_UNFUSED = "fastenv unfused"


def bench(
    env: EnvName,
    num_envs: Annotated[
        int, typer.Option("--num-envs", "-n", min=1, max=MAX_ENVS, metavar="N", help="Batch size.")
    ] = 16,
    workers: Annotated[
        str,
        typer.Option(
            "--workers", "-w", metavar="N", help="fastenv's processes: auto, 0 or a number."
        ),
    ] = "auto",
    env_kwarg: EnvKeywords = None,
    rounds: Annotated[int, typer.Option(min=1, metavar="N", help="Turns for each stepper.")] = 20,
    seconds: Annotated[
        float, typer.Option(metavar="S", help="Least length of a turn.")
    ] = Setup.seconds,
    policy_ms: Annotated[
        float, typer.Option(metavar="MS", help="Compute this long before each step, as a policy.")
    ] = 0,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Leave out this row, or the split. Repeatable."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="S", help="Give up on a stepper that is silent this long.")
    ] = Setup.timeout,
    sweeps: Annotated[
        bool,
        typer.Option("--sweep", help="Also try other numbers of workers and envs; recommend one."),
    ] = False,
    plot_path: Annotated[
        Path | None,
        typer.Option(
            "--plot",
            metavar="FILE",
            readable=False,
            help="Draw the results: .png, .svg or .pdf. Needs matplotlib.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Show the envs' output and tracebacks, on stderr.")
    ] = False,
) -> None:
    """Time an env on fastenv and on Gymnasium's and SB3's vector classes.

    The steppers take turns, on the same actions. All exist at once, so --skip
    some if memory, ports or licences are short. The exit status is 1 if the env
    cannot be built or fastenv cannot step it, and 2 for a bad option.

    [bold]spread[/bold] is the 95% interval: the rate, divided or multiplied by 1 + spread.
    [bold]vs fastest peer[/bold] is inconclusive if its interval holds 1 or spans 2x.
    [bold]of limit[/bold] compares with a bare env loop on each CPU, or in each worker for
    envs that wait. The limit leaves out --policy-ms. A fused env can pass it.
    [bold]vs fastest batched[/bold] compares with Gymnasium's batched env, ALE's vector env
    (set to match your wrappers) and EnvPool, if installed. EnvPool runs an id
    with no --env-kwarg, or Atari with wrappers that pool frames.

    [bold]--sweep[/bold] tries 1/4, 1 and 4 times --num-envs, as memory allows, with auto, 0,
    half and twice the CPUs, --workers, and a worker per env up to 128. Envs
    that auto keeps apart never share. It picks the smallest batch within 10% of
    the fastest, with auto or else the fewest workers within 5% of that size's
    best. It recommends the pick only if that then clearly beats your settings.

    [bold]Examples[/bold]
      fastenv bench CartPole-v1 --num-envs 64
      fastenv bench ale_py:ALE/Pong-v5 -k frameskip=2
      fastenv bench ./my_envs.py:make_env --num-envs 32 --policy-ms 3
      fastenv bench my_envs:make_env --sweep --plot bench.png
      fastenv bench HalfCheetah-v5 --rounds 50 --json > cheetah.json
    """
    keywords = parsed("--env-kwarg", parse_keywords, env_kwarg or [])
    options = parsed("--workers", worker_options, workers)
    named_env = NamedEnv(env, keywords)
    setup = Setup(
        named_env,
        num_envs,
        parsed("--seconds", _duration, seconds),
        parsed("--timeout", _duration, timeout),
        verbose,
        parsed("--policy-ms", _policy_seconds, policy_ms),
        rounds=rounds,
    )
    classes = [contenders.vector_env(options), contenders.sb3_vec_env(options)]
    names = [each.name for each in [*classes, *contenders.PEERS]]
    names += ["limit", _UNFUSED, *batched.NAMES, _SPLIT]
    skipped = parsed("--skip", lambda given: _row_names(given, names), skip or [])
    if plot_path is not None:
        parsed("--plot", plot.check_path, plot_path)
        plot.check_matplotlib()

    found = inspect(setup, skipped)
    setup = replace(setup, profile=found.profile)
    unfused = (
        [contenders.vector_env({**options, "fuse": False}, _UNFUSED)] if found.is_fused else []
    )
    # By default, envs that wait get a worker each.
    default_workers = num_envs if found.profile and found.profile.mostly_waits else 0
    loops = contenders.limit_loops(num_envs, int(options.get("workers", default_workers) or 0))
    wanted = [*classes, *unfused, *contenders.PEERS, contenders.limit(loops), *found.batched_rows]
    wanted = [each for each in wanted if each.name not in skipped]
    if not any(each.is_installed for each in wanted):
        raise typer.BadParameter("nothing is left to time; skip fewer rows", param_hint="'--skip'")
    entrants = [each for each in wanted if each.is_installed]
    to_split = [each.name for each in entrants if each.role == "fastenv" and _SPLIT not in skipped]
    results, memory, splits = _measure(setup, entrants, to_split=to_split)

    counts = [each.workers for each in results.with_role("fastenv") if each.workers is not None]
    settings: dict[str, Any] = {
        "env": env,
        "env_kwargs": {name: _for_json(value) for name, value in keywords.items()},
        "num_envs": num_envs,
        "workers": counts[0] if counts else None,
        "limit_loops": loops,
        "rounds": rounds,
        "seconds": seconds,
        "policy_ms": policy_ms,
        "whole_episodes": setup.episode_length is not None,
    }
    not_installed = [each.name for each in wanted if not each.is_installed]
    report = make_report(settings, results, not_installed, found)
    report["split"] = splits
    if sweeps:
        given = sweep.Cell(
            num_envs, min(int(options["workers"] or 0), num_envs) if options else None
        )
        # The leanest batch so far is the best guess at what the envs themselves take.
        bytes_per_env = min(memory, default=0) / num_envs
        report["sweep"] = _sweep(setup, given, bytes_per_env, named_env, is_id=found.is_id)

    has_figures = any(result.rounds for result in results.values())
    has_figures |= bool(report["sweep"] and report["sweep"]["recommended"])
    if as_json:
        print(json.dumps(report, indent=2))
    elif has_figures:
        print_report(report)
    if plot_path is not None and has_figures:
        plot.save(report, plot_path)
    ours = results.with_role("fastenv") or list(results.values())
    if all(result.error for result in ours):
        raise CommandError(f"{ours[0].name} cannot run {env}: {ours[0].error} ({TRACEBACK_HINT})")


def _sweep(
    setup: Setup, given: sweep.Cell, bytes_per_env: float, env: NamedEnv, *, is_id: bool
) -> dict[str, Any]:
    cells = sweep.grid(given, usable_cpus())
    fitting = sweep.that_fit(cells, bytes_per_env, psutil.virtual_memory().available)
    swept = _measure(setup, [cell.contender for cell in fitting], "Sweep: ").results
    best = sweep.candidates(fitting, swept, given, usable_cpus())
    finalists = dict.fromkeys(filter(None, [given, *best.values()]))
    rerun = _measure(setup, [cell.contender for cell in finalists], "Sweep's check: ").results
    return {"results": sweep.rows_as_json(cells, swept)} | {
        key: sweep.advice_as_json(cell, given, rerun, env, is_id=is_id)
        for key, cell in best.items()
    }


class _Measured(NamedTuple):
    results: ResultSet
    memory_bytes: list[int]  # Of each whole batch.
    splits: list[dict[str, Any]]


def _measure(
    setup: Setup, entrants: list[Contender], stage: str = "", to_split: Sequence[str] = ()
) -> _Measured:
    console, rounds = Console(stderr=True), setup.rounds
    # Redrawn between turns only: a thread that drew the bar would take CPU from the one timed.
    progress = Progress(
        console=console,
        auto_refresh=False,
        transient=True,
        disable=setup.verbose or not console.is_interactive,
    )
    # Older releases of Rich end even a disabled bar with a blank line.
    with nullcontext() if progress.disable else progress:
        task = progress.add_task(f"{stage}Starting", total=count_turns(len(entrants), rounds))
        with compare(
            setup, entrants, lambda: progress.update(task, advance=1, refresh=True)
        ) as run:
            starts = {name: run.ask(name, split.times_so_far) for name in to_split}
            for number in range(1, rounds + 1):
                progress.update(task, description=f"{stage}Round {number}/{rounds}")
                run.run_round()
            memory = [run.memory_bytes(each.name) for each in entrants if each.role != "limit"]
            splits = [
                {"name": name} | parts
                for name, start in starts.items()
                if (parts := run.ask(name, partial(split.split_since, start)))
            ]
    return _Measured(run.results, [each for each in memory if each], splits)


def _duration(seconds: float) -> float:
    if not 0 < seconds <= _LONGEST_WAIT:
        raise ValueError(f"give seconds, above 0 and at most {_LONGEST_WAIT}, not {seconds:g}")
    return seconds


def _policy_seconds(milliseconds: float) -> float:
    if not 0 <= milliseconds <= _LONGEST_WAIT:
        raise ValueError(f"give milliseconds, from 0 to {_LONGEST_WAIT}, not {milliseconds:g}")
    return milliseconds / 1000


def _row_names(given: list[str], known: list[str]) -> list[str]:
    spellings = {name.lower(): name for name in known}
    for name in given:
        if name.lower() not in spellings:
            raise ValueError(f"there is no row {name!r}; give one of {', '.join(known)}")
    return [spellings[name.lower()] for name in given]


def _for_json(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return repr(value)

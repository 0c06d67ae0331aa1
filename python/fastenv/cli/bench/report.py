"""A comparison as JSON, and that same JSON as a table."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fastenv.cli.bench.inspection import Inspection
from fastenv.cli.bench.results import BATCHED_ROLES, ResultSet
from fastenv.cli.bench.split import PARTS
from fastenv.cli.errors import one_line
from fastenv.cli.machine import hardware, installed_versions

# Raised only when a key is removed or changes its meaning.
FORMAT_VERSION = 2

Report = dict[str, Any]

_STYLES = {
    "fastenv": "bold green",
    "peer": "",
    "limit": "dim",
    "native": "bold cyan",
    "batched": "cyan",
}


def make_report(
    settings: dict[str, Any], results: ResultSet, not_installed: list[str], found: Inspection
) -> Report:
    return {
        "format_version": FORMAT_VERSION,
        "settings": settings,
        "versions": installed_versions(),
        "hardware": hardware(),
        "not_installed": not_installed,
        **results.as_json(),
        "profile": found.profile and found.profile.as_json(),
        "notes": found.notes,
        "split": [],
        "sweep": None,
    }


def print_report(report: Report) -> None:
    # Names and errors are the user's text, so nothing is read as markup.
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(heading(report["settings"]), style="bold")
    console.print(_table(report))
    if report["profile"]:
        console.print(_profile_heading(report["profile"]), style="bold")
        console.print(_profile_table(report["profile"]))
    if report["split"]:
        console.print("One step of the batch", style="bold")
        console.print(_split_table(report["split"], shown_parts(report)))
        console.print(f"Advice: {report['split'][0]['advice']['reason']}\n")
    if report["sweep"]:
        console.print("Sweep: env steps/s of fastenv.VectorEnv", style="bold")
        console.print(_sweep_table(report["sweep"]))
    for note in _notes(report):
        console.print(note, style="yellow")
    for line in small_print(report):
        console.print(line, style="dim")
    if report["sweep"] and report["sweep"]["recommended"]:
        console.print()
        for line in _advice(report):
            console.print(line, style="bold")
        # Not wrapped, so that it can be pasted.
        console.print("\n" + report["sweep"]["recommended"]["code"], soft_wrap=True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def heading(settings: dict[str, Any]) -> str:
    keywords = [f"{name}={value!r}" for name, value in settings["env_kwargs"].items()]
    env = one_line(" ".join([settings["env"], *keywords]))
    parts = [count(settings["num_envs"], "env")]
    if settings["workers"] is not None:
        parts.append(f"fastenv on {count(settings['workers'], 'worker')}")
    if settings["policy_ms"]:
        parts.append(f"a policy of {settings['policy_ms']:g} ms")
    return f"{env}: {', '.join(parts)}"


def shown_parts(report: Report) -> list[str]:
    return [part for part in PARTS if part != "policy" or report["settings"]["policy_ms"]]


def ratio_text(comparison: dict[str, Any] | None) -> str:
    if comparison is None:
        return "-"
    ratio = f"{comparison['ratio']:.2f}x"
    return ratio if comparison["is_conclusive"] else f"inconclusive ({ratio})"


def workers_label(row: dict[str, Any]) -> str:
    return "auto" if row["is_auto"] else str(row["workers"])


def workers_labels(rows: list[dict[str, Any]]) -> list[str]:
    ordered = sorted(rows, key=lambda row: -1 if row["is_auto"] else row["workers"])
    return list(dict.fromkeys(map(workers_label, ordered)))


def _spread_text(spread: float | None) -> str:
    if spread is None:
        return "-"
    return f"±{spread:.0%}" if spread < 1 else "over 2x"


def duration(seconds: float) -> str:
    if seconds < 0.01:
        return f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f} us"
    return f"{seconds * 1e3:,.1f} ms"


def row_name(row: dict[str, Any], report: Report) -> str:
    loops = count(report["settings"]["limit_loops"], "bare loop")
    return f"{row['name']} ({loops})" if row["role"] == "limit" else str(row["name"])


def _empty_table(first: str, others: Iterable[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
    table.add_column(first, overflow="fold")
    for title in others:
        table.add_column(title, justify="right", overflow="fold")
    return table


def _table(report: Report) -> Table:
    has_batched = any(row["vs_fastest_batched"] for row in report["results"])
    titles = ["env steps/s", "spread", "vs fastest peer", "of limit"]
    table = _empty_table("stepper", [*titles, "vs fastest batched"] if has_batched else titles)
    for column in table.columns[1:]:
        column.max_width = len("inconclusive")  # So that no name is split at 80 columns.
    for row in report["results"]:
        name = row_name(row, report)
        if row["error"]:
            table.add_row(name, "cannot run", style="yellow")
            continue
        is_reference = row["ratio_to_fastest_peer"] and row["vs_fastest_peer"] is None
        cells = [
            f"{row['steps_per_second']:,.0f}",
            _spread_text(row["spread"]),
            "1.00x" if is_reference else ratio_text(row["vs_fastest_peer"]),
            "-" if row["share_of_limit"] is None else f"{row['share_of_limit']:.0%}",
            *([ratio_text(row["vs_fastest_batched"])] if has_batched else []),
        ]
        table.add_row(name, *cells, style=_STYLES[row["role"]])
    return table


def _profile_heading(profile: dict[str, Any]) -> str:
    length = profile["episode_length"]
    return "One env alone, in Python" + (
        f", with episodes of {count(round(length), 'step')}" if length else ""
    )


def _profile_table(profile: dict[str, Any]) -> Table:
    table = _empty_table("layer", ["a step", "a reset"])
    layers = profile["layers"]
    total: dict[str, Any] = profile | {"name": "total"}
    for row in [*layers, total] if len(layers) > 1 else layers:
        seconds = row["step_seconds"], row["reset_seconds"]
        table.add_row(one_line(row["name"]), *map(duration, seconds))
    return table


def _split_table(rows: list[dict[str, Any]], parts: list[str]) -> Table:
    table = _empty_table("stepper", parts)
    for row in rows:
        cells = [f"{duration(row['seconds'][part])} {row['shares'][part]:4.0%}" for part in parts]
        table.add_row(row["name"], *cells)
    return table


def _sweep_table(sweep: dict[str, Any]) -> Table:
    cells: dict[tuple[int, str], Text] = {}
    for row in sweep["results"]:
        figure = "cannot run" if row["error"] else f"{row['steps_per_second']:,.0f}"
        spread = "" if row["spread"] is None else f" {_spread_text(row['spread'])}".rjust(5)
        cells[row["num_envs"], workers_label(row)] = Text(figure + spread)
    if best := sweep["recommended"]:
        cells[best["num_envs"], workers_label(best)].stylize(_STYLES["fastenv"])
    sizes = sorted({size for size, _ in cells})
    table = _empty_table("workers", (count(size, "env") for size in sizes))
    for workers in workers_labels(sweep["results"]):
        table.add_row(workers, *(cells.get((size, workers), "") for size in sizes))
    return table


def _advice(report: Report) -> list[str]:
    def spell(choice: dict[str, Any]) -> str:
        workers = "'auto'" if choice["is_auto"] else choice["workers"]
        text = f"workers={workers}, for {choice['steps_per_second']:,.0f} env steps/s"
        if choice["is_given"]:
            return f"{text} (your settings; no others were clearly faster)"
        if choice["vs_given"] is None:
            return text
        low, high = choice["vs_given"]["interval"]
        return f"{text} ({low:.2f}x to {high:.2f}x your settings)"

    best, same_size = report["sweep"]["recommended"], report["sweep"]["for_given_size"]
    lines = [f"Recommended: {count(best['num_envs'], 'env')}, {spell(best)}"]
    if same_size and same_size != best:
        lines.append(f"To keep {count(same_size['num_envs'], 'env')}: {spell(same_size)}")
    return lines


def _notes(report: Report) -> list[str]:
    rows = report["results"]
    errors = [f"{row['name']} cannot run this env: {row['error']}" for row in rows if row["error"]]
    errors += [
        f"num_envs={row['num_envs']}, workers={workers_label(row)} cannot run: {row['error']}"
        for row in (report["sweep"]["results"] if report["sweep"] else [])
        if row["error"]
    ]
    warnings = [text for row in rows if row["role"] == "fastenv" for text in row["warnings"]]
    return [*report["notes"], *errors] + [f"Warning: {text}" for text in dict.fromkeys(warnings)]


def small_print(report: Report) -> list[str]:
    settings, machine = report["settings"], report["hardware"]
    rounds = count(settings["rounds"], "interleaved round")
    length = (
        "over whole episodes" if settings["whole_episodes"] else f"of {settings['seconds']:g} s"
    )
    lines = [
        f"{rounds} {length}; 95% intervals. A reset is timed, but not counted as a step.",
        f"{machine['cpu']}, {count(machine['usable_cpus'], 'usable CPU')}",
        ", ".join(f"{name} {version}" for name, version in report["versions"].items() if version),
    ]
    if any(row["role"] in BATCHED_ROLES for row in report["results"]):
        lines.append("Rows below the limit step no Python env, and are peers only to each other.")
    if report["not_installed"]:
        lines.append(f"Left out, as SB3 is not installed: {', '.join(report['not_installed'])}")
    return lines

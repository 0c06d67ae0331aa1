"""A comparison as JSON, and that same JSON as a table."""

from __future__ import annotations

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from fastenv.cli.bench.results import Results
from fastenv.cli.errors import one_line
from fastenv.cli.machine import hardware, installed_versions

# Raised only when a key is removed or changes its meaning.
FORMAT_VERSION = 1

Report = dict[str, Any]

_FIGURES = {
    "steps_per_second": ("env steps/s", "{:,.0f}"),
    "spread": ("spread", "±{:.0%}"),
    "ratio_to_fastest_peer": ("vs fastest peer", "{:.2f}x"),
    "share_of_limit": ("of limit", "{:.0%}"),
}
_STYLES = {"fastenv": "bold green", "peer": "", "limit": "dim"}


def make_report(settings: dict[str, Any], results: Results, not_installed: list[str]) -> Report:
    return {
        "format_version": FORMAT_VERSION,
        "settings": settings,
        "versions": installed_versions(),
        "hardware": hardware(),
        "not_installed": not_installed,
        **results.as_json(),
    }


def print_report(report: Report) -> None:
    # Names and errors are the user's text, so nothing is read as markup.
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(_heading(report["settings"]), style="bold")
    console.print(_table(report))
    for note in _notes(report):
        console.print(note, style="yellow")
    for line in _small_print(report):
        console.print(line, style="dim")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _heading(settings: dict[str, Any]) -> str:
    keywords = [f"{name}={value!r}" for name, value in settings["env_kwargs"].items()]
    env = one_line(" ".join([settings["env"], *keywords]))
    envs, workers = _count(settings["num_envs"], "env"), _count(settings["workers"], "worker")
    return f"{env}: {envs}, fastenv on {workers}"


def _table(report: Report) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("stepper", overflow="fold")
    for heading, _ in _FIGURES.values():
        table.add_column(heading, justify="right", overflow="fold")
    for row in report["results"]:
        name = row["name"]
        if row["role"] == "limit":
            name += f" ({_count(report['settings']['limit_loops'], 'bare loop')})"
        if row["error"]:
            table.add_row(name, "cannot run", style="yellow")
            continue
        cells = [
            "-" if row[key] is None else form.format(row[key])
            for key, (_, form) in _FIGURES.items()
        ]
        table.add_row(name, *cells, style=_STYLES[row["role"]])
    return table


def _notes(report: Report) -> list[str]:
    rows = report["results"]
    errors = [f"{row['name']} cannot run this env: {row['error']}" for row in rows if row["error"]]
    warnings = [text for row in rows if row["role"] == "fastenv" for text in row["warnings"]]
    return errors + [f"Warning: {text}" for text in dict.fromkeys(warnings)]


def _small_print(report: Report) -> list[str]:
    settings, machine = report["settings"], report["hardware"]
    rounds = _count(settings["rounds"], "interleaved round")
    lines = [
        f"Medians of {rounds} of {settings['seconds']:g} s. A reset is not counted as a step.",
        f"{machine['cpu']}, {_count(machine['usable_cpus'], 'usable CPU')}",
        ", ".join(f"{name} {version}" for name, version in report["versions"].items() if version),
    ]
    if report["not_installed"]:
        lines.append(f"Left out, as SB3 is not installed: {', '.join(report['not_installed'])}")
    return lines

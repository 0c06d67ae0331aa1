"""``--plot``: a report as a picture. matplotlib is imported only when one is asked for."""

from __future__ import annotations

import io
import os
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastenv._common.packaging import needs_extra
from fastenv.cli.bench import report as wording
from fastenv.cli.bench.report import Report
from fastenv.cli.bench.results import BATCHED_ROLES
from fastenv.cli.errors import CommandError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FORMATS = (".png", ".svg", ".pdf")
_ROLE_COLOURS = {
    "fastenv": "#009e73",
    "peer": "#7f8c9a",
    "limit": "#d0d5da",
    "native": "#00614a",
    "batched": "#4d5866",
}
_PART_COLOURS = {
    "steps": "#56b4e9",
    "resets": "#cc79a7",
    "waiting": "#f0e442",
    "fastenv": "#e69f00",
    "policy": "#d0d5da",
}
_SIZE_COLOURS = ("#56b4e9", "#0072b2", "#1b2a41")
_WIDTH_INCHES = 9.0
_TITLE_COLUMNS = 75
_LEAST_LABELLED_SHARE = 0.08


def check_path(path: Path) -> Path:
    """Leaves a file that is already there as it is, in case the run fails."""
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"give a name that ends in one of {', '.join(_FORMATS)}, not {path}")
    if not os.path.isdir(path.parent):
        raise ValueError(f"there is no folder {path.parent}; create it, or give another path")
    is_new = not os.path.lexists(path)
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666))
    except OSError as error:
        raise ValueError(f"{path} cannot be written ({error.strerror}); give another") from None
    if is_new:
        path.unlink()
    return path


def check_matplotlib() -> None:
    try:
        with needs_extra("--plot", "plot", "matplotlib"):
            import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise CommandError(str(error)) from None


def save(report: Report, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    panels: list[tuple[Callable[[Axes, Report], None], float]] = [
        (partial(_draw_speeds, rows=rows, title=title), 0.8 + 0.33 * len(rows))
        for title, rows in _speed_groups(report)
        if rows
    ]
    if splits := report["split"]:
        panels.append((_draw_split, 1.1 + 0.45 * len(splits)))
    if report["sweep"] and report["sweep"]["recommended"]:
        panels.append((_draw_sweep, 3.4))
    heights = [height for _, height in panels]
    picture = io.BytesIO()
    # The title is the user's text, so it is not read as TeX.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure((_WIDTH_INCHES, sum(heights) + 0.8), dpi=150, layout="constrained")
        title = textwrap.fill(wording.heading(report["settings"]), _TITLE_COLUMNS, max_lines=3)
        figure.suptitle(title, fontweight="bold")
        figure.supxlabel("\n".join(wording.small_print(report)), fontsize=7, color="dimgray")
        places = figure.add_gridspec(len(panels), height_ratios=heights, hspace=0.08)
        for index, (draw, _) in enumerate(panels):
            axes = figure.add_subplot(places[index])
            axes.spines[["top", "right"]].set_visible(False)
            draw(axes, report)
        figure.savefig(picture, format=path.suffix[1:].lower())
    try:
        path.write_bytes(picture.getvalue())
    except OSError as error:
        raise CommandError(f"{path} cannot be written ({error.strerror}); give another") from None


def _speed_groups(report: Report) -> list[tuple[str, list[dict[str, Any]]]]:
    """Each has its own peers, and on one scale the batched rows could flatten the others."""
    python = [row for row in report["results"] if row["role"] not in BATCHED_ROLES]
    batched = [row for row in report["results"] if row["role"] in BATCHED_ROLES]
    against = f", and as a multiple of {report['fastest_peer']}" if report["fastest_peer"] else ""
    ours = [
        row | {"vs_fastest_peer": row["vs_fastest_batched"]}
        for row in python[:1]
        if row["vs_fastest_batched"]
    ]
    return [
        (f"Env steps a second{against}", python),
        ("Against engines with no Python env", ours + batched),
    ]


def whiskers(rows: list[dict[str, Any]]) -> list[list[float]]:
    """How far each interval reaches below and above its rate. None reaches 0."""
    pairs = [(row["steps_per_second"] or 0, row["spread"] or 0) for row in rows]
    below = [rate - rate / (1 + spread) for rate, spread in pairs]
    # One wild interval would flatten all the bars.
    return [below, [rate * min(spread, 1) for rate, spread in pairs]]


def _speed_label(row: dict[str, Any]) -> str:
    if row["error"]:
        return "cannot run"
    label = f"{row['steps_per_second']:,.0f}"
    if row["vs_fastest_peer"]:
        label += f"  {wording.ratio_text(row['vs_fastest_peer'])}"
    return label


def _draw_speeds(axes: Axes, report: Report, *, rows: list[dict[str, Any]], title: str) -> None:
    bars = axes.barh(
        [wording.row_name(row, report) for row in rows],
        [row["steps_per_second"] or 0 for row in rows],
        xerr=whiskers(rows),
        color=[_ROLE_COLOURS[row["role"]] for row in rows],
        error_kw={"linewidth": 0.8},
    )
    axes.bar_label(bars, [_speed_label(row) for row in rows], padding=4, fontsize=9)
    axes.margins(x=0.3)
    axes.set_xlim(left=0)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(_short_number)
    axes.set_title(title, loc="left", fontsize=11)


def _draw_split(axes: Axes, report: Report) -> None:
    rows = report["split"]
    names, starts = [row["name"] for row in rows], [0.0] * len(rows)
    for part in wording.shown_parts(report):
        shares = [row["shares"][part] for row in rows]
        bars = axes.barh(names, shares, left=starts, color=_PART_COLOURS[part], label=part)
        labels = [
            wording.duration(row["seconds"][part]) if share >= _LEAST_LABELLED_SHARE else ""
            for row, share in zip(rows, shares, strict=True)
        ]
        axes.bar_label(bars, labels, label_type="center", fontsize=8)
        starts = [start + share for start, share in zip(starts, shares, strict=True)]
    axes.set_xlim(0, 1)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.set_title("One step of the batch", loc="left", fontsize=11)
    axes.legend(ncols=5, loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderaxespad=0)


def _draw_sweep(axes: Axes, report: Report) -> None:
    rows = [row for row in report["sweep"]["results"] if not row["error"]]
    counts = wording.workers_labels(report["sweep"]["results"])
    for size, colour in zip(sorted({row["num_envs"] for row in rows}), _SIZE_COLOURS, strict=False):
        line = [row for row in rows if row["num_envs"] == size]
        axes.errorbar(
            [counts.index(wording.workers_label(row)) for row in line],
            [row["steps_per_second"] for row in line],
            whiskers(line),
            color=colour,
            marker="o",
            elinewidth=0.8,
            label=wording.count(size, "env"),
        )
    best = report["sweep"]["recommended"]
    axes.scatter(
        [counts.index(wording.workers_label(best))],
        [best["steps_per_second"]],
        s=220,
        facecolors="none",
        edgecolors=_ROLE_COLOURS["fastenv"],
        linewidths=2,
        label="recommended",
    )
    axes.set_xticks(range(len(counts)), counts)
    axes.set_xlabel("workers")
    axes.margins(y=0.1)
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(_short_number)
    axes.set_title("Env steps a second of fastenv.VectorEnv", loc="left", fontsize=11)
    axes.legend(frameon=False)


def _short_number(value: float, _position: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"

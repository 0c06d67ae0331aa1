"""A tournament's results: standings, the printed table and videos."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fastenv._adapters.pettingzoo.protocol import game_name
from fastenv._common.global_streams import GlobalStreams
from fastenv._common.intervals import wilson_interval
from fastenv._common.packaging import needs_extra
from fastenv.games._match import (
    LOSS,
    TIE,
    WIN,
    Demonstration,
    Match,
    MatchSetup,
    TournamentConfig,
    play,
)

Interval = tuple[float, float]

_FEWEST_REPEATS = 5  # Fewer games are often alike by chance.
_REPEATS_NOTE = (
    "With some seatings, every game had the same length and result. If those games are copies,\n"
    "the intervals are too narrow: have models sample, with frozen(model, deterministic=False)."
)


@dataclass(frozen=True)
class Standing:
    """How an agent did, in all seats or in one.

    Each rate has a 95% Wilson interval. ``eliminations[k]`` counts the times that one of its seats
    went out with ``k`` seats out before it.
    """

    games: int
    wins: int
    ties: int
    losses: int
    win_rate: float
    tie_rate: float
    loss_rate: float
    win_interval: Interval
    tie_interval: Interval
    loss_interval: Interval
    mean_return: float
    mean_length: float
    eliminations: tuple[int, ...]
    seconds_per_move: float = field(compare=False)


@dataclass(frozen=True)
class Results:
    """What ``tournament`` returns. It prints as a table; two are equal if all but times are.

    Attributes:
        game: The game's name.
        standings: By agent.
        by_seat: By agent, then by seat.
        matches: Every game, in order.
        demonstrations: The won games that were asked for.
    """

    game: str
    standings: dict[str, Standing]
    by_seat: dict[str, dict[Any, Standing]]
    matches: list[Match] = field(repr=False)
    demonstrations: list[Demonstration] = field(repr=False, compare=False)
    _rules: TournamentConfig = field(repr=False, compare=False)

    def as_dict(self) -> dict[str, Any]:
        """All but the demonstrations, as plain data for ``json.dump`` or pandas."""
        plain = dataclasses.asdict
        return {
            "format_version": 1,
            "game": self.game,
            "standings": {agent: plain(each) for agent, each in self.standings.items()},
            "by_seat": {
                agent: {seat: plain(each) for seat, each in seats.items()}
                for agent, seats in self.by_seat.items()
            },
            "matches": [plain(match) for match in self.matches],
        }

    def __str__(self) -> str:
        table = Table("agent", "seat", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for heading in ("games", "wins", "ties", "losses", "return", "length", "out", "ms/move"):
            table.add_column(heading, justify="right")
        for agent, overall in self.standings.items():
            table.add_row(Text(agent), "all", *_cells(overall))
            for seat, standing in self.by_seat[agent].items():
                table.add_row("", Text(str(seat)), *_cells(standing))
        console = Console(width=400, color_system=None, force_jupyter=False)
        with console.capture() as captured:
            console.print(table)
        lines = [line.rstrip() for line in captured.get().splitlines()]
        title = f"{self.game}, {len(self.matches)} games"
        key = "Brackets hold 95% intervals. Out counts the times out first, second and so on."
        notes = [_REPEATS_NOTE] if _seem_to_repeat(self.matches) else []
        return "\n".join([title, *lines, key, *notes])

    def save_video(
        self, path: str | os.PathLike[str], match: Match | int = 0, *, fps: float | None = None
    ) -> None:
        """Plays a match again in this process, and writes a video in the path's format.

        Args:
            path: Ends in .gif, .mp4 or another suffix that ffmpeg knows.
            match: One of ``matches``, or its number.
            fps: By default the game's ``render_fps``, or 4.

        Raises:
            ValueError: The game does not render "rgb_array".
            RuntimeError: The match did not repeat. No file is written.
        """
        with needs_extra("a video", "games", '"imageio[ffmpeg]"'):
            import imageio.v3 as iio
        match = match if isinstance(match, Match) else self.matches[match]
        frames, rates, streams = [], [], GlobalStreams()

        def watch(game: Any) -> None:
            frames.append(streams.run(_frame, game))
            rates.append(game.metadata.get("render_fps", 4))

        if play(self._rules, MatchSetup(match.number, match.seed, match.agents), watch)[0] != match:
            raise RuntimeError(
                f"game {match.number} of {self.game} went differently when played again, so there "
                "is no video of it; have the game and its agents draw only on their seeds"
            )
        path, fps = os.fspath(path), fps or rates[0]
        if path.lower().endswith(".gif"):
            iio.imwrite(path, frames, duration=1000 / fps, loop=0)
        else:
            # Most codecs need even sizes.
            even = [np.pad(f, [(0, n % 2) for n in f.shape[:2]] + [(0, 0)]) for f in frames]
            iio.imwrite(path, even, plugin="FFMPEG", fps=fps, macro_block_size=2)


def _seem_to_repeat(matches: list[Match]) -> bool:
    """Whether some agents, in the same seats, always ended a game in the same way."""
    endings: dict[tuple[str, ...], list[tuple[object, ...]]] = {}
    for match in matches:
        ending = match.length, match.outcomes, match.returns, match.eliminations
        endings.setdefault(tuple(match.agents.values()), []).append(ending)
    return any(_FEWEST_REPEATS <= len(each) == each.count(each[0]) for each in endings.values())


def _frame(game: Any) -> Any:
    frame: Any = None
    if getattr(game, "render_mode", "rgb_array") == "rgb_array":
        with contextlib.suppress(NotImplementedError):
            frame = game.render()
    if np.ndim(frame) != 3:
        raise ValueError(
            f"{game_name(game)} draws no pictures; have game_fn make it with "
            'render_mode="rgb_array"'
        )
    return np.array(frame, np.uint8)


def summarize(
    game: str, config: TournamentConfig, matches: list[Match], demonstrations: list[Demonstration]
) -> Results:
    def standing(agent: str, teams: Sequence[Sequence[Any]]) -> Standing:
        return _standing(
            [(m, team) for m in matches for team in teams if m.agents[team[0]] == agent]
        )

    standings = {agent: standing(agent, config.teams) for agent in config.agents}
    by_seat = {
        agent: {seat: standing(agent, [[seat]]) for seat in matches[0].agents}
        for agent in config.agents
    }
    return Results(game, standings, by_seat, matches, demonstrations, config)


def _standing(entries: list[tuple[Match, Sequence[Any]]]) -> Standing:
    """An entry is a game, and the seats that the agent held in it as one team."""
    games = len(entries)
    outcomes = [match.outcomes[team[0]] for match, team in entries]
    wins, ties, losses = map(outcomes.count, (WIN, TIE, LOSS))
    seats = [(match, seat) for match, team in entries for seat in team]
    eliminations = [0] * len(entries[0][0].agents)
    for match, seat in seats:
        if (step := match.eliminations.get(seat)) is not None:
            eliminations[sum(other < step for other in match.eliminations.values())] += 1
    moves = sum(match.moves[seat] for match, seat in seats)
    return Standing(
        games=games,
        wins=wins,
        ties=ties,
        losses=losses,
        win_rate=wins / games,
        tie_rate=ties / games,
        loss_rate=losses / games,
        win_interval=wilson_interval(wins, games),
        tie_interval=wilson_interval(ties, games),
        loss_interval=wilson_interval(losses, games),
        mean_return=statistics.fmean(match.returns[seat] for match, seat in seats),
        mean_length=statistics.fmean(match.length for match, _ in entries),
        eliminations=tuple(eliminations),
        seconds_per_move=sum(match.seconds[seat] for match, seat in seats) / max(moves, 1),
    )


def _cells(standing: Standing) -> list[str]:
    shares = (
        (standing.win_rate, standing.win_interval),
        (standing.tie_rate, standing.tie_interval),
        (standing.loss_rate, standing.loss_interval),
    )
    return [
        str(standing.games),
        *(f"{rate:.0%} ({100 * low:.0f}-{100 * high:.0f})" for rate, (low, high) in shares),
        f"{standing.mean_return:.2f}",
        f"{standing.mean_length:.1f}",
        "/".join(map(str, standing.eliminations)),
        f"{1000 * standing.seconds_per_move:.3f}",
    ]

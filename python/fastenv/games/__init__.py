"""Learners among opponents, games with Pommerman's protocol, and tournaments. See docs/games.md."""

from fastenv._common import packaging as _packaging

with _packaging.needs_extra("fastenv.games", "games", "pettingzoo"):
    import pettingzoo  # noqa: F401

from fastenv.games._frozen import frozen
from fastenv.games._lists import from_lists
from fastenv.games._match import Demonstration, Match
from fastenv.games._opponents import with_opponents
from fastenv.games._results import Results, Standing
from fastenv.games._tournaments import tournament

__all__ = [
    "Demonstration",
    "Match",
    "Results",
    "Standing",
    "from_lists",
    "frozen",
    "tournament",
    "with_opponents",
]

_packaging.publish(__name__, map(globals().get, __all__))

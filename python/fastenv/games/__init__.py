"""Learners among opponents, games with Pommerman's protocol, and tournaments. See docs/games.md."""

try:
    import pettingzoo  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"fastenv.games needs the games extra ({error}); run: pip install pettingzoo",
        name=error.name,
    ) from error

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

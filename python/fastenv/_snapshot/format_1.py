"""Format 1 named fastenv's classes and functions by private paths. This gives their labels."""

from typing import Any, NamedTuple


class GeneratorsState(NamedTuple):
    """What a game's global generators were stored as."""

    python: tuple[Any, ...]
    bit_generator: Any
    numpy: dict[str, Any]


LABELS = {
    "fastenv.adapter.Adapter": "adapter",
    "fastenv.adapter.Habits": "adapter settings",
    "fastenv.signatures.Takes": "keyword support",
    "fastenv.private_generators.PrivateGenerators": "global generators",
    "fastenv.private_generators._State": "global generators' state",
    "fastenv.seating.table.Table": "parallel game",
    "fastenv.seating.one_row.Solo": "one-seat game",
    "fastenv.seating.one_row.Turns": "turn-based game",
    "fastenv.seating.seat.Seat": "seat",
    "fastenv.games.opponents.HostedParallel": "parallel game with opponents",
    "fastenv.games.opponents.HostedTurns": "turn-based game with opponents",
    "fastenv.games.lineup.OpponentPool": "opponent pool",
    "fastenv.games.players.Player": "opponent",
    "fastenv.games.policies.Frozen": "frozen model",
    "fastenv.games.policies.SeatedPolicy": "frozen model in a seat",
    "fastenv.games.lists.ListGame": "game from lists",
    "fastenv.games.lists.JsonListGame": "game from lists, with JSON",
    "fastenv.games.lists._is_listed_alive": "default is_alive",
    "fastenv.games.match.Rules": "tournament rules",
    "fastenv.adaptation.adapt": "fastenv:adapt",
    "fastenv.batch.Batch": "fastenv:Batch",
    "fastenv.episode.Episode": "fastenv:Episode",
    "fastenv.errors.EnvTimeoutError": "fastenv:EnvTimeoutError",
    "fastenv.errors.SnapshotError": "fastenv:SnapshotError",
    "fastenv.errors.WorkerError": "fastenv:WorkerError",
    "fastenv.make.make_vec": "fastenv:make_vec",
    "fastenv.options.Options": "fastenv:Options",
    "fastenv.pool.Pool": "fastenv:Pool",
    "fastenv.rollout.run.run_episodes": "fastenv:run_episodes",
    "fastenv.snapshot.Snapshot": "fastenv:Snapshot",
    "fastenv.vector.VectorEnv": "fastenv:VectorEnv",
    "fastenv.games.lists.from_lists": "fastenv.games:from_lists",
    "fastenv.games.match.Demonstration": "fastenv.games:Demonstration",
    "fastenv.games.match.Match": "fastenv.games:Match",
    "fastenv.games.opponents.with_opponents": "fastenv.games:with_opponents",
    "fastenv.games.policies.frozen": "fastenv.games:frozen",
    "fastenv.games.results.Results": "fastenv.games:Results",
    "fastenv.games.results.Standing": "fastenv.games:Standing",
    "fastenv.games.tournaments.tournament": "fastenv.games:tournament",
}

# By label, the attributes that have since been renamed.
RENAMED = {"adapter": {"_habits": "_adapter_config"}}

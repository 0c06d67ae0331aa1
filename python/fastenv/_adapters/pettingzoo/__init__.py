"""PettingZoo games as a shard steps them. Nothing here imports PettingZoo."""

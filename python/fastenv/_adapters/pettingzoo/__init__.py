"""PettingZoo games as envs that a batch can step. Nothing here imports PettingZoo."""

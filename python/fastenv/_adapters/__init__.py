"""Old, odd, multi-agent and async envs as Gymnasium envs."""

"""Where envs live: in the caller, or in worker processes."""

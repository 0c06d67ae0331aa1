"""Where envs run: in the main process, in workers, in a native kernel or on Ray."""

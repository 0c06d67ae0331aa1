"""What runs beside the envs: a worker's main loop, and the env runner."""

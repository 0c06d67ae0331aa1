"""The snapshot file, and the state of one env."""

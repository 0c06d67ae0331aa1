"""Compiled steps for known envs and wrappers. CONTRIBUTING.md explains the design."""

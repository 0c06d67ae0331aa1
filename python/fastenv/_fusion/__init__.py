"""Compiled steps for known envs and wrappers. docs/fusion.md explains the design."""

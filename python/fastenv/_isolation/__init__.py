"""Whether an env keeps to itself, so that it can share a process. Judged from its code alone."""

from fastenv._isolation.inspection import inspect_env, inspect_factory, inspection_key
from fastenv._isolation.program import Findings

__all__ = ["Findings", "inspect_env", "inspect_factory", "inspection_key"]

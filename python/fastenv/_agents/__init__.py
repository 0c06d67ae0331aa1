"""What acts in an env: functions, objects with ``act``, and SB3 models."""

from fastenv._agents.agent import Agent, is_agent, method_of
from fastenv._agents.model import Model, as_model

__all__ = ["Agent", "Model", "as_model", "is_agent", "method_of"]

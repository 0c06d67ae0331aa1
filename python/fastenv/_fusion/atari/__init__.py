"""ale-py's AtariEnv, and the wrappers that Gymnasium and SB3 put round it."""

from fastenv._fusion.atari.layers import fuse

__all__ = ["fuse"]

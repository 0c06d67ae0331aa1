"""Gymnasium's classic control envs as C++ kernels. docs/fusion.md says what they honour."""

"""Gymnasium's classic control envs as C++ kernels. docs/native.md says what they honour."""

"""Simulators that dial in to the learner over gRPC. docs/dial-in.md describes it."""

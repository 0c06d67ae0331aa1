"""``fastenv bench``, and the measuring code that it shares with ``benchmarks/``."""

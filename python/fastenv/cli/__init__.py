"""The ``fastenv`` command. Its options and its JSON are public; these modules are not."""

from fastenv.cli.app import main

__all__ = ["main"]

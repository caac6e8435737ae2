"""The command line. Heavy libraries are imported inside the commands that need them."""

from bf16conv.cli.commands import main

__all__ = ["main"]

"""The `robowin` command."""

from robowin.cli.app import main

__all__ = ["main"]

"""The hook that puts robowin's dataset under LeRobot's trainer."""

from robowin.lerobot.trainer.command import main

__all__ = ["main"]

"""How long each command takes, from start to exit: `python benchmarks/commands.py DATASET`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMANDS = [
    "--help",
    "demo",
    "info {}",
    "check {}",
    "check {} --deep",
    "show {}",
    "stats {}",
    "convert {} copied",
    "convert {} encoded --codec av1 --episodes 0",
]


def main(dataset: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for command in COMMANDS:
            arguments, start = [word.format(dataset) for word in command.split()], time.perf_counter()
            subprocess.run([sys.executable, "-m", "robowin", *arguments], cwd=folder, check=True, capture_output=True)
            print(f"{command.format(dataset.name):50}{time.perf_counter() - start:6.2f} s", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

"""How long each command takes, from start to exit, and a script that reads one sample.

`python benchmarks/commands.py DATASET`
"""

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
    "episodes {}",
    "show {}",
    "cache {} --to cached --image-size 224x224",
    "bench {} --seconds 2",
    "stats {}",
    "convert {} copied",
    "convert {} encoded --codec av1 --episodes 0",
]
TRAINERS = {"robowin train": ["robowin", "train"], "lerobot-train": ["lerobot.scripts.lerobot_train"]}
TRAINING = (
    "--dataset.repo_id=a/b --policy.type=act --policy.pretrained_backbone_weights=null --policy.push_to_hub=false "
    "--trackio.enable=false --save_checkpoint=false --steps=3 --batch_size=2 --num_workers=2"
)
SCRIPT = "import sys; from {} import LeRobotDataset; LeRobotDataset('a/b', sys.argv[1])[0]"


def report(name, arguments, folder):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    print(f"{name:50}{time.perf_counter() - start:6.2f} s", flush=True)


def main(dataset):
    with tempfile.TemporaryDirectory() as folder:
        for command in COMMANDS:
            arguments = [word.format(dataset) for word in command.split()]
            report(command.format(dataset.name), ["-m", "robowin", *arguments], folder)
        for name, trainer in TRAINERS.items():
            places = [f"--dataset.root={dataset}", f"--output_dir={trainer[0]}"]
            report(f"{name}, three steps of ACT", ["-m", *trainer, *TRAINING.split(), *places], folder)
        for library in ("robowin", "lerobot.datasets") * 2:
            report(f"import {library}, open, and read a sample", ["-c", SCRIPT.format(library), dataset], folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

"""The ACT benchmark. From the repository's root: python -m benchmarks.act all configs/smoke.toml FOLDER"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.act.backends import BACKENDS, DEFAULT_BACKENDS
from benchmarks.act.compare import compare
from benchmarks.act.experiment import Experiment, read_experiment
from benchmarks.act.prepare import prepare
from benchmarks.act.run import run


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 1 if results disagree, and 2 for an error."""
    given = _parser().parse_args(argv)
    try:
        if given.command in ("prepare", "all"):
            prepare(_experiment(given.config, given.footage), given.folder)
        if given.command in ("run", "all"):
            for name in given.backends or _available(given.folder):
                print(f"Running {name}", file=sys.stderr)
                run(given.folder, name, given.device)
        if given.command in ("compare", "all"):
            places = given.results if given.command == "compare" else [given.folder]
            folder = places[0] if places[0].is_dir() else places[0].parent
            return 0 if compare(places, given.baseline, given.plot or folder / "comparison.png") else 1
    except (ValueError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    return 0


def _experiment(config: Path, footage: Path | None) -> Experiment:
    """Footage that the file names is relative to the file."""
    experiment = read_experiment(config)
    if footage is None and experiment.data.footage:
        footage = config.parent / Path(experiment.data.footage).expanduser()
    return replace(experiment, data=replace(experiment.data, footage=str(footage.resolve()) if footage else ""))


def _available(folder: Path) -> list[str]:
    if lacking := BACKENDS["lerobot-lance"].lacks(folder):
        print(f"Leaving out lerobot-lance, which needs {' and '.join(lacking)}.", file=sys.stderr)
    return [name for name in DEFAULT_BACKENDS if name != "lerobot-lance" or not lacking]


def _parser() -> argparse.ArgumentParser:
    config, folder, running, comparing = (argparse.ArgumentParser(add_help=False) for _ in range(4))
    config.add_argument("config", type=Path, help="an experiment, such as configs/smoke.toml")
    config.add_argument("--footage", type=Path, help="a dataset whose cameras give the pictures")
    folder.add_argument("folder", type=Path, help="where the data and the results are kept")
    running.add_argument("--backends", nargs="+", choices=list(BACKENDS), metavar="NAME", help=", ".join(BACKENDS))
    running.add_argument("--device", help="where to train; by default cuda, if there is one")
    comparing.add_argument("--baseline", metavar="NAME", help="the backend that ratios refer to")
    comparing.add_argument("--plot", type=Path, help="by default comparison.png, in the folder")
    parser = argparse.ArgumentParser("python -m benchmarks.act", description=__doc__)
    add = parser.add_subparsers(dest="command", required=True).add_parser
    add("prepare", parents=[config, folder], help="write the data, the split, the statistics and the plan")
    add("run", parents=[folder, running], help="measure backends, each in a fresh process")
    add("compare", parents=[comparing], help="check that results agree, print a table and draw a plot").add_argument(
        "results", type=Path, nargs="+", help="folders, or result files"
    )
    add("all", parents=[config, folder, running, comparing], help="prepare, run and compare")
    return parser


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main())

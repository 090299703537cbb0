import subprocess
import sys
import warnings
from importlib.metadata import version

import matplotlib.mathtext
import pytest

import robowin
from robowin.errors import SKIP_EPISODES, Message, Option, Problem, Remedy
from tests.support.commands import contents, run
from tests.support.lerobot_folders import data_name, write_folder

COMMANDS = ["demo", "info", "check", "episodes", "show", "stats", "convert", "cache", "bench", "train"]
HOSTILE = "\x1b[2J\x9b\u202e[bold]$\\nope{$\r\nend"


@pytest.mark.slow
def test_help_lists_every_command_and_imports_nothing_slow():
    finished = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "robowin", "--help"], capture_output=True, text=True
    )
    assert all(f"  {command} " in finished.stdout for command in COMMANDS)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "numpy", "pyarrow", "av", "matplotlib"}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["info data", "check data", "episodes data", "stats data", "convert data copy"])
def test_a_command_that_makes_no_tensor_does_not_wait_for_torch(tmp_path, command):
    write_folder(tmp_path / "data")
    line = [sys.executable, "-X", "importtime", "-m", "robowin", *command.split()]
    finished = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "pyarrow" in imported and "torch" not in imported


def test_version():
    assert run("--version")[:2] == (0, f"robowin {version('robowin')}\n")


def test_train_passes_on_its_arguments(monkeypatch):
    seen = []
    arguments = ["--help", "--policy.type=act", "-h", "--steps", "3"]
    monkeypatch.setattr("robowin.lerobot.trainer.main", seen.append)
    assert run("train", *arguments).status == 0
    assert seen == [arguments]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *((f"{command} nowhere", "nowhere") for command in ("demo", "info", "check", "show", "stats", "bench")),
        ("convert nowhere out", "nowhere"),
        ("convert data data", "inside the source"),
        ("convert data .", "overwrites nothing"),
        ("convert data out --rename action", "OLD=NEW"),
        ("convert data out --without actoin", "actoin"),
        ("convert data out --cameras gif", "--cameras must be"),
        ("convert data out --codec gif", "Choose from"),
        ("convert data out --episodes 3-1", "must rise"),
        ("convert data out --episodes ,", "names no episode"),
        ("convert data out --without task", "always has tasks"),
        ("convert data memory://bucket/out", "only to local disks"),
        ("cache data --to memory://bucket/out", "only to local disks"),
        ("stats data -o data/meta/info.json", "would be lost"),
        ("stats data -o data/data/chunk-000/file-000.parquet", "would be lost"),
        ("stats data -o data/meta/stats.json", "Add --lerobot"),
        ("show data --episode 9", "unknown episodes"),
        ("show data --episode first", "first"),
        ("show data --frame 5", "frames 0 to 4"),
        ("show data --columns task", "cannot be drawn"),
        ("show data -o picture.doc", "not supported"),
        ("show data -o data/picture.png", "inside the dataset"),
        ("demo data -o data", "inside the dataset"),
        ("stats data --columns task", "not numbers"),
        ("stats data --quantiles half", "0.01,0.99"),
        ("info data --image-size big", "224x224"),
        ("info data/meta/info.json", "info.json"),
        ("cache data --to cache", "nothing to cache"),
        ("show data --horizon 8", "--frame"),
        ("demo --group-key take", "dataset of your own"),
        ("stats data --seed 1", "--validation-share"),
        ("stats data --columns ,", "names no column"),
        ("convert data out --without ,", "names no column"),
        ("convert data out --rename action=a,action=b", "two new names"),
        ("info data --image-size 8x8", "no camera"),
        ("bench data --cache=", "auto, off"),
        ("info data --image-size 0x4", "224x224"),
        ("bench data --frames 2", "apply to cameras"),
        ("bench data --seconds 0", "above 0"),
        ("frobnicate", "No such command"),
    ],
)
def test_a_mistake_is_a_short_message(tmp_path, monkeypatch, line, message):
    monkeypatch.chdir(tmp_path)
    before = contents(write_folder(tmp_path / "data", camera=None))
    status, out, err = run(*line.split())
    assert status != 0 and message in out + err and len((out + err).splitlines()) <= 6
    assert [path.name for path in tmp_path.iterdir()] == ["data"] and contents(tmp_path) == before


def test_skipping_is_offered_only_by_a_command_that_can(tmp_path):
    (write_folder(tmp_path / "data", camera=None) / data_name("v3.0", 1)).unlink()
    assert "--on-damage skip" in run("stats", tmp_path / "data").err
    assert 'on_damage="skip"' in run("check", tmp_path / "data").out
    refusal = run("show", tmp_path / "data", "--episode", 2, "-o", tmp_path / "a.png").err
    assert "Restore the file" in refusal and "skip" not in refusal.replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("demo data", "Restore it, or pass --group-key none."),
        ("info data", "Restore it, or pass --group-key none, or give --image-size 8x12."),
        (
            "convert data out",
            "Restore it, or pass --on-damage skip to leave those episodes out, or pass --group-key none, "
            "or give --image-size 8x12, or pass --no-swap-red-blue.",
        ),
    ],
)
def test_a_remedy_has_the_flags_of_its_command_and_no_others(monkeypatch, line, remedy):
    offered = Remedy(
        "restore it",
        SKIP_EPISODES,
        Message("pass ", Option("group_key", None)),
        Message("give ", Option("image_size", (8, 12))),
        Message("pass ", Option("swap_red_blue", False)),
        Message("filter with ", Option("where")),
    )

    def fail(*_):
        raise robowin.DatasetError(Problem("image_size", (), "group_key=None is its text", offered))

    monkeypatch.setattr("robowin.cli.source.Source.detect_cameras", fail)
    assert run(*line.split()).err == f"Error: image_size: group_key=None is its text. {remedy}\n"


def test_train_warns_in_its_own_flags(monkeypatch):
    warning = UserWarning(Remedy(SKIP_EPISODES, Message("set ", Option("episodes")), Message("set ", Option("fps"))))
    monkeypatch.setattr("robowin.lerobot.trainer.main", lambda _: warnings.warn(warning, stacklevel=1))
    printed = run("train").err
    assert printed == "Warning: Pass --on-damage=skip to leave those episodes out, or set --dataset.episodes.\n"


def test_text_from_a_dataset_stays_text(tmp_path, monkeypatch):
    columns = {"episode_index": [0, 0], "frame_index": [0, 1], "task": [HOSTILE] * 2, "x": [[1.0, 1.0]] * 2}
    options = {"rename": {"x": HOSTILE.replace("\\", "")}, "robot_type": HOSTILE}
    options["dimension_names"] = {options["rename"]["x"]: [HOSTILE, "_hidden"]}
    root = robowin.write_lerobot(robowin.open_table(columns), tmp_path / "data", fps=10, **options)
    monkeypatch.setattr(matplotlib.mathtext.MathTextParser, "parse", lambda *_, **__: pytest.fail("typeset"))
    for line in (["info"], ["check"], ["stats"], ["stats", "--columns", "y"], ["show", "-o", tmp_path / "a.png"]):
        _, out, err = run(*line, root)
        assert (out + err).replace("\n", "").isprintable()
        assert "Saved" in out or r"\x1b[2J\x9b\u202e[bold]$" in out + err

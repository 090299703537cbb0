import sys

import pytest

from robowin.lerobot.trainer import main
from robowin.lerobot.trainer_lists import split_names
from robowin.lerobot.trainer_options import ReadingOptions, split_flags


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["--image-size=224x320"], {"image_size": [224, 320]}),
        (["--image_size", "[224, 320]"], {"image_size": [224, 320]}),
        (["--image-size=96"], {"image_size": [96, 96]}),
        (["--cameras=top, wrist"], {"cameras": ["top", "wrist"]}),
        (['--columns=["état", "action"]'], {"columns": ["état", "action"]}),
        (["--cameras=none"], {"cameras": []}),
        (["--cache=8GB", "--on_damage=skip"], {"cache": "8GB", "on_damage": "skip"}),
        (["--cache=false"], {"cache": "off"}),
        (["--shuffle=pool", "--pool-size", "4096"], {"shuffle": "pool", "pool_size": 4096}),
    ],
)
def test_our_flags_are_taken_out_and_the_rest_stay_in_order(argv, expected):
    stock = ["--steps", "3", "--config_path=a b.json", "--c=1"]
    assert split_flags([*stock[:2], *argv, *stock[2:]]) == (expected, stock)


@pytest.mark.parametrize(
    "flag",
    [
        "--image-size=big",
        "--image-size=0x4",
        "--on-damage=ignore",
        "--cache=",
        "--cache",
        "--pool-size=0",
        "--shuffle=no",
        "--skip-idle=maybe",
        "--dataset.repo_id=[a, b",
        "--dataset.weights=[1, -1]",
        "--dataset.weights=many",
        "--dataset.episodes=[[0], 1]",
    ],
)
def test_a_bad_value_names_its_flag(flag):
    with pytest.raises(ValueError, match=flag.partition("=")[0]):
        main([flag])


def test_saved_options_name_the_same_cache_folder_from_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ReadingOptions(**split_flags(["--cache=frames"])[0]).save(tmp_path / "checkpoint")
    monkeypatch.chdir(tmp_path / "checkpoint")
    assert ReadingOptions.load_from(tmp_path / "checkpoint").cache_option == tmp_path / "frames"


def test_without_lerobot_it_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "lerobot.scripts.lerobot_train", None)
    with pytest.raises(ImportError, match=r'pip install "lerobot\[training\]==0\.7\.1"'):
        main(["--policy.type=act"])


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("lab/cups", ["lab/cups"]),
        ("[lab/cups, 007]", ["lab/cups", "007"]),
        ('["a, b", "s3://bucket/é"]', ["a, b", "s3://bucket/é"]),
        ("lab/cups,lab/plates", ["lab/cups", "lab/plates"]),
        ("[old], day 1", ["[old], day 1"]),
    ],
)
def test_a_list_of_datasets_stays_text_and_a_folder_is_no_list(text, names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "[old], day 1").mkdir()
    assert split_names(text) == names

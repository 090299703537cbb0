"""The commands other than `check`."""

import json
import re
from xml.etree import ElementTree

import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import robowin
from robowin.cli import bench
from robowin.cli.simulation import simulate
from tests.support.commands import contents, run
from tests.support.frame_tables import every, frames, saved, with_cells
from tests.support.lerobot_folders import ACTION, CAMERA, STATE, TASKS, data_name, edited_info, video_name, write_folder
from tests.support.video_files import encode_frame, numbered_frame, shown_numbers


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("undamaged"))


@pytest.fixture
def damaged(tmp_path):
    """Episode 0 has lost its video, and episode 2 its rows."""
    root = write_folder(tmp_path / "damaged", "v2.1")
    (root / video_name("v2.1", 0)).unlink()
    (root / data_name("v2.1", 2)).write_bytes(b"")
    return root


def drawn(*arguments):
    """The texts in the picture that `show` draws. Matplotlib puts each in a comment of an SVG."""
    assert run("show", *arguments, "-o", "new/picture.svg").status == 0
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    return [node.text.strip() for node in ElementTree.parse("new/picture.svg", parser).iter(ElementTree.Comment)]


def test_info_tells_the_share_that_is_cached_and_advises_only_if_it_is_small(root, monkeypatch):
    assert "100% of the frames" in run("info", root).out and "pool" not in run("info", root).out
    monkeypatch.setattr("robowin.media.memory_cache.Budget.ceiling", lambda _: 4 * 3 * 32 * 48)
    assert run("info", root, "--json").json["cached_share"] == 0.25
    assert "25% of the frames" in run("info", root).out and 'shuffle="pool"' in run("info", root).out


def test_info(root):
    summary = run("info", root, "--json").json
    assert (summary["format"], summary["episodes"], summary["frames"]) == ("LeRobot v3.0", 3, 16)
    assert summary["tasks"] == {TASKS[0]: 9, TASKS[1]: 7}
    assert summary["cache_bytes"] == 16 * 3 * 32 * 48
    assert run("info", root, "--json", "--image-size", "8x10").json["cache_bytes"] == 16 * 3 * 8 * 10
    assert run("info", root, "--json", "--image-size", "[8, 10]").json["cache_bytes"] == 16 * 3 * 8 * 10
    assert re.search(rf"{CAMERA} +uint8 +\[3, 32, 48\] +video, h264, yuv420p", run("info", root).out)


def test_info_on_a_damaged_dataset(damaged):
    status, out, _ = run("info", damaged)
    assert status == 0
    assert re.search(r"Damaged episodes +2", out) and re.search(rf"{CAMERA} +unreadable: .* missing", out)


def test_info_on_a_table_with_its_own_keys(tmp_path):
    path = saved(frames(images=True).rename_columns({"episode_index": "run"}), tmp_path / "frames.parquet")
    out = run("info", path, "--group-key", "run", "--image-columns", "image").out
    assert re.search(r"Format +Parquet", out) and "images, PNG" in out


def test_show_an_episode(root):
    texts = drawn(root, "--episode", "1")
    assert {"Episode 1: 7 frames, 0.7 s", TASKS[1], CAMERA, STATE, ACTION, "x", "frame 6"} <= set(texts)
    assert "padding" not in texts


def test_show_marks_the_padding_of_a_window(root):
    texts = drawn(root, "--frame", "1", "--history", "3", "--horizon", "8")
    assert {"frame -1 (padding)", "frame 0", "frame 1 (anchor)"} <= set(texts)
    assert texts.count("padding") == 2
    assert "padding" not in drawn(root, "--frame", "-3", "--history", "3", "--horizon", "3")


def test_show_leaves_out_a_camera_without_video(damaged):
    status, _, err = run("show", damaged)
    assert status == 0 and f"{CAMERA!r} is left out" in err
    assert Image.open("robowin-show.png").format == "PNG"


def test_stats_of_the_training_split(root):
    run("stats", root, "--validation-share", "0.3", "--seed", "1", "--quantiles", "0.25", "-o", "out/stats.json")
    train, _ = robowin.open_table(root).split(0.3, seed=1)
    expected = robowin.compute_stats(train, columns=[STATE, ACTION], quantiles=[0.25], seed=1)
    assert robowin.Statistics.load("out/stats.json") == expected


def test_stats_as_a_table_and_for_lerobot(root):
    assert re.search(r"x +0\.5 +4\.5 +2\.5 ", run("stats", root, "--episodes", "0", "--columns", ACTION).out)
    stats = run("stats", root, "--episodes", "1-2", "--columns", f"{STATE},{CAMERA}", "--lerobot").json
    assert (stats[STATE]["min"], np.shape(stats[CAMERA]["mean"])) == ([5, 0], (3, 1, 1))


def test_measuring_into_a_dataset_keeps_the_statistics_of_its_cameras(root, tmp_path):
    stored = robowin.write_lerobot(robowin.open_table(root), "copy") / "meta/stats.json"
    before = json.loads(stored.read_bytes())
    assert run("stats", "copy", "--episodes", "0", "--lerobot", "-o", stored).status == 0
    after = json.loads(stored.read_bytes())
    assert (after.keys(), after[CAMERA], after[ACTION]["count"]) == (before.keys(), before[CAMERA], [5])
    stored.write_text("{")
    assert run("stats", "copy", "--lerobot", "-o", stored).status == 0
    assert json.loads(stored.read_bytes())[ACTION] == before[ACTION]


def test_stats_without_a_measurement(tmp_path):
    path = saved(frames().drop_columns(["number", "state"]), tmp_path / "frames.parquet")
    assert "no numeric measurements" in run("stats", path).err


@pytest.mark.parametrize("command", ["info", "check", "show", "stats"])
def test_a_table_without_frames_is_named_as_such(tmp_path, command):
    status, out, err = run(command, saved(frames().slice(0, 0), tmp_path / "frames.parquet"))
    assert status == 1 and "there are no frames" in out + err


@pytest.mark.parametrize(("chosen", "count"), [("1", 4), ("1-2", 7), ("12-31", 6)])
def test_episodes_whose_text_ids_look_like_numbers(tmp_path, chosen, count):
    path = saved(frames(ids=["1", "12-31", "2"]), tmp_path / "frames.parquet")
    assert f"state (count {count})" in run("stats", path, "--episodes", chosen).out
    assert "Episode 1: 4 frames" in drawn(path, "--episode", "1")


@pytest.mark.parametrize("command", ["info", "check"])
def test_a_report_leaves_out_the_password_of_a_uri(command):
    with fsspec.open("memory://me:secret@host/frames.parquet", "wb") as file:
        pq.write_table(frames(), file)
    outcome = run(command, "memory://me:secret@host/frames.parquet", "--json")
    assert outcome.json["path"] == "memory://host/frames.parquet" and "secret" not in outcome.out


def test_convert_leaves_out_the_timestamps_of_a_lerobot_dataset(root):
    for target, options in (("with", []), ("without", ["--without", "timestamp"])):
        assert run("convert", root, target, "--fps", "20", *options).status == 0
        assert ("source_timestamp" in robowin.open_table(target).kinds) == (target == "with")


def test_convert_with_options(tmp_path):
    path = saved(frames(ids="abc", images=True), tmp_path / "frames.parquet")
    options = "--fps 5 --episodes a,c --without note --rename state=action --image-columns image --codec h264 --task go"
    assert run("convert", path, "out", *options.split())[:2] == (0, "Wrote 2 episodes and 7 frames to out.\n")
    table = robowin.open_table("out")
    assert shown_numbers(every(table, "image")) == every(table, "action")[:, 0].tolist() == [0, 1, 2, 3, 10, 11, 12]
    assert (table.fps, "note" in table.kinds, every(table, "task")[0]) == (5, False, "go")


def test_convert_refuses_damage_unless_told_to_skip_it(damaged, tmp_path):
    before = contents(tmp_path)
    assert run("convert", damaged, "out").status == 1
    assert contents(tmp_path) == before and not (tmp_path / "out").exists()
    status, _, err = run("convert", damaged, "out", "--on-damage", "skip")
    assert status == 0 and "Left out 2 damaged episodes" in err
    assert shown_numbers(every(robowin.open_table("out"), CAMERA)) == list(range(5, 12))


def test_convert_stays_out_of_a_folder_of_parquet_files(tmp_path):
    saved(frames(), tmp_path / "frames/a.parquet")
    assert "inside the source" in run("convert", "frames", "frames/out", "--fps", "10").err


def test_cache_is_filled_once(root, tmp_path):
    assert "Wrote 16 frames" in run("cache", root, "--to", "cache", "--image-size", "24x32").out
    dataset = robowin.LeRobotDataset(root, cache=tmp_path / "cache", image_size=(24, 32))
    assert shown_numbers(dataset.get_batch(range(16))[CAMERA]) == list(range(16))
    assert dataset.cache_info().hit_rate == 1


def test_the_simulated_dataset(tmp_path):
    root = simulate(tmp_path / "demo")
    dataset = robowin.LeRobotDataset(root)
    assert (dataset.fps, dataset.num_episodes, dataset.meta.video_keys) == (30, 6, [CAMERA])
    assert [dataset[0][name].shape for name in (CAMERA, STATE, ACTION)] == [(3, 96, 96), (2,), (2,)]
    assert json.loads(run("check", root, "--deep", "--json").out)["findings"] == []


@pytest.mark.slow
def test_the_demo_learns_and_runs_twice():
    for verb in ("Made", "Found"):
        status, out, _ = run("demo")
        before, after = map(float, re.search(r"loss fell from (\d+\.\d+) to (\d+\.\d+)", out).groups())
        assert (status, out.split()[0]) == (0, verb) and after < before / 2
        assert Image.open("robowin-demo/window.png").width > 1000


@pytest.mark.slow
def test_the_demo_on_a_single_episode_without_its_video(tmp_path):
    root = write_folder(tmp_path / "source", lengths=[40])
    (root / video_name("v3.0", 0)).unlink()
    before = contents(root)
    status, out, _ = run("demo", root)
    assert status == 0 and "25 windows to fit, 8 held out" in out
    assert contents(root) == before


@pytest.mark.slow
def test_bench(root):
    status, out, _ = run("bench", root, "--seconds", "0.2", "--batch-size", "4", "--columns", f"{CAMERA},{ACTION}")
    assert status == 0 and len(re.findall(r"\d/s", out)) == 4


@pytest.mark.slow
def test_bench_does_not_take_a_few_cached_samples_for_a_later_epoch(root):
    one_frame = 3 * 32 * 48
    options = f"--seconds 1e-9 --batch-size 1 --shuffle pool --cache {one_frame} --columns {CAMERA},{ACTION}"
    status, out, _ = run("bench", root, *options.split())
    assert status == 0 and "read 1 of 16 samples" in out
    assert int(re.search(r"hit rate of (\d+)%", out)[1]) < 50


def test_images_in_a_binary_column_are_found(tmp_path):
    path = saved(frames(images=True).append_column("blob", [[b"\x00\x01"] * 13]), tmp_path / "frames.parquet")
    notes = {column["name"]: column["note"] for column in run("info", path, "--json").json["columns"]}
    assert notes["image"].startswith("images, PNG") and not notes["blob"]
    assert "Wrote 13 frames" in run("cache", path, "--to", "cached").out
    robowin.write_lerobot(robowin.open_table(path, columns=["image"]), "by-call", fps=5)
    assert run("convert", path, "by-command", "--fps", "5").status == 0
    assert [robowin.open_table(target).kinds["image"] for target in ("by-call", "by-command")] == ["camera"] * 2


def test_a_remedy_names_flags_and_leaves_the_datasets_names(tmp_path):
    path = saved(frames().rename_columns({"frame_index": "order_key"}), tmp_path / "sort_by/frames.parquet")
    for command in ("info", "check"):
        status, out, err = run(command, path)
        assert status == 1 and all(text in out + err for text in ("--order-key none", "'order_key'", str(path)))
    assert run("info", path, "--sort-by", "order_key", "--json").json["frames"] == 13


@pytest.mark.parametrize("odd", [None, encode_frame(numbered_frame(0, 16, 16))], ids=["sparse", "cropped"])
def test_images_that_make_no_camera_stay_cells(tmp_path, odd):
    path = saved(with_cells(frames(images=True), "image", {2: odd, 7: odd}), tmp_path / "frames.parquet")
    assert run("check", path, "--deep").status == run("convert", path, "out", "--fps", "5").status == 0
    assert robowin.open_table("out").kinds["image"] == "cells"


def test_a_file_named_like_an_argument_keeps_its_name():
    assert all(name in run("info", name).err for name in ("image_size_224.parquet", "sort_by.parquet"))


def test_show_gives_each_joint_a_panel_with_the_action_over_the_state(root, tmp_path):
    texts = drawn(root)
    assert (texts.count("x"), texts.count("y")) == (1, 1)
    with edited_info(other := write_folder(tmp_path / "other", camera=None)) as info:
        info["features"][ACTION]["names"] = ["x_speed", "y_speed"]
    texts = drawn(other)
    assert texts.index("y") < texts.index(STATE) < texts.index("x_speed") < texts.index(ACTION)


def test_bench_reads_any_table_and_has_no_peer_there(tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "measure", bench._measure_here)
    monkeypatch.setattr(bench, "choose_num_workers", lambda: 0)
    table = frames(ids="abc", images=True).rename_columns({"episode_index": "take", "state": "action"})
    path = saved(table, tmp_path / "a.parquet")
    status, out, _ = run(
        "bench", path, *["--group-key", "take", "--frames", "2", "--batch-size", "5", "--image-size", "8x8"]
    )
    assert status == 0 and len(re.findall(r"\d/s", out)) == 4
    assert "Cache: 13 frames" in out and "it does not read Parquet" in out

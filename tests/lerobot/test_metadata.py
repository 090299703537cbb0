from pathlib import Path

import numpy as np
import pytest

from robowin import LeRobotDatasetMetadata
from tests.support.lerobot_folders import (
    ACTION,
    CAMERA,
    STATE,
    TASKS,
    VERSIONS,
    data_name,
    edited_info,
    edited_rows,
    video_name,
    write_folder,
    write_json,
)


@pytest.mark.parametrize("version", VERSIONS)
def test_every_format_is_described_as_the_newest(tmp_path, version):
    pytest.importorskip("datasets")
    meta = LeRobotDatasetMetadata(write_folder(tmp_path, version, ids=[0, 3, 5], episodes_per_file=1))
    assert (meta.fps, meta.total_episodes, meta.total_frames, meta.camera_keys) == (10, 3, 16, [CAMERA])
    assert (meta.info.robot_type, meta.info["robot_type"], meta.shapes[STATE]) == ("toy", "toy", (2,))
    assert list(meta.episodes["dataset_from_index"]) == [0, 5, 12]
    assert (meta.episodes[1]["dataset_to_index"], meta.episodes[1]["tasks"]) == (12, [TASKS[1]])
    assert (meta.tasks.iloc[1].name, meta.get_task_index(TASKS[1]), meta.get_task_index("?")) == (TASKS[1], 1, None)
    file = 1 if version == "v3.0" else 3
    assert meta.get_data_file_path(3) == Path(data_name(version, file))
    assert meta.get_video_file_path(3, CAMERA) == Path(video_name(version, file))
    with pytest.raises(IndexError):
        meta.get_data_file_path(1)


def test_statistics_of_episodes_are_pooled_by_count(tmp_path):
    whole = LeRobotDatasetMetadata(write_folder(tmp_path / "whole", "v2.0", camera=None)).stats
    root = write_folder(tmp_path / "pooled", "v2.1", camera=None)
    with edited_rows(root / "meta/episodes_stats.jsonl") as rows:
        for row in rows:
            row["stats"][ACTION] |= dict.fromkeys(["q01", "q99"], row["stats"][ACTION]["mean"])
        rows.append(rows[0] | {"episode_index": 99})
    pooled = LeRobotDatasetMetadata(root).stats
    for feature, stats in whole.items():
        for name, values in stats.items():
            assert (pooled[feature][name].shape, pooled[feature][name].dtype) == (values.shape, values.dtype)
            np.testing.assert_allclose(pooled[feature][name], values)
    assert (pooled[ACTION]["q01"][0], pooled[ACTION]["q99"][0]) == (2.5, 14)


@pytest.mark.parametrize("name", ["stats.json", "episodes_stats.jsonl"])
def test_statistics_written_as_text_or_null_are_numbers(tmp_path, name):
    stats = {ACTION: {"mean": ["1.5", "-2e0"], "max": [3, None]}}
    (write_folder(tmp_path, "v2.1", camera=None) / "meta/episodes_stats.jsonl").unlink()
    write_json(tmp_path / "meta" / name, stats if name == "stats.json" else {"episode_index": 0, "stats": stats})
    found = LeRobotDatasetMetadata(tmp_path).stats[ACTION]
    np.testing.assert_array_equal([found["mean"], found["max"]], [[1.5, -2], [3, np.nan]], strict=True)


def test_depth_statistics_are_rescaled_once(tmp_path):
    with edited_info(write_folder(tmp_path, camera=None)) as info:
        info["features"][STATE]["info"] = {"is_depth_map": True, "depth_unit": "m"}
    meta = LeRobotDatasetMetadata(tmp_path)
    for unit, largest in ("mm", 15_000), ("mm", 15_000), ("m", 15):
        meta.rescale_depth_stats(unit)
        assert (meta.stats[STATE]["max"][0], meta.stats[STATE]["count"][0]) == (largest, 16)

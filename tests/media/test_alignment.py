import re

import numpy as np
import pytest

from robowin import DatasetError
from tests.support.cameras import video_camera, video_source
from tests.support.footage import shown_numbers, write_video


@pytest.fixture(scope="module")
def thirty_frames(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "video.mp4", range(30), gop=7)


def numbers(path, lengths, **options):
    """Read one row at a time, so that a cache fills from its neighbours."""
    camera = video_camera(path, lengths, cache="auto", **options)
    return [shown_numbers(camera.take(np.array([row])))[0] for row in range(np.sum(lengths))]


def spoiled(path, lengths, **options):
    return [episode for found in video_source(path, lengths, **options).damage() for episode in found.episodes]


def test_one_frame_a_row_wins_over_timestamps(thirty_frames):
    assert numbers(thirty_frames, [10, 20], timestamps=np.arange(30) * 0.137 + 5) == [*range(30)]


@pytest.mark.parametrize("ends_s", [[1.0, 3.0], [0.9, 2.9]])
def test_the_end_may_name_the_last_frame_or_the_end(thirty_frames, ends_s):
    assert numbers(thirty_frames, [10, 20], ends_s=ends_s) == [*range(30)]


def test_spare_frames_are_passed_over_by_time(thirty_frames):
    found = numbers(thirty_frames, [3, 4], starts_s=[0, 2], timestamps=[0, 0.2, 0.4, 0.1, 0.1, 0.5, 0.9])
    assert found == [0, 2, 4, 21, 21, 25, 29]


def test_the_error_gives_a_tolerance_that_passes(thirty_frames):
    timestamps = [0, 0.13, 0.2]
    with pytest.raises(DatasetError, match=r"video\.mp4 \(episode 0\)") as caught:
        numbers(thirty_frames, [3], timestamps=timestamps)
    tolerance_s = float(re.search(r"pass tolerance_s=([\d.]+)", str(caught.value))[1])
    assert tolerance_s == pytest.approx(0.03, abs=1e-5)
    assert numbers(thirty_frames, [3], timestamps=timestamps, tolerance_s=tolerance_s) == [0, 1, 2]


def test_float32_times_past_1024_seconds_match(tmp_path):
    path = write_video(tmp_path / "slow.mp4", range(30), fps=3 / 1000)
    timestamps = (np.arange(20) * 1000 / 3).astype(np.float32)
    assert numbers(path, [20], fps=3 / 1000, timestamps=timestamps) == [*range(20)]


@pytest.mark.parametrize(
    ("lengths", "options", "expected"),
    [
        ([10, 10, 11], {}, [0, 1, 2]),
        ([10, 10, 10], {"ends_s": [1, 2, 3.1]}, [0, 1, 2]),
        ([10, 10, 11], {"timestamps": np.r_[:10, :10, :11] * 0.08}, [0, 1, 2]),
        ([10, 10, 11], {"fps": 12, "starts_s": [0, 1, 2], "ends_s": [0.9, 1.9, 3.0]}, [0, 1, 2]),
        ([28], {"timestamps": np.zeros(28)}, [0]),
        ([10, 10, 10, 5], {}, [0, 1, 2, 3]),
        ([10, 12, 10], {"starts_s": [0, 1, 2]}, [1]),
        ([10, 10, 10], {"starts_s": [0, 0.8, 2]}, [0, 1]),
        ([10, 10, 10], {"starts_s": [0, 0, 0]}, [0, 1, 2]),
        ([10, 10, 10], {"starts_s": [0, 1, np.nan]}, [0, 1, 2]),
    ],
)
def test_episodes_that_cannot_be_placed_are_damaged(thirty_frames, lengths, options, expected):
    assert spoiled(thirty_frames, lengths, **options) == expected


def test_a_sound_episode_is_served_beside_a_damaged_one(thirty_frames):
    camera = video_camera(thirty_frames, [10, 12, 10], starts_s=[0, 1, 2], cache="auto")
    assert shown_numbers(camera.take(np.array([9, 22]))) == [9, 20]
    with pytest.raises(DatasetError, match="run into the next episode's frames"):
        camera.take(np.array([10]))

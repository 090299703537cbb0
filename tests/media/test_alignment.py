import re

import numpy as np
import pytest

from robowin import DatasetError
from robowin.errors import Problem
from robowin.media.video_alignment import Clips, align
from tests.support.cameras import video_camera, video_source
from tests.support.video_files import shown_numbers, write_video


@pytest.fixture(scope="module")
def thirty_frames(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "video.mp4", range(30), gop=7)


def read_numbers(path, lengths, **options):
    """Read one row at a time, so that a cache fills from its neighbours."""
    camera = video_camera(path, lengths, cache="auto", **options)
    return [shown_numbers(camera.take(np.array([row])))[0] for row in range(np.sum(lengths))]


def list_damaged(path, lengths, **options):
    return [episode for found in video_source(path, lengths, **options).damage() for episode in found.episodes]


def test_one_frame_a_row_wins_over_timestamps(thirty_frames):
    assert read_numbers(thirty_frames, [10, 20], timestamps=np.arange(30) * 0.137 + 5) == [*range(30)]


@pytest.mark.parametrize("ends_s", [[1.0, 3.0], [0.9, 2.9]])
def test_the_end_may_name_the_last_frame_or_the_end(thirty_frames, ends_s):
    assert read_numbers(thirty_frames, [10, 20], ends_s=ends_s) == [*range(30)]


def test_spare_frames_are_passed_over_by_time(thirty_frames):
    found = read_numbers(thirty_frames, [3, 4], starts_s=[0, 2], timestamps=[0, 0.2, 0.4, 0.1, 0.1, 0.5, 0.9])
    assert found == [0, 2, 4, 21, 21, 25, 29]


def test_the_error_gives_a_tolerance_that_passes(thirty_frames):
    timestamps = [0, 0.13, 0.2]
    with pytest.raises(DatasetError, match=r"video\.mp4 \(episode 0\)") as caught:
        read_numbers(thirty_frames, [3], timestamps=timestamps)
    tolerance_s = float(re.search(r"Pass tolerance_s=([\d.]+)", str(caught.value))[1])
    assert tolerance_s == pytest.approx(0.03, abs=1e-5)
    assert read_numbers(thirty_frames, [3], timestamps=timestamps, tolerance_s=tolerance_s) == [0, 1, 2]


def test_float32_times_past_1024_seconds_match(tmp_path):
    path = write_video(tmp_path / "slow.mp4", range(30), fps=3 / 1000)
    timestamps = (np.arange(20) * 1000 / 3).astype(np.float32)
    assert read_numbers(path, [20], fps=3 / 1000, timestamps=timestamps) == [*range(20)]


@pytest.mark.parametrize(
    ("lengths", "options", "expected"),
    [
        ([10, 10, 11], {}, [0, 1, 2]),
        ([10, 10, 9], {"ends_s": [1, 2, 3.1]}, [0, 1, 2]),
        ([10, 10, 11], {"timestamps": np.r_[:10, :10, :11] * 0.08}, [0, 1, 2]),
        ([10, 10, 11], {"fps": 12, "starts_s": [0, 1, 2], "ends_s": [0.9, 1.9, 3.0]}, [0, 1, 2]),
        ([28], {"timestamps": np.zeros(28)}, [0]),
        ([10, 10, 10, 5], {}, [0, 1, 2, 3]),
        ([10, 12, 10], {"starts_s": [0, 1, 2]}, [1]),
        ([10, 10, 10], {"starts_s": [0, 0.8, 2]}, [0, 1]),
        ([10, 10, 10], {"starts_s": [0, 0, 0]}, [0, 1, 2]),
        ([10, 10, 5], {"starts_s": [0, 1, np.nan]}, [2]),
        ([10, 10, 5], {"starts_s": [0, 1, 1058], "ends_s": [1, 2, 1058.5]}, [2]),
        ([10, 10, 5], {"starts_s": [0, 0.3, 2], "ends_s": [1, 2, 2.5]}, [1]),
        ([10, 10, 5], {"ends_s": [1058, 2, 2.5]}, []),
        ([5] * 5, {"starts_s": [0, 0.475, 0.93, 1.425, 1.9]}, [1, 2, 3, 4]),
    ],
)
def test_episodes_that_cannot_be_placed_are_damaged(thirty_frames, lengths, options, expected):
    assert list_damaged(thirty_frames, lengths, **options) == expected


def test_an_undamaged_episode_is_served_beside_a_damaged_one(thirty_frames):
    camera = video_camera(thirty_frames, [10, 12, 10], starts_s=[0, 1, 2], cache="auto")
    assert shown_numbers(camera.take(np.array([9, 22]))) == [9, 20]
    with pytest.raises(DatasetError, match="run into the next episode's frames"):
        camera.take(np.array([10]))


@pytest.mark.parametrize(
    "options",
    [
        {"starts_s": [0, 1, 1058], "ends_s": [1, 2, 1059]},
        {"starts_s": [0, 1, np.nan]},
        {"starts_s": [0, 0.8, 2], "ends_s": [1, 2, 3]},
        {"starts_s": [0, 0.95, 1.9]},
        {"starts_s": [0, 3, 6], "ends_s": [3, 6, 9]},
        {"starts_s": [0, 0.5, 1]},
        {"starts_s": [40, 41, 42]},
        {"ends_s": [1, 2, 3.1]},
    ],
    ids=str,
)
def test_a_file_with_one_frame_a_row_overrules_wrong_offsets(thirty_frames, options):
    assert read_numbers(thirty_frames, [10, 10, 10], **options) == [*range(30)]


@pytest.mark.parametrize(
    ("lengths", "options", "expected"),
    [
        ([10, 10, 10], {}, []),
        ([10, 10, 10], {"starts_s": [2, 0, 1]}, []),
        ([10, 10, 10], {"ends_s": [1, 2, 3.1]}, []),
        ([10, 10, 10], {"starts_s": [0, 0.8, 2], "ends_s": [0.8, 2, 3]}, []),
        ([10, 10, 5], {}, []),
        ([10, 10, 10], {"starts_s": [0, 0.8, 2], "ends_s": [1, 2, 3]}, [(1,)]),
        ([10, 10, 10], {"starts_s": [0, 1, np.nan]}, [(2,)]),
        ([10, 10, 10], {"starts_s": [0, 3, 6], "ends_s": [3, 6, 9]}, [(1, 2)]),
        ([30], {"starts_s": [40]}, [(0,)]),
    ],
    ids=str,
)
def test_only_overruled_starts_give_a_warning(thirty_frames, lengths, options, expected):
    warnings = video_source(thirty_frames, lengths, **options).warnings()
    assert [warning.episodes for warning in warnings] == expected
    for warning in warnings:
        assert (warning.file, warning.kind, warning.severity) == (str(thirty_frames), "offsets", "warning")
        assert f"its frames start at {warning.episodes[0]}.0000 s" in warning.cause


def test_episodes_may_lie_in_another_order_than_their_ids(thirty_frames):
    expected = [*range(20, 30), *range(20)]
    assert read_numbers(thirty_frames, [10, 10, 10], starts_s=[2, 0, 1]) == expected
    assert read_numbers(thirty_frames, [10, 10, 10], starts_s=[2, 77, 1], ends_s=[3, 1, 2]) == expected


def test_a_boundary_that_may_be_true_spoils_its_two_episodes_and_is_named(thirty_frames):
    (found,) = video_source(thirty_frames, [10, 10, 10], starts_s=[0, 0.8, 2], ends_s=[0.8, 2, 3]).damage()
    assert found.episodes == (0, 1)
    assert "from_timestamp of episode 1 is 0.8000 s" in found.cause


def drift(starts, ends, rng):
    errors = np.linspace(0, rng.choice([-1, 1]) * rng.uniform(0.6, 2), len(starts))
    starts += errors
    ends += np.append(errors[1:], errors[-1])


def use_another_rate(starts, ends, rng):
    ratio = rng.choice([1 / 3, 0.5, 30 / 29.97, 1.2, 3])
    starts *= ratio
    ends *= ratio


def move_one_start(starts, ends, rng):
    starts[rng.integers(len(starts))] += rng.choice([-7, -3, -2, 2, 2.5, 11, 30_000])


def move_one_episode(starts, ends, rng):
    episode = rng.integers(len(starts))
    starts[episode] += 30_000
    ends[episode] += 30_000


def move_one_end(starts, ends, rng):
    ends[rng.integers(len(ends) - 1)] += rng.choice([-5, 3, 30_000])


@pytest.mark.parametrize(
    ("spoil", "spare_frames", "max_refused"),
    [
        *[(spoil, 0, 0) for spoil in (drift, use_another_rate, move_one_start, move_one_episode, move_one_end)],
        (drift, 4, 40),
        (move_one_episode, 4, 1),
        (move_one_end, 4, 0),
    ],
)
def test_wrong_offsets_never_give_a_wrong_frame_whichever_episodes_are_chosen(spoil, spare_frames, max_refused):
    def place(is_chosen):
        ids = np.arange(len(lengths))
        clips = Clips(ids, 0 * ids, starts / 30, ends / 30, lengths, np.where(is_chosen, firsts, -1))
        times = np.arange(lengths.sum() + spare_frames) / 30
        found = align(times, clips, lambda clip: np.arange(lengths[clip]) / 30, 30, 1e-4)
        return {clip: own if isinstance(own, Problem) else list(own) for clip, own in found.items()}

    for seed in range(150):
        rng = np.random.default_rng(seed)
        lengths = rng.integers(5, rng.choice([6, 40]), rng.integers(8, 40))
        firsts = lengths.cumsum() - lengths
        starts = firsts.astype(float)
        ends = starts + lengths - rng.integers(2)
        spoil(starts, ends, rng)
        found = place(True)
        right = [clip for clip, own in found.items() if own == [*range(firsts[clip], firsts[clip] + lengths[clip])]]
        refused = [clip for clip, own in found.items() if isinstance(own, Problem)]
        assert len(right) + len(refused) == len(lengths), seed
        assert len(refused) <= max_refused, seed
        is_chosen = rng.random(len(lengths)) < 0.5
        assert place(is_chosen) == {clip: own for clip, own in found.items() if is_chosen[clip]}, seed

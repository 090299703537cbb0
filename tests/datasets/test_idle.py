from itertools import groupby, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robowin import NotIdle, WindowDataset
from robowin.datasets import idle
from tests.support.loading import numbered_table, numbered_windows, plain


def anchors_of(dataset):
    return [int(sample["state"][0, 0]) for sample in dataset[:]]


def test_ends_are_left_out_and_windows_still_reach_them():
    whole = numbered_windows((5, 2, 4), offsets=(0, -1, 2))
    filtered = whole.filter_anchors(skip_first=1, skip_last=2)
    assert plain(filtered[:]) == plain([whole[index] for index in (1, 2, 8)])
    assert len(whole) == 11


def test_a_mask_counts_the_frames_of_the_chosen_episodes():
    table = numbered_table((3, 4, 5)).select([0, 2])
    strided = WindowDataset(table, frame_offsets={"state": [0]}, stride=2)
    keep = np.array([1, 1, 0, 0, 1, 1, 1, 1], dtype=bool)
    assert anchors_of(strided.filter_anchors(keep=keep)) == [0, 9, 11]
    assert anchors_of(strided.filter_anchors(keep=lambda _: keep).filter_anchors(skip_last=1)) == [0, 9]
    assert len(strided.filter_anchors(skip_first=9)) == 0


@pytest.mark.parametrize("options", [{"skip_first": -1}, {"skip_last": 0.5}, {"keep": [True]}, {"keep": range(20)}])
def test_a_bad_filter_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        numbered_windows().filter_anchors(**options)


def test_pauses_are_left_out_and_brief_stops_kept():
    grip = np.array([0, 0, 0, 0, 1, 2, 2, 3, 3, 3], dtype=np.float32)
    dataset = numbered_windows((10,), grip=grip).filter_anchors(keep=NotIdle("grip", min_frames=3))
    assert anchors_of(dataset) == [3, 4, 5, 6]


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=9), min_size=2, max_size=4), st.integers(1, 4))
def test_pauses_match_a_slow_search(episodes, min_frames):
    expected = []
    for values in episodes[1:]:
        still = [abs(after - before) <= 1 for before, after in pairwise(values)]
        for is_still, run in groupby(still + (still[-1:] or [True])):
            length = len(list(run))
            expected += [not is_still or length < min_frames] * length
    table = numbered_table(list(map(len, episodes)), grip=np.concatenate(episodes).astype(np.uint8))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(idle, "ROWS_AT_ONCE", 4)
        assert NotIdle("grip", 1, min_frames)(table.select(range(1, len(episodes)))).tolist() == expected


def test_velocities_are_still_near_zero_with_a_threshold_for_each_dimension():
    table = numbered_table((4,), speed=np.array([[0, 0], [0.05, -4], [-0.2, 0], [-0.2, 0]]))
    assert NotIdle("speed", [0.1, 5], min_frames=1, is_velocity=True)(table).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("joints",), "unknown columns"),
        (("note",), "must hold numbers"),
        (("state", -1), "threshold"),
        (("state", [1, 2, 3]), "2 dimensions"),
        (("state", 1, 0), "min_frames"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        NotIdle(*arguments)(numbered_table((2,), note=["a", "b"]))


def switching(frames=30, at=15):
    """An arm at rest, whose gripper opens at frame `at`."""
    action = np.zeros((frames, 3))
    action[:at, 2] = 1
    return action


@pytest.mark.parametrize("name", ["action", "actions", "action.gripper", "master/joint_position"])
@pytest.mark.parametrize("threshold", [1e-3, 5, [5, 0.1]])
def test_both_sides_of_a_gripper_switch_are_kept(name, threshold):
    table = numbered_table((30,), joints=np.zeros((30, 2)), **{name: switching()})
    assert np.flatnonzero(NotIdle("joints", threshold)(table)).tolist() == [14, 15]
    assert not NotIdle("joints", threshold, action=[])(table).any()


def test_a_switch_is_kept_where_the_action_itself_is_named():
    table = numbered_table((30,), action=switching())
    assert np.flatnonzero(NotIdle("action", threshold=2)(table)).tolist() == [14, 15]
    assert np.flatnonzero(NotIdle("action", is_velocity=True)(table)).tolist() == list(range(16))


def test_jitter_is_no_change_and_a_slow_gripper_is():
    action = np.random.default_rng(0).uniform(-0.01, 0.01, (40, 3))
    action[:, 2] = np.clip(np.arange(40) - 20, 0, 4) * 0.02
    table = numbered_table((40,), joints=np.zeros(40), command=action)
    assert np.flatnonzero(NotIdle("joints", 0.5, action="command")(table)).tolist() == [20, 21, 22, 23, 24]
    assert not NotIdle("joints", 0.5, action="command", action_threshold=0.03)(table).any()


def test_another_episodes_action_is_no_change():
    table = numbered_table((15, 15), joints=np.zeros(30), action=switching())
    assert not NotIdle("joints")(table).any()

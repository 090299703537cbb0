import pytest

from robowin.windows import offsets_from_frames, offsets_from_seconds


def test_seconds_become_frames_in_the_order_given():
    assert offsets_from_seconds("action", [0.1, -1 / 30, 0.1, 0.03334], 30, 1e-4).tolist() == [3, -1, 3, 1]


def test_a_time_off_the_grid_is_refused_with_its_neighbours():
    with pytest.raises(ValueError, match=r"such as 0\.1 or 0\.2"):
        offsets_from_seconds("action", [0.15], 10, 1e-4)


@pytest.mark.parametrize("frames", [{-1, 0, 1}, [], [1.0], [True], "01", 3, [2**40], range(10**12)])
def test_bad_frame_offsets_are_refused(frames):
    with pytest.raises(ValueError, match=r"frame_offsets\['action'\]"):
        offsets_from_frames("action", frames)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("time", [float("nan"), float("inf"), 1e308])
def test_bad_times_are_refused(time):
    with pytest.raises(ValueError, match=r"delta_timestamps\['action'\]"):
        offsets_from_seconds("action", [time], 30, 1e-4)

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from robowin.windows import Anchors, Episodes, plan_windows
from tests.support import oracle

lengths = st.lists(st.integers(1, 12), min_size=1, max_size=6)
offsets = st.lists(st.integers(-15, 15), min_size=1, max_size=8)


def listed(anchors):
    return list(zip(*anchors.locate(np.arange(len(anchors))), strict=True))


@given(lengths, offsets)
def test_plan_matches_the_oracle(lengths, offsets):
    table = Episodes.packed(np.arange(len(lengths)), lengths)
    episodes, positions = np.array(oracle.anchors(lengths)).T
    rows, is_pad = plan_windows(positions, table.lengths[episodes], table.starts[episodes], np.array(offsets))
    for sample, (episode, position) in enumerate(oracle.anchors(lengths)):
        own_rows = list(range(sum(lengths[:episode]), sum(lengths[: episode + 1])))
        assert (rows[sample].tolist(), is_pad[sample].tolist()) == oracle.window(own_rows, position, offsets)


@given(lengths, st.integers(1, 5) | st.just(10**30), st.integers(0, 6), st.integers(0, 6))
def test_schedule_matches_the_oracle(lengths, stride, before, after):
    anchors = Anchors.scheduled(np.array(lengths), stride, before, after)
    assert listed(anchors) == oracle.anchors(lengths, stride, [-before, after])


@given(lengths, st.integers(1, 3), st.randoms())
def test_kept_anchors_are_the_chosen_ones(lengths, stride, random):
    every = oracle.anchors(lengths, stride)
    keep = [random.random() < 0.6 for _ in every]
    kept = Anchors.scheduled(np.array(lengths), stride).filter(np.array(keep))
    assert listed(kept) == [anchor for anchor, chosen in zip(every, keep, strict=True) if chosen]


def test_selected_episodes_keep_their_rows():
    episodes = Episodes.packed(np.array([4, 7, 9]), [2, 3, 2], np.array([0, 0, 10])).take(np.array([0, 2]))
    assert episodes.rows().tolist() == [0, 1, 5, 6]
    assert episodes.describe(6) == "episode 9, frame 11"

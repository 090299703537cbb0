import tracemalloc
from itertools import count, islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robowin import DatasetError, Loader, WindowDataset, WindowStream, open_table
from tests.support.loading import with_draw
from tests.support.recordings import assert_same, frames_of, recording

offsets = st.dictionaries(st.sampled_from(["state", "image", "note"]), st.lists(st.integers(-4, 4), min_size=1))
policies = st.sampled_from([None, "drop", "pad", "pad", "error"])
shared = {"stride": st.integers(1, 3), "pad_values": st.sampled_from([None, {"state": 0, "note": ""}])}
options = st.fixed_dictionaries({"frame_offsets": offsets, "boundary": policies, **shared}) | st.fixed_dictionaries(
    {"window_size": st.integers(1, 4), "anchor_columns": st.just(["image"]), "tail": policies, **shared}
)


@pytest.mark.filterwarnings("ignore:The dataset is empty")
@given(st.lists(st.integers(1, 12), min_size=1, max_size=3), st.sampled_from([[2, 5, 6], [*"abc"]]), options)
def test_a_stream_yields_the_samples_of_a_dataset(lengths, ids, options):
    columns = recording(lengths, ids, first_step=3)
    stream = WindowStream(iter(frames_of(columns)), **options)
    try:
        dataset = WindowDataset(open_table(columns, cache=False), **options)
    except ValueError as refusal:
        with pytest.raises(ValueError, match=str(refusal).split(":")[0]):
            list(stream)
    else:
        assert_same(list(stream), dataset[:])


def test_a_sample_comes_as_soon_as_its_last_frame_and_memory_is_bounded():
    read = count()
    frames = ({"run": "a", "x": np.full(10_000, step)} for step in read)
    samples = iter(WindowStream(frames, group_key="run", frame_offsets={"x": [-1, 2]}))
    assert next(samples)["x"][:, 0].tolist() == [0, 3]
    tracemalloc.start()
    last = max(int(sample["frame_index"]) for sample in islice(samples, 300))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (last, next(read)) == (301, 304)
    assert peak < 20 * 80_000


def test_a_loop_after_a_break_does_not_take_the_middle_of_an_episode_for_its_start():
    frames, options = frames_of(recording([9, 4])), {"frame_offsets": {"state": [-1, 0, 1]}, "boundary": "pad"}
    stream = WindowStream(iter(frames), **options)
    assert_same([next(iter(stream)), *stream], list(WindowStream(frames, **options)))
    loader = Loader(WindowStream(iter(frames), **options), 2, num_workers=2)
    assert_same([next(iter(loader)), *loader], list(Loader(WindowStream(frames, **options), 2)))


def test_under_a_loader_it_is_augmented_as_a_dataset_is_in_each_epoch():
    columns, options = recording([5, 4]), {"columns": ["state"], "adapter": with_draw}
    streamed = Loader(WindowStream(frames_of(columns), **options), 4, seed=3, num_workers=2)
    indexed = Loader(WindowDataset(open_table(columns), **options), 4, seed=3)
    assert_same([*streamed, *streamed], [*indexed, *indexed])


def test_it_feeds_a_loader_for_as_many_epochs_as_its_frames_allow():
    columns, options = recording([5, 4]), {"columns": ["state", "note"], "frame_offsets": {"state": [0, 1]}}
    expected = list(Loader(WindowDataset(open_table(columns), **options), 3))
    loader = Loader(WindowStream(frames_of(columns), **options), 3)
    assert_same([*loader, *loader], expected * 2)
    once = Loader(WindowStream(iter(frames_of(columns)), **options), 3)
    assert_same(list(once), expected)
    with pytest.raises(ValueError, match="used up"):
        list(once)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([(0, 0), (0, 2)], "from 0 to 2"),
        ([(0, 0), (0, 0)], "from 0 to 0"),
        ([(0, 0), (1, 0), (0, 1)], "comes back"),
        ([(None, 0)], "group_key"),
    ],
)
def test_frames_out_of_order_are_refused(keys, message):
    with pytest.raises(DatasetError, match=message):
        list(WindowStream([{"episode_index": episode, "frame_index": step, "x": 0} for episode, step in keys]))


def test_bad_options_are_refused():
    with pytest.raises(TypeError, match="offsets"):
        WindowStream([], offsets={})
    with pytest.raises(ValueError, match="boundary"):
        list(WindowStream(frames_of(recording([1])), boundary="wrap"))

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from robowin import ReplayBuffer, WindowDataset, compute_stats, open_table, write_lerobot
from tests.support.recordings import assert_same, frames_of, recording

OPTIONS = {"frame_offsets": {"state": [-1, 0, 2], "image": [-1, 0], "note": [1]}, "boundary": "pad"}


def filled(columns, capacity=100, **options):
    replay, frames = ReplayBuffer(capacity, **options), frames_of(columns)
    for frame, following in zip(frames, [*frames[1:], {"frame_index": 0}], strict=True):
        replay.add(frame)
        if following["frame_index"] == 0:
            replay.end_episode()
    return replay


@pytest.mark.parametrize("image_size", [None, (3, 2)])
def test_it_reads_like_a_table_of_the_episodes_that_fit(image_size):
    columns = recording([4, 6, 3, 5, 4])
    replay = filled(columns, 13, image_size=image_size)
    table = open_table(columns, episodes=[2, 3, 4], image_size=image_size)
    expected = WindowDataset(table, **OPTIONS)[:]
    assert len(replay) == 12
    assert_same(WindowDataset(replay, **OPTIONS)[:], expected)
    assert_same(pickle.loads(pickle.dumps(WindowDataset(replay, **OPTIONS)))[:], expected)
    for name in "state", "image":
        assert np.allclose(*(compute_stats(source, columns=[name])[name].mean for source in (replay, table)))


@given(st.integers(5, 12), st.lists(st.tuples(st.integers(1, 5), st.booleans()), max_size=12))
def test_snapshots_match_a_list_of_episodes_and_never_change(capacity, takes):
    replay, model, snapshots = ReplayBuffer(capacity), [], []
    for take, (length, succeeds) in enumerate(takes):
        episode = [take * 10 + step for step in range(length)]
        for value in episode:
            replay.add({"x": value})
        if succeeds:
            replay.end_episode()
            model.append(episode)
            while sum(map(len, model)) > capacity:
                del model[0]
        else:
            replay.discard_episode()
        snapshots.append((replay.snapshot(), list(model)))
    for table, episodes in snapshots:
        assert table.episodes.lengths.tolist() == list(map(len, episodes))
        assert table.open(["x"])["x"].cells(table.episodes.rows()) == [value for one in episodes for value in one]


def test_sampling_while_another_thread_records_sees_only_whole_kept_episodes():
    replay = ReplayBuffer(40)
    windows = replay.windows(frame_offsets={"x": range(3)})

    def record():
        for episode in range(600):
            for value, finish in (-1, replay.discard_episode), (episode, replay.end_episode):
                for step in range(3 + episode % 7):
                    replay.add({"x": [value, step]})
                finish()

    with ThreadPoolExecutor(1) as pool:
        recorder, finished = pool.submit(record), False
        assert replay.wait(timeout=30)
        while not finished:
            finished, batch = recorder.done(), windows.sample(64)
            assert (batch["x"][..., 0] == batch["episode_index"][:, None]).all()
            assert (batch["x"][..., 1] == batch["frame_index"][:, None] + torch.arange(3)).all()
        recorder.result()
    assert batch["episode_index"].min() > 590


def test_samples_are_seeded_and_cover_every_window():
    replay = filled(recording([3, 5]))
    first, again, other = (replay.windows(seed=seed).sample(200)["note"] for seed in (1, 1, 2))
    assert first == again != other
    assert len({note for (note,) in first}) == 8


def test_evicted_frames_are_freed_and_a_snapshot_copies_none():
    replay, frame = ReplayBuffer(10), {"x": np.ones(100_000, np.uint8)}
    tracemalloc.start()
    for _ in range(200):
        replay.add(frame)
        replay.end_episode()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.reset_peak()
    replay.windows().sample(1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert held < 2_500_000 and peak - held < 500_000


def test_a_whole_number_first_does_not_cut_later_fractions():
    replay = filled({"frame_index": [0, 1, 2], "reward": [0, 0.5, 1]})
    assert WindowDataset(replay, window_size=3)[0]["reward"].tolist() == [0, 0.5, 1]


def test_it_saves_as_lerobot(tmp_path):
    replay = filled(recording([4, 6, 3]), 10, fps=10)
    replay.add(frames_of(recording([1]))[0])
    saved = open_table(write_lerobot(replay, tmp_path / "saved", cameras="image", task="push"))
    assert (saved.fps, saved.episodes.lengths.tolist()) == (10, [6, 3])
    found, expected = (WindowDataset(table).get_batch(range(9)) for table in (saved, replay))
    for name in "state", "note":
        assert_same(found[name], expected[name])
    (camera,) = (name for name, kind in saved.kinds.items() if kind == "camera")
    assert_same(found[camera], expected["image"])


def test_misuse_is_refused_and_loses_nothing():
    replay = ReplayBuffer(2)
    assert not replay.wait(timeout=0)
    with pytest.raises(ValueError, match="no episode"):
        replay.end_episode()
    replay.add({"episode_index": 7, "x": 1})
    for bad, message in ({"episode_index": 8, "x": 9}, "end_episode"), ({"episode_index": 7, "x": [9]}, "shape"):
        with pytest.raises(ValueError, match=message):
            replay.add(bad)
    replay.add({"episode_index": 7, "x": 2})
    with pytest.raises(ValueError, match="capacity=2"):
        replay.add({"episode_index": 7, "x": 3})
    with pytest.raises(ValueError, match="wait"):
        replay.windows().sample(1)
    assert replay.end_episode() == 0
    assert replay.windows(window_size=2).sample(1)["x"].tolist() == [[1, 2]]


def test_a_misspelt_window_option_is_refused_at_once():
    with pytest.raises(TypeError, match="frame_offset"):
        ReplayBuffer(5).windows(frame_offset={"x": [0]})


def test_a_pickled_buffer_records_on_by_itself():
    replay = ReplayBuffer(5)
    replay.add({"x": 0})
    restored = pickle.loads(pickle.dumps(replay))
    for buffer, value in (replay, 1), (restored, 2):
        buffer.add({"x": value})
        buffer.end_episode()
    assert [WindowDataset(buffer)[1]["x"].item() for buffer in (replay, restored)] == [1, 2]

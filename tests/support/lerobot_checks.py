"""What a dataset from `write_folder` must give."""

import numpy as np
import pytest

from robowin import DatasetError, LeRobotDataset
from tests.support import oracle
from tests.support.lerobot_folders import ACTION, CAMERA, STATE, TASKS
from tests.support.video_files import shown_numbers

LENGTHS = {0: 5, 1: 7, 2: 4}
OFFSETS = [-1, 0, 2]


def open_windowed(root, **options):
    return LeRobotDataset(root, frame_offsets={ACTION: OFFSETS}, **options)


def assert_right(dataset, lengths=LENGTHS, episodes=None, tasks=TASKS):
    """Every item of `open_windowed` is that of `episodes`, or else of all the `lengths` by id as written."""
    firsts = dict(zip(lengths, np.cumsum([0, *lengths.values()]).tolist(), strict=False))
    frames = [(id_, at) for id_ in (sorted(lengths) if episodes is None else episodes) for at in range(lengths[id_])]
    assert len(dataset) == len(frames)
    for item, (episode, position) in zip(dataset[:], frames, strict=True):
        numbers = range(firsts[episode], firsts[episode] + lengths[episode])
        window, is_pad = oracle.window(numbers, position, OFFSETS)
        assert (item["episode_index"].tolist(), item["frame_index"].tolist()) == (episode, position)
        assert item[STATE].tolist() == [numbers[position], position]
        assert item[ACTION].tolist() == [[number + 0.5, -number] for number in window]
        assert item[f"{ACTION}_is_pad"].tolist() == is_pad
        assert item["task"] == tasks[episode % 2]
        assert (CAMERA in item) == (CAMERA in dataset.features)
        if CAMERA in item:
            assert shown_numbers(item[CAMERA]) == numbers[position]


def assert_damaged(root, file, episodes, cause, lengths=LENGTHS):
    """Reading is refused by name, `on_damage="skip"` gives the rest, and so does choosing the rest."""
    with pytest.raises(DatasetError, match=cause) as caught:
        list(open_windowed(root))
    assert file in str(caught.value)
    assert {episode for found in caught.value.damage for episode in found.episodes} == set(episodes)
    assert all(found.remedy for found in caught.value.damage)

    rest = [episode for episode in lengths if episode not in episodes]
    with pytest.warns(UserWarning, match=", ".join(map(str, episodes))) as warned:
        skipping = open_windowed(root, on_damage="skip")
    assert len(warned) == 1
    assert (skipping.skipped_episodes, skipping.episodes) == (episodes, rest)
    assert_right(skipping, lengths, rest)
    assert_right(open_windowed(root, episodes=rest), lengths, rest)


def assert_same(ours, theirs, where=""):
    """Equal in keys, types, dtypes, shapes and every bit, however deeply nested."""
    assert type(ours) is type(theirs), f"{where}: {type(ours)} is not {type(theirs)}"
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), f"{where}: {ours.keys() ^ theirs.keys()} differ"
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}/{key}")
    elif isinstance(theirs, list):
        for position, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{where}/{position}")
    else:
        np.testing.assert_array_equal(ours, theirs, where, strict=True)

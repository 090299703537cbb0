"""However a dataset is spoiled, it gives right values or a `DatasetError`."""

import random
import shutil

import pytest

from robowin import DatasetError
from tests.support.lerobot_checks import assert_right, open_windowed
from tests.support.lerobot_folders import (
    CAMERA,
    EPISODES_FILE,
    VERSIONS,
    edited_info,
    edited_rows,
    write_folder,
)
from tests.support.video_files import write_video

SEEDS = 60
LENGTHS = {0: 5, 1: 7, 2: 4, 3: 6}
JUNK = (None, -1, 0, 1, 2.5, 10**7, 10**17, float("nan"), "text", [], {})


def cut_a_file(root, rng):
    path = rng.choice(sorted(path for path in root.rglob("*") if path.is_file()))
    path.write_bytes(path.read_bytes()[: rng.randrange(path.stat().st_size + 1)])


def remove_a_file(root, rng):
    rng.choice(sorted(path for path in root.rglob("*.*") if path.is_file() and path.stem != "info")).unlink()


def swap_data_files(root, rng):
    one, other = rng.sample(sorted(root.glob("data/*/*")), 2)
    aside = one.rename(root / "aside")
    other.rename(one)
    aside.rename(other)


def shorten_a_video(root, rng):
    write_video(rng.choice(sorted(root.rglob("*.mp4"))), range(rng.randrange(1, 4)))


def disturb_rows(root, rng):
    lists = [*root.glob("meta/tasks.*"), *root.glob("meta/episodes.jsonl"), *root.glob(EPISODES_FILE)]
    with edited_rows(rng.choice(sorted([*lists, *root.glob("data/*/*")]))) as rows:
        at = rng.randrange(len(rows))
        rng.choice(
            [lambda: rows.pop(at), lambda: rows.insert(rng.randrange(len(rows)), rows[at]), lambda: rng.shuffle(rows)]
        )()


def edit_an_episode(root, rng):
    with edited_rows(next(root.glob("meta/episodes.jsonl"), root / EPISODES_FILE)) as rows:
        row = rng.choice(rows)
        # Nothing can show that a clip was moved onto other frames, so its file and start are only ever lost.
        placing = [name for name in row if CAMERA in name and "to_" not in name]
        name = rng.choice(sorted(row.keys() - {"tasks"}))
        row[name] = rng.choice([None, -1, 10**7] if name in placing else [None, -1, 0, 1, 3, 10**7])


def edit_info(root, rng):
    with edited_info(root) as info:
        part = rng.choice([info, *info["features"].values()])
        part[rng.choice(sorted(part))] = rng.choice(JUNK)


EDITS = (disturb_rows, disturb_rows, edit_an_episode, edit_info, swap_data_files, shorten_a_video)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return [write_folder(tmp_path_factory.mktemp("sound"), v, lengths=[*LENGTHS.values()]) for v in VERSIONS]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("on_damage", ["error", "skip"])
def test_a_spoiled_dataset_is_right_or_refused(sound, tmp_path, on_damage):
    read = 0
    for seed in range(SEEDS):
        rng = random.Random(f"{on_damage} {seed}")
        root = shutil.copytree(rng.choice([*sound, sound[-1]]), tmp_path / str(seed))
        for spoil in rng.choice([[edit] for edit in (*EDITS, cut_a_file, remove_a_file)] + [rng.sample(EDITS, 2)]):
            spoil(root, rng)
        try:
            dataset = open_windowed(root, on_damage=on_damage, cache=False)
            dataset[:]
        except DatasetError:
            continue
        listed = dataset.meta.metadata.episode_list.ids.tolist()
        assert_right(dataset, LENGTHS, [id_ for id_ in listed if id_ not in dataset.skipped_episodes])
        read += 1
    assert SEEDS // 5 < read < SEEDS

"""A format that is built from `Format` and `EpisodeStorage` alone gets every argument of `open_table`."""

import json
import pickle
import subprocess
import sys

import fsspec
import numpy as np
import pytest

from robowin import DatasetError, open_table
from robowin.errors import SkippedDamageWarning
from robowin.formats import open as opening
from robowin.formats.base import Format
from robowin.formats.episode_storage import EpisodeStorage, StoredEpisode
from tests.support.frame_tables import every
from tests.support.video_files import encode_frame, numbered_frame, shown_numbers

KINDS = {"action": "numeric", "image": "camera", "pixels": "camera"}


def read_toy(file):
    return json.loads(file.read(0, file.size))


class ToyStorage(EpisodeStorage):
    format_name = "Toy"

    def read(self, episode, names):
        stored = read_toy(episode.file)
        frames = np.array([numbered_frame(number) for number in stored["shown"]])
        return stored | {"image": list(map(encode_frame, frames)), "pixels": frames}


class ToyFormat(Format):
    """Files named `<id>_<length>.toy`."""

    name = "toy files"

    @staticmethod
    def detect(source):
        return any(name.endswith(".toy") for name in source.names)

    def __init__(self, source, options):
        super().__init__(source, options)
        self.names = {int(name.partition("_")[0]): name for name in source.names}
        self.ids = np.array(sorted(self.names))

    def open(self, ids):
        names = [self.names[id_] for id_ in ids]
        files = self.source.listings[0].pin(names)
        episodes = [StoredEpisode(*each) for each in zip(ids, files, (int(name[2]) for name in names), strict=True)]
        return ToyStorage.make_table(episodes, KINDS, self.options, fps=10, pictures=["pixels"])


@pytest.fixture
def toys(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "FORMATS", [*opening.FORMATS[:2], ToyFormat, *opening.FORMATS[2:]])
    for id_, numbers in {1: [0, 1, 2], 3: [3, 4], 4: [5, 6]}.items():
        (tmp_path / f"{id_}_{len(numbers)}.toy").write_text(json.dumps({"action": numbers, "shown": numbers}))
    return tmp_path


def test_every_kind_of_column_is_read_after_pickling(toys):
    table = pickle.loads(pickle.dumps(open_table(toys)))
    assert every(table, "action").tolist() == list(range(7))
    assert shown_numbers(every(table, "image")) == shown_numbers(every(table, "pixels")) == list(range(7))
    assert (table.storage.format_name, len(table.storage.files), table.fps) == ("Toy", 3, 10)


def test_files_globs_lists_and_remote_folders_are_detected(toys):
    remote = f"memory://{toys.name}"
    fsspec.filesystem("memory").put(str(toys), remote, recursive=True)
    for source in (toys / "3_2.toy", f"{toys}/3*", [toys / "3_2.toy"], f"{remote}/3_2.toy"):
        assert every(open_table(source), "action").tolist() == [3, 4]
    assert len(open_table(remote)) == 7


def test_the_common_arguments_apply(toys):
    (toys / "3_2.toy").write_text("never read")
    table = open_table(
        toys, episodes=[4, 1], where=[("action", ">", 0)], columns=["action", "image"], image_size=(4, 6)
    )
    assert table.column_names == ["episode_index", "frame_index", "action", "image"]
    assert every(table, "action").tolist() == [1, 2, 5, 6]
    assert every(table, "image").shape == (4, 3, 4, 6)


@pytest.mark.parametrize("argument", ["group_key", "order_key", "sort_by", "subset"])
def test_an_argument_that_it_does_not_take_is_refused(toys, argument):
    with pytest.raises(ValueError, match=f"{argument} .* to toy files"):
        open_table(toys, **{argument: "action"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "cannot be read as Toy"),
        ('{"shown": [3, 4]}', "'action' is absent"),
        ('{"shown": [3, 4], "action": [3]}', "1 cells for 2 frames"),
        ('{"shown": [3, 4], "action": [3, null]}', "null value, first at episode 3, frame 1"),
    ],
)
def test_damage_is_named_or_skipped(toys, text, cause):
    (toys / "3_2.toy").write_text(text)
    with pytest.raises(DatasetError, match=rf"3_2.toy \(episode 3\).*{cause}"):
        every(open_table(toys), "action")
    with pytest.warns(SkippedDamageWarning, match=cause):
        table = open_table(toys, on_damage="skip")
    assert table.skipped_episodes == [3]
    assert every(table, "action").tolist() == shown_numbers(every(table, "image")) == [0, 1, 2, 5, 6]


@pytest.mark.slow
def test_the_list_of_formats_imports_no_formats_library():
    code = "import sys, robowin; robowin.open_table; assert 'h5py' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)

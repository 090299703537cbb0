import io
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from robowin import History, WindowDataset, images_to_tensor, open_table, to_tensor
from tests.support.recordings import assert_same, frames_of, recording
from tests.support.video_files import encode_frame, numbered_frame

past = st.lists(st.integers(-6, 0), min_size=1, max_size=4)
offsets = st.dictionaries(st.sampled_from(["state", "image", "note"]), past)
extras = st.fixed_dictionaries(
    {},
    optional={
        "pad_values": st.just({"state": [-1, -2], "image": 7, "note": "none"}),
        "column_transforms": st.sampled_from([{"state": list}, {"state": partial(to_tensor, dtype=torch.float16)}]),
        "adapter": st.just(lambda sample: {"seen": sample["state"]}),
        "return_uint8": st.booleans(),
    },
)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), offsets, extras, st.sampled_from([None, (3, 2)]))
def test_each_push_is_the_sample_that_training_saw(lengths, frame_offsets, options, image_size):
    columns = recording(lengths)
    table = open_table(columns, image_size=image_size, cache=False)
    dataset = WindowDataset(table, frame_offsets=frame_offsets, boundary="pad", **options)
    history = History(frame_offsets, image_size=image_size, **options)
    assert_same([history.push(frame) for frame in frames_of(columns)], dataset[:])


def test_reset_begins_an_episode():
    history = History({"x": [-2, -1, 0]})
    history.push({"x": 1})
    assert history.push({"x": 2})["x"].tolist() == [1, 1, 2]
    history.reset()
    assert_same(history.push({"x": 3}), {"x": torch.tensor([3, 3, 3]), "x_is_pad": torch.tensor([True, True, False])})


def test_neither_a_reused_input_nor_a_changed_output_alters_the_history():
    history, vector, notes = History({"x": [-1, 0], "notes": [-1, 0]}), torch.zeros(1), ["a"]
    first = history.push({"x": vector, "notes": notes})
    vector += 1
    first["x"] -= 5
    notes[0] = first["notes"][1][0] = "b"
    second = history.push({"x": vector, "notes": notes})
    assert (second["x"].tolist(), second["notes"]) == ([[0], [1]], [["a"], ["b"]])


def test_encoded_pictures_are_decoded_and_never_stale():
    history = History({"png": [-1, 0]}, column_transforms={"png": partial(images_to_tensor, return_uint8=True)})
    for shade in range(5):
        Image.new("RGB", (6, 5), (shade, 0, 0)).save(encode_frame := io.BytesIO(), "PNG")
        assert history.push({"png": encode_frame.getvalue()})["png"][:, 0, 0, 0].tolist() == [max(shade - 1, 0), shade]


def test_a_whole_number_first_does_not_cut_later_fractions():
    history = History(delta_timestamps={"reward": [-0.2, -0.1, 0]}, fps=10, pad_values={"reward": 9})
    history.push({"reward": 0})
    assert history.push({"reward": 0.5})["reward"].tolist() == [9, 0, 0.5]


def test_columns_leaves_the_rest_unread():
    history = History({"x": [0]}, columns=["x"])
    history.push({"x": 1, "info": [1]})
    assert list(history.push({"x": 1, "info": [1, 2], "more": None})) == ["x", "x_is_pad"]


@pytest.mark.parametrize(("bad", "message"), [([-1, 1], "future"), ([], "empty"), ([0.5], "integers")])
def test_bad_offsets_are_refused_at_once(bad, message):
    with pytest.raises(ValueError, match=message):
        History({"x": bad})


@pytest.mark.parametrize(
    "bad", [{"x": 9, "y": np.ones(1)}, {"x": 9}, {"x": 9, "y": "ab"}, {"x": 9, "y": [1, 1], "z": 1}]
)
def test_a_refused_frame_changes_nothing(bad):
    history = History({"x": [-1, 0]})
    with pytest.raises(ValueError, match="unknown columns"):
        history.push({"y": 1})
    history.push({"x": 1, "y": np.ones(2)})
    with pytest.raises(ValueError, match="'y'"):
        history.push(bad)
    assert history.push({"x": 2, "y": np.ones(2)})["x"].tolist() == [1, 2]


def test_an_episode_id_must_be_one_value():
    with pytest.raises(ValueError, match="'episode_index' must be an integer"):
        History().push({"x": 1, "episode_index": np.array([1, 2])})


def test_a_refused_frame_does_not_begin_its_episode():
    history = History({"x": [-1, 0]})
    history.push({"x": 1, "episode_index": 0})
    with pytest.raises(ValueError, match="'x'"):
        history.push({"x": [1, 2], "episode_index": 1})
    assert history.push({"x": 2, "episode_index": 0})["x"].tolist() == [1, 2]


def test_a_depth_map_is_resized_as_in_training():
    depth = np.random.default_rng(0).choice(np.uint8([0, 200]), (12, 12, 1))
    table = open_table({"episode_index": [0], "frame_index": [0], "depth": depth[None]}, image_size=(5, 5))
    pushed = History(image_size=(5, 5), return_uint8=True).push({"depth": depth})["depth"]
    assert pushed.unique().tolist() == [0, 200] and pushed.equal(WindowDataset(table, return_uint8=True)[0]["depth"])


@pytest.mark.parametrize("picture", [np.zeros((12, 12), np.float32), "text", np.zeros((1, 12, 12, 3), np.uint8)])
def test_an_image_size_that_would_resize_nothing_is_refused(picture):
    with pytest.raises(ValueError, match=r"image_size.*'top'"):
        History(image_size=(5, 5)).push({"top": picture})


def test_an_image_size_may_be_for_encoded_pictures_alone():
    history = History(image_size=(5, 5), column_transforms={"top": images_to_tensor})
    sample = history.push({"top": encode_frame(numbered_frame(0)), "depth": np.ones((1, 5, 5), np.float32)})
    assert sample["top"].shape == (1, 3, 5, 5)

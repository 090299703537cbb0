import pickle
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, default_collate

from robowin import DatasetError, WindowDataset, images_to_tensor, open_table, to_tensor
from robowin.media import images
from tests.support import oracle
from tests.support.frame_tables import every, frames, with_cells
from tests.support.video_files import encode_frame, numbered_frame, shown_numbers

lengths = st.lists(st.integers(1, 8), min_size=1, max_size=4)
offsets = st.lists(st.integers(-5, 5), min_size=1, max_size=5)
COLUMNS = ("number", "state", "note")
PADS = {"number": -1, "state": [0.5, 0.25], "note": "none"}


@pytest.fixture
def table():
    return open_table(frames())


def listed(sample):
    return {name: value.tolist() if isinstance(value, torch.Tensor) else value for name, value in sample.items()}


def plainly(transform):
    return lambda cells: transform(cells)


@pytest.mark.filterwarnings("ignore:The dataset is empty")
@given(
    lengths,
    st.dictionaries(st.sampled_from(COLUMNS), offsets),
    st.integers(1, 3),
    st.sampled_from([None, "drop", "pad", "error"]),
    st.sets(st.sampled_from(COLUMNS)),
    st.sets(st.sampled_from(COLUMNS)),
)
def test_windows_match_the_oracle(lengths, frame_offsets, stride, boundary, constant, raw):
    stored = frames(lengths, first_step=5)
    build = partial(WindowDataset, open_table(stored), frame_offsets=frame_offsets, stride=stride, boundary=boundary)
    reach = [offset for column in frame_offsets.values() for offset in column]
    anchors = oracle.anchors(lengths, stride, () if boundary == "pad" else reach)
    if boundary == "error" and (incomplete := sorted(set(oracle.anchors(lengths, stride)) - set(anchors))):
        with pytest.raises(ValueError, match=f"Group {incomplete[0][0]} .* anchor {incomplete[0][1] + 5}: offsets"):
            build()
        return
    pads = {name: PADS[name] for name in constant} if boundary == "pad" else None
    dataset = build(pad_values=pads, column_transforms=dict.fromkeys(raw, list))
    for sample, (episode, position) in zip(dataset[:], anchors, strict=True):
        expected = {"episode_index": episode, "frame_index": position + 5}
        for name in COLUMNS:
            own = stored[name].slice(sum(lengths[:episode]), lengths[episode]).to_pylist()
            cells, is_pad = oracle.window(own, position, frame_offsets.get(name, [0]))
            expected[name] = [
                PADS[name] if pad and name in constant else c for c, pad in zip(cells, is_pad, strict=True)
            ]
            expected[f"{name}_is_pad"] = is_pad
        assert listed(sample) == expected


def test_types_and_shapes(table):
    dataset = WindowDataset(table, columns=["number", "state"], frame_offsets={"state": range(3)})
    assert {name: (value.dtype, *value.shape) for name, value in dataset[0].items()} == {
        "episode_index": (torch.int64,),
        "frame_index": (torch.int64,),
        "number": (torch.int32, 1),
        "number_is_pad": (torch.bool, 1),
        "state": (torch.float32, 3, 2),
        "state_is_pad": (torch.bool, 3),
    }
    torch.testing.assert_close(dataset.get_batch([4, 0, 4]), default_collate(dataset.__getitems__([4, 0, 4])))


def test_seconds_are_frames():
    seconds = {"number": [-0.1, 0.20005]}
    for dataset in (
        WindowDataset(open_table(frames(), fps=10), delta_timestamps=seconds),
        WindowDataset(open_table(frames(), fps=30), delta_timestamps=seconds, fps=10),
    ):
        assert dataset[0]["number"].tolist() == [0, 3]


def test_window_size_has_one_mask(table):
    sample = listed(WindowDataset(table, window_size=3, anchor_columns=["state", "note"], tail="pad")[2])
    assert sample == {
        "episode_index": 0,
        "frame_index": 2,
        "is_pad": [False, False, True],
        "number": [2, 3, 3],
        "state": [[2, -2]],
        "note": ["2"],
    }
    assert len(WindowDataset(table, window_size=4, anchor_columns=COLUMNS)) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["nope"]}, "columns names unknown"),
        ({"columns": []}, "at least one"),
        ({"columns": ["note"], "frame_offsets": {"state": [0]}}, "frame_offsets names unknown"),
        ({"frame_offsets": {"state": []}}, "empty"),
        ({"frame_offsets": {"state": [1.0]}}, "use integers"),
        ({"frame_offsets": {"state": [True]}}, "True"),
        ({"delta_timestamps": {"state": [float("nan")]}, "fps": 10}, "nan"),
        ({"delta_timestamps": {"state": [float("inf")]}, "fps": 10}, "inf"),
        ({"delta_timestamps": {"state": [0.15]}, "fps": 10}, "tolerance_s"),
        ({"delta_timestamps": {"state": [0]}}, "Pass fps"),
        ({"delta_timestamps": {}, "fps": -1}, "fps must be"),
        ({"fps": 10}, "only to delta_timestamps"),
        ({"tolerance_s": 0.1}, "only to delta_timestamps"),
        ({"window_size": 2, "frame_offsets": {}}, "only one"),
        ({"window_size": 0}, "window_size"),
        ({"window_size": 10**12}, "limit"),
        ({"window_size": 2, "anchor_columns": ["nope"]}, "anchor_columns names unknown"),
        ({"window_size": 2, "tail": "pad", "boundary": "pad"}, "not both"),
        ({"anchor_columns": []}, "need window_size"),
        ({"tail": "pad"}, "need window_size"),
        ({"boundary": "wrap"}, "boundary must be"),
        ({"stride": 0}, "stride"),
        ({"pad_values": {"nope": 0}}, "pad_values names unknown"),
        ({"pad_values": {"state": [1, 2, 3]}, "boundary": "pad"}, r"pad_values\['state'\]"),
        ({"pad_values": {"number": 0.5}, "boundary": "pad"}, r"pad_values\['number'\]"),
        ({"column_transforms": {"nope": list}}, "column_transforms names unknown"),
    ],
)
def test_refused_at_construction(table, options, message):
    with pytest.raises(ValueError, match=message):
        WindowDataset(table, **options)


@pytest.mark.parametrize("options", [{"adapter": 1}, {"column_transforms": {"state": 1}}, {"return_uint8": 1}])
def test_wrong_types_are_refused(table, options):
    with pytest.raises(TypeError, match=next(iter(options))):
        WindowDataset(table, **options)


@pytest.mark.parametrize(("mask", "options"), [("state_is_pad", {}), ("is_pad", {"window_size": 2})])
def test_a_mask_may_not_hide_a_column(mask, options):
    with pytest.raises(ValueError, match=f"{mask}.*collide"):
        WindowDataset(open_table(frames().rename_columns({"note": mask})), **options)


@pytest.mark.parametrize("where", [None, [("number", "<", 0)]])
def test_no_anchors_is_an_empty_dataset(where):
    with pytest.warns(UserWarning, match="empty"):
        dataset = WindowDataset(open_table(frames(images=True), where=where, cameras=["image"]), window_size=7)
    assert (len(dataset), dataset[:]) == (0, [])


def test_indexing_is_a_lists(table):
    dataset = pickle.loads(pickle.dumps(WindowDataset(table)))
    samples = [listed(sample) for sample in dataset]
    assert listed(dataset[-1]) == samples[-1]
    assert [listed(sample) for sample in dataset[9:2:-3]] == samples[9:2:-3]
    assert dataset.__getitems__([]) == []
    with pytest.raises(IndexError):
        dataset[13]


def test_distributed_ranks_cover_the_dataset(table):
    dataset = WindowDataset(table)
    loaders = [DataLoader(dataset, 4, sampler=DistributedSampler(dataset, 2, rank)) for rank in (0, 1)]
    assert {n for loader in loaders for batch in loader for n in batch["number"][:, 0].tolist()} == set(range(13))


def test_padding_then_transforms_then_adapter(table):
    dataset = WindowDataset(
        table,
        frame_offsets={"note": [-1, 0]},
        boundary="pad",
        pad_values={"note": "?"},
        column_transforms={"note": "+".join},
        adapter=lambda sample: (sample["note"], sample["note_is_pad"].sum()),
    )
    notes, padding = dataset.get_batch([0, 1])
    assert (notes, padding.tolist()) == (["?+0", "0+1"], [1, 0])


def test_other_cells_come_as_lists_that_share_nothing():
    cells = {"ragged": [[1.5], [2.5, 3.5]], "struct": [{"tags": ["a"]}, None], "blob": [b"\x80", b""]}
    table = open_table(cells | {"episode_index": [0, 0], "frame_index": [0, 1], "number": [1, 2]})
    dataset = WindowDataset(table, window_size=4, tail="pad", pad_values={"ragged": []})
    first, twin = dataset.__getitems__([0, 0])
    (
        first["ragged"][0].clear(),
        first["ragged"][2].append(9),
        first["struct"][0]["tags"].clear(),
        first["number"].zero_(),
    )
    assert first["ragged"][3] == []
    for sample in (twin, dataset[0]):
        assert {name: sample[name][:2] for name in cells} == cells
        assert (sample["ragged"][2:], sample["number"].tolist()) == ([[], []], [1, 2, 2, 2])


def test_a_null_number_is_refused_unless_cells_are_taken_raw():
    table = open_table(with_cells(frames(), "state", {6: [1, None]}))
    for transforms in ({}, {"state": to_tensor}):
        with pytest.raises(DatasetError, match=r"'state' has a null value, first at episode 1, frame 2"):
            WindowDataset(table, column_transforms=transforms)
    assert every(table, "state", column_transforms={"state": list})[5:7] == [[5, -5], [1, None]]
    assert every(table.select([2]), "state")[:, 0].tolist() == [10, 11, 12]


@pytest.mark.parametrize("stored", ["f4", "f8", "i2", "u1", "?"])
@pytest.mark.parametrize("dtype", [None, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32])
def test_to_tensor_is_the_same_on_the_batched_path(stored, dtype):
    values = (np.arange(6).reshape(3, 2) * 1.1).astype(stored)
    table, transform = (
        open_table({"episode_index": [0] * 3, "frame_index": range(3), "a": values}),
        partial(to_tensor, dtype=dtype),
    )
    build = partial(WindowDataset, table, window_size=2, tail="pad", pad_values={"a": [1, 0.1]})
    found, expected = (build(column_transforms={"a": each})[:] for each in (transform, plainly(transform)))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("transform", [images_to_tensor, partial(images_to_tensor, return_uint8=True)])
@pytest.mark.parametrize("pads", [{}, {"image": encode_frame(numbered_frame(99))}])
def test_images_to_tensor_is_the_same_on_the_batched_path(transform, pads):
    build = partial(
        WindowDataset, open_table(frames(images=True)), columns=["image"], window_size=3, tail="pad", pad_values=pads
    )
    batched, plain = (build(column_transforms={"image": each}) for each in (transform, plainly(transform)))
    torch.testing.assert_close(batched.get_batch(range(13)), plain.get_batch(range(13)), rtol=0, atol=0)
    assert shown_numbers(batched[2]["image"]) == [2, 3, 99 if pads else 3]
    assert batched.cache_info().frames == 13


@pytest.mark.parametrize(
    ("cell", "error"), [(b"no image", OSError), (None, ValueError), (encode_frame(numbered_frame(0, 8, 8)), ValueError)]
)
def test_a_bad_image_spoils_only_its_windows(cell, error):
    stored = with_cells(frames(images=True), "image", {0: cell})
    transformed = WindowDataset(open_table(stored), window_size=2, column_transforms={"image": images_to_tensor})
    known = WindowDataset(open_table(stored, cameras=["image"]), window_size=2)
    assert shown_numbers(transformed[1]["image"]) == shown_numbers(known[1]["image"]) == [1, 2]
    with pytest.raises(error):
        transformed[0]
    with pytest.raises(DatasetError, match="'image' image of episode 0, frame 0"):
        known[0]


def test_images_to_tensor_allows_each_episode_its_own_size():
    stored = with_cells(frames((3, 1), images=True), "image", {3: encode_frame(numbered_frame(3, 8, 12))})
    dataset = WindowDataset(open_table(stored), column_transforms={"image": images_to_tensor})
    assert [sample["image"].shape[-1] for sample in dataset[:]] == [48, 48, 48, 12]


def test_known_cameras():
    stored = frames(images=True)
    structs = pa.array([{"bytes": cell, "path": None} for cell in stored["image"].to_pylist()])
    table = open_table(stored.append_column("top", structs), image_size=(16, 24))
    assert every(table, "image") == every(table, "top", column_transforms={"top": list}) == stored["image"].to_pylist()
    pixels = every(table, "top", return_uint8=True)
    assert (pixels.dtype, pixels.shape, shown_numbers(pixels)) == (torch.uint8, (13, 3, 16, 24), list(range(13)))
    assert torch.equal(every(table, "top"), pixels / 255)
    assert torch.equal(every(table, "image", column_transforms={"image": images_to_tensor}), pixels / 255)
    for pad in (255, np.full((32, 48, 3), 255, np.uint8)):
        assert every(table, "top", frame_offsets={"top": [9]}, boundary="pad", pad_values={"top": pad}).min() == 1


def test_a_batch_decodes_only_its_own_images_once(monkeypatch):
    stored = frames(images=True)
    dataset = WindowDataset(
        open_table(stored, cameras=["image"], cache=False),
        frame_offsets={"image": [-2, 0, 0], "state": range(4)},
        boundary="pad",
        pad_values={"image": 0},
    )
    decoded, decode = [], images.decode_image
    monkeypatch.setattr(images, "decode_image", lambda data: decoded.append(data) or decode(data))
    dataset.get_batch([1, 3, 3, 5])
    assert sorted(map(stored["image"].to_pylist().index, decoded)) == [1, 3, 5]

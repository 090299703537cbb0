"""Arrays as cameras, in tables and in live frames alike."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from robowin import History, ReplayBuffer, Resize, WindowDataset, WindowStream, open_table
from tests.support.video_files import encode_frame, numbered_frame

KEYS = {"episode_index": [0, 0], "frame_index": [0, 1]}
COLOUR = np.zeros((24, 32, 3), np.uint8)


@pytest.fixture(params=["dict", "lists", "parquet", "history", "stream", "replay"])
def read(request, tmp_path):
    """The last sample of an episode that shows `frame` twice, by each way that takes an `image_size`."""

    def read_last(frame, image_size=None):
        columns = KEYS | {name: [cell, cell] for name, cell in frame.items()}
        if request.param in ("lists", "parquet"):
            # Lists of no fixed size, so that the schema does not show their shape.
            nested = {name: [np.asarray(cell, object).tolist()] * 2 for name, cell in frame.items()}
            columns = pa.table(KEYS | nested)
        if request.param == "parquet":
            pq.write_table(columns, tmp_path / "frames.parquet")
            columns = tmp_path / "frames.parquet"
        if request.param == "history":
            history = History(image_size=image_size)
            history.push(frame)
            return history.push(frame)
        if request.param == "stream":
            return list(WindowStream([{"episode_index": 0, **frame}] * 2, image_size=image_size))[1]
        if request.param == "replay":
            replay = ReplayBuffer(2, image_size=image_size)
            replay.add(frame)
            replay.add(frame)
            replay.end_episode()
            return WindowDataset(replay)[1]
        return WindowDataset(open_table(columns, image_size=image_size))[1]

    return read_last


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2, 0)])
def test_float_pictures_are_resized_beside_other_cameras(read, dtype, axes):
    picture = np.random.default_rng(0).integers(256, size=(3, 24, 32)).astype(np.float32)
    matrices = {"poses": np.ones((2, 4, 4), np.float32), "keypoints": np.ones((8, 21, 3), np.float32)}
    sample = read({"wrist": picture.transpose(axes).astype(dtype), "top": COLOUR, **matrices}, (6, 8))
    torch.testing.assert_close(sample["wrist"], Resize(6, 8)(torch.from_numpy(picture))[None])
    assert sample["top"].shape == (1, 3, 6, 8)
    assert sample["poses"].shape == (1, 2, 4, 4)
    assert sample["keypoints"].shape == (1, 8, 21, 3)


def test_without_an_image_size_they_stay_numbers(read):
    assert read({"wrist": np.ones((12, 16, 3))})["wrist"].shape == (1, 12, 16, 3)


@pytest.mark.parametrize("shape", [(12, 16), (12, 16, 1), (1, 12, 16)])
@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_depth_is_a_camera_in_its_own_unit_and_is_never_blended(read, shape, dtype):
    depth = np.where(np.arange(12 * 16) % 16 < 7, 500, 60_000).astype(dtype).reshape(shape)
    frame = {"depth": depth, "depth_intrinsics": np.eye(3)}
    whole = read(frame)
    assert whole["depth"].dtype == torch.float32
    assert whole["depth"].tolist() == depth.reshape(1, 1, 12, 16).tolist()
    small = read(frame, (3, 4))
    assert small["depth"].tolist() == [[[[500, 500, 60_000, 60_000]] * 3]]
    assert small["depth_intrinsics"].shape == (1, 3, 3)


def test_what_image_size_names_is_a_camera(read):
    frame = {"heat": np.full((4, 4), 0.5), "jpeg": encode_frame(numbered_frame(0)), "other": np.ones((12, 16, 3))}
    sample = read(frame, {"heat": (2, 2), "jpeg": (6, 8)})
    assert sample["heat"].tolist() == [[[[0.5, 0.5]] * 2]]
    assert sample["jpeg"].shape == (1, 3, 6, 8)
    assert sample["other"].shape == (1, 12, 16, 3)


@pytest.mark.parametrize(
    ("frame", "image_size"),
    [
        ({"state": np.zeros(3), "task": "fold"}, (6, 8)),
        ({"state": np.zeros(3), "task": "fold"}, {"task": (6, 8)}),
        ({"state": np.zeros(3), "top": COLOUR}, {"state": (6, 8)}),
        ({"stack": np.zeros((2, 24, 32, 3)), "top": COLOUR}, (6, 8)),
    ],
)
def test_an_image_size_that_cannot_apply_is_refused(read, frame, image_size):
    with pytest.raises(ValueError, match="image_size"):
        read(frame, image_size)


def test_cameras_may_name_float_pictures():
    table = open_table(KEYS | {"wrist": np.full((2, 12, 16, 3), 0.25)}, cameras=["wrist"])
    assert WindowDataset(table)[0]["wrist"].equal(torch.full((1, 3, 12, 16), 0.25))


@pytest.mark.parametrize("dtypes", [("uint8", "float32"), ("float32", "uint8")])
def test_a_live_camera_keeps_its_scale(dtypes):
    history = History(image_size=(6, 8))
    history.push({"top": COLOUR.astype(dtypes[0])})
    with pytest.raises(ValueError, match="like the first"):
        history.push({"top": COLOUR.astype(dtypes[1])})


@pytest.mark.parametrize(("name", "expected"), [("segmentation", {0, 100}), ("grey_image", {50})])
def test_labels_are_resized_without_blending(read, name, expected):
    stripes = (np.indices((32, 32, 1))[0] % 2 * 100).astype(np.int16)
    middle = read({name: stripes}, image_size=(16, 16))[name][0, 0, 8, 8].item()
    assert middle in expected

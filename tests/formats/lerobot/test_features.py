"""Features beyond fixed vectors and colour videos: depth, open sides, images in files, and unknown types."""

import pickle
import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from robowin import DatasetError, LeRobotDataset, Loader, SkippedDamageWarning, open_table, write_lerobot
from tests.support.lerobot_folders import (
    ACTION,
    CAMERA,
    EPISODES_FILE,
    edit_data,
    edited_info,
    video_name,
    with_column,
    write_folder,
    write_parquet,
)
from tests.support.video_files import encode_frame, keep_priority, numbered_frame, shown_numbers

DEPTHS = [501, 1000, 3000, 65535]
LINEAR = {"video.depth_min": 0.0, "video.depth_max": 8.19, "video.use_log": False}  # 2 mm a code.


def write_depth_video(path, values, codec, pixel_format):
    with keep_priority(), av.open(str(path), "w", format="mp4" if codec == "png" else "matroska") as container:
        stream = container.add_stream(codec, 10, options={"g": "1"})
        stream.codec_context.height = 32
        stream.codec_context.width = 48
        stream.codec_context.pix_fmt = pixel_format
        for value in values:
            frame = av.VideoFrame(48, 32, pixel_format)
            for plane in frame.planes:
                words = np.full(plane.buffer_size // 2, value, ">u2" if frame.format.is_big_endian else "<u2")
                plane.update(words.tobytes())
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def depth_folder(root, codec="ffv1", pixel_format="gray16le", values=DEPTHS, episodes=1, **info):
    write_folder(root, "v2.1", lengths=[len(values)] * episodes)
    for episode in range(episodes):
        write_depth_video(root / video_name("v2.1", episode), values, codec, pixel_format)
    with edited_info(root) as stored:
        stored["features"][CAMERA] |= {"shape": [32, 48, 1], "info": {"is_depth_map": True, **info}}
    return root


def depths(root, **options):
    return [item[CAMERA].unique().item() for item in LeRobotDataset(root, **options)]


@pytest.mark.parametrize(("codec", "pixel_format"), [("png", "gray16be"), ("ffv1", "gray16le")])
def test_16_bit_depth_is_true_also_after_converting(tmp_path, codec, pixel_format):
    # The stream decides, and not the declared pixel format.
    root = depth_folder(tmp_path / "a", codec, pixel_format, depth_unit="millimeters", **{"video.pix_fmt": "gray12le"})
    write_lerobot(open_table(root), tmp_path / "b")
    assert LeRobotDataset(tmp_path / "b").meta.image_keys == [CAMERA]
    for each in (root, tmp_path / "b"):
        assert depths(each) == depths(each, image_size=(8, 8)) == DEPTHS
        assert depths(each, depth_output_unit="m") == pytest.approx(np.divide(DEPTHS, 1000))


def test_12_bit_depth_is_dequantized(tmp_path):
    assert depths(depth_folder(tmp_path / "a", pixel_format="gray12le", values=[0, 4095])) == [10, 10_000]
    assert depths(depth_folder(tmp_path / "b", pixel_format="gray12le", values=[7, 250], **LINEAR)) == [14, 500]


@pytest.mark.parametrize(
    ("stored", "options", "message"),
    [
        ({"pixel_format": "gray"}, {}, "pixel format gray,"),
        ({"pixel_format": "yuv420p", **LINEAR}, {}, "pixel format yuv420p,"),
        ({"pixel_format": "yuv420p12le"}, {}, "pixel format yuv420p12le,"),
        (LINEAR, {}, "video.depth_min.*gray16le"),
        ({"depth_unit": "cm"}, {}, "'cm'"),
        ({}, {"depth_output_unit": "m"}, "declares no depth_unit"),
    ],
)
def test_depth_that_cannot_be_known_is_refused_by_name(tmp_path, stored, options, message):
    root = depth_folder(tmp_path, values=[1, 2], **stored)
    with pytest.raises(DatasetError, match=message) as caught:
        LeRobotDataset(root, **options)
    assert not caught.value.damage
    assert len(LeRobotDataset(root, columns=[ACTION], **options)) == 2


def test_a_depth_file_unlike_the_others_is_never_served(tmp_path):
    root = depth_folder(tmp_path, episodes=3)
    write_depth_video(root / video_name("v2.1", 2), [1, 2, 3, 4], "ffv1", "gray12le")
    with pytest.raises(DatasetError, match=r"episode 2.*gray12le"):
        depths(root)
    with pytest.warns(SkippedDamageWarning):
        assert depths(root, on_damage="skip") == DEPTHS * 2


def with_feature(root, dtype, shape, cell, stored=None, name="extra"):
    """Declare a feature, and store `cell(n)` for frame `n`."""
    edit_data(root, lambda rows: with_column(rows, name, pa.array(map(cell, rows["index"].to_pylist()), stored)))
    with edited_info(root) as info:
        info["features"][name] = {"dtype": dtype, "shape": shape}
    return root


def points(n):
    return [[n, n + 0.5]] * (n // 4)


@pytest.mark.parametrize("side", [-1, None])
def test_cells_with_an_open_side_keep_their_own_length(tmp_path, side):
    root = with_feature(write_folder(tmp_path), "float32", [side, 2], points, pa.list_(pa.list_(pa.float64())))
    dataset = LeRobotDataset(root, image_transforms=torch.neg)
    assert [item["extra"].tolist() for item in dataset] == list(map(points, range(16)))
    assert (dataset[0]["extra"].shape, dataset[9]["extra"].dtype) == ((0, 2), torch.float32)
    assert dataset.features["extra"]["shape"] == (-1, 2)
    assert [cell.tolist() for cell in dataset.get_batch([9, 4])["extra"]] == [points(9), points(4)]
    assert [cell.tolist() for cell in next(iter(Loader(dataset, 16, shuffle=False)))["extra"]][13] == points(13)
    dataset.delta_indices = {"extra": [0, 1]}
    alike, unlike = pickle.loads(pickle.dumps(dataset)).get_batch([9, 7])["extra"]
    assert alike.tolist() == [points(9), points(10)]
    assert [cell.tolist() for cell in unlike] == [points(7), points(8)]


@pytest.mark.filterwarnings("error")
def test_an_open_side_of_one_length_reads_as_any_vector(tmp_path):
    root = with_feature(write_folder(tmp_path, camera=None), "int64", [-1], lambda n: [n, -n])
    assert LeRobotDataset(root).get_batch([2, 9])["extra"].tolist() == [[2, -2], [9, -9]]


@pytest.mark.parametrize("bad", [None, [[1.0, None]], [[1.0, 2.0, 3.0]], [[1.0, 2.0], [3.0]]])
def test_an_open_side_excuses_no_other_fault(tmp_path, bad):
    root = with_feature(write_folder(tmp_path, camera=None), "float32", [-1, 2], lambda n: bad if n == 6 else points(n))
    with pytest.warns(SkippedDamageWarning):
        assert LeRobotDataset(root, on_damage="skip").skipped_episodes == [1]


def image_folder(root, cell):
    write_folder(root, camera=None)
    (root / "images").mkdir()
    for n in range(16):
        (root / f"images/{n}.png").write_bytes(encode_frame(numbered_frame(n, 32, 48)))
    return with_feature(root, "image", [32, 48, 3], cell, name=CAMERA)


def shown(root, **options):
    return list(shown_numbers(LeRobotDataset(root, **options).get_batch(range(16))[CAMERA]))


@pytest.mark.parametrize("form", ["struct", "text", "absolute", "mixed"])
def test_images_are_read_from_their_paths(tmp_path, form):
    root = tmp_path / "a"
    forms = {
        "struct": lambda n: {"bytes": None, "path": f"images/{n}.png"},
        "text": lambda n: f".\\images\\{n}.png",
        "absolute": lambda n: {"bytes": None, "path": f"{root}/images/{n}.png"},
        "mixed": lambda n: {
            "bytes": None if n == 0 else encode_frame(numbered_frame(n, 32, 48)),
            "path": "images/0.png",
        },
    }
    write_lerobot(open_table(image_folder(root, forms[form])), tmp_path / "b")
    assert shown(root) == list(range(16))
    shutil.rmtree(root)
    assert shown(tmp_path / "b") == list(range(16))


def test_images_are_read_from_a_remote_folder(tmp_path):
    import fsspec

    files = fsspec.filesystem("memory")
    files.put(str(image_folder(tmp_path, lambda n: {"bytes": None, "path": f"images/{n}.png"})), "/paths", True)
    try:
        assert shown("memory://paths") == list(range(16))
    finally:
        files.rm("/paths", recursive=True)


def test_the_disk_cache_notices_a_replaced_image(tmp_path):
    root = image_folder(tmp_path / "a", lambda n: f"images/{n}.png")
    assert shown(root, cache=tmp_path / "cache")[3] == 3
    (root / "images/3.png").write_bytes(encode_frame(numbered_frame(77, 32, 48)))
    assert shown(root, cache=tmp_path / "cache")[3] == 77


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("../other.png", "not inside"),
        ("images/../../other.png", "not inside"),
        ("{}/other.png", "not inside"),
        ("file://{}/other.png", "not inside"),
        ("images/99.png", "is missing"),
        ("images", "is missing"),
    ],
)
def test_a_path_to_no_image_of_the_dataset_is_damage(tmp_path, path, message):
    (tmp_path / "other.png").write_bytes(encode_frame(numbered_frame(6, 32, 48)))
    root = image_folder(tmp_path / "a", lambda n: path.format(tmp_path) if n == 6 else f"images/{n}.png")
    with pytest.raises(DatasetError, match=f"episode 1.*{message}"):
        LeRobotDataset(root)


@pytest.mark.parametrize("is_in_data", [False, True])
def test_audio_is_named_and_the_rest_reads(tmp_path, is_in_data):
    root = write_folder(tmp_path)
    if is_in_data:
        edit_data(root, lambda rows: with_column(rows, "mic", [{"bytes": b"RIFF", "path": "a.wav"}] * len(rows)))
    with edited_info(root) as info:
        info["features"]["mic"] = {"dtype": "audio", "shape": [2]}
    assert open_table(root).storage.unread == ["the feature 'mic', of type audio"]
    with pytest.warns(UserWarning, match="'mic', of type audio"):
        dataset = LeRobotDataset(root, on_damage="skip")
    assert (len(dataset), dataset[3][ACTION].tolist()) == (16, [3.5, -3])
    assert "mic" not in {**dataset[3], **dataset.features}
    for asking in ({"columns": ["mic"]}, {"frame_offsets": {"mic": [0]}}):
        with pytest.raises(ValueError, match="'mic', of type audio") as caught:
            LeRobotDataset(root, **asking)
        assert not isinstance(caught.value, DatasetError)


@pytest.mark.parametrize("stray", ["episodes.parquet", "chunk-000/file-000 copy.parquet", "old/file-000.parquet"])
def test_stray_lists_are_ignored(tmp_path, stray):
    root = write_folder(tmp_path, camera=None)
    write_parquet(root / "meta/episodes" / stray, pa.table({"episode_index": [0, 9], "length": [1, 1]}))
    (root / "meta/tasks/chunk-000").mkdir(parents=True)
    (root / "meta/tasks.parquet").rename(root / "meta/tasks/chunk-000/file-000.parquet")
    write_parquet(root / "meta/tasks" / stray, pa.table({"task_index": [0], "task": ["stale"]}))
    dataset = LeRobotDataset(root)
    assert (len(dataset), dataset[0]["task"]) == (16, "pick up the cube")


def test_an_oddly_named_part_of_the_list_is_not_lost(tmp_path):
    root = write_folder(tmp_path, camera=None)
    listed = pq.read_table(root / EPISODES_FILE)
    write_parquet(root / EPISODES_FILE, listed[:2])
    write_parquet(root / "meta/episodes/chunk-000/added.parquet", listed[2:])
    assert len(LeRobotDataset(root)) == 16

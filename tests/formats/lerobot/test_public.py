"""The public datasets, against a plain reading of their files."""

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

from robowin import DatasetError, LeRobotDataset, LeRobotDatasetMetadata, Loader

# Each dataset's last video, whose last frame is that of the last row.
LAST_VIDEOS = {
    "apple-v30": None,
    "cr5-v21": "chunk-000/observation.images.top/episode_000004.mp4",
    "droid-v30": "observation.image.exterior_image_2_left/chunk-000/file-000.mp4",
    "groot-v20": "chunk-000/observation.images.ego_view/episode_000004.mp4",
    "studio-image-v21": None,
    "studio-v30": "observation.images.cam/chunk-000/file-001.mp4",
}


@pytest.mark.parametrize(("name", "video"), LAST_VIDEOS.items())
def test_right_values(public_data, name, video):
    root = public_data / name
    meta = LeRobotDatasetMetadata(root)
    stored = pa.concat_tables(map(pq.read_table, sorted(root.glob("data/*/*.parquet"))))
    numbers = [key for key in meta.features if key not in meta.camera_keys]
    batch = LeRobotDataset(root, columns=numbers).get_batch(range(len(stored)))
    for key in numbers:
        np.testing.assert_array_equal(batch[key], np.array(stored[key].to_pylist(), batch[key].numpy().dtype))
    assert batch["task"] == [meta.metadata.tasks[number] for number in stored["task_index"].to_pylist()]
    if video:
        (camera,) = set(meta.video_keys) & set(video.split("/"))
        with av.open(str(root / "videos" / video)) as container:
            *_, last = container.decode(video=0)
        served = LeRobotDataset(root, columns=[camera], return_uint8=True, on_damage="skip")
        assert (len(served), served.skipped_episodes) == (len(stored), [])
        np.testing.assert_array_equal(served[-1][camera].permute(1, 2, 0), last.to_ndarray(format="rgb24"))


def test_a_mislabelled_dataset_is_refused(public_data):
    with pytest.raises(DatasetError, match=r"file-000000.parquet \(episode 0\).*declares.*observation.state"):
        LeRobotDataset(public_data / "cr5-mislabelled")


@pytest.mark.slow
@pytest.mark.install
def test_a_shuffled_epoch_of_real_video_equals_a_plain_read(public_data):
    root = public_data / "g1-v30"
    dataset = LeRobotDataset(root, return_uint8=True)
    (camera,) = dataset.meta.video_keys
    plain = []
    for path in sorted(root.glob("videos/*/*/*.mp4")):
        with av.open(str(path)) as container:
            frames = (frame.to_ndarray(format="rgb24").transpose(2, 0, 1) for frame in container.decode(video=0))
            plain += [xxhash.xxh3_64_intdigest(frame.tobytes()) for frame in frames]
    served = {}
    for batch in Loader(dataset, 32, shuffle=True):
        for index, frame in zip(batch["index"].tolist(), batch[camera].numpy(), strict=True):
            served[index] = xxhash.xxh3_64_intdigest(frame.tobytes())
    assert [served[index] for index in range(len(dataset))] == plain

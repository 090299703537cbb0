"""Zarr replay buffers read as the zarr package reads them, and work wherever a table does."""

import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

import robowin
from robowin import DatasetError, Loader, WindowDataset, open_table
from robowin.formats.zarr.arrays import ZarrArray
from tests.support.commands import run
from tests.support.servers import s3_server, serving, static_files
from tests.support.video_files import encode_frame, numbered_frame, shown_numbers, write_video
from tests.support.zarr_stores import (
    LENGTHS,
    edit_metadata,
    make_columns,
    numcodecs,
    read_column,
    write_buffer,
    zarr,
    zip_folder,
)

FRAMES = sum(LENGTHS)
BLOSC = {"compressors": numcodecs.Blosc("zstd", 5, numcodecs.Blosc.BITSHUFFLE)}


@pytest.fixture
def buffer(tmp_path):
    return write_buffer(tmp_path / "a.zarr", img=BLOSC)


@pytest.fixture
def opened_chunks(monkeypatch):
    """The numbers of the chunks of `img` that are fetched."""
    numbers = []
    open_chunk = ZarrArray.open_chunk

    def record(array, number):
        if array.prefix.endswith("img"):
            numbers.append(number)
        return open_chunk(array, number)

    monkeypatch.setattr(ZarrArray, "open_chunk", record)
    return numbers


def assert_whole(table):
    assert table.episodes.lengths.tolist() == list(LENGTHS)
    for name, values in make_columns().items():
        found = read_column(table, name)
        assert found.dtype == values.dtype and np.array_equal(found, values)


def list_settings():
    codecs = zarr.codecs
    compressors = ("Zstd", "LZ4", "Zlib", "GZip", "BZ2", "LZMA", "Blosc")
    yield from ((2, {"compressors": getattr(numcodecs, name)()}) for name in compressors)
    yield 2, {"compressors": None}
    yield 2, {"compressors": numcodecs.Blosc(clevel=0)}
    yield 2, {"compressors": numcodecs.Blosc(), "order": "F"}
    yield 2, {"chunk_key_encoding": {"name": "v2", "separator": "/"}}
    yield 2, {"chunks": (5, 7, 20, 2), **BLOSC}
    yield 2, {"chunks": (100, 40, 48, 3)}
    yield 2, {"filters": [numcodecs.Delta("u1"), numcodecs.Shuffle(2), numcodecs.CRC32()]}
    yield 2, {"filters": [numcodecs.AsType("f8", "u1")]}
    yield 3, {}
    yield 3, {"compressors": [codecs.BloscCodec()]}
    yield 3, {"compressors": [codecs.GzipCodec(), codecs.Crc32cCodec()]}
    yield 3, {"compressors": [{"name": "numcodecs.lz4", "configuration": {}}]}
    yield 3, {"filters": [codecs.TransposeCodec(order=(1, 3, 0, 2))]}
    yield 3, {"chunk_key_encoding": {"name": "default", "separator": "."}}
    yield 3, {"chunk_key_encoding": {"name": "v2"}}
    yield 3, {"shards": (12, 32, 48, 3)}
    yield 3, {"chunks": (2, 16, 24, 3), "shards": {"shape": (8, 16, 48, 3), "index_location": "start"}}


@pytest.mark.parametrize(("version", "settings"), list(list_settings()))
def test_every_way_to_store_an_array(tmp_path, version, settings):
    path = write_buffer(tmp_path / "a.zarr", version=version, img=settings)
    table = open_table(path)
    kinds = {"action": "numeric", "img": "camera", "state": "numeric"}
    assert table.kinds == {"episode_index": "numeric", "frame_index": "numeric", **kinds}
    assert_whole(table)
    assert_whole(open_table(zip_folder(path, tmp_path / "a.zarr.zip"), cache=False))


@pytest.mark.parametrize("version", [2, 3])
def test_numbers_and_text(tmp_path, version):
    rows = np.arange(FRAMES)
    numbers = {
        "big": rows.astype(">i4"),
        "half": rows.astype("f2"),
        "done": rows % 3 == 0,
        "obs/pose": np.eye(4) * rows[:, None, None],
    }
    texts = np.array([f"pick é {row}" for row in rows])
    columns = {**numbers, "fixed": texts, "task": texts.astype(object), "narrow": np.char.encode(texts)}
    big = {"serializer": zarr.codecs.BytesCodec(endian="big")} if version == 3 else {}
    table = open_table(write_buffer(tmp_path / "a", columns, version=version, task={"dtype": str}, big=big))
    for name, values in numbers.items():
        assert np.array_equal(read_column(table, name), values)
    for name in ("fixed", "task", "narrow"):
        assert read_column(table, name) == texts.tolist()


def test_lossy_filters_and_checksums(tmp_path):
    filters = {
        "scaled": numcodecs.FixedScaleOffset(3, 10, "f8", "i2"),
        "quantized": numcodecs.Quantize(1, "f8", "f4"),
        "rounded": numcodecs.BitRound(5),
        "adler": numcodecs.Adler32(),
        "fletcher": numcodecs.Fletcher32(),
        "packed": numcodecs.PackBits(),
    }
    state = make_columns()["state"] / 7
    columns = {name: state % 1 > 0.5 if name == "packed" else state for name in filters}
    path = write_buffer(tmp_path / "a", columns, **{name: {"filters": [codec]} for name, codec in filters.items()})
    for name in filters:
        assert np.array_equal(read_column(open_table(path), name), zarr.open_group(path)[f"data/{name}"][:])


def test_encoded_images_in_an_array_of_bytes(tmp_path):
    images = np.array([encode_frame(numbered_frame(row)) for row in range(FRAMES)], object)
    path = write_buffer(tmp_path / "a", {"png": images}, png={"dtype": zarr.dtype.VariableLengthBytes()})
    assert np.array_equal(read_column(open_table(path, cameras=["png"]), "png"), make_columns()["img"])


@pytest.mark.parametrize(("version", "settings"), [(2, {}), (3, {}), (3, {"shards": (12, 2)})])
@pytest.mark.filterwarnings("ignore:.* chunk files, which read as")
@pytest.mark.parametrize("fill", [0.0, 7.0, np.nan])
def test_chunks_that_were_not_written_hold_the_fill_value(tmp_path, version, settings, fill):
    action = make_columns()["action"]
    action[4:26] = fill
    path = write_buffer(tmp_path / "a", {"action": action}, version=version, action={"fill_value": fill, **settings})
    assert not (path / "data/action/3.0").exists() and not (path / "data/action/c/1").exists()
    assert np.array_equal(read_column(open_table(path), "action"), action, equal_nan=True)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("prefix", ["", "pusht/replay.zarr/"])
def test_zip_archives(buffer, tmp_path, compression, prefix):
    table = open_table(zip_folder(buffer, tmp_path / "download", prefix, compression))
    assert_whole(table)
    assert_whole(pickle.loads(pickle.dumps(table)))


def test_the_last_of_a_zip_members_versions_counts(buffer, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("data/action/0.0", b"outdated")
        for file in buffer.rglob("*"):
            archive.write(file, file.relative_to(buffer))
    assert_whole(open_table(tmp_path / "a.zip"))


@pytest.mark.parametrize(
    ("name", "rows"), [("jpegxl", 1), ("jpegxl", 3), ("jpeg2k", 1), ("png", 1), ("jpeg", 1), ("webp", 1)]
)
def test_image_codecs(tmp_path, name, rows):
    imagecodecs = pytest.importorskip("imagecodecs")
    path = write_buffer(tmp_path / "a", rows=rows)
    # UMI's own codec class has settings that imagecodecs' class of that name lacks.
    edit_metadata(path / "data/img/.zarray", compressor={"id": f"imagecodecs_{name}", "level": 99, "index": None})
    expected = []
    for number, chunk in enumerate(np.split(make_columns()["img"], FRAMES // rows)):
        data = getattr(imagecodecs, f"{name}_encode")(np.ascontiguousarray(chunk.squeeze()))
        (path / f"data/img/{number}.0.0.0").write_bytes(data)
        expected.append(getattr(imagecodecs, f"{name}_decode")(data).reshape(chunk.shape))
    found = read_column(open_table(path), "img")
    assert np.array_equal(found, np.concatenate(expected))
    assert shown_numbers(found.transpose(0, 3, 1, 2)) == list(range(FRAMES))
    (path / "data/img/0.0.0.0").write_bytes(getattr(imagecodecs, f"{name}_encode")(np.zeros((48, 32, 3), np.uint8)))
    with pytest.raises(DatasetError, match=r"img/0\.0\.0\.0 \(episode 0\)"):
        read_column(open_table(path), "img")


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8"])
@pytest.mark.parametrize("white", [1, 255])
def test_floats_with_256_levels_are_eight_bit_pictures(tmp_path, dtype, white):
    pixels = np.random.default_rng(0).integers(0, 256, (FRAMES, 16, 16, 3), np.uint8)
    pixels[:20] = 0
    path = write_buffer(tmp_path / "a", {"img": (pixels / (255 / white)).astype(dtype)}, img={"fill_value": 9})
    found = read_column(open_table(path), "img")
    assert found.dtype == np.uint8 and np.array_equal(found, pixels)


@pytest.mark.parametrize(
    ("name", "low", "high", "divisor"), [("img", 0, 255, 255), ("img", 0, 1, 1), ("img", -1, 1, 1), ("xyz", 0, 9, 1)]
)
def test_other_float_pictures_are_not_rounded(tmp_path, name, low, high, divisor):
    values = np.random.default_rng(0).uniform(low, high, (FRAMES, 16, 16, 3)).astype(np.float32)
    assert np.array_equal(read_column(open_table(write_buffer(tmp_path / "a", {name: values})), name), values / divisor)


def test_depth_keeps_its_units_and_labels_are_not_blended(tmp_path):
    depth = np.random.default_rng(0).integers(0, 2, (FRAMES, 16, 16)).astype(np.float32) * 200
    path = write_buffer(tmp_path / "a", {"depth": depth, "mask": depth.astype(np.uint8)[..., None]})
    assert np.array_equal(read_column(open_table(path), "depth")[..., 0], depth)
    small = open_table(path, image_size=(6, 6))
    assert read_column(small, "mask").shape == (FRAMES, 6, 6, 1)
    assert np.unique(read_column(small, "mask")).tolist() == [0, 200]


@pytest.mark.parametrize("name", ["zstd", "lz4", "blosclz"])
@pytest.mark.parametrize("shuffle", [0, 1, 2])
def test_any_rows_of_a_blosc_chunk_of_many_blocks(tmp_path, name, shuffle):
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 9, (FRAMES, 70, 90, 3), np.uint8)
    settings = {"compressors": numcodecs.Blosc(name, 1, shuffle, blocksize=1 << 14)}
    path = write_buffer(tmp_path / "a", {"img": pixels.astype("f4")}, rows=13, img=settings)
    camera = open_table(path, cache=False).open(["img"])["img"]
    for rows in [*np.arange(FRAMES)[:, None], *rng.integers(0, FRAMES, (10, 6))]:
        assert np.array_equal(camera.take(rows), pixels[rows].transpose(0, 3, 1, 2))


def test_the_public_push_t_buffer(public_data):
    table = open_table(public_data / "zarr-pusht")
    root = zarr.open_group(public_data / "zarr-pusht/pusht_head.zarr", mode="r")
    assert np.array_equal(table.episodes.lengths.cumsum(), root["meta/episode_ends"][:])
    for name in ("action", "img", "keypoint", "n_contacts", "state"):
        assert np.array_equal(read_column(table, name), root[f"data/{name}"][:])


def test_windows_of_some_episodes(buffer):
    table = open_table(buffer, episodes=[0, 2])
    dataset = WindowDataset(table, frame_offsets={"img": [-1, 0], "action": [0, 1]}, boundary="pad")
    batch = dataset.get_batch([0, 8, 9, 15])
    assert shown_numbers(batch["img"]) == [[0, 0], [7, 8], [23, 23], [28, 29]]
    assert batch["action"][..., 0].tolist() == [[0, 1], [8, 8], [23, 24], [29, 29]]
    assert batch["episode_index"].tolist() == [0, 0, 2, 2]
    starts = table.open(["img"])["img"].source.find_gop_starts(np.arange(16))
    assert starts.tolist() == [0, 0, 0, 0, 4, 4, 4, 4, 8, 9, 10, 10, 10, 10, 14, 14]


@pytest.mark.filterwarnings("ignore:The dataset is empty")
@pytest.mark.parametrize("lengths", [(0, 5, 0, 3), ()])
def test_empty_episodes_and_empty_buffers(tmp_path, lengths):
    columns = {name: values[: sum(lengths)] for name, values in make_columns().items()}
    table = open_table(write_buffer(tmp_path / "a", columns, lengths))
    assert table.episodes.ids.tolist() == np.flatnonzero(lengths).tolist()
    assert [shown_numbers(sample["img"][0]) for sample in WindowDataset(table)] == list(range(sum(lengths)))


@pytest.mark.parametrize("shuffle", [True, "pool"])
def test_an_epoch_decodes_each_chunk_once(buffer, opened_chunks, shuffle):
    loader = Loader(WindowDataset(open_table(buffer)), 2, shuffle=shuffle, num_workers=0)
    for _ in range(2):
        batches = list(loader)
        rows = torch.cat([batch["action"][:, 0, 0] for batch in batches]).tolist()
        assert sorted(rows) == list(range(FRAMES))
        assert shown_numbers(torch.cat([batch["img"][:, 0] for batch in batches])) == rows
    assert sorted(opened_chunks) == list(range(8))


def test_a_cache_on_disk_serves_other_episodes_and_no_stale_frames(buffer, tmp_path, opened_chunks):
    assert_whole(open_table(buffer, cache=tmp_path / "cache"))
    opened_chunks.clear()
    last = open_table(buffer, episodes=[2], cache=tmp_path / "cache")
    assert np.array_equal(read_column(last, "img"), make_columns()["img"][23:])
    assert opened_chunks == []
    zarr.open_group(buffer)["data/img"][23] = numbered_frame(99)
    changed = open_table(buffer, episodes=[2], cache=tmp_path / "cache")
    assert shown_numbers(WindowDataset(changed)[0]["img"]) == [99]
    assert changed.snapshot_id != last.snapshot_id


def test_statistics_mixtures_and_filters(buffer):
    table = open_table(buffer)
    assert np.allclose(robowin.compute_stats(table)["state"].mean, make_columns()["state"].mean(axis=0))
    parts = [WindowDataset(table.select([episode])) for episode in (0, 2)]
    (batch,) = Loader(robowin.Mixture(parts), 16)
    assert shown_numbers(batch["img"][:, 0]) == batch["action"][:, 0, 0].tolist()
    filtered = open_table(buffer, where=[("frame_index", "<", 2)])
    assert shown_numbers(WindowDataset(filtered).get_batch(range(6))["img"][:, 0]) == [0, 1, 9, 10, 23, 24]


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_worker_processes(buffer, tmp_path, start):
    dataset = WindowDataset(open_table(zip_folder(buffer, tmp_path / "a.zip")))
    dataset[0]
    loader = Loader(dataset, 8, workers="process", num_workers=1, multiprocessing_context=start)
    assert shown_numbers(torch.cat([batch["img"][:, 0] for batch in loader])) == list(range(FRAMES))


def test_remote_stores_fetch_only_the_chunks_that_are_read(buffer, tmp_path):
    zip_folder(buffer, tmp_path / "a.zarr.zip")
    write_buffer(tmp_path / "sharded", version=3, img={"shards": (12, 32, 48, 3)})
    with serving(static_files(tmp_path)) as server:
        assert shown_numbers(WindowDataset(open_table(f"{server.url}/a.zarr"))[9]["img"]) == [9]
        assert set(server.fetched(".0.0.0")) == {"/a.zarr/data/img/2.0.0.0"}
        for name in ("a.zarr", "a.zarr.zip", "sharded"):
            assert_whole(pickle.loads(pickle.dumps(open_table(f"{server.url}/{name}", cache=tmp_path / "cache"))))


def test_s3(buffer, tmp_path):
    pytest.importorskip("moto")
    with s3_server() as server:
        for path in (buffer, zip_folder(buffer, tmp_path / "a.zarr.zip")):
            assert_whole(open_table(server.upload(path, path.name), storage_options=server.options))


def write_real_robot(folder, video_fps, num_frames, has_timestamps=True):
    """Two episodes of 20 rows at 10 Hz. Frame `k` of episode `e` and camera `c` shows `1000 * c + 100 * e + k`."""
    columns = {"action": np.arange(40.0)}
    if has_timestamps:
        columns["timestamp"] = np.concatenate([start + np.arange(20) / 10 for start in (1.7e9 + 0.37, 1.7e9 + 55.01)])
    write_buffer(folder / "replay_buffer.zarr", columns, (20, 20))
    for episode in range(2):
        for camera in range(2):
            numbers = 1000 * camera + 100 * episode + np.arange(num_frames[episode])
            write_video(folder / f"videos/{episode}/{camera}.mp4", numbers, fps=video_fps, gop=12)
    return folder


def show(table, name):
    return shown_numbers(read_column(table, name).transpose(0, 3, 1, 2))


@pytest.mark.parametrize("named", ["", "replay_buffer.zarr", "zip"])
def test_videos_beside_the_store_are_sampled_at_the_rows_times(tmp_path, named):
    folder = write_real_robot(tmp_path / "real", 30, (66, 50))
    table = open_table(zip_folder(folder, tmp_path / "a.zip", "real/") if named == "zip" else folder / named)
    assert table.fps == 10
    expected = [*range(0, 60, 3), *range(100, 150, 3), 149, 149, 149]
    assert show(table, "camera_0") == expected
    assert show(table, "camera_1") == [1000 + number for number in expected]


@pytest.mark.parametrize(("has_timestamps", "cause"), [(True, "ends at 0.40 s"), (False, "5 frames for 20 rows")])
def test_a_short_or_absent_video_is_damage_to_its_episode(tmp_path, has_timestamps, cause):
    folder = write_real_robot(tmp_path, 10, (20, 5), has_timestamps)
    with pytest.raises(DatasetError, match=cause):
        show(open_table(folder), "camera_0")
    (folder / "videos/1/1.mp4").unlink()
    with pytest.raises(DatasetError, match="'camera_1' is absent"):
        open_table(folder)
    with pytest.warns(robowin.SkippedDamageWarning):
        assert show(open_table(folder, on_damage="skip", columns=["camera_0"]), "camera_0") == list(range(20))


def test_every_command(buffer, tmp_path):
    info = run("info", buffer)
    assert info.status == 0 and "Zarr" in info.out and "uint8, blosc, 4 a chunk" in info.out
    assert run("check", buffer, "--deep").status == 0
    assert run("stats", buffer, "--output", tmp_path / "stats.json").status == 0
    assert robowin.Statistics.load(tmp_path / "stats.json")["action"].max.tolist() == [29, 0]
    assert run("show", buffer, "--output", tmp_path / "a.png").status == 0 and (tmp_path / "a.png").exists()
    assert run("cache", buffer, "--to", tmp_path / "cache").status == 0 and any((tmp_path / "cache").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("form", ["floats", "videos"])
def test_lerobot_opens_what_convert_writes(tmp_path, form):
    datasets = pytest.importorskip("lerobot.datasets")
    if form == "floats":
        source = write_buffer(tmp_path / "a", make_columns() | {"img": make_columns()["img"].astype("f4")})
        outcome = run("convert", source, tmp_path / "out", "--fps", 10, "--task", "push")
    else:
        outcome = run("convert", write_real_robot(tmp_path / "a", 30, (66, 66)), tmp_path / "out", "--task", "push")
    assert outcome.status == 0, outcome.err
    item = datasets.LeRobotDataset("a/b", tmp_path / "out")[11]
    assert item["task"] == "push" and item["action"].flatten()[0] == 11
    assert shown_numbers(item["img" if form == "floats" else "camera_0"]) == (11 if form == "floats" else 33)


@pytest.mark.slow
def test_neither_zarr_nor_torch_is_imported(buffer):
    code = "import sys, robowin; robowin.open_table(sys.argv[1]).open(['img'])"
    code += "; assert not {'zarr', 'torch'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code, buffer], check=True)

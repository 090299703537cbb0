"""Every way in which TFDS stores a feature, and records that are cut or altered."""

import json
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robowin import DatasetError, open_table
from robowin.formats.rlds.features import read_features
from robowin.formats.rlds.index import END_FAULT, FAULT, LENGTH, scan_shard
from robowin.formats.rlds.records import INT64_LIST, MalformedRecord, compute_checksum, decode_numbers
from robowin.io.files import LocalFile
from robowin.media.images import decode_image
from tests.support import rlds
from tests.support.rlds import episode_of, group, image, sequence, tensor, text, write_rlds

pytest.importorskip("google_crc32c")


@pytest.fixture(autouse=True)
def index_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ROBOWIN_INDEX_DIR", str(tmp_path / "indexes"))


def draw(shape, dtype):
    """Five cells from all of the dtype's range. A side of -1 varies."""
    random = np.random.default_rng(0)
    shapes = [[random.integers(1, 4) if side < 0 else side for side in shape] for _ in range(5)]
    if dtype.startswith("float"):
        return [random.normal(size=each).astype(dtype) for each in shapes]
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return [random.integers(low, high, each, dtype, endpoint=True) for each in shapes]


def write_steps(folder, spec, cells, name="x"):
    """Write the cells as two episodes."""
    episodes = [{"steps": [{name: cell} for cell in part]} for part in (cells[:2], cells[2:])]
    return write_rlds(folder, episode_of({name: spec}), train=episodes)


def read(folder, name="x", **options):
    table = open_table(folder, **options)
    return table.open([name])[name].take(table.episodes.rows())


@pytest.mark.parametrize("encoding", ["none", "bytes", "zlib"])
@pytest.mark.parametrize("shape", [(), (2, 3), (3000, 3)])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64"])
def test_tensors(tmp_path, dtype, shape, encoding):
    cells = draw(shape, dtype)
    found = read(write_steps(tmp_path, tensor(shape, dtype, encoding), cells))
    stored = np.array(cells, np.float32 if (dtype, encoding) == ("float64", "none") else dtype)
    np.testing.assert_array_equal(found, stored.astype(dtype), strict=True)


@pytest.mark.parametrize("encoding", ["bytes", "zlib"])
@pytest.mark.parametrize("shape", [(-1,), (2, -1), (-1, -1, 2)])
def test_tensors_whose_shape_varies(tmp_path, shape, encoding):
    cells = draw(shape, "int32")
    assert read(write_steps(tmp_path, tensor(shape, "int32", encoding), cells)) == [cell.tolist() for cell in cells]


@pytest.mark.parametrize(
    ("spec", "cells"),
    [
        (text(), ["café", "", "b"]),
        (tensor((), "string"), ["café", "", "b"]),
        (tensor((), "string"), [b"\xff\0", b"", b"b"]),
        (tensor((2,), "string"), [["a", "é"], ["", "b"], ["c", "d"]]),
        (sequence(tensor((2,), "int64")), [[[1, 2]], [], [[3, 4], [5, -6]]]),
        (sequence(sequence(text())), [[["a"], []], [], [["b", "c"]]]),
        (sequence(tensor((-1, -1), "int32", "zlib")), [[[[1], [2]]], [], [[[3, 4]], [[5]]]]),
        (sequence(image((1, 1, 3))), [[b"first"], [], [b"second", b"third"]]),
    ],
)
def test_text_and_sequences(tmp_path, spec, cells):
    assert read(write_steps(tmp_path, spec, cells)) == cells


def test_text_that_is_not_utf8_stays_text(tmp_path):
    assert read(write_steps(tmp_path, text(), [b"caf\xe9", "a", "b"])) == ["caf\\xe9", "a", "b"]


def test_a_sequence_of_fixed_length_is_an_axis(tmp_path):
    cells = draw((3, 2), "float32")
    np.testing.assert_array_equal(read(write_steps(tmp_path, sequence(tensor((2,), "float32"), 3), cells)), cells)


@pytest.mark.parametrize(
    ("channels", "dtype"), [(1, "uint8"), (2, "uint8"), (3, "uint8"), (4, "uint8"), (1, "uint16"), (1, "float32")]
)
def test_images(tmp_path, channels, dtype):
    cells = draw((6, 8, channels), dtype)
    folder = write_steps(tmp_path, image((6, 8, channels), dtype), cells)
    np.testing.assert_array_equal(read(folder), np.array(cells).transpose(0, 3, 1, 2), strict=True)
    (cell,) = open_table(folder).open(["x"])["x"].cells(np.array([0]))
    assert isinstance(cell, bytes) == (dtype != "float32")


@pytest.mark.parametrize(
    ("stored", "declared"),
    [
        (np.uint8([7]), np.uint8([7, 7, 7])),
        (np.uint8([1, 2, 3, 4]), np.uint8([1, 2, 3])),
        (np.uint8([1, 2, 3]), np.uint8([1, 2, 3, 255])),
        (np.uint8([200, 100, 0]), np.uint8([118])),
        (np.uint8([2]), np.uint16([514])),
        (np.uint16([515]), np.uint8([2])),
    ],
)
def test_an_image_gets_its_declared_channels_and_dtype(tmp_path, stored, declared):
    folder = write_steps(tmp_path, image((2, 2, len(declared)), declared.dtype.name), [np.tile(stored, (2, 2, 1))] * 3)
    np.testing.assert_array_equal(read(folder)[2, :, 1, 1], declared, strict=True)
    (cell,) = open_table(folder).open(["x"])["x"].cells(np.array([0]))
    np.testing.assert_array_equal(cell[:, 0, 0], declared)


def test_jpegs_among_other_images(tmp_path):
    pixels = draw((32, 48, 3), "uint8")
    cells = [rlds.encode_image(each, "JPEG") for each in pixels[:2]]
    cells += [rlds.encode_image(pixels[2]), rlds.encode_image(pixels[3][..., :1], "JPEG")]
    faulty = {"cannot be decoded": cells[0][:-400], "while the rest": rlds.encode_image(pixels[4][:16], "JPEG")}
    camera = open_table(write_steps(tmp_path, image((32, 48, 3)), [*cells, *faulty.values()])).open(["x"])["x"]
    for frame, cell in zip(camera.take(np.arange(4)), cells, strict=True):
        assert (frame == decode_image(cell)).all()
    for row, cause in enumerate(faulty, start=4):
        with pytest.raises(DatasetError, match=cause):
            camera.take(np.array([row]))


@pytest.mark.parametrize("side", [8, 64])
def test_tensors_as_cameras(tmp_path, side):
    depths = draw((side, side), "float32")
    folder = write_steps(tmp_path / "a", tensor((side, side), "float32"), depths, "depth")
    np.testing.assert_array_equal(read(folder, "depth"), np.array(depths)[:, None])
    pictures = draw((side, side, 3), "uint8")
    folder = write_steps(tmp_path / "b", tensor((side, side, 3), "uint8", "zlib"), pictures)
    np.testing.assert_array_equal(read(folder, cameras=["x"]), np.array(pictures).transpose(0, 3, 1, 2))


def test_episode_metadata_is_repeated_for_each_step(tmp_path):
    metadata = group(
        path=tensor((-1,), "int64"),
        tags=sequence(text()),
        goal=image((2, 2, 3)),
        score=tensor((), "int32", optional=True),
    )
    first = {"path": [1, 2], "tags": ["a", "b"], "goal": np.full((2, 2, 3), 5, np.uint8), "score": 3}
    second = {"path": [], "tags": [], "goal": np.full((2, 2, 3), 9, np.uint8)}
    episodes = [{"steps": [{"x": 0}] * 2, "about": first}, {"steps": [{"x": 0}], "about": second}]
    write_rlds(tmp_path, episode_of({"x": tensor((), "int64")}, about=metadata), train=episodes)
    assert read(tmp_path, "about/path") == [[1, 2], [1, 2], []]
    assert read(tmp_path, "about/tags") == [["a", "b"], ["a", "b"], []]
    assert read(tmp_path, "about/goal")[:, 0, 0, 0].tolist() == [5, 5, 9]
    assert read(tmp_path, "about/score").tolist() == [3, 3, -(2**31)]


def test_names_that_clash_keep_a_prefix(tmp_path):
    number = tensor((), "int64")
    spec = episode_of({"frame_index": number, "id": number}, id=number, episode_index=number)
    write_rlds(tmp_path, spec, train=[{"steps": [{"frame_index": 5, "id": 6}], "id": 7, "episode_index": 8}])
    expected = {"frame_index": 0, "steps/frame_index": 5, "steps/id": 6, "id": 7, "episode/episode_index": 8}
    assert {name: read(tmp_path, name).item() for name in expected} == expected


def test_the_early_form_of_features_json(tmp_path):
    write_steps(tmp_path, tensor((2,), "float32"), [[1, 2], [3, 4], [5, 6]])
    leaf = {"type": "a.Tensor", "content": {"shape": [2], "dtype": "float32"}}
    step = {"type": "a.FeaturesDict", "content": {"x": leaf}}
    steps = {"type": "a.Dataset", "content": {"feature": step, "length": None}}
    (tmp_path / "features.json").write_text(json.dumps({"type": "a.FeaturesDict", "content": {"steps": steps}}))
    assert read(tmp_path).tolist() == [[1, 2], [3, 4], [5, 6]]


def test_features_that_are_not_read_are_named(tmp_path):
    step = {"x": tensor((), "int64")}
    audio = rlds.Spec({"pythonClassName": "a.Audio", "audio": {}}, None)
    declared = episode_of({**step, "mic": audio, "vast": tensor((10**6, 10**6), "float32", "zlib")})
    write_rlds(tmp_path, declared, train=[rlds.serialize(episode_of(step), {"steps": [{"x": 1}]})])
    table = open_table(tmp_path)
    assert table.column_names == ["episode_index", "frame_index", "x"]
    mic, vast = table.storage.unread
    assert "'steps/mic', of type Audio" in mic
    assert "past the limit" in vast


@pytest.mark.parametrize(
    ("spec", "lists", "cause"),
    [
        (tensor((2,), "float32"), {}, "absent"),
        (tensor((2,), "float32"), {"": rlds.numbers([1, 2])}, "not one list of floats"),
        (tensor((2,), "float32"), {"": rlds.numbers([1, 2, 3], "float32")}, "do not fit"),
        (tensor((2,), "float32"), {"": rlds.numbers([1, 2, 3, 4], "float32")}, "has 2 values, and not 1"),
        (tensor((9000,), "uint8"), {"": rlds.numbers([1, 2])}, "do not fit"),
        (tensor((9000,), "uint8", "bytes"), {"": rlds.strings([b"ab"])}, "do not fit"),
        (tensor((2,), "uint8", "zlib"), {"": rlds.strings([zlib.compress(bytes(10**6))])}, "within 2 bytes"),
        (tensor((9000,), "uint8", "zlib"), {"": rlds.strings([b"ab"])}, "cannot be decompressed"),
        (
            tensor((-1, -1), "uint8", "bytes"),
            {"/value": rlds.strings([b""]), "/shape": rlds.numbers([2**40, 0])},
            "a shape does not fit",
        ),
        (
            sequence(tensor((), "int64")),
            {"/ragged_flat_values": rlds.numbers([1]), "/ragged_row_lengths_0": rlds.numbers([2**40])},
            "do not add up",
        ),
    ],
)
def test_a_record_that_contradicts_its_features(tmp_path, spec, lists, cause):
    payload = rlds.example({"steps/a": rlds.numbers([1]), **{f"steps/x{key}": lists[key] for key in lists}})
    write_rlds(tmp_path, episode_of({"a": tensor((), "int64"), "x": spec}), train=[payload])
    with pytest.raises(DatasetError, match=cause) as caught:
        read(tmp_path)
    assert caught.value.damage[0].episodes == (0,)


def test_the_checksum_is_masked_crc32c():
    crc = 0xE3069283  # The standard's check value.
    assert compute_checksum(b"123456789") == ((crc >> 15) + (crc << 17) + 0xA282EAD8) % 2**32


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 200)))
def test_varints(values):
    assert decode_numbers(b"".join(map(rlds.varint, values)), INT64_LIST).tolist() == values


@given(st.binary())
def test_any_bytes_are_varints_or_are_refused(data):
    with suppress(MalformedRecord):
        assert len(decode_numbers(data, INT64_LIST)) == sum(octet < 0x80 for octet in data)


VARIED = episode_of(
    {
        "a": tensor((2,), "int32"),
        "b": tensor((), "float32"),
        "c": tensor((-1, -1), "int16", "zlib"),
        "d": sequence(text()),
        "e": image((1, 1, 3)),
        "f": tensor((2,), "string"),
        "g": tensor((2,), "float64", "bytes"),
    },
    about=tensor((-1,), "int64"),
)
STEP = {"a": [300, -1], "b": 0.5, "c": [[1, 2]], "d": ["x", "y"], "e": b"image", "f": ["p", "q"], "g": [1, 2]}
PAYLOAD = rlds.serialize(VARIED, {"steps": [STEP, STEP], "about": [1, 2, 3]})
RECORD_BYTES = len(PAYLOAD) + 16


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    """A function that scans the given bytes as a shard of three episodes."""
    folder = write_rlds(tmp_path_factory.mktemp("varied"), VARIED)
    features = list(read_features(LocalFile.pin(folder / "features.json"))[0].values())

    def scan(content):
        (folder / "shard").write_bytes(content)
        return scan_shard(LocalFile.pin(folder / "shard"), 3, features)

    return scan


@given(st.integers(0, 3 * RECORD_BYTES - 1))
def test_a_cut_shard_keeps_its_whole_records(scan, size):
    whole = rlds.record(PAYLOAD) * 3
    index = scan(whole[:size])
    assert index.to_pylist() == scan(whole).to_pylist()[: size // RECORD_BYTES]
    assert index.schema.metadata[END_FAULT]


@given(st.integers(0, 3 * RECORD_BYTES - 1), st.integers(1, 255))
def test_any_altered_byte_spoils_its_record(scan, position, change):
    content = bytearray(rlds.record(PAYLOAD) * 3)
    content[position] ^= change
    number, within = divmod(position, RECORD_BYTES)
    expected = [2] * number if within < 12 else [0 if other == number else 2 for other in range(3)]
    assert scan(content)[LENGTH].to_pylist() == expected


@given(st.lists(st.tuples(st.integers(0, len(PAYLOAD) - 1), st.integers(0, 3), st.binary(max_size=3)), min_size=1))
def test_an_altered_payload_under_a_right_checksum_is_whole_or_a_fault(scan, edits):
    payload = bytearray(PAYLOAD)
    for position, size, replacement in edits:
        payload[position : position + size] = replacement
    assert_whole_or_faulty(scan, bytes(payload))


def test_every_cut_and_every_flipped_bit_of_a_payload(scan):
    for position in range(len(PAYLOAD)):
        assert assert_whole_or_faulty(scan, PAYLOAD[:position])
        flipped = bytearray(PAYLOAD)
        flipped[position] ^= 1 << position % 8
        assert_whole_or_faulty(scan, bytes(flipped))


def assert_whole_or_faulty(scan, payload):
    """Return the fault of `payload`, which must not touch the records around it."""
    before, row, after = scan(b"".join(map(rlds.record, [PAYLOAD, payload, PAYLOAD]))).to_pylist()
    assert before["steps/a"] == after["steps/a"] == [[300, -1]] * 2
    assert {len(row[key]) for key in row if key.startswith("steps/")} == {row[LENGTH]}
    assert bool(row[FAULT]) == (row[LENGTH] == 0)
    return row[FAULT]


@pytest.mark.parametrize(("length", "cause"), [(2**60, "past the limit"), (2**30, "cut short")])
def test_a_claimed_length_is_checked_before_it_is_read(scan, length, cause):
    claim = struct.pack("<Q", length)
    assert cause in scan(claim + rlds.checksum(claim) + bytes(20)).schema.metadata[END_FAULT].decode()

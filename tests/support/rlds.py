"""A small writer of RLDS datasets, without TensorFlow.

To check it against TFDS, pass a dataset of its making to `python -m benchmarks.rlds equal`.
"""

import io
import json
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

CLASSES = "tensorflow_datasets.core.features"


class Spec(NamedTuple):
    """A feature's entry in features.json. `encode(cells, depth)` gives its lists, by the endings of their keys."""

    node: dict
    encode: Callable


def varint(value):
    value &= 2**64 - 1
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def field(number, content):
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def strings(values):
    return field(1, b"".join(field(1, value.encode() if isinstance(value, str) else value) for value in values))


def numbers(values, dtype="int64"):
    flat = np.concatenate([np.empty(0, dtype), *(np.asarray(value, dtype).ravel() for value in values)])
    if flat.dtype.kind == "f":
        return field(2, field(1, flat.astype("<f4").tobytes()))
    return field(3, field(1, b"".join(map(varint, flat.tolist()))))


def example(lists):
    return field(1, b"".join(field(1, field(1, key.encode()) + field(2, lists[key])) for key in lists))


def checksum(data):
    import google_crc32c

    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15) + (crc << 17) + 0xA282EAD8) % 2**32)


def record(payload):
    length = struct.pack("<Q", len(payload))
    return length + checksum(length) + payload + checksum(payload)


def leaf(name, kind, content, parts):
    """`parts` has, for each ending of a key, a function from all the leaves to its list."""

    def encode(cells, depth):
        lengths = []
        for _ in range(depth - 1):
            lengths.append(numbers(map(len, cells)))
            cells = [inner for cell in cells for inner in cell]
        lists = {}
        for ending, make_list in parts.items():
            lists[ending + ("/ragged_flat_values" if lengths else "")] = make_list(cells)
            lists |= {f"{ending}/ragged_row_lengths_{level}": each for level, each in enumerate(lengths)}
        return lists

    return Spec({"pythonClassName": f"{CLASSES}.{name}", kind: content}, encode)


def describe(shape, dtype):
    return {"shape": {"dimensions": list(map(str, shape))} if shape else {}, "dtype": dtype}


def tensor(shape, dtype, encoding="none", **more):
    def pack(cells):
        if encoding == "none":
            return strings(np.array(cells, object).ravel()) if dtype == "string" else numbers(cells, dtype)
        raw = [np.asarray(cell, dtype).tobytes() for cell in cells]
        return strings(map(zlib.compress, raw) if encoding == "zlib" else raw)

    parts = {"": pack}
    if shape.count(-1) > 1:
        parts = {"/value": pack, "/shape": lambda cells: numbers(map(np.shape, cells))}
    return leaf("tensor_feature.Tensor", "tensor", {**describe(shape, dtype), "encoding": encoding, **more}, parts)


def encode_image(pixels, format="PNG"):
    if isinstance(pixels, bytes):
        return pixels
    pixels = pixels.view(np.uint8) if pixels.dtype == np.float32 else pixels
    encoded = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(encoded, format)
    return encoded.getvalue()


def image(shape, dtype="uint8"):
    parts = {"": lambda cells: strings(map(encode_image, cells))}
    return leaf("image_feature.Image", "image", describe(shape, dtype), parts)


def text():
    return leaf("text_feature.Text", "text", {}, {"": strings})


def sequence(inner, length=-1, name="sequence_feature.Sequence"):
    node = {"pythonClassName": f"{CLASSES}.{name}", "sequence": {"feature": inner.node, "length": str(length)}}
    return Spec(node, lambda cells, depth: inner.encode(cells if depth else cells[0], depth + 1))


def group(**members):
    def pick(cells, name, depth):
        return [pick(cell, name, depth - 1) if depth > 1 else cell[name] for cell in cells]

    def encode(cells, depth):
        present = [name for name in members if depth or name in cells[0]]
        found = {name: members[name].encode(pick(cells, name, depth), depth) for name in present}
        return {f"/{name}{ending}": each for name in found for ending, each in found[name].items()}

    features = {"features": {name: member.node for name, member in members.items()}}
    return Spec({"pythonClassName": f"{CLASSES}.features_dict.FeaturesDict", "featuresDict": features}, encode)


def episode_of(step, **others):
    return group(steps=sequence(group(**step), name="dataset_feature.Dataset"), **others)


def serialize(spec, episode):
    return example({key[1:]: each for key, each in spec.encode([episode], 0).items()})


def write_rlds(folder, spec, per_shard=3, **splits):
    """Write each split's episodes, which are nested dicts, or else the payloads of their records."""
    folder.mkdir(parents=True, exist_ok=True)
    listed = []
    for split, episodes in splits.items():
        payloads = [each if isinstance(each, bytes) else serialize(spec, each) for each in episodes]
        shards = [payloads[start : start + per_shard] for start in range(0, len(payloads), per_shard)]
        for number, shard in enumerate(shards):
            path = folder / f"made-{split}.tfrecord-{number:05}-of-{len(shards):05}"
            path.write_bytes(b"".join(map(record, shard)))
        listed.append({"name": split, "shardLengths": [str(len(shard)) for shard in shards]})
    info = {"name": "made", "version": "1.0.0", "fileFormat": "tfrecord", "splits": listed}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    (folder / "features.json").write_text(json.dumps(spec.node))
    return folder


ROBOT = episode_of(
    {
        "action": tensor((2,), "float32"),
        "observation": group(image=image((32, 48, 3)), state=tensor((2,), "float32")),
        "language_instruction": text(),
    },
    episode_metadata=group(success=tensor((), "bool")),
)


def robot_episode(number, length=4):
    """Step `k` has the action `[number, k]`, and pixels of `10 * number + k`."""
    steps = [
        {
            "action": [number, step],
            "observation": {"image": np.full((32, 48, 3), 10 * number + step, np.uint8), "state": [step, -number]},
            "language_instruction": f"lift cup {number % 2}",
        }
        for step in range(length)
    ]
    return {"steps": steps, "episode_metadata": {"success": number % 2 == 0}}


def write_robot(folder):
    """Seven episodes of four steps in shards of three, and two of five steps in the split "val"."""
    return write_rlds(folder, ROBOT, train=map(robot_episode, range(7)), val=[robot_episode(n, 5) for n in (10, 11)])

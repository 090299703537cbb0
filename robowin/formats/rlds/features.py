"""What `features.json` declares, and how TFDS lays each kind of feature out in an Example."""

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from robowin.errors import DatasetError
from robowin.formats.base import GROUP_KEY, ORDER_KEY
from robowin.formats.metadata_files import make_metadata_error, read_json
from robowin.formats.rlds.records import (
    FLOAT_LIST,
    INT64_LIST,
    Example,
    MalformedRecord,
    decode_numbers,
    find_varint_bounds,
)
from robowin.io.files import SourceFile
from robowin.tables.arrow_types import from_numpy
from robowin.types import Ints

STEPS = "steps"
# The index holds smaller tensors themselves, and only the places of larger ones.
IN_PLACE_BYTES = 8 << 10
MAX_TENSOR_BYTES = 256 << 20
INTEGER_DTYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ("string", "bool", "float16", "float32", "float64", *INTEGER_DTYPES)
IMAGE_DTYPES = ("uint8", "uint16", "float32")
CONTENT_KEYS = ("featuresDict", "sequence", "tensor", "image", "video", "text", "classLabel", "boundingBox")
# Early versions of TFDS give only the name of a feature's class.
CONTENT_KEY_OF_CLASS = {
    "FeaturesDict": "featuresDict",
    "Dataset": "sequence",
    "Sequence": "sequence",
    "Tensor": "tensor",
    "Scalar": "tensor",
    "Image": "image",
    "Video": "video",
    "Text": "text",
    "ClassLabel": "classLabel",
}


@dataclass(frozen=True)
class Feature:
    """A leaf of `features.json`, stored under `key`. A side or a length of -1 varies.

    `sequences` has the length of each sequence that holds it, outermost first, but for the steps themselves.
    `encoding` is "none", "bytes" or "zlib" for a tensor, and otherwise "image" or "text".
    """

    key: str
    sequences: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str
    encoding: str = "none"
    is_optional: bool = False

    @cached_property
    def is_per_step(self) -> bool:
        return self.key.startswith(f"{STEPS}/")

    @cached_property
    def is_numeric(self) -> bool:
        """Whether its cells are numbers of one shape."""
        return self.dtype != "string" and self.encoding != "image" and -1 not in (*self.sequences, *self.shape)

    @cached_property
    def is_in_place(self) -> bool:
        """Whether each cell is read from the shard when it is needed."""
        is_large = self.is_numeric and self._count_bytes(self.shape) >= IN_PLACE_BYTES
        return not self.sequences and (is_large or self.encoding == "image")

    def extract(self, example: Example, offset: int) -> pa.Array:
        """Take the cells from an Example at `offset` of its shard: one for each step, or one for the episode.

        The cell of a feature that `is_in_place` is its `[offset, size]` in the shard.
        """
        if self.is_optional and not self._depth and self._name_list(self.key) not in example:
            return self._make_default()
        if self.is_in_place:
            places = self._locate(example)
            places[:, 1] -= places[:, 0]
            places[:, 0] += offset
            return from_numpy(places)
        cells = self._read_leaves(example)
        for level, declared in reversed(list(enumerate(self.sequences, start=self.is_per_step))):
            # Only the sequences within the outermost have their lengths stored.
            key = f"{self._value_key}/ragged_row_lengths_{level - 1}"
            lengths = example.read_numbers(key, INT64_LIST) if level else np.array([len(cells)])
            cells = _nest(cells, lengths, declared)
        return cells

    def decode_tensor(self, data: bytes, shape: tuple[int, ...]) -> NDArray[Any]:
        """Decode one tensor's bytes, as the shard has them. One side of `shape` may be -1."""
        if self.encoding == "none":
            return _reshape(self._cast(decode_numbers(data, self._list_kind)), shape)
        if self.encoding == "zlib":
            data = _inflate(data, MAX_TENSOR_BYTES if -1 in shape else self._count_bytes(shape))
        if len(data) % np.dtype(self.dtype).itemsize:
            raise MalformedRecord(f"its {len(data):,} bytes are no whole number of {self.dtype} values")
        return _reshape(np.frombuffer(data, self.dtype), shape)

    def explain_unread(self) -> str | None:
        """Say why this feature cannot be a column, if it cannot."""
        if self.dtype not in (IMAGE_DTYPES if self.encoding == "image" else DTYPES):
            return f"of type {self.dtype}"
        if self.encoding not in ("none", "bytes", "zlib", "image", "text"):
            return f"in the encoding {self.encoding}"
        if 0 in self.shape:
            return "which is empty"
        if self.encoding == "image":
            return "a sequence of images outside the steps" if self.sequences and not self.is_per_step else None
        if self.encoding == "none" and self.shape.count(-1) > (0 if self._depth else 1):
            return "whose varying shape is not stored"
        if self.dtype != "string" and self._count_bytes(self.shape) > MAX_TENSOR_BYTES:
            return f"whose shape {list(self.shape)} is past the limit of {MAX_TENSOR_BYTES >> 20} MiB"
        return None

    @cached_property
    def _depth(self) -> int:
        return self.is_per_step + len(self.sequences)

    @cached_property
    def _list_kind(self) -> int:
        return FLOAT_LIST if self.dtype.startswith("float") else INT64_LIST

    @cached_property
    def _stores_shapes(self) -> bool:
        return self.encoding in ("bytes", "zlib") and self.shape.count(-1) > 1

    @cached_property
    def _value_key(self) -> str:
        return f"{self.key}/value" if self._stores_shapes else self.key

    def _name_list(self, key: str) -> str:
        return f"{key}/ragged_flat_values" if self._depth > 1 else key

    def _count_bytes(self, shape: tuple[int, ...]) -> int:
        return abs(math.prod(shape)) * np.dtype(self.dtype).itemsize

    def _cast(self, values: NDArray[Any]) -> NDArray[Any]:
        """Cast from the stored float32 or int64."""
        return values.astype(self.dtype, copy=False)

    def _locate(self, example: Example) -> Ints:
        """Find the `[start, stop]` of each cell."""
        if self.encoding != "none":
            spans = np.array(example.find_strings(self.key), np.int64).reshape(-1, 2)
            if self.encoding == "bytes" and (np.diff(spans) != self._count_bytes(self.shape)).any():
                raise MalformedRecord(f"its bytes do not fit the shape {list(self.shape)}")
            return spans
        start, stop = example.find_numbers(self.key, self._list_kind)
        width = math.prod(self.shape)
        if self._list_kind == FLOAT_LIST:
            bounds = np.arange(start, stop + 1, 4 * width)
        else:
            bounds = start + find_varint_bounds(example.payload[start:stop])[::width]
        if bounds[-1] != stop:
            raise MalformedRecord(f"its values do not fit the shape {list(self.shape)}")
        return np.stack([bounds[:-1], bounds[1:]], axis=1)

    def _read_leaves(self, example: Example) -> pa.Array:
        """Read every tensor, text or image in the Example, whichever sequence it is in."""
        key = self._name_list(self._value_key)
        if self.encoding == "image":
            return pa.array(example.read_strings(key), pa.large_binary())
        if self.encoding == "text":
            texts = [text.decode(errors="backslashreplace") for text in example.read_strings(key)]
            return pa.array(texts, pa.large_string())
        if self.dtype == "string":
            values = np.array(example.read_strings(key), object)
        elif self.encoding == "none":
            values = self._cast(example.read_numbers(key, self._list_kind))
        else:
            return self._read_encoded(example, key)
        tensors = _reshape(values, (-1 if self._depth else 1, *self.shape))
        return from_numpy(tensors) if self.is_numeric else self._to_lists(tensors)

    def _read_encoded(self, example: Example, key: str) -> pa.Array:
        strings = example.read_strings(key)
        shapes = [self.shape] * len(strings)
        if self._stores_shapes:
            sides = example.read_numbers(self._name_list(f"{self.key}/shape"), INT64_LIST)
            sides = _reshape(sides, (len(strings), len(self.shape)))
            declared = np.array(self.shape)
            # Empty sides count as one, as the lists around them still take memory.
            is_huge = np.maximum(sides, 1).prod(axis=1, dtype=float) * np.dtype(self.dtype).itemsize > MAX_TENSOR_BYTES
            if (sides < 0).any() or ((sides != declared) & (declared >= 0)).any() or is_huge.any():
                raise MalformedRecord(f"a shape does not fit {list(self.shape)} and {MAX_TENSOR_BYTES >> 20} MiB")
            shapes = list(map(tuple, sides.tolist()))
        tensors = list(map(self.decode_tensor, strings, shapes))
        if -1 not in self.shape:
            return from_numpy(np.array(tensors, self.dtype).reshape(len(tensors), *self.shape))
        none = np.empty((0,) * (1 + len(self.shape)), self.dtype)
        return pa.concat_arrays([self._to_lists(none), *(self._to_lists(tensor[None]) for tensor in tensors)])

    def _to_lists(self, tensors: NDArray[Any]) -> pa.Array:
        """Convert `tensors [N, ...]` to nested lists, whose type does not depend on the shape."""
        cells = pa.array(tensors.ravel(), pa.large_binary() if self.dtype == "string" else None)
        for axis in range(tensors.ndim - 1, 0, -1):
            cells = _nest(cells, np.full(math.prod(tensors.shape[:axis]), tensors.shape[axis]), -1)
        return cells

    def _make_default(self) -> pa.Array:
        """Make the cell that TFDS gives for an optional feature that an episode lacks."""
        if self.encoding == "text":
            return pa.array([""], pa.large_string())
        if self.is_in_place or self.encoding != "none" or math.prod(self.shape) > IN_PLACE_BYTES:
            raise MalformedRecord("it is absent")
        shape = (1, *(max(side, 0) for side in self.shape))
        if self.dtype == "string":
            return self._to_lists(np.full(shape, b"", object))
        limits: Any = np.finfo if self._list_kind == FLOAT_LIST else np.iinfo
        tensors = np.full(shape, self.dtype != "bool" and limits(self.dtype).min, self.dtype)
        return from_numpy(tensors) if self.is_numeric else self._to_lists(tensors)


def read_features(file: SourceFile) -> tuple[dict[str, Feature], list[str]]:
    """Read `features.json`. Return the features by column name, and descriptions of those that are not read."""
    declared = read_json(file)
    try:
        leaves = sorted(_walk(declared, "", ()), key=lambda leaf: (not leaf.is_per_step, leaf.key))
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise make_metadata_error(file.path, f"it does not describe features as TFDS does ({error!r})") from None
    steps = [replace(leaf, sequences=leaf.sequences[1:]) for leaf in leaves if leaf.is_per_step and leaf.sequences]
    others = [leaf for leaf in leaves if not leaf.is_per_step]
    if all(leaf.explain_unread() for leaf in steps):
        raise DatasetError(
            f"{file.path} describes a TFDS dataset that is not RLDS: it has no sequence {STEPS!r} to read."
        )
    taken = {GROUP_KEY, ORDER_KEY, *(leaf.key for leaf in others)}
    features = {}
    unread = []
    for leaf in (*steps, *others):
        name = leaf.key.removeprefix(f"{STEPS}/")
        if reason := leaf.explain_unread():
            unread.append(f"the feature {leaf.key!r}, {reason}")
        elif leaf.is_per_step:
            features[leaf.key if name in taken else name] = leaf
        else:
            features[f"episode/{name}" if name in (GROUP_KEY, ORDER_KEY) else name] = leaf
    return features, unread


def _walk(node: Mapping[str, Any], key: str, sequences: tuple[int, ...]) -> Iterator[Feature]:
    """Yield the leaves below a node of `features.json`. Their `sequences` still include the steps."""
    kind, content = _unwrap(node)
    if kind == "featuresDict":
        for name, child in content.get("features", {}).items():
            yield from _walk(child, f"{key}/{name}" if key else name, sequences)
    elif kind == "sequence":
        yield from _walk(content["feature"], key, (*sequences, _parse_side(content.get("length", 0))))
    elif kind in ("tensor", "boundingBox"):
        encoding = (content.get("encoding") or "none").lower()
        yield Feature(key, sequences, _parse_shape(content), content["dtype"], encoding, bool(content.get("optional")))
    elif kind == "image":
        yield Feature(key, sequences, _parse_shape(content) or (-1, -1, 3), content["dtype"], "image")
    elif kind == "video":
        length, *shape = _parse_shape(content)
        yield Feature(key, (*sequences, length), tuple(shape), content.get("dtype", "uint8"), "image")
    elif kind == "text" and not content.get("use_encoder"):
        # TFDS does not record whether a text is optional.
        yield Feature(key, sequences, (), "string", "text", is_optional=True)
    elif kind == "classLabel":
        yield Feature(key, sequences, (), "int64")
    else:
        yield Feature(key, sequences, (), kind)


def _unwrap(node: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    """Return a node's kind and its content, from any of the forms that TFDS has written."""
    class_name = node.get("type", node.get("pythonClassName", "")).rpartition(".")[2]
    if "type" not in node:
        kind = next((key for key in CONTENT_KEYS if key in node), None)
        return (kind, node[kind]) if kind else (class_name or "unknown", {})
    kind = CONTENT_KEY_OF_CLASS.get(class_name, class_name)
    content = json.loads(node["content"]) if isinstance(node["content"], str) else node["content"]
    return kind, {"features": content} if kind == "featuresDict" and "proto_cls" not in node else content


def _parse_shape(content: Mapping[str, Any]) -> tuple[int, ...]:
    shape = content.get("shape", ())
    return tuple(map(_parse_side, shape.get("dimensions", ()) if isinstance(shape, Mapping) else shape))


def _parse_side(side: str | int | None) -> int:
    return -1 if side is None else max(int(side), -1)


def _reshape(values: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    try:
        return values.reshape(shape)
    except ValueError:
        raise MalformedRecord(f"its {values.size:,} values do not fit the shape {list(shape)}") from None


def _nest(cells: pa.Array, lengths: NDArray[Any], declared: int) -> pa.Array:
    """Group `cells` into lists of these `lengths`."""
    if ((lengths < 0) | (lengths > len(cells))).any() or lengths.sum() != len(cells):
        raise MalformedRecord(f"the lengths of its sequences do not add up to its {len(cells):,} values")
    if declared >= 0 and (lengths != declared).any():
        raise MalformedRecord(f"a sequence does not have the length {declared}")
    return pa.ListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]).astype(np.int32), cells)


def _inflate(data: bytes, limit: int) -> bytes:
    """Decompress, without ever taking more than `limit` bytes."""
    stream = zlib.decompressobj()
    try:
        inflated = stream.decompress(data, limit + 1)
    except zlib.error as error:
        raise MalformedRecord(f"it cannot be decompressed ({error})") from None
    if len(inflated) > limit or not stream.eof:
        raise MalformedRecord(f"its zlib stream does not end within {limit:,} bytes")
    return inflated

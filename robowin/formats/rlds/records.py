"""The wire formats of a shard: TFRecord's framing, and the `tf.train.Example` in each record.

They are parsed here because the `protobuf` library cannot tell where in a file a value lies, and copies every image.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from robowin.io.files import SourceFile
from robowin.types import Ints

HEADER = struct.Struct("<QI")
FOOTER = struct.Struct("<I")
# Protocol buffers allow no larger message.
MAX_RECORD_BYTES = 2**31 - 1
MAX_VARINT_BYTES = 10
PREFETCH_BYTES = 16 << 20
CHECKSUM_MASK = 0xA282EAD8

LENGTH_DELIMITED = 2
# The field numbers of the three kinds of list in a `tf.train.Feature`.
BYTES_LIST = 1
FLOAT_LIST = 2
INT64_LIST = 3
LIST_NAMES = {BYTES_LIST: "strings", FLOAT_LIST: "floats", INT64_LIST: "integers"}

# Where some bytes start and stop.
Span = tuple[int, int]


class MalformedRecord(ValueError):
    """Bytes that are not what the format or `features.json` says that they are."""


class Record(NamedTuple):
    """The `payload` at `offset` in its file, and whether it matches its checksum."""

    offset: int
    payload: bytes
    is_intact: bool


def iter_records(file: SourceFile) -> Iterator[Record]:
    """Yield a shard's records. Raises `MalformedRecord` where the next one cannot be found."""
    position = 0
    prefetched = 0
    while position < file.size:
        if position + PREFETCH_BYTES > prefetched:
            prefetched = position + 2 * PREFETCH_BYTES
            file.prefetch([(position, prefetched - position)])
        start = position + HEADER.size
        header = _read_exactly(file, position, HEADER.size)
        length, checksum = HEADER.unpack(header)
        if checksum != compute_checksum(header[:8]):
            raise MalformedRecord(f"the length of the record at byte {position:,} does not match its checksum")
        if length > MAX_RECORD_BYTES:
            raise MalformedRecord(f"the record at byte {position:,} claims {length:,} bytes, past the limit of 2 GiB")
        payload = _read_exactly(file, start, length)
        (checksum,) = FOOTER.unpack(_read_exactly(file, start + length, FOOTER.size))
        yield Record(start, payload, checksum == compute_checksum(payload))
        position = start + length + FOOTER.size


def compute_checksum(data: bytes) -> int:
    """Compute TFRecord's masked CRC32C."""
    import google_crc32c

    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + CHECKSUM_MASK) & 0xFFFFFFFF


class Example:
    """The lists of a serialized `tf.train.Example`, by key. Whatever is amiss raises `MalformedRecord`."""

    def __init__(self, payload: bytes) -> None:
        self.payload = payload
        self._features: dict[bytes, Span] = {}
        for features in self._find_repeated((0, len(payload))):
            for entry in self._find_repeated(features):
                fields = dict(self._split(entry))
                self._features[payload[slice(*fields.get(1, (0, 0)))]] = fields.get(2, (0, 0))

    def __contains__(self, key: str) -> bool:
        return key.encode() in self._features

    def find_strings(self, key: str) -> list[Span]:
        """Locate each string of a list."""
        return self._find_repeated(self._find_list(key, BYTES_LIST))

    def read_strings(self, key: str) -> list[bytes]:
        return [self.payload[start:stop] for start, stop in self.find_strings(key)]

    def find_numbers(self, key: str, kind: int) -> Span:
        """Locate the packed values of a `FLOAT_LIST` or an `INT64_LIST`."""
        runs = self._find_repeated(self._find_list(key, kind))
        if len(runs) > 1:
            raise MalformedRecord("its numbers are not packed in one run")
        return runs[0] if runs else (0, 0)

    def read_numbers(self, key: str, kind: int) -> NDArray[np.float32] | Ints:
        start, stop = self.find_numbers(key, kind)
        return decode_numbers(self.payload[start:stop], kind)

    def _find_list(self, key: str, kind: int) -> Span:
        if key not in self:
            raise MalformedRecord("it is absent")
        lists = self._split(self._features[key.encode()])
        if not lists:
            return 0, 0
        if len(lists) > 1 or lists[0][0] != kind:
            raise MalformedRecord(f"it is not one list of {LIST_NAMES[kind]}")
        return lists[0][1]

    def _find_repeated(self, message: Span) -> list[Span]:
        """Locate the values of field 1. As in any protocol buffer, unknown fields are passed over."""
        return [span for number, span in self._split(message) if number == 1]

    def _split(self, message: Span) -> list[tuple[int, Span]]:
        """List the number and the place of each field of a message. In an Example, all are length-delimited."""
        payload = self.payload
        position, stop = message
        fields = []
        while position < stop:
            tag = payload[position]
            if tag & 0x87 != LENGTH_DELIMITED:
                raise MalformedRecord(f"byte {position:,} begins no field of a tf.train.Example")
            length, start = _read_varint(payload, position + 1, stop)
            position = start + length
            if position > stop:
                raise MalformedRecord(f"the field at byte {start:,} runs past its end")
            fields.append((tag >> 3, (start, position)))
        return fields


def decode_numbers(data: bytes, kind: int) -> NDArray[np.float32] | Ints:
    """Decode the packed values of a `FLOAT_LIST` or an `INT64_LIST`."""
    if kind == FLOAT_LIST:
        if len(data) % 4:
            raise MalformedRecord("its last float is cut short")
        return np.frombuffer(data, "<f4")
    octets = np.frombuffer(data, np.uint8)
    if data.isascii():  # Each varint is one byte.
        return octets.astype(np.int64)
    bounds = find_varint_bounds(data)
    widths = np.diff(bounds)
    if widths.max() > MAX_VARINT_BYTES:
        raise MalformedRecord("it has an integer of more than 64 bits")
    values = (octets[bounds[:-1]] & 0x7F).astype(np.int64)
    for place in range(1, widths.max()):
        longer = np.flatnonzero(widths > place)
        values[longer] |= (octets[bounds[longer] + place] & 0x7F).astype(np.int64) << 7 * place
    return values


def find_varint_bounds(data: bytes) -> Ints:
    """Find where each packed varint starts, and where the last one stops."""
    if data and data[-1] & 0x80:
        raise MalformedRecord("its last integer is cut short")
    return np.concatenate([[0], np.flatnonzero(np.frombuffer(data, np.uint8) < 0x80) + 1])


def _read_varint(data: bytes, start: int, stop: int) -> tuple[int, int]:
    """Return the varint at `start`, and the position after it."""
    value = 0
    shift = 0
    position = start
    while position < stop and shift < 7 * MAX_VARINT_BYTES:
        octet = data[position]
        position += 1
        value |= (octet & 0x7F) << shift
        if octet < 0x80:
            return value, position
        shift += 7
    raise MalformedRecord(f"the length at byte {start:,} has no end")


def _read_exactly(file: SourceFile, offset: int, size: int) -> bytes:
    data = file.read(offset, size) if size and offset + size <= file.size else b""
    if len(data) < size:
        raise MalformedRecord(f"the shard is cut short, at {file.size:,} bytes")
    return data

"""A zip archive as a `Folder`, whose members are read in place by any thread."""

import struct
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO, cast

import numpy as np

from robowin.errors import DatasetError, Problem
from robowin.io.files import FileStream, SourceFile

ZIP_SIGNATURE = b"PK\x03\x04"
# A member's header: the signature, and the lengths of the name and the extra fields that follow.
LOCAL_HEADER = struct.Struct("<4s22xHH")
USUAL_HEADER_BYTES = 512
ENCRYPTED_FLAG = 1


class ZipFolder:
    """The members of `archive`. Raises `zipfile.BadZipFile` if their list cannot be read.

    `zipfile` reads only that list, since its members share one file position and a lock.
    """

    def __init__(self, archive: SourceFile) -> None:
        self.archive = archive
        try:
            with archive.open() as stream, zipfile.ZipFile(stream) as opened:
                # A name may have been written several times, and the last one counts.
                members = {member.filename: member for member in opened.infolist() if not member.is_dir()}
        except (NotImplementedError, UnicodeDecodeError) as error:
            raise zipfile.BadZipFile(str(error)) from None
        self._positions = {name: position for position, name in enumerate(members)}
        self._fields = np.empty((len(members), 6), np.uint64)
        for position, member in enumerate(members.values()):
            place = (max(member.header_offset, 0), member.compress_size, member.file_size)
            self._fields[position] = (*place, member.CRC, member.compress_type, member.flag_bits)

    @property
    def path(self) -> str:
        return self.archive.path

    def names(self, prefix: str) -> list[str]:
        return sorted(name for name in self._positions if not prefix or name.startswith(f"{prefix}/"))

    def pin(self, names: Sequence[str]) -> list[SourceFile]:
        if absent := [name for name in names if name not in self._positions]:
            raise FileNotFoundError(f"There is no file {absent[0]} in {self.path}.")
        return [ZipMember(self.archive, name, *self._fields[self._positions[name]].tolist()) for name in names]


@dataclass(frozen=True, slots=True)
class ZipMember:
    """A `SourceFile` in an archive. A compressed one is inflated whole for each read, so check its `size` first."""

    archive: SourceFile
    name: str
    header_offset: int
    stored_size: int
    size: int
    checksum: int
    method: int
    flags: int

    @property
    def path(self) -> str:
        return f"{self.archive.path}/{self.name}"

    @property
    def identity(self) -> str:
        return f"{self.archive.identity}/{self.name}"

    @property
    def is_compressed(self) -> bool:
        return self.method != zipfile.ZIP_STORED

    def open(self) -> BinaryIO:
        return cast(BinaryIO, FileStream(self))

    def read(self, offset: int, size: int) -> bytes:
        start = self._find_data()
        size = max(min(size, self.size - offset), 0)
        if size < self.size and not self.is_compressed:
            return self.archive.read(start + offset, size)
        data = self.archive.read(start, self.stored_size)
        if self.is_compressed:
            try:
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, self.size + 1)
            except zlib.error as error:
                raise self._make_error(f"the member cannot be inflated ({error})") from None
        if len(data) != self.size or zlib.crc32(data) != self.checksum:
            raise self._make_error("the member does not match the archive's checksum of it")
        return data[offset : offset + size]

    def prefetch(self, ranges: Sequence[tuple[int, int]]) -> None:
        ranges = [(0, self.stored_size)] if self.is_compressed else [(0, 0), *ranges]
        self.archive.prefetch([(self.header_offset + offset, size + USUAL_HEADER_BYTES) for offset, size in ranges])

    def verify(self) -> None:
        self.archive.verify()

    def _find_data(self) -> int:
        """Return the offset in the archive of the member's first byte."""
        if self.flags & ENCRYPTED_FLAG or self.method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DatasetError(f"{self.path} is encrypted, or compressed other than by Deflate. Unpack the archive.")
        used = max(self.stored_size, 0 if self.is_compressed else self.size)
        if self.header_offset + LOCAL_HEADER.size + used > self.archive.size:
            raise self._make_error("the member reaches past the archive's end")
        header = self.archive.read(self.header_offset, LOCAL_HEADER.size)
        if len(header) < LOCAL_HEADER.size or not header.startswith(ZIP_SIGNATURE):
            raise self._make_error("the member is not where the archive lists it")
        _, name_size, extra_size = LOCAL_HEADER.unpack(header)
        return int(self.header_offset + LOCAL_HEADER.size + name_size + extra_size)

    def _make_error(self, cause: str) -> DatasetError:
        self.verify()
        return DatasetError(Problem(self.path, (), cause))

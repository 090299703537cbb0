"""A `SourceFile` as a file object, for libraries that want one."""

import io
from typing import Any

from robowin.storage.files import SourceFile


class Stream(io.RawIOBase):
    """It holds no descriptor of its own."""

    def __init__(self, file: SourceFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self.read(self._file.size) or b""

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._file.size - self._position)
        data = self._file.read(self._position, size) if size > 0 else b""
        memoryview(buffer)[: len(data)] = data
        self._position += len(data)
        return len(data)

"""The files below an fsspec URI, with the first requests for each made ahead of their use."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from robowin.storage.files import SourceFile, refuse_lfs_pointers
from robowin.storage.remote.blocks import shared_store
from robowin.storage.remote.files import Blocks, RemoteFile
from robowin.storage.remote.s3 import S3Service
from robowin.storage.remote.services import Service

FILES_AT_ONCE = 256


class RemoteFolder:
    """Object stores have no true folders, so this may hold nothing. A file keeps the version first seen."""

    def __init__(self, uri: str, options: Mapping[str, Any]) -> None:
        self._service = (S3Service if uri.startswith(("s3://", "s3a://")) else Service)(uri, options)
        self._store = shared_store()
        self._files: dict[str, RemoteFile | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_files": {}}

    @property
    def path(self) -> str:
        return self._service.path

    def names(self, prefix: str) -> list[str]:
        return sorted(self._service.names(prefix))

    def pin(self, names: Sequence[str]) -> list[SourceFile]:
        unknown = [name for name in names if name not in self._files]
        for name, stat in zip(unknown, self._service.stats(unknown), strict=True):
            self._files[name] = stat and RemoteFile(self._service, self._store, name, stat)
        files = [file for name in names if (file := self._files[name])]
        if len(files) < len(names):
            absent = next(name for name in names if not self._files[name])
            raise FileNotFoundError(f"There is no file {self._service.path_of(absent)}.")
        _request_openings(files)
        refuse_lfs_pointers(files)
        return list(files)


def _request_openings(files: Sequence[RemoteFile]) -> None:
    """Many at a time, so that thousands of files neither wait in turn nor queue up behind a failure."""
    futures: list[Future[Blocks]] = []
    for start in range(0, len(files), FILES_AT_ONCE):
        for future in futures:
            future.result()
        futures = [future for file in files[start : start + FILES_AT_ONCE] for future in file.request_opening()]

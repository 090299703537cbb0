"""S3, which checks a version as it reads and gives versions in its listings. Both save requests."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any

from robowin.storage.remote.network import redacted
from robowin.storage.remote.services import MAX_REQUESTS, Service, Stat, requests

# The name of a bucket has no colon, unless it is an access point's ARN.
_KEYS_IN_URI = re.compile(r"s3a?://(?!arn:)[^/]*:.*@")


class S3Service(Service):
    has_exact_versions = True

    def __init__(self, uri: str, options: Mapping[str, Any]) -> None:
        if _KEYS_IN_URI.match(uri):
            raise ValueError('An s3:// URI cannot hold keys. Pass storage_options={"key": ..., "secret": ...}.')
        # Left on, the retries of botocore, of s3fs and of robowin would multiply.
        config = {"max_pool_connections": MAX_REQUESTS, "retries": {"total_max_attempts": 1}}
        try:
            super().__init__(uri, {**options, "config_kwargs": config | dict(options.get("config_kwargs") or {})})
        except ImportError as error:
            raise ImportError(f"Reading {redacted(uri)} needs s3fs: pip install s3fs") from error

    def stats(self, names: Sequence[str]) -> list[Stat | None]:
        folders = sorted({posixpath.dirname(name) for name in names})
        if len(names) <= MAX_REQUESTS * len(folders):
            return super().stats(names)
        listings = dict(zip(folders, requests().map(lambda name: self._ask(name, _listing), folders), strict=True))
        return [listings[folder].get(file) for folder, file in map(posixpath.split, names)]

    def _read(self, client: Any, path: str, stat: Stat, start: int, stop: int) -> bytes | None:
        from fsspec.asyn import sync

        return sync(client.loop, _get_object, client, path, stat, f"bytes={start}-{stop - 1}")

    def _client(self) -> tuple[Any, str]:
        client, root = super()._client()
        client.retries = 1
        return client, root


def _listing(client: Any, folder: str) -> dict[str, Stat]:
    try:
        found = client.ls(folder, detail=True, refresh=True)
    except FileNotFoundError:
        return {}
    return {posixpath.basename(info["name"]): Stat.of(info) for info in found if info["type"] == "file"}


async def _get_object(client: Any, path: str, stat: Stat, byte_range: str) -> bytes | None:
    bucket, key, _ = client.split_path(path)
    condition = {"IfMatch": stat.version} if stat.version else {}
    try:
        response = await client._call_s3("get_object", Bucket=bucket, Key=key, Range=byte_range, **condition)
    except OSError as error:
        if re.search(r"\((PreconditionFailed|InvalidRange)\)", str(error.__cause__)):
            return None
        raise
    async with response["Body"]:
        # Some stores that imitate S3 ignore the condition.
        return await response["Body"].read() if response.get("ETag", stat.version) == stat.version else None

"""The fingerprint of a conversion, by which an interrupted one is told from any other."""

from collections.abc import Iterable, Iterator, Sequence

import av
import pyarrow as pa
import xxhash

from robowin.formats.lerobot.columns import ImageFiles, iter_row_blocks
from robowin.formats.zarr.storage import ZarrStorage
from robowin.io.system import find_version
from robowin.media.camera import AdjustedSource, Camera
from robowin.media.frames import FrameSource
from robowin.media.images import ImageSource
from robowin.tables.merged import MergedFrames, MergedStorage
from robowin.tables.table import Table, get_base_storage


def compute_fingerprint(table: Table, names: Iterable[str], options: Sequence[object]) -> str:
    """Hash the version of each file behind the columns `names`, the chosen frames, `options` and the libraries."""
    libraries = (find_version(), av.__version__, pa.__version__)
    digest = xxhash.xxh3_128(ascii((libraries, table.snapshot_id, options)).encode())
    for identity in _identify_chunks(table):
        digest.update(ascii(identity).encode())
    for name, camera in table.open(name for name in names if table.kinds[name] == "camera").items():
        assert isinstance(camera, Camera)
        digest.update(ascii((name, camera.source.identity, camera.adjustments)).encode())
        for identity in _identify_image_files(camera.source):
            digest.update(ascii(identity).encode())
    return digest.hexdigest()


def _identify_chunks(table: Table) -> Iterator[str]:
    """Yield the version of each file of a remote Zarr store. A table's identity leaves those out."""
    storage = get_base_storage(table)
    if isinstance(storage, MergedStorage):
        for part in storage.parts:
            yield from _identify_chunks(part.table)
    elif isinstance(storage, ZarrStorage):
        for array in storage.arrays.values():
            if array.store.is_remote and array.store.version is None:
                extents = ((episode.start, episode.start + episode.length) for episode in storage.stored_episodes)
                chunks = (number for extent in extents for number in array.find_chunks(*extent))
                yield from (file.identity for file in array.pin_chunks(chunks))


def _identify_image_files(source: FrameSource) -> Iterator[str]:
    """Yield the version of each frame that is a file of its own. A camera's identity leaves those out."""
    if isinstance(source, AdjustedSource):
        yield from _identify_image_files(source.source)
    elif isinstance(source, MergedFrames):
        for own in source.sources:
            yield from _identify_image_files(own)
    elif isinstance(source, ImageSource) and isinstance(source.origins, ImageFiles):
        for rows in iter_row_blocks(len(source), 256):
            source.prefetch(rows.tolist())
            yield from (source.origins.origin(row)[1] for row in rows.tolist())

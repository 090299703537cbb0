"""A camera's video files, and which stretch of them each episode has."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from robowin.errors import Damage, abridged
from robowin.media.video.alignment import Clips
from robowin.storage.files import Folder, SourceFile
from robowin.tables.lerobot.description import Description
from robowin.tables.lerobot.metafiles import MEND_REMEDY, pin_present
from robowin.tables.lerobot.numbers import floats, grouped
from robowin.tables.lerobot.paths import Pointers, pointers
from robowin.windows.episodes import Episodes
from robowin.windows.planner import Ints

ABSENT_REMEDY = 'Restore it, or leave out the camera with `columns` or the episodes with on_damage="skip".'


@dataclass(frozen=True, eq=False)
class Footage:
    """The files of `camera` that were found, by the names that its episodes point to."""

    description: Description
    camera: str
    files: dict[str, SourceFile]

    @classmethod
    def find(cls, description: Description, camera: str, chosen: Ints) -> Self:
        """Pin the files of the catalog's episodes at the positions `chosen`."""
        pointed = pointers(description, camera)
        names = [pointed.names[file] for file in np.unique(pointed.files[chosen])]
        files = pin_present(description.folder, names)
        if pointed.named_by_episode and (lost := [name for name in names if name not in files]):
            files |= _in_other_chunks(description.folder, lost)
        return cls(description, camera, files)

    def damage(self, chosen: Ints) -> Iterator[Damage]:
        """What spoils the episodes at `chosen`, as far as it shows without opening a file."""
        catalog, pointed = self.description.catalog, pointers(self.description, self.camera)
        is_usable = np.array([name in self.files and self.files[name].size > 0 for name in pointed.names], bool)
        spoiled = chosen[~is_usable[pointed.files[chosen]]]
        for file, episodes in grouped(pointed.files[spoiled], catalog.ids[spoiled]).items():
            name = pointed.names[file]
            cause = f"the video of {self.camera} is {'empty' if name in self.files else 'missing'}"
            yield Damage(f"{self.description.folder.path}/{name}", tuple(episodes), cause, ABSENT_REMEDY)
        starts_s = self._starts_s(pointed)[chosen]
        is_unplaced = ~(starts_s > -0.5 / self.description.fps)
        if is_unplaced.any():
            stated = floats(catalog.rows, f"videos/{self.camera}/from_timestamp")[chosen[is_unplaced]]
            cause = (
                f"videos/{self.camera}/from_timestamp does not say where they start in their video: "
                f"it is {abridged(stated.tolist(), limit=5)}"
            )
            yield Damage(catalog.path, tuple(catalog.ids[chosen[is_unplaced]].tolist()), cause, MEND_REMEDY)

    def clips(self, episodes: Episodes) -> tuple[list[SourceFile], Clips]:
        """The files of a table's `episodes`, and the clips of every episode in those files."""
        catalog, pointed = self.description.catalog, pointers(self.description, self.camera)
        chosen, starts_s = catalog.ids.searchsorted(episodes.ids), self._starts_s(pointed)
        first_rows = np.full(len(catalog), -1)
        first_rows[chosen] = episodes.starts
        used = np.unique(pointed.files[chosen])
        inside = np.isin(pointed.files, used) & (catalog.lengths != 0)
        ends_s = floats(catalog.rows, f"videos/{self.camera}/to_timestamp")
        files, lengths = used.searchsorted(pointed.files), catalog.lengths.clip(min=0)
        clips = Clips(catalog.ids, files, starts_s, ends_s, lengths, first_rows, catalog.path)
        return [self.files[pointed.names[file]] for file in used], clips.take(np.flatnonzero(inside))

    def _starts_s(self, pointed: Pointers) -> NDArray[np.float64]:
        """Where each episode starts in its file, or NaN. One that has the file to itself need not say."""
        starts_s = floats(self.description.catalog.rows, f"videos/{self.camera}/from_timestamp")
        is_alone = np.bincount(pointed.files)[pointed.files] == 1
        starts_s = np.where(np.isnan(starts_s) & is_alone, 0.0, starts_s)
        return np.where(np.isfinite(starts_s), starts_s, np.nan)


def _in_other_chunks(folder: Folder, names: list[str]) -> dict[str, SourceFile]:
    """For each of `names`, the one file whose path differs only in its chunk, if there is such a file."""
    present: dict[str, list[str]] = {}
    for name in folder.names(names[0].rpartition("/")[0].partition("/")[0]):
        present.setdefault(_without_chunk(name), []).append(name)
    moved = {found[0]: name for name in names if len(found := present.get(_without_chunk(name), [])) == 1}
    return {moved[name]: file for name, file in pin_present(folder, list(moved)).items()}


def _without_chunk(name: str) -> str:
    return re.sub(r"/chunk[-_]?\d+/", "/", name)

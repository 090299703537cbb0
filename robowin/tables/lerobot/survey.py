"""Finding each episode's rows by their ids, and checking that they are all there, once."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from robowin.errors import Damage, DatasetError
from robowin.storage.files import SourceFile
from robowin.tables.lerobot.description import Description
from robowin.tables.lerobot.metafiles import pin_present
from robowin.tables.lerobot.numbers import grouped
from robowin.tables.lerobot.paths import Pointers, pointers
from robowin.tables.lerobot.runs import EPISODE_KEY, RUN, Runs, key_columns, runs_in
from robowin.tables.parquet.files import opened
from robowin.windows.planner import Ints, Mask
from robowin.windows.runs import runs_of


class Survey:
    """The rows of the catalog's episodes at the positions `chosen`.

    An episode is looked for in the file that it points to. Only if that is absent, or has none of its rows,
    is it looked for in the others. `runs` has the episodes found whole, in order, and `damage` the rest.
    """

    def __init__(self, description: Description, chosen: Ints) -> None:
        self.files: list[SourceFile] = []
        self.schemas: list[pa.Schema] = []
        self.damage: list[Damage] = []
        self._folder, self._catalog = description.folder, description.catalog
        self._numbers: dict[str, int] = {}
        self._unreadable: dict[str, str] = {}
        self._scanned: Runs = np.empty(0, RUN)
        self.runs = self._whole(self._found(pointers(description), chosen))

    def distinct_schemas(self) -> list[pa.Schema]:
        """Those of the files in use."""
        used = (self.schemas[file] for file in np.unique(self.runs["file"]))
        return [schema for schema, _ in groupby(used)]

    def lacking(self, columns: frozenset[str]) -> Iterator[Damage]:
        """A finding for each file in use that lacks any of `columns`."""
        absent = [sorted(columns.difference(schema.names)) for schema in self.schemas]
        runs = self.runs[np.array(list(map(bool, absent)), dtype=bool)[self.runs["file"]]]
        for file, episodes in grouped(runs["file"], runs["episode"]).items():
            cause = f"meta/info.json declares the columns {absent[file]}, which the file does not have"
            remedy = "Restore the file, correct the features, or leave those columns out with `columns`."
            yield Damage(self.files[file].path, tuple(dict.fromkeys(episodes)), cause, remedy)

    def _found(self, pointed: Pointers, chosen: Ints) -> Runs:
        ids, names = self._catalog.ids[chosen], np.array(pointed.names, dtype=object)[pointed.files[chosen]]
        self._scan(list(dict.fromkeys(names)))
        homes = np.array([self._numbers.get(name, -1) for name in names], dtype=np.int64)
        lost = ~np.isin(ids, self._at_home(ids, homes)["episode"]) & (self._catalog.lengths[chosen] > 0)
        for name, episodes in grouped(names[lost], ids[lost]).items():
            if name in self._unreadable:
                self._report(name, episodes, self._unreadable[name])
                lost[ids.searchsorted(episodes)] = False
        if lost.any():
            homes[lost] = self._search(ids[lost], names[lost])
        return self._at_home(ids, homes)

    def _scan(self, names: list[str]) -> None:
        found = [self._scanned]
        for name, file in pin_present(self._folder, names).items():
            try:
                schema, keys = _read_keys(file)
            except DatasetError as error:
                self._unreadable[name] = error.damage[0].cause if error.damage else str(error)
                continue
            self._numbers[name] = len(self.files)
            found.append(runs_in(keys, len(self.files)))
            self.files.append(file)
            self.schemas.append(schema)
        self._scanned = np.concatenate(found, dtype=RUN)

    def _at_home(self, ids: Ints, homes: Ints) -> Runs:
        """The runs of each of the episodes `ids` that lie in its file of `homes`."""
        runs = self._scanned[np.isin(self._scanned["episode"], ids)]
        return runs[runs["file"] == homes[ids.searchsorted(runs["episode"])]]

    def _search(self, ids: Ints, pointed_names: NDArray[np.object_]) -> Ints:
        """The one file that holds each episode whole, or -1 and a finding."""
        seen = self._numbers.keys() | self._unreadable.keys()
        self._scan([name for name in self._folder.names("data") if name.endswith(".parquet") and name not in seen])
        runs, heads, is_whole = self._judged(self._scanned[np.isin(self._scanned["episode"], ids)])
        copies = runs[heads[is_whole]]
        holders = ids.searchsorted(copies["episode"])
        homes, found = np.full(len(ids), -1), np.bincount(holders, minlength=len(ids))
        homes[holders] = copies["file"]
        for failed, places in (found == 0, "no other data file"), (found > 1, "more than one other data file"):
            for name, episodes in grouped(pointed_names[failed], ids[failed]).items():
                problem = "has no rows of them" if name in self._numbers else "is missing"
                self._report(name, episodes, f"the file {problem}, and {places} holds their rows")
        return np.where(found == 1, homes, -1)

    def _judged(self, runs: Runs) -> tuple[Runs, Ints, Mask]:
        """`runs` in order; where each episode's part in a file begins; and whether that part is whole."""
        runs = runs[np.lexsort((runs["step"], runs["file"], runs["episode"]))]
        heads, _ = runs_of(runs["episode"], runs["file"])
        # Along runs that follow on, the step gains exactly the rows that lie before.
        drift = runs["step"] - (runs["count"].cumsum() - runs["count"])
        is_seamless = np.minimum.reduceat(drift, heads) == np.maximum.reduceat(drift, heads)
        lengths = self._catalog.lengths[self._catalog.ids.searchsorted(runs["episode"][heads])]
        return runs, heads, is_seamless & (np.add.reduceat(runs["count"], heads) == lengths)

    def _whole(self, runs: Runs) -> Runs:
        runs, heads, is_whole = self._judged(runs)
        sizes = np.diff(heads, append=len(runs))
        for head, size in zip(heads[~is_whole], sizes[~is_whole], strict=True):
            episode, file = runs["episode"].item(head), self.files[runs["file"][head]]
            length = self._catalog.lengths[self._catalog.ids.searchsorted(episode)]
            self.damage.append(Damage(file.path, (episode,), _row_problem(runs[head : head + size], length)))
        return runs[np.repeat(is_whole, sizes)]

    def _report(self, name: str, episodes: list[int], cause: str) -> None:
        self.damage.append(Damage(f"{self._folder.path}/{name}", tuple(episodes), cause))


def _read_keys(file: SourceFile) -> tuple[pa.Schema, pa.Table]:
    with opened(file) as parquet:
        schema = parquet.schema_arrow.remove_metadata()
        if EPISODE_KEY not in schema.names:
            raise DatasetError(Damage(file.path, (), f"the file has no {EPISODE_KEY} column"))
        return schema, parquet.read(key_columns(schema), use_threads=False).select(key_columns(schema))


def _row_problem(runs: Runs, length: int) -> str:
    for end, next_ in zip((runs["step"] + runs["count"])[:-1], runs["step"][1:], strict=True):
        if next_ != end:
            return f"frame {next_} has duplicate rows" if next_ < end else f"the row of frame {end} is missing"
    count = runs["count"].sum()
    problem = "missing" if count < length else "surplus"
    return f"rows are {problem}: the episode has {count} rows where the list of episodes says {length}"

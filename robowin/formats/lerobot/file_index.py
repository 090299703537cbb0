"""Which files hold each episode's rows and videos."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import groupby, product
from string import Formatter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from typing_extensions import Self

from robowin.errors import SKIP, DatasetError, Message, Option, Problem, Remedy, abridge
from robowin.formats.base import GROUP_KEY
from robowin.formats.lerobot.lance_folder import LANCE_PATHS
from robowin.formats.lerobot.metadata import Metadata
from robowin.formats.metadata_files import (
    CORRECT_REMEDY,
    MAX_PATH_BYTES,
    get_counts,
    get_floats,
    is_inside,
    make_metadata_error,
    pin_present,
)
from robowin.formats.parquet_columns import open_parquet, prefetch_columns
from robowin.io.files import Folder, SourceFile
from robowin.media.video_alignment import Clips
from robowin.types import Ints, Mask
from robowin.windows import Episodes, find_runs

# A placeholder means what the first of these words in its name does: `episode_chunk` is a chunk.
# Any other is the file if it has a format, such as `03d`, and else the camera.
PLACEHOLDER_WORDS = {"chunk": "chunk", "file": "file", "key": "camera", "cam": "camera", "ep": "episode"}

# What may tell a row's place in its episode, the better first.
ORDER_KEYS = ("frame_index", "index")

# `count` frames of `episode`, numbered from `step`, lie in data file `file` from its row `source`.
RUN = np.dtype([(name, np.int64) for name in ("episode", "file", "step", "source", "count")])
Runs = NDArray[np.void]

ABSENT_REMEDY = Remedy(
    "restore it",
    Message("leave out the camera with `", Option("columns"), "`"),
    Message("leave out the episodes with ", SKIP),
)


class RowIndex:
    """The rows of the list's episodes at the positions `chosen`.

    An episode is looked for in the file that it points to. Only if that is absent, or has none of its rows,
    is it looked for in the others. `runs` has the episodes found whole, in order, and `damage` the rest.
    """

    def __init__(self, metadata: Metadata, chosen: Ints) -> None:
        self.files: list[SourceFile] = []
        self.schemas: list[pa.Schema] = []
        self.damage: list[Problem] = []
        self._folder = metadata.data_folder
        self._episode_list = metadata.episode_list
        self._file_numbers: dict[str, int] = {}
        self._unreadable: dict[str, str] = {}
        self._scanned: Runs = np.empty(0, RUN)
        self.runs = self._keep_whole(self._find_runs(locate_files(metadata), chosen))

    def list_schemas(self) -> list[pa.Schema]:
        """List the schemas of the files in use, without repeats among neighbours."""
        used = (self.schemas[file] for file in np.unique(self.runs["file"]))
        return [schema for schema, _ in groupby(used)]

    def find_missing_columns(self, columns: frozenset[str]) -> Iterator[Problem]:
        """Yield a problem for each file in use that lacks any of `columns`."""
        absent = [sorted(columns.difference(schema.names)) for schema in self.schemas]
        runs = self.runs[np.array(list(map(bool, absent)), dtype=bool)[self.runs["file"]]]
        for file, episodes in _group_by_key(runs["file"], runs["episode"]).items():
            cause = f"meta/info.json declares the columns {absent[file]}, which the file does not have"
            remedy = Remedy(
                "restore the file",
                "correct the features",
                Message("leave those columns out with `", Option("columns"), "`"),
            )
            yield Problem(self.files[file].path, tuple(dict.fromkeys(episodes)), cause, remedy)

    def _find_runs(self, paths: "EpisodePaths", chosen: Ints) -> Runs:
        """Scan the files that the episodes point to, and search the others for any that are not there."""
        ids = self._episode_list.ids[chosen]
        names = np.array(paths.names, dtype=object)[paths.files[chosen]]
        self._scan(list(dict.fromkeys(names)))
        file_numbers = np.array([self._file_numbers.get(name, -1) for name in names], dtype=np.int64)
        lost = ~np.isin(ids, self._select_runs(ids, file_numbers)["episode"]) & (self._episode_list.lengths[chosen] > 0)
        for name, episodes in _group_by_key(names[lost], ids[lost]).items():
            if name in self._unreadable:
                self._report(name, episodes, self._unreadable[name])
                lost[ids.searchsorted(episodes)] = False
        if lost.any():
            file_numbers[lost] = self._search(ids[lost], names[lost])
        return self._select_runs(ids, file_numbers)

    def _scan(self, names: list[str]) -> None:
        """Add the runs of these files to those scanned, and note the files that cannot be read."""
        found = [self._scanned]
        for name, file in pin_present(self._folder, names).items():
            try:
                schema, keys = _read_keys(file)
            except DatasetError as error:
                self._unreadable[name] = error.damage[0].cause if error.damage else str(error)
                continue
            self._file_numbers[name] = len(self.files)
            found.append(_find_key_runs(keys, len(self.files)))
            self.files.append(file)
            self.schemas.append(schema)
        self._scanned = np.concatenate(found, dtype=RUN)

    def _select_runs(self, ids: Ints, file_numbers: Ints) -> Runs:
        """Select the runs of each of the episodes `ids` that lie in its entry of `file_numbers`."""
        runs = self._scanned[np.isin(self._scanned["episode"], ids)]
        return runs[runs["file"] == file_numbers[ids.searchsorted(runs["episode"])]]

    def _search(self, ids: Ints, listed_names: NDArray[np.object_]) -> Ints:
        """Find the one file that holds each episode whole. If there is none, give -1 and report the damage."""
        seen = self._file_numbers.keys() | self._unreadable.keys()
        self._scan([name for name in self._folder.names("data") if name.endswith(".parquet") and name not in seen])
        runs, heads, is_whole = self._check_runs(self._scanned[np.isin(self._scanned["episode"], ids)])
        copies = runs[heads[is_whole]]
        holders = ids.searchsorted(copies["episode"])
        file_numbers = np.full(len(ids), -1)
        found = np.bincount(holders, minlength=len(ids))
        file_numbers[holders] = copies["file"]
        failures = {"no other data file": found == 0, "more than one other data file": found > 1}
        for places, failed in failures.items():
            for name, episodes in _group_by_key(listed_names[failed], ids[failed]).items():
                problem = "has no rows of them" if name in self._file_numbers else "is missing"
                self._report(name, episodes, f"the file {problem}, and {places} holds their rows")
        return np.where(found == 1, file_numbers, -1)

    def _check_runs(self, runs: Runs) -> tuple[Runs, Ints, Mask]:
        """Sort `runs`. Return them, where each episode's part in a file begins, and whether that part is whole."""
        runs = runs[np.lexsort((runs["step"], runs["file"], runs["episode"]))]
        heads, _ = find_runs(runs["episode"], runs["file"])
        # Along runs that follow on, the step gains exactly the rows that lie before.
        drift = runs["step"] - (runs["count"].cumsum() - runs["count"])
        is_seamless = np.minimum.reduceat(drift, heads) == np.maximum.reduceat(drift, heads)
        lengths = self._episode_list.lengths[self._episode_list.ids.searchsorted(runs["episode"][heads])]
        return runs, heads, is_seamless & (np.add.reduceat(runs["count"], heads) == lengths)

    def _keep_whole(self, runs: Runs) -> Runs:
        """Keep the runs of whole episodes, and report the others as damage."""
        runs, heads, is_whole = self._check_runs(runs)
        sizes = np.diff(heads, append=len(runs))
        for head, size in zip(heads[~is_whole], sizes[~is_whole], strict=True):
            episode = runs["episode"].item(head)
            file = self.files[runs["file"][head]]
            length = self._episode_list.lengths[self._episode_list.ids.searchsorted(episode)]
            self.damage.append(Problem(file.path, (episode,), _describe_row_fault(runs[head : head + size], length)))
        return runs[np.repeat(is_whole, sizes)]

    def _report(self, name: str, episodes: list[int], cause: str) -> None:
        self.damage.append(Problem(f"{self._folder.path}/{name}", tuple(episodes), cause))


def _group_by_key(keys: NDArray[Any], values: Ints) -> dict[Any, list[int]]:
    """Collect the `values` that go with each of the distinct `keys`."""
    groups: dict[Any, list[int]] = {}
    for key, value in zip(keys.tolist(), values.tolist(), strict=True):
        groups.setdefault(key, []).append(value)
    return groups


def _read_keys(file: SourceFile) -> tuple[pa.Schema, pa.Table]:
    """Read a data file's schema, and its episode key with the best of its order keys."""
    with open_parquet(file) as parquet:
        schema = parquet.schema_arrow.remove_metadata()
        if GROUP_KEY not in schema.names:
            raise DatasetError(Problem(file.path, (), f"the file has no {GROUP_KEY} column"))
        names = [name for name in (GROUP_KEY, *ORDER_KEYS) if name in schema.names][:2]
        prefetch_columns(file, map(parquet.metadata.row_group, range(parquet.num_row_groups)), names)
        return schema, parquet.read(names, use_threads=False).select(names)


def _find_key_runs(keys: pa.Table, file: int) -> Runs:
    """Find the runs in one file's keys. Rows whose keys are no whole numbers belong to none."""
    episodes = get_counts(keys, GROUP_KEY)
    steps = get_counts(keys, keys.column_names[1]) if keys.num_columns > 1 else np.arange(len(keys))
    heads, lengths = find_runs(episodes, steps - np.arange(len(keys)), steps < 0)
    runs = np.empty(len(heads), RUN)
    runs["episode"] = episodes[heads]
    runs["file"] = file
    runs["step"] = steps[heads]
    runs["source"] = heads
    runs["count"] = lengths
    return runs[(runs["episode"] >= 0) & (runs["step"] >= 0)]


def _describe_row_fault(runs: Runs, length: int) -> str:
    for end, next_ in zip((runs["step"] + runs["count"])[:-1], runs["step"][1:], strict=True):
        if next_ != end:
            return f"frame {next_} has duplicate rows" if next_ < end else f"the row of frame {end} is missing"
    count = runs["count"].sum()
    problem = "missing" if count < length else "surplus"
    return f"rows are {problem}: the episode has {count} rows where the list of episodes says {length}"


@dataclass(frozen=True, eq=False)
class VideoFiles:
    """The files of `camera` that were found, by the names that its episodes point to."""

    metadata: Metadata
    camera: str
    files: dict[str, SourceFile]
    has_all: bool

    @classmethod
    def find(cls, metadata: Metadata, camera: str, chosen: Ints) -> Self:
        """Pin the files of the list's episodes at the positions `chosen`."""
        paths = locate_files(metadata, camera)
        names = [paths.names[file] for file in np.unique(paths.files[chosen])]
        files = pin_present(metadata.data_folder, names)
        if paths.named_by_episode and (lost := [name for name in names if name not in files]):
            files |= _pin_in_other_chunks(metadata.data_folder, lost)
        return cls(metadata, camera, files, len(files) == len(names))

    def find_damage(self, chosen: Ints) -> Iterator[Problem]:
        """Yield the damage to the episodes at `chosen`, as far as it shows without opening a file."""
        episode_list = self.metadata.episode_list
        paths = locate_files(self.metadata, self.camera)
        is_usable = np.array([name in self.files and self.files[name].size > 0 for name in paths.names], bool)
        spoiled = chosen[~is_usable[paths.files[chosen]]]
        for file, episodes in _group_by_key(paths.files[spoiled], episode_list.ids[spoiled]).items():
            name = paths.names[file]
            cause = f"the video of {self.camera} is {'empty' if name in self.files else 'missing'}"
            yield Problem(f"{self.metadata.folder.path}/{name}", tuple(episodes), cause, ABSENT_REMEDY)
        starts_s = self._get_starts_s(paths)[chosen]
        lacks_start = ~(starts_s > -0.5 / self.metadata.fps)
        if lacks_start.any():
            stated = get_floats(episode_list.rows, f"videos/{self.camera}/from_timestamp")[chosen[lacks_start]]
            cause = (
                f"videos/{self.camera}/from_timestamp does not say where they start in their video: "
                f"it is {abridge(stated.tolist(), limit=5)}"
            )
            yield Problem(
                episode_list.path, tuple(episode_list.ids[chosen[lacks_start]].tolist()), cause, CORRECT_REMEDY
            )

    def make_clips(self, episodes: Episodes) -> tuple[list[SourceFile], Clips]:
        """Return the files of a table's `episodes`, and the clips of every episode in those files."""
        episode_list = self.metadata.episode_list
        paths = locate_files(self.metadata, self.camera)
        chosen = episode_list.ids.searchsorted(episodes.ids)
        starts_s = self._get_starts_s(paths)
        first_rows = np.full(len(episode_list), -1)
        first_rows[chosen] = episodes.starts
        used = np.unique(paths.files[chosen])
        inside = np.isin(paths.files, used) & (episode_list.lengths != 0)
        ends_s = get_floats(episode_list.rows, f"videos/{self.camera}/to_timestamp")
        files = used.searchsorted(paths.files)
        lengths = episode_list.lengths.clip(min=0)
        clips = Clips(episode_list.ids, files, starts_s, ends_s, lengths, first_rows, episode_list.path)
        return [self.files[paths.names[file]] for file in used], clips.take(np.flatnonzero(inside))

    def _get_starts_s(self, paths: "EpisodePaths") -> NDArray[np.float64]:
        """Return where each episode starts in its file, or NaN. One that has the file to itself need not say."""
        starts_s = get_floats(self.metadata.episode_list.rows, f"videos/{self.camera}/from_timestamp")
        is_alone = np.bincount(paths.files)[paths.files] == 1
        starts_s = np.where(np.isnan(starts_s) & is_alone, 0.0, starts_s)
        return np.where(np.isfinite(starts_s), starts_s, np.nan)


def _pin_in_other_chunks(folder: Folder, names: list[str]) -> dict[str, SourceFile]:
    """Pin for each of `names` the one file whose path differs only in its chunk, if there is such a file."""
    present: dict[str, list[str]] = {}
    for name in folder.names(names[0].rpartition("/")[0].partition("/")[0]):
        present.setdefault(_strip_chunk(name), []).append(name)
    candidates = {name: present.get(_strip_chunk(name), []) for name in names}
    moved = {found[0]: name for name, found in candidates.items() if len(found) == 1}
    return {moved[name]: file for name, file in pin_present(folder, list(moved)).items()}


def _strip_chunk(name: str) -> str:
    return re.sub(r"/chunk[-_]?\d+/", "/", name)


@dataclass(frozen=True, eq=False)
class EpisodePaths:
    """The episode at position `e` of the list is in the file `names[files[e]]`.

    With `named_by_episode`, a file's own name holds its episode's number, and so tells it from any other.
    """

    names: list[str]
    files: Ints
    named_by_episode: bool


def locate_files(metadata: Metadata, camera: str | None = None) -> EpisodePaths:
    """Name every episode's video of `camera`, or else its data file, as `metadata.data_folder` knows them."""
    return resolve_paths(metadata, camera, LANCE_PATHS if metadata.is_lance else None)


def resolve_paths(
    metadata: Metadata, camera: str | None = None, templates: dict[str, str] | None = None
) -> EpisodePaths:
    """Fill in for every episode the template of the videos of `camera`, or else that of the data files.

    The `templates` are by default those of `meta/info.json`.
    """
    setting = "data_path" if camera is None else "video_path"
    template = (templates or metadata.info)[setting]
    try:
        names, files = _fill_template(template, metadata, camera)
    except ValueError as error:
        raise make_metadata_error(
            metadata.info_file.path, f"{setting} {template!r:.200} is unusable: {error}"
        ) from None
    return EpisodePaths(names, files, "episode" in _parse_placeholders(template.rpartition("/")[2]).values())


def _fill_template(template: Any, metadata: Metadata, camera: str | None) -> tuple[list[str], Ints]:
    meanings = _parse_placeholders(template)
    _check_camera_placeholder(meanings.values(), metadata, camera)
    numbers = _number_files(metadata, "data" if camera is None else f"videos/{camera}", "chunk" in meanings.values())
    numbered = [name for name, meaning in meanings.items() if meaning != "camera"]
    places = np.array([numbers[meanings[name]] for name in numbered]).reshape(len(numbered), len(metadata.episode_list))
    distinct, files = np.unique(places.T, axis=0, return_inverse=True)
    cameras = dict.fromkeys(meanings, camera)
    names = [template.format_map(cameras | dict(zip(numbered, place, strict=True))) for place in distinct.tolist()]
    if outside := next((name for name in names if not is_inside(name)), None):
        raise ValueError(f"{outside!r:.200} is not a path inside the dataset's folder")
    return [name.removeprefix("./") for name in names], files.ravel()


def _parse_placeholders(template: Any) -> dict[str, str]:
    """Check a path template, and tell whether each placeholder is a chunk, a file, an episode or a camera."""
    if not isinstance(template, str) or not 0 < len(template) <= MAX_PATH_BYTES:
        raise ValueError(f"it is not a path of 1 to {MAX_PATH_BYTES} characters")
    fields = [(name, spec or "", how) for _, name, spec, how in Formatter().parse(template) if name is not None]
    for name, spec, conversion in fields:
        if conversion or not name.isidentifier() or not re.fullmatch(r"0?\d{0,2}[ds]?", spec):
            raise ValueError(f"the placeholder {name!r:.50} is more than a name with a width below 100")
    return {name: _classify_placeholder(name.lower(), spec) for name, spec, _ in fields}


def _classify_placeholder(name: str, spec: str) -> str:
    return next((meaning for word, meaning in PLACEHOLDER_WORDS.items() if word in name), "file" if spec else "camera")


def _check_camera_placeholder(meanings: Collection[str], metadata: Metadata, camera: str | None) -> None:
    if camera is None and "camera" in meanings:
        raise ValueError("it has a placeholder that is no chunk, file or episode")
    videos = sum(feature["dtype"] == "video" for feature in metadata.features.values())
    if camera is not None and videos > 1 and "camera" not in meanings:
        raise ValueError("it has no {video_key}, so all cameras would show the same video")


def _number_files(metadata: Metadata, prefix: str, is_chunked: bool) -> dict[str, Ints]:
    """Give each episode's id, chunk and file. Where no column says otherwise, it has a file of its own."""
    episode_list = metadata.episode_list
    chunks, files = np.divmod(episode_list.ids, int(metadata.info.chunks_size))
    numbers = {"episode": episode_list.ids, "chunk": chunks, "file": files if is_chunked else episode_list.ids}
    for meaning, separator in product(("chunk", "file"), "_/"):
        if (column := f"{prefix}{separator}{meaning}_index") in episode_list.rows.column_names:
            numbers[meaning] = get_counts(episode_list.rows, column)
    return numbers

"""RLDS as a `Format`: finding the dataset, choosing its split, and turning its shards' indexes into episodes."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from robowin.errors import SKIP_EPISODES, DatasetError, Message, Option, Problem, Remedy, abridge
from robowin.formats.base import Format, OpenOptions
from robowin.formats.discovery import Listing, Source, drop_hidden
from robowin.formats.episode_storage import StoredEpisode
from robowin.formats.metadata_files import make_metadata_error, read_json
from robowin.formats.rlds.features import Feature, read_features
from robowin.formats.rlds.index import END_FAULT, FAULT, LENGTH, ShardIndex
from robowin.formats.rlds.storage import ChosenRecords, RldsStorage
from robowin.io.files import SourceFile
from robowin.io.locations import DATA_SUFFIXES
from robowin.tables.columns import Kind
from robowin.tables.pictures import is_camera
from robowin.tables.table import Table
from robowin.types import Ints

INFO_NAME = "dataset_info.json"
FEATURES_NAME = "features.json"
DEFAULT_SPLIT = "train"
DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
MAX_EPISODES = 10_000_000
PROGRESS_DELAY_S = 2
# The last part of the name of the text that is also served as `task`, in order of preference.
INSTRUCTION_NAMES = ("language_instruction", "natural_language_instruction", "instruction")
SHARD_REMEDY = Remedy("fetch the shard again", SKIP_EPISODES)


class Shard(NamedTuple):
    """A file of a split, which holds the episodes `ids`."""

    name: str
    ids: range


class RldsFormat(Format):
    """One split of a dataset. Its episodes are numbered from 0, in the order of the shards and their records."""

    name = "RLDS datasets"
    takes = ("subset",)

    @staticmethod
    def detect(source: Source) -> bool:
        roots = [root for listing in source.listings for root in _find_roots(listing)]
        if not roots or ("" in roots and any(".tfrecord" in name for name in source.names)):
            return bool(roots)
        # A folder of tables stays one, whatever lies deeper in it.
        return not any(name.lower().endswith(DATA_SUFFIXES) for name in source.names)

    def __init__(self, source: Source, options: OpenOptions) -> None:
        super().__init__(source, options)
        if not (find_spec("google_crc32c") and find_spec("filelock")):
            raise ImportError('Reading RLDS needs an extra. Run: pip install "robowin[rlds]"')
        self._listing = source.listings[0]
        root = _choose_root(source)
        info_file, features_file = self._listing.pin([root + INFO_NAME, root + FEATURES_NAME])
        features, self._unread = read_features(features_file)
        self._stored_features = list(features.values())
        self._features = features | _choose_task(features)
        splits = _read_splits(info_file, root)
        split = _choose_split(splits, options.subset, info_file.path)
        if options.subset is None:
            self._unread += [f"the split {other!r}" for other in splits if other != split]
        self._shards = splits[split]
        self.ids = np.arange(sum(len(shard.ids) for shard in self._shards), dtype=np.int64)
        self._indexed: dict[Shard, tuple[ShardIndex, Ints]] = {}

    def index(self, ids: Ints) -> list[Problem]:
        self.open(ids[:0])  # A mistaken argument is refused before a long scan.
        chosen = dict(self._divide(ids))
        listed = set(self._listing.names)
        present = [shard for shard in chosen if shard.name in listed]
        files = self._listing.pin([shard.name for shard in present])
        indexes = [
            ShardIndex(file, len(shard.ids), self._stored_features) for shard, file in zip(present, files, strict=True)
        ]
        found = dict(zip(present, zip(indexes, _read_summaries(indexes), strict=True), strict=True))
        problems: list[Problem] = []
        for shard, numbers in chosen.items():
            if shard in found:
                index, summary = found[shard]
                self._indexed[shard] = (index, summary[LENGTH].to_numpy())
                problems += _list_faults(shard, numbers, index.file, summary)
            else:
                path = posixpath.join(self._listing.folder.path, shard.name)
                problems.append(Problem(path, _name_episodes(shard, numbers), "the shard is missing", SHARD_REMEDY))
        return problems

    def open(self, ids: Ints) -> Table:
        episodes = []
        shards = {}
        for shard, numbers in self._divide(ids):
            index, lengths = self._indexed[shard]
            starts = lengths.cumsum() - lengths
            shards[index.file.path] = ChosenRecords(index, numbers)
            chosen = zip(numbers.tolist(), lengths[numbers].tolist(), starts[numbers].tolist(), strict=True)
            episodes += [StoredEpisode(shard.ids[number], index.file, *frames) for number, *frames in chosen]
        kinds = {name: self._choose_kind(name, feature) for name, feature in self._features.items()}
        pictures = [name for name, feature in self._features.items() if feature.is_numeric and kinds[name] == "camera"]
        return RldsStorage.make_table(
            episodes,
            kinds,
            self.options,
            pictures=pictures,
            unread=self._unread,
            features=self._features,
            shards=shards,
        )

    def _divide(self, ids: Ints) -> Iterator[tuple[Shard, Ints]]:
        """Yield each shard that has some of these episodes, with the numbers of their records."""
        for shard in self._shards:
            first, last = ids.searchsorted([shard.ids.start, shard.ids.stop])
            if first < last:
                yield shard, ids[first:last] - shard.ids.start

    def _choose_kind(self, name: str, feature: Feature) -> Kind:
        if not feature.is_numeric:
            return "camera" if feature.is_in_place else "cells"
        shape = (*feature.sequences, *feature.shape)
        options = self.options
        is_picture = is_camera(name, shape, options.camera_options, options.cameras, feature.dtype == "uint8")
        return "camera" if is_picture else "numeric"


def _find_roots(listing: Listing) -> list[str]:
    """Find the folders that hold a TFDS dataset, each as the prefix of its files' names."""
    infos = [name for name in listing.names if name.endswith(INFO_NAME) and posixpath.basename(name) == INFO_NAME]
    names = set(listing.names) if infos else ()
    roots = [name.removesuffix(INFO_NAME) for name in drop_hidden(infos)]
    return [root for root in roots if root + FEATURES_NAME in names]


def _choose_root(source: Source) -> str:
    advice = "To train on several, open each and join them in a Mixture."
    if len(source.listings) > 1:
        raise DatasetError(f"An RLDS dataset cannot be one of a list. Open it alone. {advice}")
    (listing,) = source.listings
    roots = _find_roots(listing)
    if len(roots) > 1 and "" not in roots:
        listed = abridge([repr(root.rstrip("/")) for root in roots])
        raise DatasetError(f"{listing.folder.path} holds {len(roots)} RLDS datasets: {listed}. Name one. {advice}")
    return min(roots)


def _read_splits(file: SourceFile, root: str) -> dict[str, list[Shard]]:
    """Read the shards of each split from `dataset_info.json`."""
    info = read_json(file)
    if (file_format := info.get("fileFormat") or "tfrecord") != "tfrecord":
        raise DatasetError(
            f"{file.path} says that the shards are {file_format} files, and robowin reads only TFRecord. "
            "Build the dataset with `tfds build --file_format=tfrecord`."
        )
    try:
        splits = {split["name"]: _list_shards(info["name"], split, root) for split in info.get("splits", ())}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise make_metadata_error(file.path, f"it does not describe splits as TFDS does ({error!r})") from None
    if not splits:
        raise make_metadata_error(file.path, "it lists no splits")
    return splits


def _list_shards(dataset: str, split: Mapping[str, Any], root: str) -> list[Shard]:
    lengths = list(map(int, split.get("shardLengths", ())))
    if min(lengths, default=0) < 0 or sum(lengths) > MAX_EPISODES:
        raise ValueError(f"a split must have 0 to {MAX_EPISODES:,} episodes")
    if split.get("numShards") and not lengths:
        raise ValueError("a split does not give its shardLengths")
    template = split.get("filepathTemplate") or DEFAULT_TEMPLATE
    digits = max(len(str(len(lengths))), 5)
    total = f"{len(lengths):0{digits}}"
    fields = {"DATASET": dataset, "SPLIT": split["name"], "FILEFORMAT": "tfrecord", "NUM_SHARDS": total}
    shards = []
    first = 0
    for number, length in enumerate(lengths):
        fields["SHARD_INDEX"] = f"{number:0{digits}}"
        fields["SHARD_X_OF_Y"] = f"{number:0{digits}}-of-{total}"
        name = re.sub(r"\{(\w+)\}", lambda match: fields[match[1]], template)
        shards.append(Shard(root + name, range(first, first + length)))
        first += length
    if len({shard.name for shard in shards}) < len(shards):
        raise ValueError(f"the template {template} gives several shards one name")
    return shards


def _choose_split(splits: Mapping[str, Any], subset: str | None, path: str) -> str:
    choices = f"Choose from {list(splits)}."
    if subset is None:
        if len(splits) > 1 and DEFAULT_SPLIT not in splits:
            raise ValueError(Message(f"{path} lists several splits. Name one with ", Option("subset"), f". {choices}"))
        return DEFAULT_SPLIT if DEFAULT_SPLIT in splits else next(iter(splits))
    if not isinstance(subset, str) or subset not in splits:
        advice = Message(" For a part of one, add ", Option("episodes"), ".") if "[" in str(subset) else ""
        raise ValueError(Message(Option("subset"), f" names the unknown split {subset!r}. {choices}", advice))
    return subset


def _choose_task(features: Mapping[str, Feature]) -> dict[str, Feature]:
    """Give the instruction the further name `task`, unless a feature has that name."""
    texts = [each for each in features.values() if each.dtype == "string" and not (each.shape or each.sequences)]
    instructions = [each for name in INSTRUCTION_NAMES for each in texts if posixpath.basename(each.key) == name]
    return {"task": instructions[0]} if instructions and "task" not in features else {}


def _read_summaries(indexes: Sequence[ShardIndex]) -> list[pa.Table]:
    """Read each shard's lengths and faults. Ranks that start together share the scans, by passing over busy shards."""
    from tqdm import tqdm

    fields = [LENGTH, FAULT]
    total = sum(index.file.size for index in indexes)
    summaries: dict[ShardIndex, pa.Table] = {}
    with tqdm(
        total=total, desc="Indexing", unit="B", unit_scale=True, disable=None, delay=PROGRESS_DELAY_S, leave=False
    ) as bar:
        for read in (ShardIndex.try_read, ShardIndex.read):
            for index in indexes:
                if index not in summaries and (summary := read(index, fields)) is not None:
                    summaries[index] = summary
                    bar.update(index.file.size)
    return [summaries[index] for index in indexes]


def _list_faults(shard: Shard, numbers: Ints, file: SourceFile, summary: pa.Table) -> Iterator[Problem]:
    """Describe the damage to the records `numbers` of a shard."""
    faults = summary[FAULT].to_pylist()
    spoiled: dict[str, list[int]] = {}
    for number in numbers[numbers < len(faults)].tolist():
        if faults[number]:
            spoiled.setdefault(faults[number], []).append(number)
    for cause, records in spoiled.items():
        yield Problem(file.path, _name_episodes(shard, np.array(records)), cause, SHARD_REMEDY)
    if cause := summary.schema.metadata[END_FAULT].decode():
        if len(faults) == len(shard.ids):
            remedy = Remedy("fetch the shard again", Message("pass ", Option("on_damage", "skip"), " to read those"))
            yield Problem(file.path, (), cause, remedy)
        elif lost := _name_episodes(shard, numbers[numbers >= len(faults)]):
            yield Problem(file.path, lost, cause, SHARD_REMEDY)


def _name_episodes(shard: Shard, numbers: Ints) -> tuple[int, ...]:
    return tuple((numbers + shard.ids.start).tolist())

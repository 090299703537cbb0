"""`Mixture.meta`: the features and tasks of several LeRobot datasets, and statistics weighted as they are sampled."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from robowin.datasets.base import AnchoredDataset
from robowin.datasets.mixture import Mixture
from robowin.errors import DatasetError, Message, Option, Remedy
from robowin.formats.lerobot.info import Feature
from robowin.formats.lerobot.metadata import StoredStats
from robowin.formats.merge import OPTIONAL_COLUMNS, RATE_TOLERANCE
from robowin.lerobot.metadata import FeatureViews
from robowin.media.camera import Camera
from robowin.media.frames import to_float
from robowin.stats.compute import MAX_PIXELS, QUANTILES, split_chunks
from robowin.stats.values import quantile_name
from robowin.tables.columns import is_dense
from robowin.types import Ints
from robowin.windows import ANCHOR_ONLY

if TYPE_CHECKING:
    import datasets
    import pandas

EPISODE_COLUMNS = ("episode_index", "tasks", "length", "dataset_from_index", "dataset_to_index")
# How many frames of a camera are measured over all datasets, and how many are decoded at once.
CAMERA_FRAMES = 300
FRAMES_AT_ONCE = 16
# How many steps of action windows are measured over all datasets, at most.
MAX_WINDOW_STEPS = 4_000_000


class _Share(NamedTuple):
    """The `values [N, ...]` of one dataset, which are from `frames` frames and together have this `weight`."""

    values: NDArray[Any]
    weight: float
    frames: int


class MixtureMetadata(FeatureViews):
    """Describes a mixture's samples before its adapter: normalized by their parts, renamed, reordered and padded.

    As in LeRobot, the totals, `tasks` and `episodes` cover the whole datasets, whichever episodes were chosen.
    """

    def __init__(self, mixture: Mixture) -> None:
        self._mixture = mixture
        self._datasets: list[Any] = [part.dataset for part in mixture.parts]
        metas = [dataset.meta for dataset in self._datasets]
        # For each feature, its own name in every dataset that has it.
        self._sources: dict[str, dict[int, str]] = {}
        for number, part in enumerate(mixture.parts):
            for name in metas[number].features:
                self._sources.setdefault(part.rename.get(name, name), {})[number] = name
        self.features = {key: self._describe_feature(key) for key in self._sources}
        self.repo_ids = [meta.repo_id for meta in metas]
        self.repo_id = ", ".join(self.repo_ids)
        self.robot_type = metas[0].robot_type if len({meta.robot_type for meta in metas}) == 1 else None
        self.total_episodes = sum(meta.total_episodes for meta in metas)
        self.total_frames = sum(meta.total_frames for meta in metas)
        self._tasks = list(dict.fromkeys(text for meta in metas for text in meta.metadata.tasks.values()))
        self.total_tasks = len(self._tasks)

    def __repr__(self) -> str:
        return f"MixtureMetadata({self.repo_ids}, features={list(self.features)})"

    @property
    def fps(self) -> float:
        """The frame rate, if the datasets share one."""
        rates = [dataset.meta.fps for dataset in self._datasets]
        if not math.isclose(min(rates), max(rates), rel_tol=RATE_TOLERANCE):
            raise ValueError(f"The mixture has no one frame rate: {self.repo_ids} have {rates} fps.")
        return rates[0]

    @cached_property
    def tasks(self) -> "pandas.DataFrame":
        """The tasks of all datasets, joined by their text. A sample's `task_index` is still its own dataset's."""
        from robowin.lerobot.task_frame import make_task_frame

        return make_task_frame(dict(enumerate(self._tasks)))

    @cached_property
    def episodes(self) -> "datasets.Dataset":
        """One row an episode, with its `dataset_index`, and its number and frames within that dataset."""
        import datasets

        tables = []
        for number, dataset in enumerate(self._datasets):
            rows = dataset.meta.episodes.data.table.select(EPISODE_COLUMNS).replace_schema_metadata()
            tables.append(rows.append_column("dataset_index", pa.array(np.full(len(rows), number))))
        return datasets.Dataset(pa.concat_tables(table.cast(tables[0].schema) for table in tables))

    @cached_property
    def stats(self) -> StoredStats:
        """The statistics of every feature but those that number the frames. They are measured on first use."""
        return self.measure_stats(key for key in self.features if key not in OPTIONAL_COLUMNS)

    def measure_stats(self, keys: Iterable[str]) -> StoredStats:
        """Measure the frames that are sampled, each weighted by how often. Of cameras, a spread of them is measured.

        Padding is left out, and so is a feature that is not numbers of one shape.
        """
        measured = {key: list(self._read_shares(key)) for key in keys}
        width = self._mixture.get_width
        return {key: _summarize(shares, width(key)) for key, shares in measured.items() if shares}

    def measure_relative_stats(self, action: str, state: str, is_relative: Sequence[bool]) -> dict[str, NDArray[Any]]:
        """Measure the windows of `action` without their padding, less the anchor's `state` where `is_relative`.

        Every dataset must have both, under these names. Of very many samples, an even spread is measured.
        """
        shares = []
        dimensions = np.flatnonzero(is_relative)
        for number in np.flatnonzero(self._mixture.counts).tolist():
            dataset = self._datasets[number]
            weight = float(self._mixture.counts[number] / len(self._mixture))
            window = next(field.offsets for field in dataset.reader.fields if field.column == action)
            offsets = ANCHOR_ONLY if window is None else window
            indices = _spread_indices(dataset, weight * MAX_WINDOW_STEPS / len(offsets))
            rows, is_pad = dataset.table.episodes.plan(*dataset.anchors.locate(indices), offsets)
            anchor_rows = find_anchor_rows(dataset, indices).repeat((~is_pad).sum(axis=1))
            actions = self._read_numbers(number, action, rows[~is_pad]).reshape(len(anchor_rows), -1)
            states = self._read_numbers(number, state, anchor_rows).reshape(len(anchor_rows), -1)
            actions[:, dimensions] -= states[:, dimensions]
            shares.append(_Share(actions, weight, len(actions)))
        return _summarize(shares, None)

    def _describe_feature(self, key: str) -> Feature:
        number, name = next(iter(self._sources[key].items()))
        dataset = self._datasets[number]
        feature = dict(dataset.meta.features[name])
        if name in dataset.cameras:
            return feature | describe_camera(dataset.cameras[name])
        named = list(self._mixture.list_dimension_names(key).values())
        if width := self._mixture.get_width(key):
            feature["shape"] = (*feature["shape"][:-1], width)
        if named or width:
            is_shared = len(set(map(frozenset, named))) == 1 and len(named[0]) == feature["shape"][-1]
            feature["names"] = list(named[0]) if is_shared else None
        return feature

    def _read_shares(self, key: str) -> Iterator[_Share]:
        counts = self._mixture.counts
        total = sum(counts[number] for number in self._sources[key])
        for number, name in self._sources[key].items():
            dataset = self._datasets[number]
            column = dataset.reader.columns[name]
            if not counts[number]:
                continue
            weight = float(counts[number] / total)
            if name in dataset.cameras:
                rows = find_anchor_rows(dataset, _spread_indices(dataset, weight * CAMERA_FRAMES))
                pixels = _sample_pixels(column, rows, MAX_PIXELS // CAMERA_FRAMES)
                yield _Share(self._transform(number, name, pixels), weight, len(rows))
            elif dataset.table.kinds[name] == "numeric" and is_dense(column):
                yield _Share(self._read_numbers(number, name, find_anchor_rows(dataset)), weight, len(dataset))

    def _read_numbers(self, number: int, name: str, rows: Ints) -> NDArray[Any]:
        """Read `rows` of one dataset's column as float32 `[N, ...]`, and as the mixture serves them to a policy."""
        dataset = self._datasets[number]
        values = np.array(dataset.reader.columns[name].take(rows), np.float32)
        if len(spoiled := np.argwhere(~np.isfinite(values))):
            place = f"{dataset.table.episodes.describe(rows[spoiled[0, 0]])} of {dataset.repo_id}"
            cause = f"{name!r} is {values[tuple(spoiled[0])]} at {place}, so it has no statistics. "
            remedy = Remedy("repair the value", Message("leave that episode out with ", Option("episodes")))
            raise DatasetError(Message(cause, remedy))
        return self._transform(number, name, values)

    def _transform(self, number: int, name: str, values: NDArray[Any]) -> NDArray[Any]:
        """Do to the `values` of one dataset's feature what the mixture does to them."""
        part = self._mixture.parts[number]
        tensor = torch.from_numpy(values)
        if part.normalize and name in part.normalize.modes:
            tensor = part.normalize.only(name)({name: tensor})[name]
        key = part.rename.get(name, name)
        return self._mixture.reorder({key: tensor}, number)[key].numpy()


def describe_camera(camera: Camera) -> Feature:
    """State a camera's served shape, and name its axes.

    Policies size their layers by these entries, and tell the channel axis by a name that datasets often lack.
    """
    channels, height, width = camera.layout.shape
    return {"shape": (height, width, channels), "names": ["height", "width", "channels"]}


def find_anchor_rows(dataset: AnchoredDataset, indices: Ints | None = None) -> Ints:
    """Find the table's row for each of the samples at `indices`, by default all."""
    episodes, positions = dataset.anchors.locate(np.arange(len(dataset.anchors)) if indices is None else indices)
    return dataset.table.episodes.starts[episodes] + positions


def _spread_indices(dataset: AnchoredDataset, wanted: float) -> Ints:
    """Choose `wanted` evenly spaced samples, rounded up, or all if there are fewer."""
    count = min(math.ceil(wanted), len(dataset))
    return ((np.arange(count) + 0.5) * len(dataset) / count).astype(np.int64)


def _sample_pixels(camera: Camera, rows: Ints, count: int) -> NDArray[np.float32]:
    """Take `count` pixels at random from each of the frames at `rows`, as `[P, C, 1, 1]`."""
    generator = np.random.default_rng(0)
    pixels = []
    for chunk in split_chunks(rows, FRAMES_AT_ONCE):
        for frame in np.asarray(camera.take(chunk)):
            flat = frame.reshape(len(frame), -1)
            pixels.append(flat.T if flat.shape[1] <= count else flat.T[generator.integers(flat.shape[1], size=count)])
    return to_float(np.concatenate(pixels))[..., None, None]


def _summarize(shares: Sequence[_Share], width: int | None) -> dict[str, NDArray[Any]]:
    """Measure each dimension over the datasets that have it. One that is only padding is the constant 0."""
    cells = [share.values if share.values.ndim > 1 else share.values[:, None] for share in shares]
    shape = (*cells[0].shape[1:-1], width or cells[0].shape[-1])
    names = ["min", "max", "mean", "std", *map(quantile_name, QUANTILES)]
    stats = np.zeros((len(names), *shape))
    for place in np.ndindex(shape):
        present = [number for number, own in enumerate(cells) if place[-1] < own.shape[-1]]
        if present:
            columns = [cells[number][(slice(None), *place)] for number in present]
            stats[(slice(None), *place)] = _measure_weighted(columns, [shares[number].weight for number in present])
    return dict(zip(names, stats, strict=True)) | {"count": np.array([sum(share.frames for share in shares)])}


def _measure_weighted(columns: Sequence[NDArray[Any]], totals: Sequence[float]) -> list[float]:
    """Return the min, max, mean, std and quantiles of all `columns`, each of which has its weight in `totals`."""
    lengths = [len(column) for column in columns]
    # A stable sort only has to merge the sorted columns, which is several times quicker than sorting their indices.
    joined = np.concatenate([np.sort(column) for column in columns])
    order = joined.argsort(kind="stable")
    values = joined[order].astype(np.float64)
    weights = np.repeat(np.divide(totals, lengths), lengths)[order]
    # Measured from the lowest value, a constant has exactly no spread.
    mean = values[0] + np.average(values - values[0], weights=weights)
    std = math.sqrt(np.average((values - mean) ** 2, weights=weights))
    # Each value stands at the middle of its weight. With equal weights, that is NumPy's linear method.
    places = weights.cumsum() - weights / 2
    quantiles = np.interp(places[0] + np.multiply(QUANTILES, places[-1] - places[0]), places, values)
    return [values[0], values[-1], mean, std, *quantiles]

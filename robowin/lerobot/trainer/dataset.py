"""The dataset that LeRobot's trainer sees."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from robowin.datasets.anchored import AnchoredDataset
from robowin.datasets.reader import Field
from robowin.lerobot.dataset import ImageTransform
from robowin.lerobot.items import camera_steps
from robowin.lerobot.metadata import LeRobotDatasetMetadata
from robowin.lerobot.positions import RelativeIndices
from robowin.tables.table import Table
from robowin.transforms.batching import Batch, Step
from robowin.windows.anchors import Anchors
from robowin.windows.planner import Ints


@dataclass(frozen=True, eq=False)
class Numbering:
    """The trainer's episode `n` is the stored episode `ids[n]`. Its frames are numbered on from `firsts[n]`."""

    ids: Ints
    lengths: Ints

    @cached_property
    def firsts(self) -> Ints:
        return self.lengths.cumsum() - self.lengths

    def numbers(self, ids: Ints) -> Ints:
        return self.ids.searchsorted(ids)


class TrainerDataset(AnchoredDataset):
    """LeRobot's items, whose `episode_index` and `index` follow `numbering`, as `meta` and `episodes` do."""

    def __init__(
        self,
        table: Table,
        fields: Sequence[Field],
        meta: LeRobotDatasetMetadata,
        numbering: Numbering,
        episodes: list[int],
        image_transforms: ImageTransform | None,
    ) -> None:
        super().__init__(table, fields, Anchors.scheduled(table.episodes.lengths))
        self.meta, self.episodes, self.image_transforms = meta, episodes, image_transforms
        self.repo_id, self.root, self.revision = meta.repo_id, meta.root, meta.revision
        self.num_frames, self.num_episodes = len(table), len(table.episodes)
        self._numbers = numbering.numbers(table.episodes.ids)
        self._firsts = numbering.firsts[self._numbers]
        self._steps = camera_steps(image_transforms, self.cameras)
        self.absolute_to_relative_idx = RelativeIndices(self._firsts, table.episodes.lengths)

    @property
    def steps(self) -> Sequence[Step]:
        return self._steps

    def read(self, indices: Ints) -> Batch:
        episodes, positions = self.anchors.locate(indices)
        return self.reader.read(episodes, positions) | {
            "episode_index": torch.from_numpy(self._numbers[episodes]),
            "index": torch.from_numpy(self._firsts[episodes] + positions),
        }

    @property
    def hf_dataset(self) -> Any:
        """Only `task_index`, by which the trainer shares out `max_eval_samples`."""
        from robowin.lerobot.hf_dataset import as_hf_dataset

        return as_hf_dataset(self.table, ["task_index"])

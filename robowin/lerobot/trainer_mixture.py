"""Several datasets under LeRobot's trainer: what they must share, and the mixture that the trainer sees."""

import logging
import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from lerobot.utils.constants import REWARD
from lerobot.utils.feature_utils import dataset_to_policy_features

from robowin.datasets.mixture import Mixture, MixturePart
from robowin.errors import abridge
from robowin.formats.merge import RATE_TOLERANCE, get_dimension_names
from robowin.lerobot.dataset import LeRobotDataset
from robowin.lerobot.metadata import LANGUAGE_COLUMNS
from robowin.lerobot.mixture_metadata import MixtureMetadata
from robowin.lerobot.trainer_dataset import TrainerDataset, find_lacking_stats, measure_relative_action

# An epoch holds every frame, unless uneven weights would make it longer than this many times all the frames.
MAX_EPOCH_GROWTH = 4


class TrainerMixture(Mixture):
    """A mixture with the attributes that the trainer reads. `episode_index` and `index` are each dataset's own."""

    episodes = None
    absolute_to_relative_idx = None

    def __init__(self, members: Sequence[TrainerDataset], weights: Sequence[float] | None, match_joints: str) -> None:
        self.members = members
        self.weights = weights
        self.match_joints = match_joints
        parts = []
        for dataset in members:
            vectors = [name for name in dataset.reader.columns if dataset.table.kinds[name] == "numeric"]
            unnamed = dict.fromkeys(vectors if match_joints == "position" else ())
            parts.append(MixturePart(dataset, dimension_names=unnamed))
        super().__init__(parts, weights, length=_limit_epoch(np.array(list(map(len, members))), weights))
        self.image_transforms = members[0].image_transforms
        self.num_frames = len(self)
        self.num_episodes = sum(dataset.num_episodes for dataset in members)

    def drop_frames(self, first: int, last: int) -> "TrainerMixture":
        """Return this mixture without the samples at the `first` and `last` frames of each episode."""
        members = [dataset.drop_frames(first, last) for dataset in self.members]
        shorter = TrainerMixture(members, self.weights, self.match_joints)
        shorter.meta = self.meta
        return shorter

    @property
    def hf_dataset(self) -> Any:
        """Only `task_index`, apart for each dataset, so that `max_eval_samples` takes samples from all of them."""
        tasks = [dataset.list_task_indices() * len(self.members) + at for at, dataset in enumerate(self.members)]
        return datasets.Dataset(pa.table({"task_index": np.concatenate(tasks)}))

    def measure_stats(self, config: Any) -> None:
        """Give `meta` the statistics of the policy's features. Cameras are measured only if the policy needs that."""
        meta: MixtureMetadata = self.meta
        learnt = _list_policy_features(meta.features, config)
        logging.info("Measuring the statistics of the mixture on the training episodes")
        stats = meta.measure_stats(name for name in learnt if name not in meta.camera_keys)
        stats |= measure_relative_action(meta, config)
        if config.dataset.use_imagenet_stats:
            own = self.members[0].meta.stats or {}
            for name in meta.camera_keys:
                if name not in meta.depth_keys:
                    stats[name] = {statistic: own[name][statistic] for statistic in ("mean", "std")}
        lacking = find_lacking_stats(self.members[0], stats, config.trainable_config)
        for name, measured in meta.measure_stats(lacking).items():
            stats[name] = measured | stats.get(name, {})
        meta.stats = stats

    def log_shares(self) -> None:
        for number, dataset in enumerate(self.members):
            sizes = f"{dataset.num_episodes} episodes, {len(dataset)} frames"
            share = self.counts[number] / len(self)
            logging.info("Dataset %d, %s: %s, %s of the samples", number, dataset.repo_id, sizes, f"{share:.1%}")


def refuse_one_dataset_options(config: Any) -> None:
    """Refuse what reads further files from the folder of one dataset."""
    for name, kind in (("sample_weighting", "rabc"), ("reward_model", "sarm")):
        if getattr(getattr(config, name), "type", None) == kind:
            raise ValueError(f"--{name}.type={kind} works on one dataset. Merge the datasets with robowin convert.")


def align_datasets(opened: Sequence[LeRobotDataset], config: Any, match_joints: str) -> None:
    """Refuse datasets that one policy cannot learn from, and leave in their metadata the features that all have."""
    _check_distinct(opened)
    first = opened[0]
    for other in opened[1:]:
        if not math.isclose(first.fps, other.fps, rel_tol=RATE_TOLERANCE):
            cause = f"the frame rate is {first.fps:g} fps in {first.repo_id}, and {other.fps:g} fps in {other.repo_id}"
            raise _make_error(cause, "A policy takes one step a frame, so it would learn two speeds.")
        _check_present(first, other, config)
        _check_present(other, first, config)
    learnt = _list_policy_features(first.features, config)
    for name in learnt:
        _check_alike(name, opened, match_joints)
    names = dict.fromkeys(name for dataset in opened for name in dataset.features)
    left_out = [name for name in names if name not in learnt and not _is_shared(name, opened)]
    if left_out:
        logging.info("Leaving out %s, which the datasets do not share and the policy does not take", left_out)
    for dataset in opened:
        for name in left_out:
            dataset.features.pop(name, None)
    # LeRobot serves videos and images in different forms, and a batch needs one.
    for name in {name for dataset in opened for name in dataset.meta.video_keys}:
        for dataset in opened:
            dataset.features[name]["dtype"] = "video"


def _list_policy_features(features: dict[str, Any], config: Any) -> list[str]:
    """List the observations and actions, and the reward or the language if the policy learns from that."""
    keys = {name: config.rename_map.get(name, name) for name in features}
    learnt = set(dataset_to_policy_features({keys[name]: feature for name, feature in features.items()}))
    if config.trainable_config.reward_delta_indices is not None:
        learnt.add(REWARD)
    if getattr(config.trainable_config, "recipe", None) is not None:
        learnt.update(LANGUAGE_COLUMNS)
    return [name for name in features if keys[name] in learnt]


def _is_shared(name: str, opened: Sequence[LeRobotDataset]) -> bool:
    if any(name not in dataset.features for dataset in opened):
        return False
    if len({(dataset.table.kinds[name], dataset.features[name]["shape"]) for dataset in opened}) > 1:
        return False
    return len({frozenset(names) for _, names in _list_joint_names(name, opened)}) <= 1


def _list_joint_names(name: str, opened: Sequence[LeRobotDataset]) -> list[tuple[str, Sequence[str]]]:
    """List the datasets that name the values of a vector, each with its names."""
    shape = opened[0].features[name]["shape"]
    if len(shape) != 1 or shape[0] == 1:
        return []
    return [(each.repo_id, names) for each in opened if (names := get_dimension_names(each.table, name, shape[0]))]


def _check_distinct(opened: Sequence[LeRobotDataset]) -> None:
    """Refuse an episode that is listed twice, which could be both trained on and held out."""
    for one, other in combinations(opened, 2):
        if one.root == other.root and len(both := np.intersect1d(one.table.episodes.ids, other.table.episodes.ids)):
            cause = f"episodes [{abridge(both.tolist())}] of {one.root} are listed twice"
            raise _make_error(cause, "To train on a dataset more often, use --dataset.weights.")


def _check_present(one: LeRobotDataset, other: LeRobotDataset, config: Any) -> None:
    if extra := [name for name in _list_policy_features(one.features, config) if name not in other.features]:
        flag = "--cameras" if set(extra) <= set(one.meta.camera_keys) else "--columns"
        remedy = f"Choose what they share with {flag}, or give it one name with robowin convert --rename."
        raise _make_error(f"{one.repo_id} has {extra}, which {other.repo_id} lacks", remedy)


def _check_alike(name: str, opened: Sequence[LeRobotDataset], match_joints: str) -> None:
    first = opened[0]
    shape = first.features[name]["shape"]
    is_camera = name in first.cameras
    for other in opened[1:]:
        if (own := other.features[name]["shape"]) != shape:
            cause = f"{name!r} has the shape {list(shape)} in {first.repo_id}, and {list(own)} in {other.repo_id}"
            can_resize = is_camera and own[-1] == shape[-1]
            remedy = "Give the cameras one size with --image-size." if can_resize else "A policy takes one shape."
            raise _make_error(cause, remedy)
    named = [] if match_joints == "position" else _list_joint_names(name, opened)
    for label, names in named[1:]:
        if sorted(names) != sorted(named[0][1]):
            cause = f"the joints of {name!r} are {list(named[0][1])} in {named[0][0]}, and {list(names)} in {label}"
            raise _make_error(cause, "If they are the same joints in the same order, give --match-joints=position.")


def _limit_epoch(sizes: Any, weights: Sequence[float] | None) -> int | None:
    """Choose the mixture's `length`. None means its default, which holds every frame."""
    if weights is None:
        return None
    most = MAX_EPOCH_GROWTH * int(sizes.sum())
    shares = np.divide(weights, sum(weights))
    return most if ((shares > 0) & (shares * most < sizes)).any() else None


def _make_error(cause: str, remedy: str) -> ValueError:
    return ValueError(f"The datasets cannot be mixed: {cause}. {remedy}")

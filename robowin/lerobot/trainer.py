"""`robowin train`: LeRobot's own trainer, with robowin's dataset under it."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from robowin.errors import Message, Option, get_message, list_options, spell
from robowin.flags import format_flag
from robowin.lerobot.trainer_lists import list_weights, split_config
from robowin.lerobot.trainer_options import ReadingOptions, resolve_options, split_flags
from robowin.lerobot.trainer_secrets import StorageOptions

TRAINER = "lerobot.scripts.lerobot_train"
FACTORY = "lerobot.datasets.factory"
PUBLISHING = "lerobot.common.train_utils"

# The names that robowin calls or stands in for.
LEROBOT_NAMES = {
    TRAINER: (
        "main",
        "train",
        "make_train_eval_datasets",
        "make_dataloaders",
        "make_pre_post_processors",
        "submit_to_hf",
        "EpisodeAwareSampler",
        "TrainPipelineConfig",
    ),
    FACTORY: ("load_dataset_metadata", "LeRobotDataset", "ImageTransforms"),
    PUBLISHING: ("generate_model_card",),
    "lerobot.policies.lawam.processor_lawam": ("LaWAMResizeImagesProcessorStep",),
}
INSTALL = 'On Python 3.12 or newer, run: pip install "lerobot[training]==0.7.1"'
# The flag for each of the library's arguments that a run can set. The first four are robowin's.
FLAGS = {
    "cache": "--cache",
    "columns": "--columns",
    "image_size": "--image-size",
    "on_damage": "--on-damage",
    "episodes": "--dataset.episodes",
    "root": "--dataset.root",
    "revision": "--dataset.revision",
    "depth_output_unit": "--dataset.depth_output_unit",
    "storage_options": "--dataset.storage_options",
    "tolerance_s": "--tolerance_s",
}


def main(argv: Sequence[str] | None = None) -> None:
    """Train a policy. `argv` holds `lerobot-train`'s flags and robowin's, and defaults to the command line."""
    given, stock_flags = split_flags(sys.argv[1:] if argv is None else argv)
    trainer, factory = _import_trainer()
    storage = StorageOptions()
    command_line = ["robowin train", *storage.take_from_flags(stock_flags)]
    # LeRobot reads the command line in several places, and takes no arguments in its stead.
    with patch.object(sys, "argv", command_line), _Hook(trainer, factory, given, storage).install():
        try:
            trainer.main()
        except ValueError as error:
            message = get_message(error)
            if list_options(message):
                raise type(error)(spell(message, spell_flag)) from error
            raise


def spell_flag(option: Option) -> str | None:
    """Write `option` as the flag that `robowin train` has for it. None means that it has none."""
    return format_flag(FLAGS[option.name], option, "=") if option.name in FLAGS else None


class _Hook:
    """Gives the trainer its datasets and its sampler, and puts robowin's options and resize into each checkpoint."""

    def __init__(
        self, trainer: ModuleType, factory: ModuleType, given: dict[str, Any], storage: StorageOptions
    ) -> None:
        self._trainer = trainer
        self._factory = factory
        self._given = given
        self._storage = storage
        self._make_stock_datasets = trainer.make_train_eval_datasets
        self._make_stock_loaders = trainer.make_dataloaders
        self._make_stock_processors = trainer.make_pre_post_processors
        self._options = ReadingOptions(**given)
        # Known once the datasets are made.
        self._config: Any = None
        self._meta: Any = None

    @contextmanager
    def install(self) -> Iterator[None]:
        from lerobot.configs.default import DatasetConfig

        from robowin.lerobot.trainer_checkpoint import wrap_model_card

        config_class = self._trainer.TrainPipelineConfig
        publishing = import_module(PUBLISHING)
        with (
            patch.multiple(
                self._trainer,
                make_train_eval_datasets=self._make_datasets,
                make_dataloaders=self._make_loaders,
                make_pre_post_processors=self._make_processors,
                submit_to_hf=_refuse_job,
            ),
            patch.object(DatasetConfig, "__post_init__", self._storage.wrap_post_init(DatasetConfig.__post_init__)),
            patch.object(config_class, "save_pretrained", self._wrap_save(config_class.save_pretrained)),
            patch.object(publishing, "generate_model_card", wrap_model_card(publishing.generate_model_card)),
        ):
            yield

    def _make_datasets(self, config: Any) -> tuple[Any, Any]:
        from robowin.lerobot.trainer_dataset import TrainingSource, complete_stats

        _refuse_other_readers(config)
        options = resolve_options(config, self._given)
        configs = split_config(config, options.per_dataset)
        weights = list_weights(options.per_dataset, [own.dataset.repo_id for own in configs])
        _refuse_unused_flags(config, options, self._given, len(configs))
        self._options = options
        self._storage.log_unsaved()
        if len(configs) > 1:
            train, held_out = self._mix_datasets(config, configs, weights)
        else:
            config.dataset = configs[0].dataset
            source = TrainingSource(config, options, self._storage.values)
            source.open(options.cache_option)
            train, held_out = self._split_dataset(source)
            complete_stats(train, config)
        self._config = config
        self._meta = train.meta
        return train, held_out

    def _mix_datasets(self, config: Any, configs: list[Any], weights: list[float] | None) -> tuple[Any, Any]:
        from robowin.lerobot.trainer_dataset import TrainingSource
        from robowin.lerobot.trainer_mixture import TrainerMixture, align_datasets, refuse_one_dataset_options

        refuse_one_dataset_options(config)
        options = self._options
        sources = []
        for own in configs:
            with _name_dataset(own):
                sources.append(TrainingSource(own, options, self._storage.values))
        num_frames = sum(source.num_frames for source in sources)
        for source in sources:
            with _name_dataset(source.config):
                source.open(options.share_cache(source.num_frames / max(num_frames, 1)))
        align_datasets([source.opened for source in sources], config, options.match_joints)
        splits = []
        for source in sources:
            with _name_dataset(source.config):
                splits.append(self._split_dataset(source))
        trained, held_out = zip(*splits, strict=True)
        train = TrainerMixture(trained, weights, options.match_joints)
        train.log_shares()
        train.measure_stats(config)
        return train, None if held_out[0] is None else TrainerMixture(held_out, None, options.match_joints)

    def _split_dataset(self, source: Any) -> tuple[Any, Any]:
        """Have LeRobot's factory make one dataset's training and held-out parts."""
        from robowin.lerobot.trainer_dataset import TrainerDataset
        from robowin.transforms.augment import Augment

        source.update_policy_cameras(self._given)
        stand_ins: dict[str, Any] = {"load_dataset_metadata": source.metadata, "LeRobotDataset": source.dataset}
        if self._options.augment == "robowin":
            stand_ins["ImageTransforms"] = Augment.from_lerobot
        with patch.multiple(self._factory, **stand_ins):
            train, held_out = self._make_stock_datasets(source.renumber_config())
        if not isinstance(train, TrainerDataset) or not isinstance(held_out, TrainerDataset | None):
            raise _make_version_error("its factory built a dataset of its own")
        return train.skip_idle() if self._options.skip_idle else train, held_out

    def _make_loaders(self, config: Any, train: Any, held_out: Any, step: int, parallel_dims: Any) -> tuple[Any, Any]:
        from robowin.datasets.mixture import Mixture
        from robowin.lerobot.trainer_sampler import SeededDataset, TrainerSampler
        from robowin.loading.sampling import Batching
        from robowin.transforms.augment import Augment

        # LeRobot's sampler would leave these frames out. Here the datasets do, and the samplers number what is left.
        dropped = [getattr(config.trainable_config, f"drop_n_{end}_frames", 0) for end in ("first", "last")]
        if any(dropped):
            train = train.drop_frames(*dropped)
            held_out = held_out and held_out.drop_frames(*dropped)
        needs_epoch = isinstance(train, Mixture) or isinstance(train.image_transforms, Augment)
        data = SeededDataset(train, config.seed or 0) if needs_epoch else train
        batching = Batching(config.batch_size, False, parallel_dims.dp_rank, parallel_dims.dp_world_size)
        make_stock_sampler = self._trainer.EpisodeAwareSampler

        def make_sampler(*bounds: Any, **options: Any) -> Any:
            # It warns of episodes that are too short to have a sample.
            if not make_stock_sampler(*bounds, **options).shuffle:  # It only lists the frames to evaluate on.
                return range(len(held_out))
            stock = make_stock_sampler([0], [len(train)], shuffle=True, seed=options["seed"])
            return TrainerSampler(stock, data, batching, self._options)

        with patch.object(self._trainer, "EpisodeAwareSampler", make_sampler):
            loader, held_out_loader = self._make_stock_loaders(config, data, held_out, step, parallel_dims)
        if not isinstance(loader.sampler, TrainerSampler):
            raise _make_version_error("its trainer built a sampler of its own")
        return loader, held_out_loader

    def _make_processors(self, **arguments: Any) -> tuple[Any, Any]:
        from robowin.lerobot.trainer_checkpoint import add_resize

        preprocessor, postprocessor = self._make_stock_processors(**arguments)
        if self._options.image_size:
            add_resize(preprocessor, self._config, self._meta, self._options.image_size)
        return preprocessor, postprocessor

    def _wrap_save(self, save_config: Callable[..., Any]) -> Callable[..., Any]:
        # A file of their own, since LeRobot would refuse a train_config.json with keys that it does not know.
        def save(config: Any, save_directory: str | Path, **options: Any) -> Any:
            self._options.save(Path(save_directory))
            return save_config(config, save_directory, **options)

        return save


@contextmanager
def _name_dataset(config: Any) -> Iterator[None]:
    """Say which of several datasets an error in this block is about."""
    try:
        yield
    except ValueError as error:
        if type(error) is not ValueError:  # Damage names its file.
            raise
        raise ValueError(Message(f"{config.dataset.repo_id}: ", get_message(error))) from error


def _import_trainer() -> tuple[ModuleType, ModuleType]:
    """Import LeRobot's trainer and its dataset factory, and check that they still have what robowin replaces."""
    try:
        modules = {name: import_module(name) for name in LEROBOT_NAMES}
        import_module("accelerate")
    except ImportError as error:
        raise ImportError(
            f"robowin train needs LeRobot's trainer, which cannot be imported ({error}). {INSTALL}"
        ) from error
    missing = [
        f"{module}.{name}"
        for module, names in LEROBOT_NAMES.items()
        for name in names
        if not hasattr(modules[module], name)
    ]
    if missing:
        raise _make_version_error(f"it has no {', '.join(missing)}")
    if "make_train_eval_datasets" not in inspect.unwrap(modules[TRAINER].train).__code__.co_names:
        raise _make_version_error("its trainer does not call make_train_eval_datasets")
    return modules[TRAINER], modules[FACTORY]


def _make_version_error(reason: str) -> ImportError:
    version = getattr(sys.modules.get("lerobot"), "__version__", "of this version")
    return ImportError(f"robowin cannot put its dataset under lerobot {version}: {reason}. {INSTALL}")


def _refuse_other_readers(config: Any) -> None:
    """Refuse the flags with which LeRobot would read the dataset itself."""
    if config.dataset.streaming:
        raise _make_bypass_error("--dataset.streaming=true")
    if config.policy and config.policy.type == "groot" and config.policy.use_relative_actions:
        raise _make_bypass_error("--policy.use_relative_actions=true with --policy.type=groot")


def _refuse_unused_flags(config: Any, options: ReadingOptions, given: dict[str, Any], num_datasets: int) -> None:
    """Refuse those of the `given` flags that would have no effect."""
    if "pool_size" in given and options.shuffle != "pool":
        raise ValueError("--pool-size applies only with --shuffle=pool.")
    if "match_joints" in given and num_datasets == 1:
        raise ValueError("--match-joints applies only to several datasets.")
    if given.get("per_dataset", {}).get("weights") and num_datasets == 1:
        raise ValueError("--dataset.weights applies only to several datasets.")
    transforms = config.dataset.image_transforms
    if "augment" in given and not (transforms.enable and transforms.backend == "dataloader"):
        raise ValueError(
            "--augment applies only with --dataset.image_transforms.enable=true, on the backend 'dataloader'."
        )


def _refuse_job(config: Any) -> None:
    raise _make_bypass_error(f"--job.target={config.job.target}")


def _make_bypass_error(flag: str) -> ValueError:
    return ValueError(f"{flag} reads with LeRobot's own dataset, not robowin's. Leave it out, or run lerobot-train.")

"""`robowin train`: LeRobot's own trainer, with robowin's dataset under it."""

import argparse
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from typing_extensions import Self

from robowin.errors import Option, get_message, list_options, spell
from robowin.flags import CACHE_CHOICES, format_flag, parse_cache, parse_image_size
from robowin.io.locations import is_hub_id
from robowin.lerobot.trainer_secrets import StorageOptions
from robowin.media.frame_cache import CacheOption

FILE_NAME = "robowin.json"
# Version 2 added shuffle, pool_size and augment.
VERSION = 2

TRAINER = "lerobot.scripts.lerobot_train"
FACTORY = "lerobot.datasets.factory"


# The names that robowin calls or stands in for.
LEROBOT_NAMES = {
    TRAINER: (
        "main",
        "train",
        "make_train_eval_datasets",
        "make_dataloaders",
        "submit_to_hf",
        "EpisodeAwareSampler",
        "TrainPipelineConfig",
    ),
    FACTORY: ("load_dataset_metadata", "LeRobotDataset", "ImageTransforms"),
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


@dataclass(frozen=True)
class ReadingOptions:
    """robowin's flags, in the plain values that JSON keeps. None means all cameras or columns, or the stored size."""

    cache: str = "auto"
    cameras: list[str] | None = None
    columns: list[str] | None = None
    image_size: list[int] | None = None
    on_damage: str = "error"
    shuffle: str = "uniform"
    pool_size: int | None = None
    augment: str = "robowin"

    @property
    def cache_option(self) -> CacheOption:
        if self.cache == "off":
            return False
        return Path(self.cache) if Path(self.cache).is_absolute() else self.cache

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / FILE_NAME).write_text(json.dumps({"version": VERSION, **asdict(self)}, indent=4) + "\n")

    @classmethod
    def load_from(cls, folder: Path | None) -> Self:
        """Load the options in `folder`. With none there, as in a checkpoint of `lerobot-train`, return the defaults."""
        if folder is None or not (path := folder / FILE_NAME).is_file():
            return cls()
        try:
            saved = dict(json.loads(path.read_bytes()))
            if (version := saved.pop("version", None)) not in range(1, VERSION + 1):
                raise ValueError(f"it has version {version!r}, and this robowin reads versions up to {VERSION}")
            return cls(**saved)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{path} cannot be read: {error}. Upgrade robowin, or remove it and give the flags again."
            ) from error


def split_flags(argv: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Divide `argv` into robowin's options and LeRobot's flags. Asked for help, print robowin's part of it."""
    parser = _make_parser()
    try:
        given, rest = parser.parse_known_args(argv)
    except argparse.ArgumentError as error:
        raise ValueError(str(error)) from None
    if {"-h", "--help"} & set(rest):
        parser.print_help()
    return vars(given), rest


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "robowin train",
        usage="%(prog)s [these options] [lerobot-train's options]",
        argument_default=argparse.SUPPRESS,
        add_help=False,
        allow_abbrev=False,
        exit_on_error=False,
    )
    add = parser.add_argument
    add("--cache", type=_parse_cache, metavar="WHERE", help=CACHE_CHOICES)
    add("--cameras", type=_parse_names, metavar="NAMES", help="only these cameras, as top,wrist; or none")
    add("--columns", type=_parse_names, metavar="NAMES", help="only these features, as observation.state,action")
    add("--image-size", "--image_size", type=_parse_size, metavar="HxW", help="resize every camera, as in 224x224")
    add("--on-damage", "--on_damage", choices=("error", "skip"), help="with skip, leave damaged episodes out")
    add("--shuffle", choices=("uniform", "pool"), help="LeRobot's order, or one that decodes each frame about once")
    add("--pool-size", "--pool_size", type=_parse_count, metavar="SAMPLES", help="the size of --shuffle=pool's pool")
    add("--augment", choices=("robowin", "lerobot"), help="whose code runs --dataset.image_transforms")
    return parser


def _parse_cache(text: str) -> str:
    cache = _parse_value(parse_cache, text)
    if isinstance(cache, Path):  # A run may be resumed from another working directory.
        return str(cache.expanduser().absolute())
    return cache or "off"


def _parse_names(text: str) -> list[str]:
    """Read `a,b`, or `["a", "b"]`, as LeRobot's flags have lists."""
    names = [name.strip(" \"'") for name in text.strip("[]").split(",")]
    return [name for name in names if name not in ("", "none")]


def _parse_size(text: str) -> list[int]:
    return list(_parse_value(parse_image_size, text))


def _parse_count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"give a whole number, 1 or more, not {text!r}")
    return int(text)


def _parse_value(parse: Callable[[str], Any], text: str) -> Any:
    """Call `parse`, and pass on its message. argparse would replace that of a `ValueError`."""
    try:
        return parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


class _Hook:
    """Gives the trainer its datasets and its sampler, and puts robowin's options into each checkpoint."""

    def __init__(
        self, trainer: ModuleType, factory: ModuleType, given: dict[str, Any], storage: StorageOptions
    ) -> None:
        self._trainer = trainer
        self._factory = factory
        self._given = given
        self._storage = storage
        self._make_stock_datasets = trainer.make_train_eval_datasets
        self._make_stock_loaders = trainer.make_dataloaders
        self._options = ReadingOptions(**given)

    @contextmanager
    def install(self) -> Iterator[None]:
        from lerobot.configs.default import DatasetConfig

        config_class = self._trainer.TrainPipelineConfig
        with (
            patch.multiple(
                self._trainer,
                make_train_eval_datasets=self._make_datasets,
                make_dataloaders=self._make_loaders,
                submit_to_hf=_refuse_job,
            ),
            patch.object(DatasetConfig, "__post_init__", self._storage.wrap_post_init(DatasetConfig.__post_init__)),
            patch.object(config_class, "save_pretrained", self._wrap_save(config_class.save_pretrained)),
        ):
            yield

    def _make_datasets(self, config: Any) -> tuple[Any, Any]:
        from robowin.lerobot.trainer_dataset import TrainerDataset, TrainingSource, complete_stats
        from robowin.transforms.augment import Augment

        _refuse_other_readers(config)
        self._options = replace(_load_options(config, self._given), **self._given)
        _refuse_idle_flags(config, self._options, self._given)
        self._storage.log_unsaved()
        source = TrainingSource(config, self._options, self._storage.values)
        source.update_policy_cameras(self._given)
        stand_ins: dict[str, Any] = {"load_dataset_metadata": source.metadata, "LeRobotDataset": source.dataset}
        if self._options.augment == "robowin":
            stand_ins["ImageTransforms"] = Augment.from_lerobot
        with patch.multiple(self._factory, **stand_ins):
            train, held_out = self._make_stock_datasets(source.renumber_config())
        if not isinstance(train, TrainerDataset) or not isinstance(held_out, TrainerDataset | None):
            raise _make_version_error("its factory built a dataset of its own")
        complete_stats(train, config.trainable_config)
        return train, held_out

    def _make_loaders(self, config: Any, train: Any, held_out: Any, step: int, parallel_dims: Any) -> tuple[Any, Any]:
        from robowin.lerobot.trainer_sampler import SeededDataset, TrainerSampler
        from robowin.loading.sampling import Batching
        from robowin.transforms.augment import Augment

        data = SeededDataset(train, config.seed or 0) if isinstance(train.image_transforms, Augment) else train
        batching = Batching(config.batch_size, False, parallel_dims.dp_rank, parallel_dims.dp_world_size)
        make_stock_sampler = self._trainer.EpisodeAwareSampler

        def make_sampler(*bounds: Any, **options: Any) -> Any:
            stock = make_stock_sampler(*bounds, **options)
            if not stock.shuffle:  # It only lists the frames to evaluate on.
                return stock
            dropped = (options["drop_n_first_frames"], options["drop_n_last_frames"])
            return TrainerSampler(stock, data, dropped, batching, self._options)

        with patch.object(self._trainer, "EpisodeAwareSampler", make_sampler):
            loader, held_out_loader = self._make_stock_loaders(config, data, held_out, step, parallel_dims)
        if not isinstance(loader.sampler, TrainerSampler):
            raise _make_version_error("its trainer built a sampler of its own")
        return loader, held_out_loader

    def _wrap_save(self, save_config: Callable[..., Any]) -> Callable[..., Any]:
        # A file of their own, since LeRobot would refuse a train_config.json with keys that it does not know.
        def save(config: Any, save_directory: str | Path, **options: Any) -> Any:
            self._options.save(Path(save_directory))
            return save_config(config, save_directory, **options)

        return save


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


def _load_options(config: Any, given: dict[str, Any]) -> ReadingOptions:
    """Load all the options of the run that is resumed or repeated, or else those that shaped the loaded policy."""
    folder = _find_config_folder(config)
    if config.checkpoint_path or (folder and (folder / FILE_NAME).is_file()):
        return ReadingOptions.load_from(folder)
    saved = ReadingOptions.load_from(_find_pretrained_folder(config.trainable_config))
    # The saved names are those of the earlier dataset, and --columns makes its own choice of cameras.
    if config.rename_map or "columns" in given:
        return ReadingOptions(image_size=saved.image_size)
    return ReadingOptions(cameras=saved.cameras, columns=saved.columns, image_size=saved.image_size)


def _find_pretrained_folder(policy: Any) -> Path | None:
    """Where the options of the policy that is loaded would be. Those of one on the Hub are downloaded."""
    from huggingface_hub import errors, hf_hub_download

    if not policy.pretrained_path:
        return None
    path = Path(policy.pretrained_path)
    if path.exists() or not is_hub_id(path.as_posix()):
        return path
    try:
        return Path(hf_hub_download(path.as_posix(), FILE_NAME, revision=policy.pretrained_revision)).parent
    except errors.EntryNotFoundError:
        return None


def _find_config_folder(config: Any) -> Path | None:
    """Where the configuration of this run was read from, if that was a checkpoint or another local file."""
    from lerobot.configs.parser import parse_arg

    if config.checkpoint_path:
        return config.checkpoint_path / "pretrained_model"
    if given := parse_arg("config_path"):
        return Path(given).parent if Path(given).is_file() else Path(given)
    return None


def _refuse_other_readers(config: Any) -> None:
    """Refuse the flags with which LeRobot would read the dataset itself."""
    if config.dataset.streaming:
        raise _make_bypass_error("--dataset.streaming=true")
    if config.policy and config.policy.type == "groot" and config.policy.use_relative_actions:
        raise _make_bypass_error("--policy.use_relative_actions=true with --policy.type=groot")


def _refuse_idle_flags(config: Any, options: ReadingOptions, given: dict[str, Any]) -> None:
    """Refuse those of the `given` flags that would have no effect."""
    if "pool_size" in given and options.shuffle != "pool":
        raise ValueError("--pool-size applies only with --shuffle=pool.")
    transforms = config.dataset.image_transforms
    if "augment" in given and not (transforms.enable and transforms.backend == "dataloader"):
        raise ValueError(
            "--augment applies only with --dataset.image_transforms.enable=true, on the backend 'dataloader'."
        )


def _refuse_job(config: Any) -> None:
    raise _make_bypass_error(f"--job.target={config.job.target}")


def _make_bypass_error(flag: str) -> ValueError:
    return ValueError(f"{flag} reads with LeRobot's own dataset, not robowin's. Leave it out, or run lerobot-train.")

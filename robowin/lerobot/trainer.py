"""`robowin train`: LeRobot's own trainer, with robowin's dataset under it."""

import argparse
import inspect
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from typing_extensions import Self

from robowin.errors import DatasetError
from robowin.io.locations import is_hub_id
from robowin.media.frame_cache import CacheOption, parse_size

FILE_NAME, VERSION = "robowin.json", 1

TRAINER, FACTORY = "lerobot.scripts.lerobot_train", "lerobot.datasets.factory"


@dataclass(frozen=True)
class ReadingOptions:
    """In the plain values that JSON keeps. None means every camera, every column, or the stored size."""

    cache: str = "auto"
    cameras: list[str] | None = None
    columns: list[str] | None = None
    image_size: list[int] | None = None
    on_damage: str = "error"

    @property
    def cache_option(self) -> CacheOption:
        if self.cache == "off":
            return False
        return Path(self.cache) if Path(self.cache).is_absolute() else self.cache

    def updated(self, given: Mapping[str, Any]) -> Self:
        return replace(self, **given)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / FILE_NAME).write_text(json.dumps({"version": VERSION, **asdict(self)}, indent=4) + "\n")

    @classmethod
    def saved_in(cls, folder: Path | None) -> Self:
        """The defaults, if none are saved there, as in a checkpoint of `lerobot-train`."""
        if folder is None or not (path := folder / FILE_NAME).is_file():
            return cls()
        try:
            saved = dict(json.loads(path.read_bytes()))
            if (version := saved.pop("version", None)) != VERSION:
                raise ValueError(f"it has version {version!r}, and this robowin reads version {VERSION}")
            return cls(**saved)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{path} cannot be read: {error}. Upgrade robowin, or remove it and give the flags again."
            ) from error


def split_flags(argv: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The options that `argv` sets, and the rest of it. Asked for help, this prints robowin's part."""
    parser = _parser()
    try:
        given, rest = parser.parse_known_args(argv)
    except argparse.ArgumentError as error:
        raise ValueError(str(error)) from None
    if {"-h", "--help"} & set(rest):
        parser.print_help()
    return vars(given), rest


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "robowin train",
        usage="%(prog)s [these options] [lerobot-train's options]",
        argument_default=argparse.SUPPRESS,
        add_help=False,
        allow_abbrev=False,
        exit_on_error=False,
    )
    add = parser.add_argument
    add("--cache", type=_cache, metavar="WHERE", help="auto, off, a size such as 8GB, or a folder")
    add("--cameras", type=_names, metavar="NAMES", help="only these cameras, as top,wrist; or none")
    add("--columns", type=_names, metavar="NAMES", help="only these features, as observation.state,action")
    add("--image-size", "--image_size", type=_size, metavar="HxW", help="resize every camera, as in 224x224")
    add("--on-damage", "--on_damage", choices=("error", "skip"), help="with skip, leave damaged episodes out")
    return parser


def _cache(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("give auto, off, a size such as 8GB, or a folder")
    if text.lower() in ("off", "false", "none"):
        return "off"
    # A run may be resumed from another working directory.
    return text if text == "auto" or parse_size(text) is not None else str(Path(text).expanduser().absolute())


def _names(text: str) -> list[str]:
    """From `a,b`, or from `["a", "b"]`, as LeRobot's flags have lists."""
    names = [name.strip(" \"'") for name in text.strip("[]").split(",")]
    return [name for name in names if name not in ("", "none")]


def _size(text: str) -> list[int]:
    if not (sides := re.fullmatch(r"\[?([1-9]\d*)(?:[x, ] ?([1-9]\d*))?\]?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a height and a width, such as 224x224")
    return [int(sides[1]), int(sides[2] or sides[1])]


# The names that robowin calls or stands in for.
SEAM = {
    TRAINER: ("main", "train", "make_train_eval_datasets", "submit_to_hf", "TrainPipelineConfig"),
    FACTORY: ("load_dataset_metadata", "LeRobotDataset"),
}
INSTALL = 'On Python 3.12 or newer, run: pip install "lerobot[training]==0.7.1"'


def main(argv: Sequence[str] | None = None) -> None:
    """Train a policy. `argv` holds `lerobot-train`'s flags and robowin's, and defaults to the command line."""
    given, stock_flags = split_flags(sys.argv[1:] if argv is None else argv)
    trainer, factory = _import_seam()
    # LeRobot reads the command line in several places, and takes no arguments in its stead.
    with patch.object(sys, "argv", ["robowin train", *stock_flags]), _Hook(trainer, factory, given).installed():
        try:
            trainer.main()
        except DatasetError as error:
            raise DatasetError(str(error).replace('on_damage="skip"', "--on-damage=skip")) from error


class _Hook:
    """Gives the trainer its datasets, and puts robowin's options into each checkpoint."""

    def __init__(self, trainer: ModuleType, factory: ModuleType, given: dict[str, Any]) -> None:
        self._trainer, self._factory, self._given = trainer, factory, given
        self._make_stock_datasets = trainer.make_train_eval_datasets
        self._options = ReadingOptions(**given)

    @contextmanager
    def installed(self) -> Iterator[None]:
        config_class = self._trainer.TrainPipelineConfig
        with (
            patch.multiple(self._trainer, make_train_eval_datasets=self._make_datasets, submit_to_hf=_refuse_job),
            patch.object(config_class, "save_pretrained", self._saving_options(config_class.save_pretrained)),
        ):
            yield

    def _make_datasets(self, config: Any) -> tuple[Any, Any]:
        from robowin.lerobot.trainer_dataset import TrainerDataset, TrainingSource, complete_stats

        _refuse_other_readers(config)
        self._options = _saved_options(config, self._given).updated(self._given)
        source = TrainingSource(config, self._options)
        source.update_policy_cameras(self._given)
        with patch.multiple(self._factory, load_dataset_metadata=source.metadata, LeRobotDataset=source.dataset):
            train, held_out = self._make_stock_datasets(source.renumbered_config())
        if not isinstance(train, TrainerDataset) or not isinstance(held_out, TrainerDataset | None):
            raise _moved("its factory built a dataset of its own")
        complete_stats(train, config.trainable_config)
        return train, held_out

    def _saving_options(self, save_config: Callable[..., Any]) -> Callable[..., Any]:
        # A file of their own, since LeRobot would refuse a train_config.json with keys that it does not know.
        def save(config: Any, save_directory: str | Path, **options: Any) -> Any:
            self._options.save(Path(save_directory))
            return save_config(config, save_directory, **options)

        return save


def _import_seam() -> tuple[ModuleType, ModuleType]:
    try:
        modules = {name: import_module(name) for name in SEAM}
        import_module("accelerate")
    except ImportError as error:
        raise ImportError(
            f"robowin train needs LeRobot's trainer, which cannot be imported ({error}). {INSTALL}"
        ) from error
    if lost := [f"{where}.{name}" for where in SEAM for name in SEAM[where] if not hasattr(modules[where], name)]:
        raise _moved(f"it has no {', '.join(lost)}")
    if "make_train_eval_datasets" not in inspect.unwrap(modules[TRAINER].train).__code__.co_names:
        raise _moved("its trainer does not call make_train_eval_datasets")
    return modules[TRAINER], modules[FACTORY]


def _moved(finding: str) -> ImportError:
    version = getattr(sys.modules.get("lerobot"), "__version__", "of this version")
    return ImportError(f"robowin cannot put its dataset under lerobot {version}: {finding}. {INSTALL}")


def _saved_options(config: Any, given: dict[str, Any]) -> ReadingOptions:
    """All those of the run that is resumed or repeated; or else those that shaped the policy that is loaded."""
    folder = _config_folder(config)
    if config.checkpoint_path or (folder and (folder / FILE_NAME).is_file()):
        return ReadingOptions.saved_in(folder)
    saved = ReadingOptions.saved_in(_pretrained_folder(config.trainable_config))
    # The saved names are those of the earlier dataset, and --columns makes its own choice of cameras.
    if config.rename_map or "columns" in given:
        return ReadingOptions(image_size=saved.image_size)
    return ReadingOptions(cameras=saved.cameras, columns=saved.columns, image_size=saved.image_size)


def _pretrained_folder(policy: Any) -> Path | None:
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


def _config_folder(config: Any) -> Path | None:
    """Where the configuration of this run was read from, if that was a checkpoint or another local file."""
    from lerobot.configs.parser import parse_arg

    if config.checkpoint_path:
        return config.checkpoint_path / "pretrained_model"
    if given := parse_arg("config_path"):
        return Path(given).parent if Path(given).is_file() else Path(given)
    return None


def _refuse_other_readers(config: Any) -> None:
    if config.dataset.streaming:
        raise _bypass("--dataset.streaming=true")
    if config.policy and config.policy.type == "groot" and config.policy.use_relative_actions:
        raise _bypass("--policy.use_relative_actions=true with --policy.type=groot")


def _refuse_job(config: Any) -> None:
    raise _bypass(f"--job.target={config.job.target}")


def _bypass(flag: str) -> ValueError:
    return ValueError(f"{flag} reads with LeRobot's own dataset, not robowin's. Leave it out, or run lerobot-train.")

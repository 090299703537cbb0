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

from robowin.errors import DatasetError
from robowin.lerobot.trainer.options import FILE_NAME, ReadingOptions, split_flags
from robowin.storage.locations import is_hub_id

TRAINER, FACTORY = "lerobot.scripts.lerobot_train", "lerobot.datasets.factory"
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
        from robowin.lerobot.trainer.dataset import TrainerDataset
        from robowin.lerobot.trainer.source import TrainingSource
        from robowin.lerobot.trainer.stats import complete_stats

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

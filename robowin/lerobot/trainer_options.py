"""The flags that `robowin train` adds to LeRobot's: parsing them, and keeping them in a checkpoint."""

import argparse
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from typing_extensions import Self

from robowin.flags import CACHE_CHOICES, parse_cache, parse_image_size
from robowin.io.locations import is_hub_id
from robowin.lerobot.trainer_lists import Lists, take_lists
from robowin.media.frame_cache import CacheOption, parse_size

FILE_NAME = "robowin.json"
# Version 1 had only cache, cameras, columns, image_size and on_damage.
VERSION = 2
PREPROCESSOR_NAME = "policy_preprocessor.json"
RESIZE_STEP = "lawam_resize_images"

SKIP_IDLE = "start no sample at a frame in which the robot stands still"
SEVERAL_DATASETS = (
    "To train on several datasets, give lists: --dataset.repo_id='[lab/cups, lab/plates]' --dataset.weights='[3, 1]'. "
    "--dataset.root, .episodes, .exclude_episodes, .revision and .subfolder then take an entry for each."
)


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
    skip_idle: bool = False
    match_joints: str = "name"
    per_dataset: Lists = field(default_factory=dict)

    @property
    def cache_option(self) -> CacheOption:
        if self.cache == "off":
            return False
        return Path(self.cache) if Path(self.cache).is_absolute() else self.cache

    def share_cache(self, share: float) -> CacheOption:
        """Give the cache of a dataset that has this `share` of all frames. Only a size needs dividing."""
        size = parse_size(self.cache)
        return self.cache_option if size is None else int(size * share)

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
    lists, rest = take_lists(rest)
    return vars(given) | ({"per_dataset": lists} if lists else {}), rest


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "robowin train",
        usage="%(prog)s [these options] [lerobot-train's options]",
        epilog=SEVERAL_DATASETS,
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
    add("--skip-idle", "--skip_idle", type=_parse_bool, nargs="?", const=True, metavar="true|false", help=SKIP_IDLE)
    add("--match-joints", "--match_joints", choices=("name", "position"), help="how several datasets' joints line up")
    return parser


def _parse_bool(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"give true or false, not {text!r}")
    return text.lower() == "true"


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


def resolve_options(config: Any, given: dict[str, Any]) -> ReadingOptions:
    """Combine the `given` flags with those that the run's checkpoint has."""
    saved = _load_options(config, given)
    return replace(saved, **given | {"per_dataset": saved.per_dataset | given.get("per_dataset", {})})


def _load_options(config: Any, given: dict[str, Any]) -> ReadingOptions:
    """Load all the options of the run that is resumed or repeated, or else those that shaped the loaded policy."""
    folder = _find_config_folder(config)
    if config.checkpoint_path or (folder and (folder / FILE_NAME).is_file()):
        return ReadingOptions.load_from(folder)
    policy = config.trainable_config
    if (path := _find_pretrained_file(policy, FILE_NAME)) is None:
        return ReadingOptions(image_size=_find_saved_resize(policy))
    saved = ReadingOptions.load_from(path.parent)
    # The saved names are those of the earlier dataset, and --columns makes its own choice of cameras.
    if config.rename_map or "columns" in given:
        return ReadingOptions(image_size=saved.image_size)
    return ReadingOptions(cameras=saved.cameras, columns=saved.columns, image_size=saved.image_size)


def _find_saved_resize(policy: Any) -> list[int] | None:
    """Find the size of an earlier `--image-size`. `lerobot-train` hands on its resize, but not robowin's options."""
    if policy.type == "lawam" or (path := _find_pretrained_file(policy, PREPROCESSOR_NAME)) is None:
        return None
    steps = json.loads(path.read_bytes())["steps"]
    return next((step["config"]["image_hw"] for step in steps if step.get("registry_name") == RESIZE_STEP), None)


def _find_pretrained_file(policy: Any, name: str) -> Path | None:
    """Find a file of the policy that is loaded, if it has one. That of a policy on the Hub is downloaded."""
    from huggingface_hub import errors, hf_hub_download

    if not policy.pretrained_path:
        return None
    path = Path(policy.pretrained_path)
    if path.exists() or not is_hub_id(path.as_posix()):
        return path / name if (path / name).is_file() else None
    try:
        return Path(hf_hub_download(path.as_posix(), name, revision=policy.pretrained_revision))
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

"""The flags that `robowin train` adds to LeRobot's, and the file that keeps them in a checkpoint."""

import argparse
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from typing_extensions import Self

from robowin.media.caching.options import CacheOption, parse_size

FILE_NAME, VERSION = "robowin.json", 1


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

"""Options that several commands share, and their values from text. It imports nothing slow."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Context, Option

if TYPE_CHECKING:
    from robowin.cli.source import Source

MAX_EPISODES = 10_000_000

DataPath = Annotated[
    str, Argument(metavar="PATH", help="A LeRobot folder, or a file, folder or glob of Parquet or HDF5.")
]
Columns = Annotated[list[str] | None, Option("--columns", metavar="NAMES", help="Only these columns, as a,b,c.")]
Episodes = Annotated[list[str] | None, Option("--episodes", metavar="IDS", help="Only these episodes, as 0,2,5-9.")]
GroupKey = Annotated[str, Option(metavar="NAME", help="The column of episode ids, or none for one episode a file.")]
OrderKey = Annotated[str, Option(metavar="NAME", help="The column of frame numbers, or none for the stored order.")]
ImageColumns = Annotated[list[str] | None, Option(metavar="NAMES", help="Binary columns that hold encoded images.")]
Fps = Annotated[float | None, Option(help="The frame rate. It replaces any that the dataset declares.")]
ImageSize = Annotated[str | None, Option(metavar="HxW", help="Resize every camera, as in 224x224.")]
OnDamage = Annotated[str, Option(metavar="error|skip", help="With skip, leave damaged episodes out.")]
SortBy = Annotated[str | None, Option(metavar="COLUMN", help="Times to order frames by, in place of --order-key.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def source(
    path: str,
    group_key: str,
    order_key: str,
    sort_by: str | None,
    image_columns: list[str] | None = None,
    episodes: list[str] | None = None,
    **options: Any,
) -> "Source":
    from robowin.cli.source import Source

    keys = {"group_key": group_key, "order_key": order_key}
    options |= {name: None if key.lower() == "none" else key for name, key in keys.items()}
    options |= {"sort_by": sort_by, "cameras": listed(image_columns, "--image-columns") or ()}
    whole = Source(path, options)
    chosen = whole
    if items := listed(episodes, "--episodes", "episode"):
        chosen = Source(path, options | {"episodes": [id_ for item in items for id_ in _episode_ids(item, whole)]})
    chosen = chosen.with_found_images()
    if options.get("image_size") and not chosen.cameras:
        raise ValueError(f"{chosen} has no camera for --image-size to resize. Leave it out.")
    return chosen


def listed(given: list[str] | None, flag: str = "--columns", noun: str = "column") -> list[str] | None:
    """The values of an option that may be repeated, or hold several between commas."""
    if not given:
        return None
    # An unset shell variable must not choose everything.
    if not (items := [item.strip() for text in given for item in text.split(",") if item.strip()]):
        raise BadParameter(f"it names no {noun}.", param_hint=flag)
    return items


def refuse_given(context: Context, names: Iterable[str], reason: str) -> None:
    """Refuse any of the options `names` that is on the command line, as it would have no effect."""
    for name in names:
        origin = context.get_parameter_source(name)
        if origin and origin.name == "COMMANDLINE":
            raise ValueError(f"--{name.replace('_', '-')} {reason}.")


def episode_id(text: str, source: "Source") -> int | str:
    """A number, unless the source names its episodes by text."""
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) and not source.text_ids else text


def _episode_ids(item: str, source: "Source") -> Iterable[int | str]:
    ends = re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", item)
    if not ends or item in source.text_ids:
        return [episode_id(item, source)]
    span = range(int(ends[1]), int(ends[2]) + 1)
    if not 0 < len(span) <= MAX_EPISODES:
        raise BadParameter(f"{item} must rise, by less than {MAX_EPISODES:,}.", param_hint="--episodes")
    return map(str, span) if source.text_ids else span


def size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (sides := re.fullmatch(r"([0-9]+)(?:[x, ]([0-9]+))?", text.lower())):
        raise BadParameter(f"{text!r} is not a height and a width, such as 224x224.", param_hint="--image-size")
    return int(sides[1]), int(sides[2] or sides[1])


def renames(given: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in listed(given, "--rename") or ():
        old, _, new = pair.partition("=")
        if not (old and new):
            raise BadParameter(f"{pair!r} is not of the form OLD=NEW.", param_hint="--rename")
        if found.setdefault(old, new) != new:
            raise BadParameter(f"{old!r} is given two new names.", param_hint="--rename")
    return found


def shares(text: str) -> list[float]:
    try:
        return [float(share) for share in text.split(",") if share.strip()]
    except ValueError:
        raise BadParameter(f"{text!r} is not a list of shares, such as 0.01,0.99.", param_hint="--quantiles") from None


def cache(text: str) -> bool | str | Path:
    from robowin.media.frame_cache import parse_size

    if text.lower() in ("off", "false", "none"):
        return False
    return text if text == "auto" or parse_size(text) is not None else Path(text)

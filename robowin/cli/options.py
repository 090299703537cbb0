"""Options that several commands share, and the parsing of their values. It imports nothing slow."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, BadParameter, Context, Option

from robowin.flags import parse_image_size

if TYPE_CHECKING:
    from robowin.cli.source import Source

MAX_EPISODES = 10_000_000

Value = TypeVar("Value")

DataPath = Annotated[
    str, Argument(metavar="PATH", help="A LeRobot, RLDS or Zarr dataset, or files of Parquet or HDF5.")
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
Subset = Annotated[str | None, Option(metavar="NAME", help="The split of an RLDS dataset. By default, train.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Work on this Ray cluster; local starts one here.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def make_source(
    path: str | list[str],
    group_key: str,
    order_key: str,
    sort_by: str | None,
    image_columns: list[str] | None = None,
    episodes: list[str] | None = None,
    image_size: str | None = None,
    rename: Mapping[str, str] | None = None,
    **options: Any,
) -> "Source":
    """Turn the shared options, as they were typed, into a `Source`. The other `options` go to `open_table`.

    Several paths are merged, and `rename` then applies to each.
    """
    from robowin.cli.source import Source
    from robowin.formats.merge import Datasets

    options |= {
        "group_key": None if group_key.lower() == "none" else group_key,
        "order_key": None if order_key.lower() == "none" else order_key,
        "sort_by": sort_by,
        "cameras": parse_list(image_columns, "--image-columns") or (),
        "image_size": parse_value(parse_image_size, image_size, "--image-size"),
    }
    paths = [path] if isinstance(path, str) else path
    location = paths[0] if len(paths) == 1 else Datasets(paths, rename or {})
    source = Source(location, options)
    if ids := parse_episodes(episodes, source, "--episodes"):
        source = Source(location, options | {"episodes": ids})
    source = source.detect_cameras()
    if image_size and not source.cameras:
        raise ValueError(f"{source} has no camera for --image-size to resize. Leave it out.")
    return source


def choose_workers(ray: str | None) -> AbstractContextManager[None]:
    """Open a block whose work runs on the cluster that `--ray` names, or else on all of this machine's cores."""
    if ray is not None:
        from robowin.parallel.cluster import use_ray

        return use_ray(ray)
    from robowin.parallel.parts import use_workers

    return use_workers("cores")


def repeat_given(context: Context, names: Iterable[str]) -> list[str]:
    """Write those of the options `names` that are on the command line again, for another command."""
    words = []
    for name in filter(partial(_is_given, context), names):
        value = context.params[name]
        words += [f"--{name.replace('_', '-')}", ",".join(value) if isinstance(value, list | tuple) else str(value)]
    return words


def _is_given(context: Context, name: str) -> bool:
    origin = context.get_parameter_source(name)
    return origin is not None and origin.name == "COMMANDLINE"


def refuse_given(context: Context, names: Iterable[str], reason: str) -> None:
    """Refuse any of the options `names` that is on the command line, as it would have no effect."""
    for name in names:
        if _is_given(context, name):
            raise ValueError(f"--{name.replace('_', '-')} {reason}.")


def parse_value(parse: Callable[[str], Value], text: str | None, flag: str) -> Value | None:
    """Call `parse` on the text of `flag`, if it was given. A `ValueError` becomes a malformed command."""
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise BadParameter(str(error), param_hint=flag) from None


def parse_list(texts: list[str] | None, flag: str = "--columns", noun: str = "column") -> list[str] | None:
    """Collect the values of an option that may be repeated, or hold several between commas."""
    if not texts:
        return None
    items = [item.strip() for text in texts for item in text.split(",") if item.strip()]
    if not items:  # An unset shell variable must not choose everything.
        raise BadParameter(f"it names no {noun}.", param_hint=flag)
    return items


def parse_renames(texts: list[str] | None) -> dict[str, str]:
    renames: dict[str, str] = {}
    for pair in parse_list(texts, "--rename") or ():
        old, _, new = pair.partition("=")
        if not (old and new):
            raise BadParameter(f"{pair!r} is not of the form OLD=NEW.", param_hint="--rename")
        if renames.setdefault(old, new) != new:
            raise BadParameter(f"{old!r} is given two new names.", param_hint="--rename")
    return renames


def parse_quantiles(text: str) -> list[float]:
    try:
        return [float(share) for share in text.split(",") if share.strip()]
    except ValueError:
        raise BadParameter(f"{text!r} is not a list of shares, such as 0.01,0.99.", param_hint="--quantiles") from None


def parse_episode(text: str, source: "Source") -> int | str:
    """Read an episode's id: a number, unless the source names its episodes by text."""
    is_number = re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text)
    return int(text) if is_number and not source.text_ids else text


def parse_episodes(texts: list[str] | None, source: "Source", flag: str) -> list[int | str]:
    """Read the ids and ranges that were given for `flag`, as in `0,2,5-9`."""
    items = parse_list(texts, flag, "episode") or []
    return [id_ for item in items for id_ in _parse_episode_range(item, source, flag)]


def _parse_episode_range(item: str, source: "Source", flag: str) -> Iterable[int | str]:
    """Read one id, or a range such as `5-9` that includes its end."""
    ends = re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", item)
    if not ends or item in source.text_ids:
        return [parse_episode(item, source)]
    ids = range(int(ends[1]), int(ends[2]) + 1)
    if not 0 < len(ids) <= MAX_EPISODES:
        raise BadParameter(f"{item} must rise, by less than {MAX_EPISODES:,}.", param_hint=flag)
    return map(str, ids) if source.text_ids else ids

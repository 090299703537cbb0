"""The `robowin` command: arguments and printing. Each command imports its tool, so `--help` needs no torch."""

import io
import json
import signal
import sys
import warnings
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from robowin import errors
from robowin.cli.options import (
    AsJson,
    Columns,
    DataPath,
    Episodes,
    Fps,
    GroupKey,
    ImageColumns,
    ImageSize,
    OnDamage,
    OrderKey,
    Ray,
    SortBy,
    Subset,
    choose_workers,
    make_source,
    parse_episode,
    parse_episodes,
    parse_list,
    parse_quantiles,
    parse_renames,
    parse_value,
    refuse_given,
    repeat_given,
)
from robowin.cli.text import escape
from robowin.flags import format_flag, parse_cache, parse_shuffle

GROUP_KEY = "episode_index"
ORDER_KEY = "frame_index"
# The library's arguments that some command offers under another name.
RENAMED_OPTIONS = {"encoding": "codec", "episodes": "episode"}

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command and exit. A mistake, or a damaged dataset, is a short message and status 1."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if argv is None:  # Ending by an exception, as on Ctrl-C, removes whatever is half written.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    arguments = sys.argv[1:] if argv is None else argv
    command = next((argument for argument in arguments if not argument.startswith("-")), "")
    with warnings.catch_warnings():
        # Every worker that opens a column repeats its warnings.
        warn_once = lru_cache(lambda message: _complain("Warning", message, command))
        warnings.showwarning = lambda warning, *_: warn_once(errors.get_message(warning))
        try:
            app(argv, prog_name="robowin")
        except (ValueError, OSError, ImportError) as error:
            _complain("Error", error, command)
            sys.exit(1)


def _complain(label: str, error: BaseException | str, command: str) -> None:
    """Print an error or a warning, with the flags of `command` in place of Python's arguments."""
    message = error if isinstance(error, str) else errors.get_message(error)
    lines = errors.spell(message, partial(_spell_flag, command)).split("\n")
    print(f"{label}: " + "\n  ".join(map(escape, lines)), file=sys.stderr)


def _spell_flag(command: str, option: errors.Option) -> str | None:
    """Write `option` as the flag that `command` has for it. None means that it has none."""
    if command == "train":
        from robowin.lerobot.trainer import spell_flag

        return spell_flag(option)
    parameters = typer.main.get_group(app).commands[command].params
    flags = {parameter.name: parameter for parameter in parameters if parameter.param_type_name == "option"}
    # `open_table`'s cameras are columns, while `write_lerobot`'s are always suggested with a way to store them.
    name = "image_columns" if option.name == "cameras" and not isinstance(option.value, str) else option.name
    flag = flags.get(name) or flags.get(RENAMED_OPTIONS.get(name, name))
    if flag is None:
        return None
    if isinstance(option.value, bool) and flag.secondary_opts:
        return flag.opts[0] if option.value else flag.secondary_opts[0]
    return format_flag(flag.opts[0], option)


def _format_json(report: Any) -> str:
    return json.dumps(report.to_dict(), indent=2)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from robowin.io.system import find_version

        print(f"robowin {find_version()}")
        raise typer.Exit


@app.callback()
def robowin(
    version: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print it.")] = False,
) -> None:
    """Recorded robot episodes to PyTorch training batches."""


@app.command()
def demo(
    context: typer.Context,
    path: Annotated[str | None, Argument(help="Your dataset. Without one, a simulated one is made.")] = None,
    output: Annotated[Path, Option("--output", "-o", help="The folder to write to.")] = Path("robowin-demo"),
    group_key: GroupKey = GROUP_KEY,
    order_key: OrderKey = ORDER_KEY,
    sort_by: SortBy = None,
    subset: Subset = None,
) -> None:
    """Load windows, fit a tiny policy and save a picture."""
    from robowin.cli.demo import demo

    if path is None:
        refuse_given(context, ["group_key", "order_key", "sort_by", "subset"], "applies only to a dataset of your own")
    source = None if path is None else make_source(path, group_key, order_key, sort_by, subset=subset)
    for line in demo(source, output):
        print(line, flush=True)


@app.command()
def info(
    path: DataPath,
    as_json: AsJson = False,
    image_size: ImageSize = None,
    fps: Fps = None,
    group_key: GroupKey = GROUP_KEY,
    order_key: OrderKey = ORDER_KEY,
    sort_by: SortBy = None,
    subset: Subset = None,
    image_columns: ImageColumns = None,
) -> None:
    """Format, episodes, columns, codecs, tasks and cache size."""
    from robowin.cli.info import summarize

    source = make_source(
        path, group_key, order_key, sort_by, image_columns, image_size=image_size, fps=fps, subset=subset
    )
    summary = summarize(source)
    print(_format_json(summary) if as_json else summary.to_text(partial(_spell_flag, "info")))


@app.command()
def check(
    context: typer.Context,
    path: DataPath,
    deep: Annotated[bool, Option("--deep", help="Decode every frame, and not only a sample.")] = False,
    as_json: AsJson = False,
    episodes: Episodes = None,
    fps: Fps = None,
    group_key: GroupKey = GROUP_KEY,
    order_key: OrderKey = ORDER_KEY,
    sort_by: SortBy = None,
    subset: Subset = None,
    image_columns: ImageColumns = None,
    ray: Ray = None,
) -> None:
    """List everything that is wrong. Exits with 1 for damage, or for what cannot be read."""
    from robowin.cli.check.command import check

    if not deep:
        refuse_given(context, ["ray"], "applies only to --deep")
    source = make_source(path, group_key, order_key, sort_by, image_columns, episodes, fps=fps, subset=subset)
    with choose_workers(ray):
        report = check(source, deep)
    print(_format_json(report) if as_json else report.to_text(partial(_spell_flag, "check")))
    raise typer.Exit(0 if report.is_ok else 1)


@app.command("episodes")
def list_episodes(
    context: typer.Context,
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Several are numbered as `convert` merges them.")],
    as_json: AsJson = False,
    sheet: Annotated[Path | None, Option(metavar="FILE", help="Draw each episode's first and last frames.")] = None,
    episodes: Episodes = None,
    fps: Fps = None,
    on_damage: OnDamage = "error",
    group_key: GroupKey = GROUP_KEY,
    order_key: OrderKey = ORDER_KEY,
    sort_by: SortBy = None,
    subset: Subset = None,
    image_columns: ImageColumns = None,
) -> None:
    """Length, idle time and jumps of each episode, with flags."""
    from robowin.cli.episodes import draw_sheet, list_episodes

    options: dict[str, Any] = {"fps": fps, "on_damage": on_damage, "subset": subset}
    source = make_source(paths, group_key, order_key, sort_by, image_columns, episodes, **options)
    report = list_episodes(source)
    if sheet:
        draw_sheet(source, report, sheet)
    shared = repeat_given(context, [*options, "episodes", "group_key", "order_key", "sort_by", "image_columns"])
    print(_format_json(report) if as_json else report.to_text(paths, shared))


@app.command()
def show(
    context: typer.Context,
    path: DataPath,
    episode: Annotated[str | None, Option(metavar="ID", help="By default the first.")] = None,
    frame: Annotated[int | None, Option(help="Draw the training window at this frame; -1 is the last.")] = None,
    history: Annotated[int, Option(help="Observations in the window.")] = 4,
    horizon: Annotated[int, Option(help="Actions in the window.")] = 16,
    output: Annotated[Path, Option("--output", "-o", help="A PNG, SVG or PDF file.")] = Path("robowin-show.png"),
    columns: Columns = None,
    group_key: GroupKey = GROUP_KEY,
    order_key: OrderKey = ORDER_KEY,
    sort_by: SortBy = None,
    subset: Subset = None,
    image_columns: ImageColumns = None,
) -> None:
    """Draw an episode, or one training window."""
    from robowin.cli.show import show

    if frame is None:
        refuse_given(context, ["history", "horizon"], "shapes the window at --frame. Give that too")
    source = make_source(path, group_key, order_key, sort_by, image_columns, subset=subset)
    chosen = None if episode is None else parse_episode(episode, source)
    show(source, output, episode=chosen, frame=frame, history=history, horizon=horizon, columns=parse_list(columns))
    print(f"Saved {escape(output)}.")


@app.command()
def stats(
    context: typer.Context,
    path: DataPath,
    columns: Annotated[list[str] | None, Option(metavar="NAMES", help="By default, the numeric ones.")] = None,
    episodes: Episodes = None,
    validation_share: Annotated[float | None, Option(help="Leave out what table.split holds out.")] = None,
    seed: Annotated[int, Option(min=0, help="Of the split, and of the sample of a camera's frames.")] = 0,
    quantiles: Annotated[str, Option(metavar="SHARES")] = "0.01,0.1,0.5,0.9,0.99",
    output: Annotated[Path | None, Option("--output", "-o", help="Save JSON to this file.")] = None,
    as_json: AsJson = False,
    lerobot: Annotated[bool, Option("--lerobot", help="Give JSON the form of LeRobot's stats.json.")] = False,
    openpi: Annotated[bool, Option("--openpi", help="Measure and save as openpi does for norm_stats.json.")] = False,
    action_horizon: Annotated[int | None, Option(min=1, help="With --openpi: the steps in a chunk of actions.")] = None,
    relative: Annotated[str | None, Option(metavar="MASK", help="With --openpi: DeltaActions' mask, as 6,-1.")] = None,
    state: Annotated[list[str] | None, Option(metavar="NAMES", help="With --openpi: the state's columns.")] = None,
    action: Annotated[list[str] | None, Option(metavar="NAMES", help="With --openpi: the action's columns.")] = None,
    on_damage: OnDamage = "error",
    group_key: GroupKey = GROUP_KEY,
    order_key: OrderKey = ORDER_KEY,
    sort_by: SortBy = None,
    subset: Subset = None,
    image_columns: ImageColumns = None,
    ray: Ray = None,
) -> None:
    """Count, extremes, mean, std and exact quantiles."""
    from robowin.cli.stats import measure, measure_for_openpi

    source = make_source(
        path, group_key, order_key, sort_by, image_columns, episodes, on_damage=on_damage, subset=subset
    )
    names = parse_list(columns)
    if validation_share is None and not (names and set(names) & set(source.cameras)):
        refuse_given(context, ["seed"], "applies only to --validation-share, or to a camera in --columns")
    if openpi:
        refuse_given(context, ["columns", "quantiles", "lerobot", "ray"], "does not go with --openpi")
        states = parse_list(state, "--state")
        actions = parse_list(action, "--action")
        report = measure_for_openpi(source, states, actions, action_horizon, relative, validation_share, seed)
    else:
        refuse_given(context, ["action_horizon", "relative", "state", "action"], "applies only to --openpi")
        shares = parse_quantiles(quantiles)
        with choose_workers(ray):
            report = measure(source, names, shares, validation_share, seed, lerobot)
    if output:
        report.save(output)
    print(_format_json(report) if as_json or ((lerobot or openpi) and not output) else report)


@app.command()
def convert(
    paths: Annotated[list[str], Argument(metavar="SOURCE...", help="Anything that `info` takes. Several are merged.")],
    target: Annotated[str, Argument(help="A new folder, on a disk or on S3.")],
    fps: Fps = None,
    episodes: Episodes = None,
    drop_episodes: Annotated[list[str] | None, Option(metavar="IDS", help="Leave these episodes out.")] = None,
    trim_idle: Annotated[bool, Option("--trim-idle", help="Cut off each episode's idle start and end.")] = False,
    columns: Columns = None,
    without: Annotated[list[str] | None, Option(metavar="NAMES", help="Leave these columns out.")] = None,
    rename: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Rename columns.")] = None,
    cameras: Annotated[str, Option(metavar="auto|video|image", help="How to store the cameras.")] = "auto",
    codec: Annotated[str | None, Option(metavar="av1|h264|hevc", help="Encode, and do not copy.")] = None,
    keyframe_every: Annotated[int | None, Option(help="Encode with this many frames to a keyframe.")] = None,
    crf: Annotated[int | None, Option(help="Encode at this quality. Lower is better.")] = None,
    image_size: ImageSize = None,
    task: Annotated[str, Option(help="The task of every frame. It replaces the source's.")] = "",
    replace_task: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Replace one task's text.")] = None,
    robot_type: Annotated[str | None, Option(help="The robot to name in meta/info.json.")] = None,
    on_damage: OnDamage = "error",
    group_key: GroupKey = GROUP_KEY,
    order_key: OrderKey = ORDER_KEY,
    sort_by: SortBy = None,
    subset: Subset = None,
    image_columns: ImageColumns = None,
    swap_red_blue: Annotated[bool | None, Option(help="Override an HDF5 layout's colour order.")] = None,
    ray: Ray = None,
) -> None:
    """Merge, clean and write datasets as LeRobot v3.0."""
    from robowin.cli.convert import convert, make_encoding

    if cameras not in ("auto", "video", "image"):
        raise ValueError(f"--cameras must be auto, video or image, not {cameras!r}.")
    options: dict[str, Any] = {"fps": fps, "on_damage": on_damage, "swap_red_blue": swap_red_blue, "subset": subset}
    renames = parse_renames(rename)
    source = make_source(paths, group_key, order_key, sort_by, image_columns, episodes, image_size, renames, **options)
    with choose_workers(ray):
        summary = convert(
            source,
            target,
            columns=parse_list(columns),
            without=parse_list(without, "--without"),
            encoding=make_encoding(codec=codec, keyframe_every=keyframe_every, crf=crf),
            drop_episodes=parse_episodes(drop_episodes, source, "--drop-episodes"),
            replace_task=replace_task,
            trim_idle=trim_idle,
            rename={} if source.is_merged else renames,
            cameras=cameras,
            task=task,
            robot_type=robot_type,
        )
    print(summary)


@app.command()
def cache(
    path: DataPath,
    to: Annotated[Path, Option(metavar="FOLDER", help="Later, pass this as cache=Path(FOLDER).")],
    image_size: ImageSize = None,
    columns: Columns = None,
    episodes: Episodes = None,
    on_damage: OnDamage = "error",
    group_key: GroupKey = GROUP_KEY,
    order_key: OrderKey = ORDER_KEY,
    sort_by: SortBy = None,
    subset: Subset = None,
    image_columns: ImageColumns = None,
    ray: Ray = None,
) -> None:
    """Decode every frame once, into a cache on disk."""
    from robowin.cli.cache import CacheFill

    source = make_source(
        path, group_key, order_key, sort_by, image_columns, episodes, image_size, on_damage=on_damage, subset=subset
    )
    fill = CacheFill.plan(source, to, parse_list(columns))
    print(fill, flush=True)
    with choose_workers(ray):
        print(f"Wrote {fill.run():,} frames.")


@app.command()
def bench(
    path: DataPath,
    columns: Columns = None,
    batch_size: int = 32,
    frames: Annotated[int, Option(help="Consecutive frames of each camera in a sample.")] = 1,
    actions: Annotated[int, Option(help="Actions in a sample.")] = 100,
    image_size: ImageSize = None,
    cache: Annotated[str, Option(metavar="auto|off|SIZE|FOLDER", help="The cache of decoded frames.")] = "auto",
    shuffle: Annotated[str, Option(metavar="true|pool", help="The order of robowin's samples.")] = "true",
    epochs: Annotated[int, Option(help="Passes over the data, the first included.")] = 2,
    seconds: Annotated[float, Option(help="The longest that a pass may take.")] = 8.0,
    group_key: GroupKey = GROUP_KEY,
    order_key: OrderKey = ORDER_KEY,
    sort_by: SortBy = None,
    subset: Subset = None,
    image_columns: ImageColumns = None,
) -> None:
    """Time the loading, beside LeRobot's if it is installed and reads the dataset."""
    from robowin.cli.bench import bench

    report = bench(
        make_source(path, group_key, order_key, sort_by, image_columns, image_size=image_size, subset=subset),
        columns=parse_list(columns),
        batch_size=batch_size,
        frames=frames,
        actions=actions,
        cache=parse_value(parse_cache, cache, "--cache"),
        shuffle=parse_value(parse_shuffle, shuffle, "--shuffle") or True,
        epochs=epochs,
        seconds=seconds,
    )
    print(report)


@app.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def train(context: typer.Context) -> None:
    """Run lerobot-train, with its own arguments, on robowin."""
    from robowin.lerobot.trainer import main

    main(context.args)

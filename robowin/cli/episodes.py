"""`robowin episodes`: a row for each episode, with flags for those that stand out from their task's others."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.cli.source import Source, list_columns
from robowin.cli.text import escape, format_count, format_table, shorten
from robowin.datasets.motion import Jump, Motion
from robowin.io.locations import check_target
from robowin.io.remote import redact
from robowin.tables.merged import format_task
from robowin.tables.table import Table
from robowin.types import Ints, Mask
from robowin.windows import find_runs

# It takes this many episodes of a task to tell which is the odd one.
MIN_PEERS = 3
LENGTH_RATIO = 2
# In standard deviations, estimated from the median absolute deviation.
OUTLIER_SPREADS = 3.5
MAD_TO_STD = 1.4826
# A long idle start exceeds the usual one by this share of the usual length, or by these seconds.
IDLE_SHARE = 0.2
IDLE_S = 3.0
TASK_WIDTH = 36

# Sizes are in pixels.
THUMBNAIL_HEIGHT = 120
MAX_THUMBNAIL_WIDTH = 240
SHEET_WIDTH = 1700
LINE_HEIGHT = 17
GAP = 8
MAX_SHEET_EPISODES = 1000
FLAG_COLOUR = "#c2410c"


@dataclass(frozen=True)
class EpisodeRow:
    """Idle times are in frames. They are None without a state or action, and both the length if nothing moves."""

    episode: int | str
    frames: int
    task: str
    first_frame: int
    idle_start: int | None
    idle_end: int | None
    jump: Jump | None
    flags: list[str]

    def to_dict(self, fps: float | None) -> dict[str, Any]:
        jump = self.jump and {
            "column": self.jump.dimension.column,
            "dimension": self.jump.dimension.name,
            "frame": self.first_frame + self.jump.position,
            "size": self.jump.size,
            "share_of_travel": self.jump.share,
        }
        return {
            "episode": self.episode,
            "frames": self.frames,
            "seconds": fps and self.frames / fps,
            "task": self.task,
            "idle_start_frames": self.idle_start,
            "idle_end_frames": self.idle_end,
            "largest_jump": jump,
            "flags": self.flags,
        }

    def list_cells(self, fps: float | None) -> list[object]:
        idle = [
            "" if count is None else f"{count / fps:.1f} s" if fps else count
            for count in (self.idle_start, self.idle_end)
        ]
        jump = ""
        if self.jump:
            column, name = self.jump.dimension
            place = f"{shorten(column, 40)}[{shorten(name, 24)}] at {self.first_frame + self.jump.position}"
            jump = f"{self.jump.share:4.0%} {place}"
        return [self.episode, self.frames, shorten(self.task, TASK_WIDTH), *idle, jump, ", ".join(self.flags)]


@dataclass(frozen=True)
class EpisodeReport:
    rows: Sequence[EpisodeRow]
    fps: float | None

    def to_dict(self) -> list[dict[str, Any]]:
        return [row.to_dict(self.fps) for row in self.rows]

    def to_text(self, paths: Sequence[str], options: Sequence[str]) -> str:
        """Lay out the rows. `paths` and `options` are what `convert` needs to open the same episodes."""
        header = ["episode", "frames", "task", "idle start", "idle end", "largest jump", "flags"]
        table = format_table([header, *(row.list_cells(self.fps) for row in self.rows)])
        flagged = [row.episode for row in self.rows if row.flags]
        summary = f"{table}\n\nFlagged {len(flagged)} of {format_count(len(self.rows), 'episode')}."
        if not 0 < len(flagged) < len(self.rows):
            return summary
        rate = [] if self.fps else ["--fps", "FPS"]
        places = [*map(redact, paths), "curated"]
        command = shlex.join(["robowin", "convert", *places, *options, *rate, "--drop-episodes", _format_ids(flagged)])
        return f"{summary} To write the others to a new folder:\n{escape(command)}"


def list_episodes(source: Source) -> EpisodeReport:
    """Measure and flag every episode. No camera is read."""
    table = source.open(columns=[*list_columns(source.kinds, "numeric"), *source.kinds.keys() & {"task"}])
    episodes = table.episodes
    tasks = _read_tasks(table)
    groups = np.unique(np.array(tasks, object), return_inverse=True)[1]
    motion = Motion(table)
    idle = motion.count_idle_frames()
    jumps = motion.find_jumps(groups)
    flags = _flag_outliers(episodes.lengths, idle[:, 0], groups, table.fps)
    flags["jump"] = np.array([bool(jump and jump.stands_out) for jump in jumps])
    flags["not_finite"] = motion.find_not_finite()
    rows = [
        EpisodeRow(
            episodes.ids.item(at),
            episodes.lengths.item(at),
            tasks[at],
            episodes.first_steps.item(at),
            idle.item(at, 0) if motion.columns else None,
            idle.item(at, 1) if motion.columns else None,
            jumps[at],
            [name for name, is_flagged in flags.items() if is_flagged[at]],
        )
        for at in range(len(episodes))
    ]
    return EpisodeReport(rows, table.fps)


def draw_sheet(source: Source, report: EpisodeReport, path: Path) -> None:
    """Draw each episode's first and last frames, with a row for each camera, under its id and flags."""
    from PIL import Image, ImageDraw, ImageFont

    check_target(path)
    if len(report.rows) > MAX_SHEET_EPISODES:
        raise ValueError(f"A sheet holds up to {MAX_SHEET_EPISODES:,} episodes. Choose some with --episodes.")
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".pdf"):
        raise ValueError(f"--sheet takes a PNG, JPEG or PDF file, not {path}.")
    ids = [row.episode for row in report.rows]
    if not (names := list(source.find_readable_cameras(ids))):
        raise ValueError(f"{source} has no readable camera for --sheet to draw. Leave it out.")
    table = source.open(columns=names, episodes=ids)
    cameras: list[Any] = list(table.open(names).values())
    aspect = max(camera.layout.shape[2] / camera.layout.shape[1] for camera in cameras)
    width = min(max(round(THUMBNAIL_HEIGHT * aspect), THUMBNAIL_HEIGHT), MAX_THUMBNAIL_WIDTH)
    tile_width = 2 * width + 2 * GAP
    tile_height = 2 * LINE_HEIGHT + len(cameras) * (THUMBNAIL_HEIGHT + 2) + GAP
    across = min(SHEET_WIDTH // tile_width, len(ids))
    sheet = Image.new("RGB", (across * tile_width + GAP, -(-len(ids) // across) * tile_height + GAP), "white")
    pen = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(LINE_HEIGHT - 4)
    ends = np.stack([table.episodes.starts, table.episodes.starts + table.episodes.lengths - 1], axis=1)
    for at, row in enumerate(report.rows):
        left = GAP + at % across * tile_width
        top = GAP + at // across * tile_height
        label = f"{shorten(row.episode, 24)}: {format_count(row.frames, 'frame')}"
        pen.text((left, top), label, "black", font)
        pen.text((left, top + LINE_HEIGHT - 2), ", ".join(row.flags), FLAG_COLOUR, font)
        for level, camera in enumerate(cameras):
            for side, frame in enumerate(camera.take(ends[at])):
                picture = Image.fromarray(_to_eight_bits(frame))
                scale = min(width / picture.width, THUMBNAIL_HEIGHT / picture.height)
                size = (max(round(picture.width * scale), 1), max(round(picture.height * scale), 1))
                corner = (left + side * (width + 2), top + 2 * LINE_HEIGHT + level * (THUMBNAIL_HEIGHT + 2))
                sheet.paste(picture.resize(size, reducing_gap=2), corner)
        if row.flags:
            outline = (left - 4, top - 3, left + 2 * width + 5, top + tile_height - GAP + 1)
            pen.rectangle(outline, outline=FLAG_COLOUR, width=2)
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path)


def _read_tasks(table: Table) -> list[str]:
    """Read the task of each episode's first frame, or else its number."""
    for name in ("task", "task_index"):
        if name in table.kinds:
            return list(map(format_task, table.open([name])[name].cells(table.episodes.starts)))
    return [""] * len(table.episodes)


def _flag_outliers(lengths: Ints, idle_starts: Ints, groups: Ints, fps: float | None) -> dict[str, Mask]:
    """Compare each episode's length and idle start with those of its group."""
    is_still = idle_starts == lengths
    flags = {name: np.zeros(len(lengths), bool) for name in ("short", "long", "idle_start")}
    order = groups.argsort(kind="stable")
    for members in np.split(order, find_runs(groups[order])[0][1:]):
        if len(members) < MIN_PEERS:
            continue
        usual_length = np.median(lengths[members])
        ratios = np.log(lengths[members] / usual_length)
        is_odd = np.abs(ratios) > max(np.log(LENGTH_RATIO), _measure_usual_spread(ratios))
        flags["short"][members] = is_odd & (ratios < 0)
        flags["long"][members] = is_odd & (ratios > 0)
        if len(moving := members[~is_still[members]]) >= MIN_PEERS:
            excess = idle_starts[moving] - np.median(idle_starts[moving])
            least = min(IDLE_SHARE * usual_length, IDLE_S * fps if fps else np.inf)
            flags["idle_start"][moving] = excess > max(least, _measure_usual_spread(excess))
    # Where most episodes show no motion, it is the columns that do not show it.
    flags["still"] = is_still & (is_still.mean() < 0.5)
    return flags


def _measure_usual_spread(deviations: NDArray[Any]) -> float:
    """Measure how far from their median the values of sound episodes go."""
    return OUTLIER_SPREADS * MAD_TO_STD * float(np.median(np.abs(deviations)))


def _format_ids(ids: Sequence[int | str]) -> str:
    """Write ids as `--drop-episodes` takes them, with a range for three or more numbers in a row."""
    if isinstance(ids[0], str) or min(map(int, ids)) < 0:
        return ",".join(map(str, ids))
    heads, counts = find_runs(np.array(ids) - np.arange(len(ids)))
    runs = (ids[head : head + count] for head, count in zip(heads.tolist(), counts.tolist(), strict=True))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs)


def _to_eight_bits(frame: NDArray[Any]) -> NDArray[np.uint8]:
    """Convert `[C, H, W]` to colour `[H, W, 3]`, or else to its first channel in grey, stretched if it is deeper."""
    if frame.dtype == np.uint8:
        return frame[:3].transpose(1, 2, 0) if len(frame) >= 3 else frame[0]
    plane = np.nan_to_num(frame[0].astype(np.float32), posinf=0, neginf=0).clip(min=0)
    return (plane * (255 / (plane.max() or 1))).astype(np.uint8)

"""Going through a dataset part by part, and collecting its problems."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import get_args

from robowin.cli.check.frames import JointMotion, check_every_frame, check_sampled_frames
from robowin.cli.check.metadata import check_camera_metadata, check_row_metadata
from robowin.cli.check.report import Report, make_warning
from robowin.cli.check.values import check_values
from robowin.cli.source import Source
from robowin.errors import DatasetError, Message, Problem, Severity, get_message
from robowin.formats.lerobot.metadata import Metadata
from robowin.parallel.parts import get_camera
from robowin.tables.table import Table

WARNING_REMEDY = "robowin reads the rest as it is. Correct the source if this is not what you meant."


def check(source: Source, deep: bool = False) -> Report:
    """Check the structure, the numbers and a sample of frames; with `deep`, decode every frame."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        problems = list(_catch_errors(source, _check_parts(source, deep)))
    for warning in caught:
        if type(warning.message) is UserWarning:
            cause = _drop_full_stop(get_message(warning.message))
            problems.append(make_warning("structure", str(source), cause, WARNING_REMEDY))
    # Each part meets the damage that they share, and may give another remedy for it.
    distinct: dict[Problem, Problem] = {}
    for problem in problems:
        distinct.setdefault(replace(problem, remedy="", column=None), problem)
    ordered = sorted(distinct.values(), key=lambda problem: get_args(Severity).index(problem.severity))
    return Report(str(source), deep, ordered)


def _check_parts(source: Source, deep: bool) -> Iterator[Problem]:
    """Open the rows and each camera alone, so that an episode with a broken camera still has the rest checked."""
    cameras = source.cameras
    motion = None
    try:
        table = source.open_undamaged(source.non_cameras)
    except DatasetError as error:
        yield from _list_problems(error, source)
    else:
        yield from _catch_errors(source, _check_rows(source, table, deep))
        with suppress(DatasetError):  # The check of the rows has told of it.
            motion = JointMotion(table) if deep and cameras else None
    for name in cameras:
        yield from _catch_errors(source, _check_camera(source, name, deep, motion))


def _check_rows(source: Source, table: Table, deep: bool) -> Iterator[Problem]:
    yield from table.damage
    for unread in table.storage.unread:
        cause = f"not read: {unread}"
        yield Problem(str(source), (), cause, "The rest reads without it.", kind="not_read", severity="note")
    if source.options.get("fps") and "timestamp" not in table.kinds and not (deep and source.cameras):
        raise ValueError("--fps would change nothing: there is no timestamp column to compare it with. Leave it out.")
    measured = yield from check_values(table, str(source))
    if metadata := _get_metadata_if_whole(source, table):
        yield from check_row_metadata(table, metadata, measured)


def _check_camera(source: Source, name: str, deep: bool, motion: JointMotion | None) -> Iterator[Problem]:
    table = source.open_undamaged([name])
    yield from table.damage
    camera = get_camera(table, name)
    yield from camera.source.warnings()
    problems = list(check_every_frame(table, name, motion) if deep else check_sampled_frames(table, name))
    yield from problems
    metadata = _get_metadata_if_whole(source, table)
    if metadata and not any(problem.severity == "damage" for problem in problems):
        yield from _catch_errors(source, check_camera_metadata(table, name, metadata), "corrupt_frame")


def _get_metadata_if_whole(source: Source, table: Table) -> Metadata | None:
    """The LeRobot metadata, if `table` has all the episodes that it describes."""
    is_whole = not table.damage and source.options.get("episodes") is None
    return source.metadata if is_whole else None


def _catch_errors(source: Source, problems: Iterator[Problem], kind: str = "structure") -> Iterator[Problem]:
    """Yield `problems`, and then what stopped them, if anything did. Damage that does is of this `kind`."""
    try:
        yield from problems
    except DatasetError as error:
        yield from _list_problems(error, source, kind)


def _list_problems(error: DatasetError, source: Source, kind: str = "structure") -> list[Problem]:
    if not error.damage:
        return [Problem(str(source), (), error.message, "", kind="not_read", severity="error")]
    # Damaged episodes were being skipped already, so that is no remedy for this.
    return [replace(problem.unskippable(), kind=kind) for problem in error.damage]


def _drop_full_stop(text: str) -> str:
    if type(text) is not Message:
        return text if isinstance(text, Message) else text.rstrip(".")
    *parts, last = text.parts
    return Message(*parts, _drop_full_stop(last) if isinstance(last, str) else last)

"""Going through a dataset part by part, and collecting the findings."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import get_args

from robowin.cli.check.frames import Motion, check_every_frame, check_sampled_frames
from robowin.cli.check.report import Finding, Report, Severity
from robowin.cli.check.values import check_camera_metadata, check_values
from robowin.cli.source import Source, unread_parts
from robowin.errors import DatasetError
from robowin.formats.lerobot.metadata import Metadata
from robowin.tables.table import Table


def check(source: Source, deep: bool = False) -> Report:
    """Check the structure, the numbers and a sample of frames; with `deep`, decode every frame."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        findings = list(_surviving(source, _findings(source, deep)))
    remedy = "robowin reads the rest as it is. Correct the source if this is not what you meant."
    causes = (str(warning.message).rstrip(".") for warning in caught if warning.category is UserWarning)
    findings += [Finding("warning", "structure", str(source), (), cause, remedy) for cause in causes]
    # Each part meets the damage that they share, and may give another remedy for it.
    distinct: dict[Finding, Finding] = {}
    for finding in findings:
        distinct.setdefault(replace(finding, remedy=""), finding)
    ordered = sorted(distinct.values(), key=lambda finding: get_args(Severity).index(finding.severity))
    return Report(str(source), deep, ordered)


def _findings(source: Source, deep: bool) -> Iterator[Finding]:
    # Each part is opened alone, so that an episode with a broken camera still has the rest checked.
    cameras = source.cameras
    motion = None
    try:
        rows = source.sound([name for name in source.kinds if name not in cameras])
    except DatasetError as error:
        yield from _stopped_by(error, source)
    else:
        yield from _surviving(source, _in_rows(source, rows, deep))
        with suppress(DatasetError):  # The check of the rows has told of it.
            motion = Motion(rows) if deep and cameras else None
    for name in cameras:
        yield from _surviving(source, _in_camera(source, name, deep, motion))


def _in_rows(source: Source, table: Table, deep: bool) -> Iterator[Finding]:
    yield from map(Finding.of, table.damage)
    for unread in unread_parts(table):
        yield Finding("note", "not_read", str(source), (), f"not read: {unread}", "The rest reads without it.")
    if source.options.get("fps") and "timestamp" not in table.kinds and not (deep and source.cameras):
        raise ValueError("--fps would change nothing: there is no timestamp column to compare it with. Leave it out.")
    yield from check_values(table, str(source), _description_if_whole(source, table))


def _in_camera(source: Source, name: str, deep: bool, motion: Motion | None) -> Iterator[Finding]:
    table = source.sound([name])
    yield from map(Finding.of, table.damage)
    found = list(check_every_frame(table, name, motion) if deep else check_sampled_frames(table, name))
    yield from found
    description = _description_if_whole(source, table)
    if description and not any(finding.severity == "damage" for finding in found):
        yield from _surviving(source, check_camera_metadata(table, name, description), "corrupt_frame")


def _description_if_whole(source: Source, table: Table) -> Metadata | None:
    return source.description if not table.damage and source.options.get("episodes") is None else None


def _surviving(source: Source, findings: Iterator[Finding], kind: str = "structure") -> Iterator[Finding]:
    """`findings`, and then what stopped them, if anything did. Damage that does is of this `kind`."""
    try:
        yield from findings
    except DatasetError as error:
        yield from _stopped_by(error, source, kind)


def _stopped_by(error: DatasetError, source: Source, kind: str = "structure") -> list[Finding]:
    if not error.damage:
        return [Finding("error", "not_read", str(source), (), str(error), "")]
    # Damaged episodes were being skipped already, so that is no remedy for this.
    return [Finding.of(damage.unskippable(), kind) for damage in error.damage]

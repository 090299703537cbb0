"""Going through a dataset part by part, and collecting the findings."""

import warnings
from collections.abc import Iterator

from robowin.errors import DatasetError
from robowin.tools.check.findings import Finding, Report
from robowin.tools.check.frames import check_frames
from robowin.tools.check.values import check_values
from robowin.tools.source import Source, damage_in


def check(source: Source, deep: bool = False) -> Report:
    """Check the structure and the numbers; with `deep`, also decode every frame."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        findings = list(_surviving(source, _findings(source, deep)))
    remedy = "robowin reads it all the same. `robowin convert` writes a tidy copy."
    causes = (str(warning.message).rstrip(".") for warning in caught if warning.category is UserWarning)
    findings += [Finding("warning", "structure", str(source), (), cause, remedy) for cause in causes]
    return Report(str(source), deep, sorted(dict.fromkeys(findings), key=lambda finding: finding.severity))


def _findings(source: Source, deep: bool) -> Iterator[Finding]:
    # Each part is opened alone, so that an episode with a broken camera still has the rest checked.
    yield from _surviving(source, _in_rows(source))
    for name in source.cameras:
        yield from _surviving(source, _in_camera(source, name, deep))


def _in_rows(source: Source) -> Iterator[Finding]:
    table = source.sound([name for name in source.kinds if name not in source.cameras])
    yield from map(Finding.of, table.damage)
    is_whole = not table.damage and source.options.get("episodes") is None
    yield from check_values(table, str(source), source.description if is_whole else None)


def _in_camera(source: Source, name: str, deep: bool) -> Iterator[Finding]:
    table = source.sound([name])
    yield from map(Finding.of, table.damage)
    if deep:
        yield from check_frames(table, name)


def _surviving(source: Source, findings: Iterator[Finding]) -> Iterator[Finding]:
    """`findings`, and then the damage that stopped them, if any did."""
    try:
        yield from findings
    except DatasetError as error:
        yield from map(Finding.of, damage_in(error, source))

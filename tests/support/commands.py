"""The command line, run in this process."""

import contextlib
import io
import json
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest

from robowin.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run(*arguments):
    """Run a command. Its warnings are printed, as they are for a user."""
    out = io.StringIO()
    err = io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        warnings.catch_warnings(),
        pytest.raises(SystemExit) as ending,
    ):
        warnings.simplefilter("always", UserWarning)
        main(list(map(str, arguments)))
    return Outcome(ending.value.code, out.getvalue(), err.getvalue())


def contents(folder):
    """Every file below `folder`, with its bytes."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def relative_contents(folder):
    return {path.relative_to(folder).as_posix(): data for path, data in contents(Path(folder)).items()}

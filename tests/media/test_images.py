from types import SimpleNamespace

import pytest

from robowin import DatasetError, open_table
from robowin.media.images import ImageSource
from tests.support.frame_tables import frames


def test_an_error_that_is_not_damage_is_never_passed_over():
    camera = open_table(frames(images=True), cameras=["image"]).open(["image"])["image"]

    def read_cells(rows):
        if rows[0] == 1:
            raise DatasetError("1.png is a Git LFS pointer.")
        return camera.source.stored.cells(rows)

    source = ImageSource("image", SimpleNamespace(cells=read_cells), camera.source.origins, camera.source.episodes)
    with pytest.raises(DatasetError, match="Git LFS pointer"):
        source.damage()

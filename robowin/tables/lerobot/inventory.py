"""What a dataset's folder holds for the episodes and columns asked for, found without loading any of it."""

from collections.abc import Sequence

import numpy as np

from robowin.errors import Damage, DatasetError
from robowin.tables.lerobot.description import Description
from robowin.tables.lerobot.footage import Footage
from robowin.tables.lerobot.metafiles import MEND_REMEDY, unusable
from robowin.tables.lerobot.runs import Placement, group_heads
from robowin.tables.lerobot.schema import BOOKKEEPING, DERIVABLE, chosen_kinds, column_kinds, stored_kinds
from robowin.tables.lerobot.survey import Survey
from robowin.windows.episodes import Episodes
from robowin.windows.planner import Ints


class Inventory:
    """The files and columns of the catalog's episodes at the positions `chosen`, and the `damage` seen.

    `stored` names the columns in the data files, and `extras` those that nobody declared or asked for.
    """

    def __init__(self, description: Description, chosen: Ints, columns: Sequence[str] | None) -> None:
        self.description = description
        catalog, features = description.catalog, description.features
        unsized, chosen = chosen[catalog.lengths[chosen] < 0], chosen[catalog.lengths[chosen] > 0]
        self._survey = survey = Survey(description, chosen)

        in_data = stored_kinds(survey.distinct_schemas())
        kinds = column_kinds(features, in_data)
        self.cameras = [name for name in kinds if kinds[name] == "camera"]
        if (
            not len(survey.runs) and columns is not None
        ):  # With no rows to look at, no name is known to be wrong.
            columns = [name for name in columns if name in kinds]
        self.kinds = chosen_kinds(kinds, columns)
        filmed = [name for name in self.kinds if name in features and features[name]["dtype"] == "video"]
        self.videos = {name: Footage.find(description, name, chosen) for name in filmed}
        required = [name for name in self.kinds if name not in self.videos and name not in DERIVABLE]
        self.stored = frozenset(required) | (in_data.keys() & DERIVABLE.keys())
        undeclared = [name for name in required if name not in features and name not in BOOKKEEPING]
        self.extras = [name for name in undeclared if columns is None and kinds[name] != "cells"]

        self.damage = [*survey.damage, *survey.lacking(required)]
        if len(unsized):
            cause = "their length is missing or absurd"
            self.damage.append(Damage(catalog.path, tuple(catalog.ids[unsized].tolist()), cause, MEND_REMEDY))
        by_camera = [(footage, list(footage.damage(chosen))) for footage in self.videos.values()]
        self.lacks_only_whole_cameras = not self.damage and not any(
            found for footage, found in by_camera if footage.files
        )
        self.damage += [finding for _, found in by_camera for finding in found]

    def without(self, damage: Sequence[Damage]) -> tuple[Episodes, Placement]:
        """The episodes that `damage` does not spoil, and where their rows are."""
        spoiled = [episode for finding in damage for episode in finding.episodes]
        runs = self._survey.runs[~np.isin(self._survey.runs["episode"], spoiled)]
        if damage and not len(runs):
            raise DatasetError(*damage)
        if not len(runs):
            raise unusable(self.description.catalog.path, "the episodes have no frames", "Record some first.")
        heads = group_heads(runs["episode"])
        first_steps = runs["step"][heads] if "frame_index" in self.stored else None
        episodes = Episodes.packed(runs["episode"][heads], np.add.reduceat(runs["count"], heads), first_steps)
        return episodes, Placement.of(self._survey.files, runs)

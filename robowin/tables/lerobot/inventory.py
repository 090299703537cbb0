"""What a dataset's folder holds for the episodes and columns asked for, found without loading any of it."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from robowin.errors import Damage, DatasetError
from robowin.tables.lerobot.description import Description
from robowin.tables.lerobot.footage import Footage
from robowin.tables.lerobot.metafiles import MEND_REMEDY, unusable
from robowin.tables.lerobot.runs import placement_of
from robowin.tables.lerobot.schema import (
    BOOKKEEPING,
    DERIVABLE,
    chosen_kinds,
    column_kinds,
    describe_feature,
    find_unread,
    is_known_type,
    refuse_unread,
    stored_kinds,
)
from robowin.tables.lerobot.survey import Survey
from robowin.tables.parquet.placement import Placement
from robowin.windows.episodes import Episodes
from robowin.windows.planner import Ints
from robowin.windows.runs import runs_of


class Inventory:
    """The files and columns of the catalog's episodes at the positions `chosen`, and the damage that shows."""

    def __init__(self, description: Description, chosen: Ints, columns: Sequence[str] | None) -> None:
        self.description, self._chosen, self._columns = description, chosen, columns
        self._lengths = description.catalog.lengths[chosen]
        self._survey = Survey(description, chosen[self._lengths >= 0])
        self._in_data = stored_kinds(self._survey.distinct_schemas(), description.features)
        self.unread = {
            name: describe_feature(name, description.features[name])
            for name in find_unread(description.features, self._in_data)
        }
        refuse_unread("columns", columns or (), self.unread)
        every = column_kinds(description.features, self._in_data)
        known = {name: kind for name, kind in every.items() if name not in self.unread}
        # With no rows to look at, a name that is not declared cannot be called wrong.
        self.kinds = chosen_kinds(known, columns) if self._in_data or not columns else chosen_kinds(known, [])
        self.cameras = [name for name, kind in known.items() if kind == "camera"]
        self.videos = {
            name: Footage.find(description, name, chosen[self._lengths > 0])
            for name, feature in description.features.items()
            if feature["dtype"] == "video" and name in (known if columns is None else columns)
        }

    @cached_property
    def stored(self) -> frozenset[str]:
        """The columns that come from the data files."""
        derived = DERIVABLE.keys() - self._in_data.keys()
        return frozenset(self.kinds.keys() - self.videos.keys() - derived)

    @property
    def extras(self) -> list[str]:
        """The numeric and camera columns that nobody declared or asked for."""
        expected = (*self.description.features, *BOOKKEEPING, *(self._columns or ()))
        return [name for name, kind in self.kinds.items() if name not in expected and kind != "cells"]

    def damage(self, cameras: Iterable[str]) -> list[Damage]:
        """To the rows, and to the videos of `cameras`."""
        catalog = self.description.catalog
        found = [*self._survey.damage, *self._survey.lacking(self.stored)]
        if unsized := catalog.ids[self._chosen[self._lengths < 0]].tolist():
            found.append(Damage(catalog.path, tuple(unsized), "their length is missing or absurd", MEND_REMEDY))
        return found + [each for name in cameras for each in self.videos[name].damage(self._chosen[self._lengths > 0])]

    def without(self, damage: Sequence[Damage]) -> tuple[Episodes, Placement]:
        """The episodes that `damage` does not spoil, and where their rows are."""
        spoiled = [episode for finding in damage for episode in finding.episodes]
        runs = self._survey.runs[~np.isin(self._survey.runs["episode"], spoiled)]
        if damage and not len(runs):
            raise DatasetError(*damage)
        if not len(runs):
            raise unusable(self.description.catalog.path, "the episodes have no frames", "Record some first.")
        heads, _ = runs_of(runs["episode"])
        first_steps = runs["step"][heads] if "frame_index" in self.stored else None
        episodes = Episodes.packed(runs["episode"][heads], np.add.reduceat(runs["count"], heads), first_steps)
        return episodes, placement_of(self._survey.files, runs)


def readable_features(description: Description) -> list[str]:
    """The declared features that `columns` may name. Only an unknown type takes a look into a data file."""
    features = description.features
    if all(map(is_known_type, features.values())):
        return list(features)
    survey = Survey(description, np.flatnonzero(description.catalog.lengths > 0)[:1])
    unread = find_unread(features, stored_kinds(survey.distinct_schemas(), features))
    return [name for name in features if name not in unread]

"""Augmenting uint8 pictures before their cast to float32, which moves a quarter of the bytes.

The result differs from that of augmenting the floats only by rounding to whole levels.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np

from robowin.datasets.reader import Field, as_float_pixels, as_uint8_pixels
from robowin.transforms.augment import Augmentation
from robowin.transforms.base import Compose, Step, flatten_steps
from robowin.transforms.normalize import Normalize
from robowin.transforms.pictures import ToFloat
from robowin.transforms.reshape import Concatenate, DropTime, RelativeActions, Rename
from robowin.types import as_names


def defer_casts(
    fields: Sequence[Field], steps: Sequence[Step], columns: Mapping[str, Any]
) -> tuple[list[Field], list[Step]]:
    """Make `fields` read as uint8 the cameras that `steps` begin by augmenting, and cast those afterwards."""
    flat = flatten_steps(steps)
    # By the key that each has at the step in hand.
    cameras = {
        field.column: field.column
        for field in fields
        if field.gather is as_float_pixels and columns[field.column].layout.dtype == np.uint8
    }
    deferred: set[str] = set()
    cast_keys: list[str] = []
    cast_at = 0
    for done, step in enumerate(flat, 1):
        if _can_precede_cast(step) and step.cameras is not None:
            deferred.update(cameras[key] for key in as_names("cameras", step.cameras) if key in cameras)
            cast_keys = [key for key, column in cameras.items() if column in deferred]
            cast_at = done
        elif type(step) is Rename:
            cameras = {step.names.get(key, key): column for key, column in cameras.items()}
        elif not _ignores_pixels(step, cameras):
            break
    if not deferred:
        return list(fields), list(steps)
    following = flat[cast_at] if cast_at < len(flat) else None
    if type(following) is Normalize:
        cast_keys = [key for key in cast_keys if not following.casts_pictures(key)]
    if cast_keys:
        flat.insert(cast_at, ToFloat(cameras=cast_keys))
    return [replace(field, gather=as_uint8_pixels) if field.column in deferred else field for field in fields], flat


def insert_cast(transform: Step) -> Step | None:
    """Make a `transform` of bare float pictures take uint8. None if it does not begin with an augmentation."""
    steps = flatten_steps([transform])
    count = next((place for place, step in enumerate(steps) if not _can_precede_cast(step)), len(steps))
    return Compose([*steps[:count], ToFloat(), *steps[count:]]) if count else None


def _can_precede_cast(step: Any) -> TypeGuard[Augmentation]:
    # A user's subclass may do anything with the floats that it expects.
    return isinstance(step, Augmentation) and type(step).__module__ == Augmentation.__module__ and step.can_precede_cast


def _ignores_pixels(step: Any, cameras: Collection[str]) -> bool:
    """Whether `step` is known to do the same whatever the dtype of `cameras`."""
    if type(step) is Normalize:
        keys = list(step.modes)
    elif type(step) is Concatenate:
        keys = list(as_names("keys", step.keys))
    elif type(step) is RelativeActions:
        keys = [step.action, step.state]
    else:
        return type(step) is DropTime
    return set(keys).isdisjoint(cameras)

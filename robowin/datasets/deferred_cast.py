"""Augmenting uint8 pictures before their cast to float32, which moves a quarter of the bytes.

The result differs from that of augmenting the floats only by rounding to whole levels.
"""

from typing import Any

from robowin.transforms.augment import Augmentation
from robowin.transforms.base import Compose, Step, flatten_steps
from robowin.transforms.pictures import ToFloat


def insert_cast(transform: Step) -> Step | None:
    """Make a `transform` of bare float pictures take uint8. None if it does not begin with an augmentation."""
    steps = flatten_steps([transform])
    count = next((place for place, step in enumerate(steps) if not _can_precede_cast(step)), len(steps))
    return Compose([*steps[:count], ToFloat(), *steps[count:]]) if count else None


def _can_precede_cast(step: Any) -> bool:
    # A user's subclass may do anything with the floats that it expects.
    return isinstance(step, Augmentation) and type(step).__module__ == Augmentation.__module__ and step.can_precede_cast

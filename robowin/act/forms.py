"""An ACT sample as other code takes it: the same tensors, or views of them, under other names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from robowin.transforms.batching import Sample, Step

POLICY_NAMES = {"qpos": "observation.state", "is_pad": "action_is_pad"}


class OriginalTuple:
    """`(images, qpos, action, is_pad)`, which the original ACT code trains on."""

    def __call__(self, sample: Mapping[str, Any]) -> tuple[Any, ...]:
        return sample["images"], sample["qpos"], sample["action"], sample["is_pad"]

    apply_batch = __call__


@dataclass(frozen=True)
class PolicyFeatures:
    """The names that LeRobot's `ACTPolicy` takes, with each of `images` under one of `image_keys`."""

    image_keys: Sequence[str]

    def __call__(self, sample: Mapping[str, Any]) -> Sample:
        features = {POLICY_NAMES.get(key, key): value for key, value in sample.items() if key != "images"}
        return features | dict(zip(self.image_keys, sample["images"].unbind(-4), strict=True))

    apply_batch = __call__


def form_steps(form: str, cameras: Sequence[str]) -> list[Step]:
    forms: dict[str, list[Step]] = {
        "dict": [],
        "tuple": [OriginalTuple()],
        "lerobot": [PolicyFeatures(_image_keys(cameras))],
    }
    if form not in list(forms):
        raise ValueError(f"form is {form!r}. Choose from {list(forms)}.")
    return forms[form]


def _image_keys(cameras: Sequence[str]) -> list[str]:
    """`observation.images.top` for a camera of that name, or `top`, or `observations/images/top`."""
    short = [name.rpartition("/")[2] for name in cameras]
    names = short if len(set(short)) == len(short) else [name.replace("/", ".") for name in cameras]
    return [name if name.startswith("observation.image") else f"observation.images.{name}" for name in names]

"""What `robowin train` adds to the policy that LeRobot saves: the resize of `--image-size`, and its datasets' names."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from lerobot.policies.lawam.processor_lawam import LaWAMResizeImagesProcessorStep
from lerobot.processor import AddBatchDimensionProcessorStep, DeviceProcessorStep, RenameObservationsProcessorStep

from robowin.io.locations import is_hub_id
from robowin.lerobot.trainer_lists import split_names

# These leave the pixels alone, so the resize follows them, and runs on the policy's device.
LEADING_STEPS = (RenameObservationsProcessorStep, AddBatchDimensionProcessorStep, DeviceProcessorStep)


class _ResizeStep(LaWAMResizeImagesProcessorStep):
    """Passes the training batches, which have their size already, untouched. It is saved as its base class.

    That is LeRobot's general resize, applied to named cameras. By itself the general step takes every key with "image"
    in it, so it fails on windows and their masks, and clamps depth to 1.
    """

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        sizes = {tuple(observation[key].shape[-2:]) for key in self.image_features if key in observation}
        return observation if sizes <= {self.image_hw} else super().observation(observation)


def add_resize(preprocessor: Any, config: Any, meta: Any, image_size: Sequence[int]) -> None:
    """Make `preprocessor` resize the cameras that the policy is trained on, in place of an earlier run's resize."""
    if config.policy.type == "lawam":  # It has this step already.
        return
    keys = {name: config.rename_map.get(name, name) for name in meta.camera_keys}
    keys = {name: key for name, key in keys.items() if key in config.policy.input_features}
    colour = [key for name, key in keys.items() if name not in meta.depth_keys and meta.shapes[name][-1] == 3]
    if others := [key for key in keys.values() if key not in colour]:
        warnings.warn(
            f"LeRobot resizes only colour pictures, so the checkpoint will not resize {others}. On the robot, do that "
            f"with robowin.Resize({image_size[0]}, {image_size[1]}), and depth=True for depth.",
            stacklevel=2,
        )
    steps = [step for step in preprocessor.steps if not isinstance(step, LaWAMResizeImagesProcessorStep)]
    if colour:
        place = next((at for at, step in enumerate(steps) if not isinstance(step, LEADING_STEPS)), len(steps))
        steps.insert(place, _ResizeStep(image_features=colour, image_hw=list(image_size)))
    preprocessor.steps = steps


def wrap_model_card(generate: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap LeRobot's `generate_model_card`, to list a mixture's datasets one by one, as the Hub requires."""

    def generate_with_list(model_cfg: Any, cfg: Any = None, **options: Any) -> Any:
        if cfg is not None and len(names := split_names(cfg.dataset.repo_id)) > 1:
            cfg = copy.copy(cfg)
            cfg.dataset = copy.copy(cfg.dataset)
            cfg.dataset.repo_id = list(filter(is_hub_id, names))
        return generate(model_cfg, cfg=cfg, **options)

    return generate_with_list

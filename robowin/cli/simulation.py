"""A simulated robot arm, recorded as a LeRobot dataset for the demo and the manual's examples."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.checks import check_count
from robowin.formats.open import open_table
from robowin.writing.writer import write_lerobot

FPS = 30
SIDE = 96
CAMERA = "observation.images.top"
TASKS = {"Reach the red ball": (222, 60, 55), "Reach the green ball": (50, 165, 85)}

_BASE = np.array([0.5, 0.92])
_LINK = 0.38
# The centre of each pixel, as (x, y) in [0, 1].
_PIXELS = np.stack(np.meshgrid(*2 * [(np.arange(SIDE) + 0.5) / SIDE]), axis=-1)


def simulate(target: str | os.PathLike[str], episodes: int = 6, *, seed: int = 0) -> Path:
    """Write a LeRobot v3.0 dataset of a two-joint arm that reaches for a ball, at 30 fps.

    It has `observation.images.top` (96x96 video), `observation.state` (float32 `[2]`, the joint angles in
    radians) and `action` (float32 `[2]`, the angles commanded). An episode has 40 to 60 frames.
    """
    check_count("episodes", episodes)
    rng = np.random.default_rng(seed)
    recorded = [_record_episode(number, rng) for number in range(episodes)]
    table = open_table({name: np.concatenate([part[name] for part in recorded]) for name in recorded[0]})
    joints = ["shoulder", "elbow"]
    names = {"observation.state": joints, "action": joints}
    return write_lerobot(table, target, fps=FPS, robot_type="simulated_arm", dimension_names=names)


def _record_episode(number: int, rng: np.random.Generator) -> dict[str, NDArray[Any]]:
    length = int(rng.integers(40, 61))
    task = list(TASKS)[number % len(TASKS)]
    start, goal = rng.uniform([-1.0, 0.3], [0.2, 1.6], size=(2, 2))
    progress = np.linspace(0, 1, length)[:, None]
    swerve = rng.choice([-1, 1], 2) * [0.2, 0.4] * np.sin(2 * np.pi * progress) * np.sin(np.pi * progress)
    actions = start + (goal - start) * progress + swerve
    states = [start]
    for action in actions[:-1]:  # The motors lag behind their commands, and shake a little.
        states.append(states[-1] + 0.35 * (action - states[-1]) + rng.normal(0, 0.002, 2))
    background = _draw_background(_locate_joints(goal)[-1], TASKS[task])
    return {
        CAMERA: np.stack([_draw_arm(background, state) for state in states]),
        "observation.state": np.array(states, np.float32),
        "action": actions.astype(np.float32),
        "task": np.full(length, task),
        "episode_index": np.full(length, number),
        "frame_index": np.arange(length),
    }


def _locate_joints(angles: NDArray[Any]) -> NDArray[Any]:
    """Where the base, the elbow and the hand are in the picture, `[3, 2]`."""
    headings = angles.cumsum()
    links = _LINK * np.stack([np.sin(headings), -np.cos(headings)], axis=-1)
    return np.vstack([_BASE, _BASE + links.cumsum(axis=0)])


def _draw_background(ball: NDArray[Any], colour: tuple[int, int, int]) -> NDArray[Any]:
    tabletop = np.array([240, 236, 226]) - 28 * _PIXELS[..., 1:]
    return _draw_stroke(tabletop, ball, ball, 0.075, colour)


def _draw_arm(picture: NDArray[Any], angles: NDArray[Any]) -> NDArray[np.uint8]:
    base, elbow, hand = _locate_joints(angles)
    picture = _draw_stroke(picture, base, elbow, 0.045, (52, 78, 120))
    picture = _draw_stroke(picture, elbow, hand, 0.032, (82, 126, 190))
    return _draw_stroke(picture, hand, hand, 0.036, (250, 185, 50)).round().astype(np.uint8)


def _draw_stroke(
    picture: NDArray[Any], start: NDArray[Any], end: NDArray[Any], radius: float, colour: tuple[int, int, int]
) -> NDArray[Any]:
    """Return the picture with a smooth, round-ended stroke on it."""
    stroke = end - start
    offsets = _PIXELS - start
    along = (offsets @ stroke / max(stroke @ stroke, 1e-9)).clip(0, 1)
    distance = np.hypot(offsets[..., 0] - along * stroke[0], offsets[..., 1] - along * stroke[1])
    cover = ((radius - distance) * SIDE + 0.5).clip(0, 1)[..., None]
    return picture + cover * (colour - picture)

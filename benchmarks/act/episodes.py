"""The episodes of an experiment: seeded joint motion, and real or made-up pictures."""

import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import robowin
from benchmarks.act.experiment import Data
from benchmarks.act.stamps import stamp

JPEG_QUALITY = 90

# From a camera's number and a frame's to a new picture `[H, W, 3]`.
Scenery = Callable[[int, int], NDArray[np.uint8]]


@dataclass(frozen=True)
class Episode:
    """`state` and `action` are float32 `[T, joints]`. `stills` holds each camera's PNG or JPEG files."""

    number: int
    state: NDArray[np.float32]
    action: NDArray[np.float32]
    stills: dict[str, list[bytes]]


def make_episodes(data: Data, seed: int) -> Iterator[Episode]:
    random = np.random.default_rng(seed)
    scenery = _footage(data) if data.footage else _landscape(data, random)
    first = 0
    for number, length in enumerate(random.integers(data.min_frames, data.max_frames + 1, data.episodes).tolist()):
        motion = random.normal(0, 0.02, (length + 1, data.joints)).cumsum(0) + random.normal(size=data.joints)
        frames = range(first, first + length)
        stills = {name: _stills(data, scenery, camera, frames) for camera, name in enumerate(data.camera_names)}
        yield Episode(number, np.float32(motion[:-1]), np.float32(motion[1:]), stills)
        first += length


def decode(still: Any) -> NDArray[np.uint8]:
    return np.array(Image.open(io.BytesIO(still)))


def _stills(data: Data, scenery: Scenery, camera: int, frames: range) -> list[bytes]:
    def still(frame: int) -> bytes:
        picture, file = scenery(camera, frame), io.BytesIO()
        stamp(picture, frame * data.cameras + camera)
        Image.fromarray(picture).save(file, "PNG" if data.lossless_stills else "JPEG", quality=JPEG_QUALITY)
        return file.getvalue()

    with ThreadPoolExecutor() as pool:
        return list(pool.map(still, frames))


def _footage(data: Data) -> Scenery:
    """The dataset's colour cameras in turn, each played in a loop from a start of its own."""
    table = robowin.open_table(data.footage, image_size=(data.height, data.width), cache=False)
    opened: dict[str, Any] = table.open(name for name, kind in table.kinds.items() if kind == "camera")
    if not (cameras := [camera for camera in opened.values() if camera.layout.shape[0] == 3]):
        raise ValueError(f"The footage {data.footage} has no colour camera. Name another dataset, or none.")
    rows = table.episodes.rows()

    def picture(camera: int, frame: int) -> NDArray[np.uint8]:
        row = rows[[(frame + camera * len(rows) // data.cameras) % len(rows)]]
        return np.dstack(list(cameras[camera % len(cameras)].take(row)[0]))

    return picture


def _landscape(data: Data, random: np.random.Generator) -> Scenery:
    """Smooth random colours that slide by."""
    coarse = random.integers(0, 256, (data.cameras, 3, 4, 3), np.uint8)
    views = [np.asarray(Image.fromarray(each).resize((data.width, data.height))) for each in coarse]
    return lambda camera, frame: np.roll(views[camera], frame, axis=1)

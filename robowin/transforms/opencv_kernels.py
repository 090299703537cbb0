"""Colour adjustments and warps of uint8 or float32 pictures on the CPU, by OpenCV, which is imported on use.

The kernels work on planes `[N, C, H, W]`, as frames are served. Each writes into `out`, which is not its input.
"""

import math
import os
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robowin.io.buffers import empty
from robowin.io.system import after_fork

Pixels = NDArray[Any]

# torchvision's weights of red, green and blue.
GREY_WEIGHTS = (0.2989, 0.587, 0.114)
# Sharpness blends with a blur that has 5/13 in the middle and 1/13 around it. This much of that is a 3x3 mean.
BOX_SHARE = 9 / 13
# A window goes through all its edits in chunks of about this many pixels, which stay in the processor's cache.
CHUNK_PIXELS = 1 << 18
# OpenCV's warp keeps coordinates in 16 bits.
MAX_WARP_SIDE = 32_766
# OpenCV 4 rounds coordinates to 1/1024 first, which adds half of that, and OpenCV 5 does not. This suits both.
WARP_BIAS = 1 / 4096


class Edit(NamedTuple):
    """One change to a sample's pictures: the name of a kernel, and its factor, hue shift or `Warp`."""

    name: str
    amount: Any


class Warp(NamedTuple):
    """A clockwise turn and a scaling about the centre, and then a shift by shares of the width and height."""

    degrees: float
    scale: float
    right: float
    down: float

    def find_inverse(self, height: int, width: int) -> NDArray[np.float64]:
        """The matrix `[2, 3]` from an output pixel `(x, y, 1)` to its source. Shifts are whole pixels."""
        cos = math.cos(math.radians(self.degrees)) / self.scale
        sin = math.sin(math.radians(self.degrees)) / self.scale
        centre_x = (width - 1) / 2
        centre_y = (height - 1) / 2
        moved_x = centre_x + round(self.right * width)
        moved_y = centre_y + round(self.down * height)
        return np.array(
            [
                [cos, sin, centre_x - cos * moved_x - sin * moved_y],
                [-sin, cos, centre_y + sin * moved_x - cos * moved_y],
            ]
        )


@cache
def load_opencv() -> Any:
    """Import OpenCV, and undo its addition to the library path, which every later subprocess would inherit."""
    library_path = os.environ.get("LD_LIBRARY_PATH")
    import cv2

    if library_path is None:
        os.environ.pop("LD_LIBRARY_PATH", None)
    else:
        os.environ["LD_LIBRARY_PATH"] = library_path
    return cv2


class _WithoutThreadPool:
    """A context in which OpenCV works on the calling thread. Any number of threads may be inside it.

    The setting is the whole process's, so the first thread to enter changes it and the last to leave puts it back.
    A count of 0 bypasses the pool. A count of 1 would join its threads, which a forked child does not have.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._usual_count = 1
        after_fork(self._reset)

    def __enter__(self) -> None:
        cv2 = load_opencv()
        with self._lock:
            if not self._inside and (count := cv2.getNumThreads()) > 1:
                self._usual_count = count
                cv2.setNumThreads(0)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._restore()

    def _restore(self) -> None:
        # A count that somebody else has raised meanwhile stays.
        if self._usual_count > 1 and load_opencv().getNumThreads() == 1:
            load_opencv().setNumThreads(self._usual_count)
        self._usual_count = 1

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._restore()


_without_thread_pool = _WithoutThreadPool()


def edit_batch(batch: Pixels, edits: Sequence[Sequence[Edit]]) -> Pixels:
    """Return `batch [B, T, C, H, W]` with `edits[i]` applied in turn to sample `i`."""
    result = empty(batch.shape, batch.dtype)
    frames = batch.shape[1]
    chunk = min(max(CHUNK_PIXELS // (batch.shape[-2] * batch.shape[-1]), 1), frames)
    spares = empty((2, chunk, *batch.shape[2:]), batch.dtype)
    with _without_thread_pool:
        for window, out, own_edits in zip(batch, result, edits, strict=True):
            for start in range(0, frames, chunk):
                pictures = np.ascontiguousarray(window[start : start + chunk])
                _edit_chunk(pictures, own_edits, spares[:, : len(pictures)], out[start : start + chunk])
    return result


def enlarge(pictures: Pixels, out: Pixels) -> None:
    """Resize `pictures [..., H, W]` bilinearly into `out`, which is no smaller and so needs no antialiasing."""
    cv2 = load_opencv()
    size = (out.shape[-1], out.shape[-2])
    with _without_thread_pool:
        for plane in np.ndindex(pictures.shape[:-2]):
            cv2.resize(pictures[plane], size, out[plane], interpolation=cv2.INTER_LINEAR)


def _edit_chunk(pictures: Pixels, edits: Sequence[Edit], spares: Pixels, out: Pixels) -> None:
    if not edits:
        out[...] = pictures
    for done, (name, amount) in enumerate(edits, 1):
        target = out if done == len(edits) else spares[done % 2]
        KERNELS[name](pictures, amount, target)
        pictures = target


def _adjust_brightness(pictures: Pixels, factor: float, out: Pixels) -> None:
    _scale(_as_rows(pictures), factor, 0.0, _as_rows(out))


def _adjust_contrast(pictures: Pixels, factor: float, out: Pixels) -> None:
    cv2 = load_opencv()
    weights = GREY_WEIGHTS if pictures.shape[1] == 3 else (1.0,)
    for picture, target in zip(pictures, out, strict=True):
        total = sum(weight * cv2.sumElems(plane)[0] for weight, plane in zip(weights, picture, strict=True))
        mean = total / picture[0].size
        offset = (1 - factor) * mean + _find_bias(pictures, (1 - factor) / 2)
        _scale(_as_rows(picture), factor, offset, _as_rows(target))


def _adjust_saturation(pictures: Pixels, factor: float, out: Pixels) -> None:
    cv2 = load_opencv()
    planes = _split_planes(pictures)
    red, green, blue = planes
    red_weight, green_weight, blue_weight = GREY_WEIGHTS
    # The first sum fills the whole range, so that rounding it loses little.
    purple_weight = red_weight + blue_weight
    grey = cv2.addWeighted(red, red_weight / purple_weight, blue, blue_weight / purple_weight, 0)
    cv2.addWeighted(grey, purple_weight, green, green_weight, 0, grey)
    bias = _find_bias(pictures, 1 - factor)
    for plane, target in zip(planes, _split_planes(out), strict=True):
        cv2.addWeighted(plane, factor, grey, 1 - factor, bias, target)
    _clip(out)


def _adjust_hue(pictures: Pixels, shift: float, out: Pixels) -> None:
    """Turn the hue without going through HSV. In uint8 only `travel` is rounded.

    A turn keeps each pixel's greatest and least value. Within a sixth of a turn, each channel moves towards the one
    behind it on the colour wheel, by `travel` less what it first has to wait for the one ahead to catch up.
    """
    cv2 = load_opencv()
    order, direction, sixths = split_hue_shift(shift)
    stored = _split_planes(pictures)
    planes = [stored[channel] for channel in order]
    travel = cv2.max(planes[0], planes[1])
    cv2.max(travel, planes[2], travel)
    bound = cv2.min(planes[0], planes[1])
    cv2.min(bound, planes[2], bound)
    cv2.subtract(travel, bound, travel)
    _scale(travel, sixths, 0.0, travel)
    for channel, target in enumerate(_split_planes(out)):
        own = planes[channel]
        ahead = planes[(channel + direction) % 3]
        behind = planes[(channel - direction) % 3]
        _subtract(own, ahead, bound)
        _subtract(travel, bound, bound)
        cv2.subtract(own, bound, bound)
        cv2.max(behind, bound, target)
        _subtract(ahead, own, bound)
        _subtract(travel, bound, bound)
        cv2.add(own, bound, bound)
        cv2.min(target, bound, target)
    _clip(out)


def split_hue_shift(shift: float) -> tuple[list[int], int, float]:
    """Split a shift into whole thirds of a turn, as an order of channels, and the rest's sign and size in sixths."""
    thirds = round(3 * shift)
    sixths = 6 * shift - 2 * thirds
    return [(channel - thirds) % 3 for channel in range(3)], 1 if sixths >= 0 else -1, abs(sixths)


def _adjust_sharpness(pictures: Pixels, factor: float, out: Pixels) -> None:
    cv2 = load_opencv()
    rows = _as_rows(pictures)
    target = _as_rows(out)
    share = (1 - factor) * BOX_SHARE
    cv2.blur(rows, (3, 3), target)
    # Both we and torchvision round a blur, and the two errors add up.
    bias = _find_bias(pictures, abs(1 - factor) * 10 / 13)
    cv2.addWeighted(rows, 1 - share, target, share, bias, target)
    _clip(out)
    # The border stays as it was, so it does no harm that the blur ran from one plane into the next.
    height, width = pictures.shape[-2:]
    for border in (np.s_[..., :: max(height - 1, 1), :], np.s_[..., 0], np.s_[..., width - 1]):
        out[border] = pictures[border]


def _warp(pictures: Pixels, warp: Warp, out: Pixels) -> None:
    cv2 = load_opencv()
    height, width = pictures.shape[-2:]
    if max(height, width) > MAX_WARP_SIDE:
        raise ValueError(f"Pictures of {height}x{width} cannot be warped. The limit is {MAX_WARP_SIDE} a side.")
    matrix = warp.find_inverse(height, width)
    matrix[:, 2] -= WARP_BIAS
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    for picture, target in zip(pictures, out, strict=True):
        # Finding each source pixel is most of the work, so it pays to interleave the channels and do that once.
        cv2.split(cv2.warpAffine(cv2.merge(list(picture)), matrix, (width, height), flags=flags), list(target))


KERNELS: dict[str, Callable[[Pixels, Any, Pixels], None]] = {
    "brightness": _adjust_brightness,
    "contrast": _adjust_contrast,
    "saturation": _adjust_saturation,
    "hue": _adjust_hue,
    "sharpness": _adjust_sharpness,
    "affine": _warp,
}


def _scale(rows: Pixels, factor: float, offset: float, out: Pixels) -> None:
    cv2 = load_opencv()
    if rows.dtype == np.uint8 and offset >= 0:
        cv2.convertScaleAbs(rows, out, factor, offset)
    else:
        cv2.addWeighted(rows, factor, rows, 0, offset, out)
        _clip(out)


def _subtract(first: Pixels, second: Pixels, out: Pixels) -> None:
    """Subtract, and stop at zero, as uint8 does by itself."""
    load_opencv().subtract(first, second, out)
    _clip(out)


def _clip(pixels: Pixels) -> None:
    if pixels.dtype != np.uint8:
        pixels.clip(0, 1, out=pixels)


def _find_bias(pictures: Pixels, excess: float) -> float:
    """Find what to add so as to stay within a level of torchvision, given a sum up to `excess` levels above its own.

    We round to the nearest level and it rounds down, which leaves room for half a level. Mild factors need nothing.
    """
    return -min(max(excess - 0.5, 0.0), 0.49) if pictures.dtype == np.uint8 else 0.0


def _as_rows(pixels: Pixels) -> Pixels:
    return pixels.reshape(-1, pixels.shape[-1])


def _split_planes(pictures: Pixels) -> list[Pixels]:
    """View each channel of all the pictures as one matrix `[N, H * W]`."""
    flat = pictures.reshape(*pictures.shape[:2], -1)
    return [flat[:, channel] for channel in range(flat.shape[1])]

"""Cameras over generated videos, without a dataset around them."""

import numpy as np

from robowin.io.files import LocalFile
from robowin.media.camera import CameraOptions
from robowin.media.video_alignment import Clips
from robowin.media.video_source import VideoSource
from robowin.tables.columns import ArrayColumn


def video_source(path, lengths, *, starts_s=None, ends_s=None, timestamps=None, fps=10, tolerance_s=1e-4):
    """The episodes of `lengths` rows in one file; by default they follow each other."""
    lengths = np.atleast_1d(lengths)
    first_rows = lengths.cumsum() - lengths
    clips = Clips(
        np.arange(len(lengths)),
        np.zeros_like(lengths),
        first_rows / fps if starts_s is None else np.array(starts_s, dtype=float),
        np.full(len(lengths), np.nan) if ends_s is None else np.array(ends_s, dtype=float),
        lengths,
        first_rows,
    )
    timestamps = None if timestamps is None else ArrayColumn(np.asarray(timestamps))
    return VideoSource([LocalFile.pin(path)], clips, fps=fps, tolerance_s=tolerance_s, timestamps=timestamps)


def video_camera(path, lengths, *, cache=False, image_size=None, **options):
    return CameraOptions(image_size, cache).camera("camera", video_source(path, lengths, **options))

"""The features that a dataset reports: the declared ones, brought into line with what its items hold."""

from collections.abc import Mapping

import numpy as np

from robowin.media.camera import CameraOptions
from robowin.media.pixels import PICTURE_CHANNELS
from robowin.media.resize import Resize
from robowin.tables.columns import is_dense
from robowin.tables.lerobot.info import Feature
from robowin.tables.table import Table


def served_features(declared: Mapping[str, Feature], table: Table, cameras: CameraOptions) -> dict[str, Feature]:
    """Those that the table has, with the shapes of its vectors and the sizes of its resized cameras."""
    features = {name: dict(feature) for name, feature in declared.items() if name in table.kinds}
    for name, column in table.open(features).items():
        if table.kinds[name] == "numeric" and is_dense(column):
            _reshape(features[name], np.shape(column.take(np.zeros(1, np.int64)))[1:] or (1,))
        elif table.kinds[name] == "camera" and (resize := cameras.resize(name)):
            _resize(features[name], resize)
    return features


def _reshape(feature: Feature, shape: tuple[int, ...]) -> None:
    if shape != (feature["shape"] or (1,)):
        feature["names"] = None
    feature["shape"] = shape


def _resize(feature: Feature, resize: Resize) -> None:
    shape, size = list(feature["shape"] or [3]), (resize.height, resize.width)
    channels_first = shape[0] in PICTURE_CHANNELS and shape[-1] not in PICTURE_CHANNELS
    feature["shape"] = (shape[0], *size) if channels_first else (*size, shape[2] if len(shape) > 2 else 3)
    if isinstance(info := feature.get("info"), dict):
        sides = {"video.height": resize.height, "video.width": resize.width}
        feature["info"] = {key: sides.get(key, value) for key, value in info.items()}

"""An experiment: the data to write, how to read it, and how to train on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

import tomli

VERSION = 1
MIN_SIDE = 64
ATTENTION_HEADS = 8


def setting(default: Any, least: float, most: float = float("inf")) -> Any:
    return field(default=default, metadata={"least": least, "most": most})


@dataclass(frozen=True)
class Data:
    episodes: int = setting(50, least=2)
    min_frames: int = setting(300, least=1)
    max_frames: int = setting(500, least=1)
    cameras: int = setting(3, least=1)
    height: int = setting(480, least=MIN_SIDE)
    width: int = setting(640, least=MIN_SIDE)
    joints: int = setting(14, least=2)
    fps: int = setting(30, least=1)
    validation_share: float = setting(0.2, least=0.01, most=0.99)
    lossless_stills: bool = False
    footage: str = ""

    def __post_init__(self) -> None:
        if self.max_frames < self.min_frames:
            raise ValueError(f"data.max_frames is {self.max_frames}, below data.min_frames, {self.min_frames}")

    @property
    def camera_names(self) -> list[str]:
        return [f"camera_{number}" for number in range(self.cameras)]


@dataclass(frozen=True)
class Reading:
    batch_size: int = setting(8, least=1)
    horizon: int = setting(100, least=1)
    workers: int = setting(2, least=0)
    samples: int = setting(0, least=0)
    epochs: int = setting(3, least=2)


@dataclass(frozen=True)
class Training:
    """The policy's sizes default to LeRobot's. It sees every `image_stride`-th row and column of a picture."""

    steps: int = setting(100, least=1)
    warmup_steps: int = setting(10, least=0)
    image_stride: int = setting(1, least=1)
    dim_model: int = setting(512, least=8)
    dim_feedforward: int = setting(3200, least=1)
    encoder_layers: int = setting(4, least=1)

    def __post_init__(self) -> None:
        if self.dim_model % ATTENTION_HEADS:
            raise ValueError(f"dim_model must be a multiple of {ATTENTION_HEADS}, not {self.dim_model}")


@dataclass(frozen=True)
class Tolerance:
    """Between lossy and other pictures: levels of 255, and a share of the loss."""

    pixels: float = setting(8.0, least=0)
    loss: float = setting(0.02, least=0)


@dataclass(frozen=True)
class Experiment:
    name: str = "experiment"
    seed: int = setting(0, least=0, most=2**32 - 1)
    rounds: int = setting(3, least=3)
    data: Data = Data()
    reading: Reading = Reading()
    cpu_training: Training = Training()
    gpu_training: Training = Training()
    tolerance: Tolerance = Tolerance()


def read_experiment(path: Path) -> Experiment:
    try:
        settings = tomli.loads(path.read_text("utf-8-sig"))
        check_version(settings.pop("version", None))
        return from_settings(Experiment, settings)
    except ValueError as error:
        raise ValueError(f"{path} cannot be read as an experiment in UTF-8 TOML: {error}.") from error


def check_version(version: object) -> None:
    if version != VERSION:
        raise ValueError(f"its version is {version!r}, and this runner reads version {VERSION}")


def from_settings(kind: Any, settings: Mapping[str, Any], prefix: str = "") -> Any:
    """The dataclass `kind`, with every key, type and range checked."""
    known = {each.name: each for each in fields(kind)}
    if unknown := [prefix + key for key in settings if key not in known]:
        raise ValueError(f"it has the unknown keys {unknown}; choose from {list(known)}")
    return kind(**{key: _checked(prefix + key, known[key], value) for key, value in settings.items()})


def _checked(key: str, spec: Any, value: Any) -> Any:
    expected = dict if is_dataclass(spec.type) else spec.type
    if type(value) is not expected and (expected, type(value)) != (float, int):
        raise ValueError(f"{key} must be of type {expected.__name__}, not {value!r}")
    if spec.metadata and not value >= spec.metadata["least"]:
        raise ValueError(f"{key} must be at least {spec.metadata['least']}, not {value}")
    if spec.metadata and value > spec.metadata["most"]:
        raise ValueError(f"{key} must be at most {spec.metadata['most']}, not {value}")
    return from_settings(spec.type, value, f"{key}.") if expected is dict else expected(value)

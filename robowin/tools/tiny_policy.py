"""A policy small enough to fit in seconds on a laptop: the demo's stand-in for a real one."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

HISTORY, HORIZON, IMAGE_SIDE, WIDTH = 2, 8, 32, 128

Batch = Mapping[str, Tensor]


class TinyPolicy(nn.Module):
    """From a camera's frame and the last `HISTORY` states and actions to the next `HORIZON` actions."""

    def __init__(self, cameras: Sequence[str], states: Sequence[str], actions: Sequence[str], example: Batch) -> None:
        super().__init__()
        self.cameras, self.states, self.actions = cameras, states, actions
        self.eyes = nn.ModuleList(_eye(example[name].shape[2]) for name in cameras)
        inputs, outputs = self._inputs(example).shape[1], _joined(example, actions).shape[2] * HORIZON
        self.head = nn.Sequential(nn.Linear(inputs, WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(WIDTH, outputs))

    @staticmethod
    def frame_offsets(states: Sequence[str], actions: Sequence[str]) -> dict[str, range]:
        return dict.fromkeys(states, range(1 - HISTORY, 1)) | dict.fromkeys(actions, range(-HISTORY, HORIZON))

    def loss(self, batch: Batch) -> Tensor:
        """The mean absolute error of the actions that are not padding."""
        wanted = _joined(batch, self.actions)[:, HISTORY:]
        errors = (self.head(self._inputs(batch)).view_as(wanted) - wanted).abs()
        return errors[~self._is_pad(batch)[:, HISTORY:]].mean()

    def _inputs(self, batch: Batch) -> Tensor:
        # Before an episode's start, the padding repeats the first action, which would give the answer away.
        past = (_joined(batch, self.actions) * ~self._is_pad(batch)[..., None])[:, :HISTORY]
        seen = [eye(batch[name][:, 0] - 0.5) for name, eye in zip(self.cameras, self.eyes, strict=True)]
        # A joint that barely moved in training would otherwise swamp the rest once it does.
        felt = [batch[name].float().clamp(-5, 5) for name in self.states]
        return torch.cat([part.flatten(1) for part in (past, *felt, *seen)], dim=1)

    def _is_pad(self, batch: Batch) -> Tensor:
        return batch[f"{self.actions[0]}_is_pad"]


def _eye(channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, 8, 4, stride=4),
        nn.GroupNorm(1, 8),
        nn.GELU(),
        nn.Conv2d(8, 4, 4, stride=4),
        nn.Dropout(0.5),
    )


def _joined(batch: Batch, names: Sequence[str]) -> Tensor:
    """float32 `[B, T, D]`."""
    return torch.cat([batch[name].float().reshape(*batch[name].shape[:2], -1) for name in names], dim=2)

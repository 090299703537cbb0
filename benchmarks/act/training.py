"""Timing optimizer steps of LeRobot's `ACTPolicy`, fed by a backend and by one cached batch."""

import copy
import os
import time
from collections.abc import Iterable
from itertools import islice, repeat
from typing import Any

import numpy as np
import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy

import robowin
from benchmarks.act.backends import PREFETCH, Backend, Batch, OpenBackend
from benchmarks.act.fingerprints import VECTORS, StepFingerprint
from benchmarks.act.prepare import Prepared
from benchmarks.act.storages import ACTION, IS_PAD, STATE, image_key

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Trainer:
    """Every `train` starts from the same weights and seed, so equal batches give equal losses."""

    def __init__(self, prepared: Prepared, device: torch.device) -> None:
        experiment = prepared.experiment
        self._prepared, self._device = prepared, device
        self._settings = experiment.cpu_training if device.type == "cpu" else experiment.gpu_training
        self._image_keys = [image_key(camera) for camera in experiment.data.camera_names]
        self._scales = self._normalization()
        _make_deterministic()
        torch.manual_seed(experiment.seed)
        self._initial = ACTPolicy(self._config()).to(device)

    def time_round(self, backend: Backend) -> dict[str, dict[str, Any]]:
        """The same steps on a backend just opened, on it again, and on one batch that is already on the device."""
        steps = self._settings.warmup_steps + self._settings.steps
        reading = self._prepared.experiment.reading
        # Workers read ahead, and would be idle during the last steps if the order ended with them.
        order = np.resize(self._prepared.plan, (steps + PREFETCH * reading.workers) * reading.batch_size)
        opened = OpenBackend(backend, self._prepared, self._device)
        passes = {name: self.train(islice(opened.batches(order), steps)) for name in ("cold", "warm")}
        cached = self._on_device(next(iter(opened.batches(order[: reading.batch_size]))))
        return passes | {"ceiling": self.train(repeat(cached, steps))}

    def train(self, batches: Iterable[Batch]) -> dict[str, Any]:
        policy, fingerprint = copy.deepcopy(self._initial).train(), StepFingerprint(self._image_keys)
        optimizer = policy.config.get_optimizer_preset().build(policy.get_optim_params())
        torch.manual_seed(self._prepared.experiment.seed)
        losses, times = [], []
        asked = time.perf_counter()
        for batch in map(self._on_device, batches):
            received = time.perf_counter()
            fingerprint.add(batch)
            losses.append(self._step(policy, optimizer, batch))
            times.append((received - asked, (done := time.perf_counter()) - asked))
            asked = done
        wait_s, step_s = np.mean(times[self._settings.warmup_steps :], axis=0).tolist()
        return {"step_s": step_s, "wait_share": wait_s / step_s, "losses": losses, "digests": fingerprint.digests()}

    def _step(self, policy: Any, optimizer: torch.optim.Optimizer, batch: Batch) -> float:
        stride = self._settings.image_stride
        batch = batch | {key: batch[key][..., ::stride, ::stride].contiguous() for key in self._image_keys}
        inputs = {key: (batch[key] - mean) / std for key, (mean, std) in self._scales.items()}
        loss, _ = policy(inputs | {IS_PAD: batch[IS_PAD]})
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()  # This waits for the device.

    def _on_device(self, batch: Batch) -> Batch:
        return {key: batch[key].to(self._device, non_blocking=True) for key in (*VECTORS, *self._image_keys)}

    def _normalization(self) -> dict[str, torch.Tensor]:
        """Each input's mean and std, stacked."""
        stats = robowin.Statistics.from_dict(self._prepared.stats)
        scales = {key: (stats[name].mean, stats[name].std) for key, name in ((STATE, "qpos"), (ACTION, "action"))}
        pixels = 255 * np.array([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
        every = scales | dict.fromkeys(self._image_keys, pixels)
        return {key: torch.from_numpy(np.array(pair, np.float32)).to(self._device) for key, pair in every.items()}

    def _config(self) -> Any:
        data, settings = self._prepared.experiment.data, self._settings
        horizon = self._prepared.experiment.reading.horizon
        cameras = dict.fromkeys(self._image_keys, PolicyFeature(FeatureType.VISUAL, (3, data.height, data.width)))
        return ACTConfig(
            input_features={STATE: PolicyFeature(FeatureType.STATE, (data.joints,)), **cameras},
            output_features={ACTION: PolicyFeature(FeatureType.ACTION, (data.joints,))},
            chunk_size=horizon,
            n_action_steps=horizon,
            dim_model=settings.dim_model,
            dim_feedforward=settings.dim_feedforward,
            n_encoder_layers=settings.encoder_layers,
            n_vae_encoder_layers=settings.encoder_layers,
            pretrained_backbone_weights=None,
            device=self._device.type,
        )


def _make_deterministic() -> None:
    """With TF32, as `lerobot-train` has it."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True

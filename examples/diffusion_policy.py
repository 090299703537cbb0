"""A dataset for diffusion_policy's image policies, on anything that robowin opens. See docs/diffusion-policy.md."""

import copy

from diffusion_policy.common.normalize_util import get_image_range_normalizer
from diffusion_policy.common.sampler import downsample_mask, get_val_mask
from diffusion_policy.dataset.base_dataset import BaseImageDataset
from diffusion_policy.model.common.normalizer import LinearNormalizer

import robowin


class RobowinImageDataset(BaseImageDataset):
    """`obs` maps each observation's key to its column. `widths` keeps only the first values of some, by key."""

    def __init__(self, path, obs, widths=None, horizon=1, pad_before=0, pad_after=0, n_obs_steps=None,
                 seed=42, val_ratio=0.0, max_train_episodes=None, **table_options):  # fmt: skip
        self.columns = {**obs, "action": "action"}
        self.widths = dict(widths or {})
        self.table = robowin.open_table(path, columns=dict.fromkeys(self.columns.values()), **table_options)
        steps = range(-pad_before, horizon - pad_before)
        self.offsets = dict.fromkeys(obs.values(), steps[:n_obs_steps]) | {"action": steps}
        self.skip_last = horizon - 1 - pad_before - pad_after
        val_mask = get_val_mask(len(self.table.episodes), val_ratio, seed)
        self.train_mask = downsample_mask(~val_mask, max_train_episodes, seed)
        self.windows = self.make_windows(self.train_mask)

    def make_windows(self, episode_mask):
        table = self.table.select(self.table.episodes.ids[episode_mask])
        windows = robowin.WindowDataset(table, columns=list(self.offsets), frame_offsets=self.offsets, boundary="pad")
        return windows.filter_anchors(skip_last=self.skip_last)

    def get_validation_dataset(self):
        validation = copy.copy(self)
        validation.windows = self.make_windows(~self.train_mask)
        return validation

    def get_normalizer(self, mode="limits", **options):
        numbers = {key: name for key, name in self.columns.items() if self.table.kinds[name] != "camera"}
        opened = self.table.open(numbers.values())
        rows = self.table.episodes.rows()
        values = {key: opened[name].take(rows)[..., : self.widths.get(key)] for key, name in numbers.items()}
        normalizer = LinearNormalizer()
        normalizer.fit(values, last_n_dims=1, mode=mode, **options)
        for key in self.columns:
            if key not in numbers:
                normalizer[key] = get_image_range_normalizer()
        return normalizer

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, index):
        sample = self.windows[index]
        obs = {key: sample[name][..., : self.widths.get(key)].float() for key, name in self.columns.items()}
        return {"action": obs.pop("action"), "obs": obs}

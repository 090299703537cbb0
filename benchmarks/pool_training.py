"""Whether a policy learns as well under shuffle="pool" as under a uniform shuffle.

    python -m benchmarks.pool_training DATASET [--no-cameras]

A small network predicts the next 16 actions from the state and small pictures. Every fifth episode, counted from the
last, is held out. The figures are mean absolute errors on those, in standard deviations, for three seeds.
"""

import argparse
from pathlib import Path

import torch

import robowin

STATE = "observation.state"
ACTION = "action"
HORIZON = 16
IMAGE_SIZE = (12, 16)
BATCH_SIZE = 32
# After many epochs on so little data every order overfits alike, and even no shuffle is no worse.
EPOCHS = 3
SEEDS = (0, 1, 2)
ORDERS = {
    "shuffle=True": {"shuffle": True},
    'shuffle="pool"': {"shuffle": "pool"},
    "pool_size=256": {"shuffle": "pool", "pool_size": 256},
    "shuffle=False": {"shuffle": False},
}


def open_splits(path: Path, has_cameras: bool) -> list[robowin.WindowDataset]:
    """The training and held-out windows."""
    table = robowin.open_table(path, **({"image_size": IMAGE_SIZE} if has_cameras else {"columns": [STATE, ACTION]}))
    ids = table.episodes.ids.tolist()
    held_out = ids[::-5]
    parts = [table.select([id_ for id_ in ids if id_ not in held_out]), table.select(sorted(held_out))]
    actions = {ACTION: [step / table.fps for step in range(HORIZON)]}
    return [robowin.WindowDataset(part, delta_timestamps=actions) for part in parts]


def read_pairs(dataset: robowin.WindowDataset) -> tuple[torch.Tensor, torch.Tensor]:
    """Every sample's inputs and targets, as rows."""
    batch = dataset.get_batch(range(len(dataset)))
    inputs = torch.cat([batch[name].flatten(1).float() for name in (STATE, *dataset.cameras)], dim=1)
    return inputs, batch[ACTION].flatten(1).float()


def standardize(training: torch.Tensor, held_out: torch.Tensor) -> list[torch.Tensor]:
    scale = training.std(0).clamp(min=0.01)
    return [(values - training.mean(0)) / scale for values in (training, held_out)]


def train(inputs: torch.Tensor, targets: torch.Tensor, sampler: robowin.Sampler) -> torch.nn.Module:
    torch.manual_seed(sampler.seed)
    layers = [torch.nn.Linear(inputs.shape[1], 128), torch.nn.ReLU(), torch.nn.Linear(128, targets.shape[1])]
    policy = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(policy.parameters(), 1e-3, fused=True)
    for _ in range(EPOCHS):
        for rows in torch.tensor(list(sampler)).split(BATCH_SIZE):
            optimizer.zero_grad()
            torch.nn.functional.l1_loss(policy(inputs[rows]), targets[rows]).backward()
            optimizer.step()
    return policy


def compare(path: Path, has_cameras: bool) -> None:
    training, held_out = open_splits(path, has_cameras)
    inputs, targets = map(standardize, read_pairs(training), read_pairs(held_out))
    print(f"{len(training):,} samples to train on, and {len(held_out):,} held out")
    for name, order in ORDERS.items():
        policies = [train(inputs[0], targets[0], robowin.Sampler(training, seed=seed, **order)) for seed in SEEDS]
        losses = [torch.nn.functional.l1_loss(policy(inputs[1]), targets[1]).item() for policy in policies]
        print(f"{name:16}", *(f"{loss:.3f}" for loss in losses), f"mean {sum(losses) / len(losses):.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--no-cameras", action="store_true")
    given = parser.parse_args()
    torch.set_num_threads(1)
    compare(given.dataset, not given.no_cameras)

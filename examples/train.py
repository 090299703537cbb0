"""Train a small policy on a robot dataset with plain PyTorch, to copy and adapt.

    python examples/train.py robowin-demo/dataset outputs/small --steps 300
    python examples/train.py robowin-demo/dataset outputs/small --steps 600 --resume

The policy sees each camera's latest picture and the last two states, and predicts the next 16 actions.
"""

import argparse
from itertools import chain, repeat
from pathlib import Path

import torch
from torch import Tensor, nn

import robowin

STATE = "observation.state"
ACTION = "action"
STATE_OFFSETS = [-1, 0]
HORIZON = 16
IMAGE_SIZE = (64, 64)
VALIDATION_SHARE = 0.2
LEARNING_RATE = 1e-3
SEED = 0

Batch = dict[str, Tensor]


class Policy(nn.Module):
    """From a batch of observations to normalized actions, `[B, HORIZON, action_width]`."""

    def __init__(self, cameras: list[str], state_width: int, action_width: int) -> None:
        super().__init__()
        self.config = {"cameras": cameras, "state_width": state_width, "action_width": action_width}
        self.cameras = cameras
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 16, 4, stride=4),
            nn.GroupNorm(1, 16),
            nn.GELU(),
            nn.Conv2d(16, 8, 4, stride=4),
            nn.Flatten(),
            nn.Dropout(0.3),
        )
        picture_width = 8 * (IMAGE_SIZE[0] // 16) * (IMAGE_SIZE[1] // 16)
        inputs = len(cameras) * picture_width + len(STATE_OFFSETS) * state_width
        self.head = nn.Sequential(nn.Linear(inputs, 256), nn.GELU(), nn.Linear(256, HORIZON * action_width))

    def forward(self, batch: Batch) -> Tensor:
        # A camera comes as [B, T, C, H, W], and T is 1 here.
        pictures = [self.encoder(batch[camera][:, 0] - 0.5) for camera in self.cameras]
        features = torch.cat([*pictures, batch[STATE].float().flatten(1)], dim=1)
        return self.head(features).unflatten(1, (HORIZON, -1))


def make_dataset(table: robowin.Table, cameras: list[str], steps: list) -> robowin.WindowDataset:
    """One sample for each frame of `table`, passed through `steps`."""
    return robowin.WindowDataset(
        table,
        columns=[*cameras, STATE, ACTION],
        frame_offsets={STATE: STATE_OFFSETS, ACTION: range(HORIZON)},
        boundary="pad",
        adapter=robowin.Compose(steps),
    )


def compute_errors(policy: Policy, batch: Batch) -> Tensor:
    """The absolute errors of the predicted actions, without the steps that lie past an episode's end."""
    errors = (policy(batch) - batch[ACTION].float()).abs()
    return errors[~batch[f"{ACTION}_is_pad"]]


@torch.no_grad()
def validate(policy: Policy, loader: robowin.Loader) -> float:
    """The mean absolute error over a whole loader, in standard deviations of the action."""
    policy.eval()
    total = 0.0
    count = 0
    for batch in loader:
        errors = compute_errors(policy, batch)
        total += errors.sum().item()
        count += errors.numel()
    policy.train()
    return total / count


def save_checkpoint(checkpoint: dict, path: Path) -> None:
    """Write beside `path` and then rename, so that a run killed while saving keeps its previous checkpoint."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    torch.save(checkpoint, partial)
    partial.replace(path)


def load_policy(path: str | Path) -> tuple[Policy, robowin.Normalize]:
    """The trained policy, ready for inference on the CPU, and the normalization that it was trained with."""
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    policy = Policy(**checkpoint["config"])
    policy.load_state_dict(checkpoint["policy"])
    return policy.eval(), robowin.Normalize.from_state_dict(checkpoint["normalize"])


def train(args: argparse.Namespace) -> None:
    # Hold out whole episodes. Neighbouring frames are so alike that a split by frames would flatter the policy.
    table = robowin.open_table(args.dataset, image_size=IMAGE_SIZE)
    train_table, validation_table = table.split(VALIDATION_SHARE, seed=SEED)
    cameras = args.cameras or [name for name, kind in table.kinds.items() if kind == "camera"]

    # The statistics come from the training episodes alone, and only those episodes are augmented.
    stats = robowin.compute_stats(train_table, columns=[STATE, ACTION])
    normalize = robowin.Normalize(stats, {STATE: "mean_std", ACTION: "mean_std"})
    train_set = make_dataset(train_table, cameras, [robowin.Augment(cameras=cameras), normalize])
    validation_set = make_dataset(validation_table, cameras, [normalize])
    train_loader = robowin.Loader(train_set, args.batch_size, shuffle=True, seed=SEED, device=args.device)
    validation_loader = robowin.Loader(validation_set, args.batch_size, device=args.device)

    torch.manual_seed(SEED)
    policy = Policy(cameras, stats[STATE].mean.size, stats[ACTION].mean.size).to(args.device)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=LEARNING_RATE)

    path = args.output / "checkpoint.pt"
    steps_done = 0
    if args.resume:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        train_loader.load_state_dict(checkpoint["loader"])  # It refuses other data, or another batch size.
        policy.load_state_dict(checkpoint["policy"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        steps_done = checkpoint["step"]
    elif path.exists():
        raise SystemExit(f"{path} exists. Pass --resume to continue that run, or choose another folder.")
    print(f"step {steps_done:6}  validation loss {validate(policy, validation_loader):.3f}")

    batches = chain.from_iterable(repeat(train_loader))  # Each loop over a loader is the next epoch.
    for step in range(steps_done + 1, args.steps + 1):
        torch.manual_seed(SEED + step)  # Dropout then draws the same after a resume, as the loader does.
        loss = compute_errors(policy, next(batches)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        if step % args.checkpoint_every == 0 or step == args.steps:
            checkpoint = {
                "step": step,
                "config": policy.config,
                "policy": policy.state_dict(),
                "optimizer": optimizer.state_dict(),
                "loader": train_loader.state_dict(),
                "normalize": normalize.state_dict(),
            }
            save_checkpoint(checkpoint, path)
            validation_loss = validate(policy, validation_loader)
            print(f"step {step:6}  validation loss {validation_loss:.3f}  training loss {loss.item():.3f}")


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", help="a folder, Hub id or URI that robowin.open_table reads")
    parser.add_argument("output", type=Path, help="the folder for checkpoint.pt")
    parser.add_argument("--cameras", nargs="+", help="the colour cameras to train on (default: all cameras)")
    parser.add_argument("--steps", type=int, default=1000, help="the step to stop at, also when resuming")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--checkpoint-every", type=int, default=100, help="the steps between checkpoints")
    parser.add_argument("--resume", action="store_true", help="continue from the checkpoint in the output folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args(argv)


if __name__ == "__main__":
    train(parse_args())

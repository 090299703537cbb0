"""A small flow policy's error at few integration steps, with and without noise coupling.

The task is made up: the observation is one of four goals, and the action chunk is an arc to it that passes an
obstacle on the left or the right. Run it with `python examples/flow_coupling.py`.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor, nn

import robowin

GOALS = 4
HORIZON = 8
CHUNKS = 1000
BATCH_SIZE = 256
TRAINING_STEPS = 1500
SEEDS = 3
INTEGRATION_STEPS = (1, 2, 4, 16)

Pairs = Iterable[tuple[Tensor, ...]]


def make_demonstrations(count: int) -> tuple[Tensor, Tensor]:
    """Goals `[count]`, and chunks `[count, HORIZON, 2]` of about unit scale."""
    goals = torch.arange(count) % GOALS
    progress = torch.linspace(1 / HORIZON, 1, HORIZON)
    bend = (torch.randint(2, (count, 1)) * 2 - 1) * (1.2 + 0.2 * torch.randn(count, 1))
    ahead = progress * (2 + 0.2 * torch.randn(count, 1))
    path = torch.complex(ahead, bend * torch.sin(torch.pi * progress))
    return goals, torch.view_as_real(path * torch.exp(2j * torch.pi * goals[:, None] / GOALS))


class Policy(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2 * HORIZON + GOALS + 1, width),
            nn.SiLU(),
            nn.Linear(width, width),
            nn.SiLU(),
            nn.Linear(width, 2 * HORIZON),
        )

    def forward(self, chunks: Tensor, time: Tensor, goals: Tensor) -> Tensor:
        inputs = chunks.flatten(1), time.view(-1, 1), nn.functional.one_hot(goals, GOALS)
        return self.layers(torch.cat(inputs, dim=1)).view_as(chunks)

    @torch.no_grad()
    def act(self, goals: Tensor, steps: int) -> Tensor:
        chunks = torch.randn(len(goals), HORIZON, 2)
        for step in range(steps):
            chunks += self(chunks, torch.full(goals.shape, step / steps), goals) / steps
        return chunks


def pair_independently(chunks: Tensor) -> Iterator[tuple[Tensor, ...]]:
    while True:
        indices = torch.randint(len(chunks), (BATCH_SIZE,))
        yield torch.randn(BATCH_SIZE, HORIZON, 2), chunks[indices], indices


def pair_by_coupling(chunks: Tensor, groups: Tensor | None, seed: int) -> Pairs:
    coupling = robowin.solve_coupling(chunks, groups=groups, seed=seed)
    return robowin.CouplingSampler(coupling, BATCH_SIZE, seed=seed, return_indices=True)


def train(pairs: Pairs, goals: Tensor) -> Policy:
    policy = Policy()
    optimizer = torch.optim.Adam(policy.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=TRAINING_STEPS)
    for noise, target, indices in islice(pairs, TRAINING_STEPS):
        time = torch.rand(BATCH_SIZE, 1, 1)
        velocity = policy(noise.lerp(target, time), time, goals[indices])
        optimizer.zero_grad()
        nn.functional.mse_loss(velocity, target - noise).backward()
        optimizer.step()
        schedule.step()
    return policy


def measure_error(made: Tensor, wanted: Tensor, goals: Tensor) -> float:
    """The sliced 2-Wasserstein distance between the chunks for each goal, averaged over the goals."""
    directions = nn.functional.normalize(torch.randn(2 * HORIZON, 256), dim=0)

    def project_and_sort(chunks: Tensor) -> Tensor:
        by_goal = torch.stack([chunks[goals == goal].flatten(1) for goal in range(GOALS)])
        return (by_goal @ directions).sort(dim=1).values

    return float((project_and_sort(made) - project_and_sort(wanted)).square().mean(dim=(1, 2)).sqrt().mean())


def run_trial(seed: int) -> dict[str, list[float]]:
    """Train a policy with each pairing, and measure its error at each number of integration steps."""
    torch.manual_seed(seed)
    goals, chunks = make_demonstrations(CHUNKS)
    test_goals, held_out = make_demonstrations(4 * CHUNKS)
    pairings = {
        "independent noise": pair_independently(chunks),
        "coupled by goal": pair_by_coupling(chunks, goals, seed),
        "coupled globally": pair_by_coupling(chunks, None, seed),
    }
    errors = {}
    for name, pairs in pairings.items():
        policy = train(pairs, goals)
        errors[name] = [measure_error(policy.act(test_goals, n), held_out, test_goals) for n in INTEGRATION_STEPS]
    return errors


def main() -> None:
    torch.set_num_threads(1)
    trials = [run_trial(seed) for seed in range(SEEDS)]
    print(f"Distance to held-out chunks: mean and standard deviation over {SEEDS} seeds")
    print(f"{'integration steps':18}", *(f"{steps:>14}" for steps in INTEGRATION_STEPS))
    for name in trials[0]:
        spreads, means = torch.std_mean(torch.tensor([errors[name] for errors in trials]), dim=0)
        print(f"{name:18}", *(f"{mean:6.3f} ± {std:.3f}" for mean, std in zip(means, spreads, strict=True)))


if __name__ == "__main__":
    main()

import json
from itertools import islice

import numpy as np
import pytest
import torch

from robowin import CouplingSampler, Loader, WindowDataset, open_table, solve_coupling

ACTIONS = np.random.default_rng(0).standard_normal((42, 2), dtype=np.float32)


@pytest.fixture(scope="module")
def dataset():
    table = open_table({"episode_index": np.zeros(42, int), "frame_index": np.arange(42), "action": ACTIONS})
    return WindowDataset(table, frame_offsets={"action": range(3)})


@pytest.fixture(scope="module")
def coupling(dataset):
    return solve_coupling(dataset.get_batch(range(40))["action"], groups=None)


def noises(batches, count=3):
    return [batch[0].tolist() for batch in islice(batches, count)]


def scores(coupling, noise):
    return noise.flatten(1).double() @ coupling.targets.values.flatten(1).double().T + coupling.potential


def test_batches_pair_gaussian_noise_with_targets(coupling):
    noise, target, indices = next(CouplingSampler(coupling, 5000, return_indices=True))
    assert (noise.shape, noise.dtype, indices.dtype) == ((5000, 3, 2), torch.float32, torch.int64)
    assert torch.equal(target, coupling.targets.values[indices])
    assert abs(noise.mean()) < 0.03 and abs(noise.std() - 1) < 0.03
    assert len(next(CouplingSampler(coupling, 1))) == 2


@pytest.mark.parametrize("epsilon", [None, 0, 1.0])
def test_picks_follow_the_softmax(coupling, epsilon):
    noise, _, indices = next(CouplingSampler(coupling, 20_000, return_indices=True, epsilon=epsilon))
    chances = (scores(coupling, noise) / (coupling.epsilon if epsilon is None else epsilon + 1e-12)).softmax(1)
    best_chance, best = chances.max(dim=1)
    assert (indices == best).double().mean() == pytest.approx(float(best_chance.mean()), abs=0.01)


@pytest.mark.parametrize(("threshold", "applies"), [(None, True), (39, True), (40, False)])
def test_top_k_applies_above_its_threshold(coupling, threshold, applies):
    sampler = CouplingSampler(coupling, 500, return_indices=True, epsilon=5, top_k=3, top_k_threshold=threshold)
    noise, _, indices = next(sampler)
    assert (scores(coupling, noise).topk(3).indices == indices[:, None]).any(dim=1).all() == applies


def test_each_loop_replays_and_seeds_and_ranks_differ(coupling):
    sampler = CouplingSampler(coupling, 4)
    first = noises(sampler)
    assert noises(sampler) == first == noises(CouplingSampler(coupling, 4, rank=0, world_size=2))
    others = noises(CouplingSampler(coupling, 4, seed=1)) + noises(CouplingSampler(coupling, 4, rank=1, world_size=2))
    assert len(set(map(repr, first + others))) == 9


def test_a_state_resumes_at_the_next_batch(coupling):
    sampler = CouplingSampler(coupling, 4)
    resumed = CouplingSampler(coupling, 4)
    batches = iter(sampler)
    noises(batches)
    resumed.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    assert noises(resumed) == noises(batches)


def test_a_state_from_another_sampler_is_refused(coupling):
    state = CouplingSampler(coupling, 4).state_dict()
    for name, value in ("seed", 1), ("batch_size", 5), ("coupling", "other"), ("version", 2), ("step", -1):
        with pytest.raises(ValueError, match=name):
            CouplingSampler(coupling, 4).load_state_dict({**state, name: value})


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"top_k": 0},
        {"top_k_threshold": 5},
        {"top_k": 6, "top_k_threshold": 5},
        {"epsilon": -1},
        {"rank": 2, "world_size": 2},
    ],
)
def test_bad_sizes_are_refused(coupling, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        CouplingSampler(coupling, **{"batch_size": 4, **options})


@pytest.mark.parametrize("num_workers", [0, 2])
def test_with_a_loader_the_noise_picks_the_windows(dataset, coupling, num_workers):
    sampler = CouplingSampler(coupling, 8)
    loader = Loader(dataset, sampler=sampler, num_workers=num_workers)
    batches = [*loader, *loader]
    assert len(batches) == 10
    for batch, (noise, target) in zip(batches, sampler, strict=False):
        assert torch.equal(batch["noise"], noise) and torch.equal(batch["action"], target)

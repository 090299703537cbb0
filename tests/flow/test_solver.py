from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from robowin import Coupling, CouplingSampler, solve_coupling
from robowin.flow.semidual import SemiDual

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def smooth_chunks(count):
    kernel = torch.exp(-(torch.linspace(-3, 3, 61) ** 2))[None, None]
    return torch.conv1d(normal(3, 1, count + 67), kernel)[:, 0].T.unfold(0, 8, 1).mT


def sample(coupling, size=40_000):
    return next(CouplingSampler(coupling, size, seed=1, return_indices=True))


def chi_squared(indices, weights):
    """Pearson's statistic, less what chance alone gives."""
    wanted = np.asarray(weights, dtype=float) / np.sum(weights)
    picked = np.bincount(indices, minlength=len(wanted)) / len(indices)
    return ((picked - wanted) ** 2 / wanted).sum() - (len(wanted) - 1) / len(indices)


@pytest.mark.parametrize("axis", [[1.0], [0.6, 0.8]], ids=["closed form", "by iteration"])
def test_one_dimension_matches_the_exact_quantile_map(axis):
    places = torch.tensor([-2.0, -0.5, 0.0, 0.3, 4.0])
    weights = torch.tensor([0.1, 0.3, 0.2, 0.15, 0.25])
    coupling = solve_coupling(places[:, None] * torch.tensor(axis), groups=None, weights=weights, epsilon=0)
    edges = torch.special.ndtri(weights.cumsum(0)[:-1])
    assert torch.allclose((-coupling.potential.diff() / places.diff()).float(), edges, atol=0.03)
    noise, _, indices = sample(coupling)
    assert (indices == torch.bucketize(noise @ torch.tensor(axis), edges)).float().mean() > 0.98


def test_many_unsorted_numbers_in_uneven_groups_are_picked_evenly_at_epsilon_zero():
    coupling = solve_coupling(normal(500), groups=np.arange(500) < 220, epsilon=0)
    assert chi_squared(sample(coupling)[2], np.ones(500)) < 0.004


@pytest.mark.parametrize("epsilon", [0, 0.3])
def test_the_potential_matches_pot(epsilon):
    ot = pytest.importorskip("ot")
    targets = normal(6, 2).double().numpy()
    noise = normal(8000, 2, seed=1).double().numpy()
    weights = np.arange(1, 7) / 21
    even = np.full(8000, 1 / 8000)
    cost = -noise @ targets.T
    if epsilon:
        theirs = epsilon * np.log(ot.sinkhorn(even, weights, cost, epsilon, log=True)[1]["v"] / weights)
    else:
        theirs = ot.emd(even, weights, cost - cost.min(), log=True, numItermax=10**7)[1]["v"]
    ours = solve_coupling(targets, groups=None, weights=weights, epsilon=epsilon).potential.numpy()
    assert np.abs(theirs - theirs.mean()).max() > 0.3
    np.testing.assert_allclose(ours - ours.mean(), theirs - theirs.mean(), atol=0.06)


@pytest.mark.parametrize(
    ("targets", "options"),
    [
        pytest.param(normal(300, 16, 7), {}, id="many dimensions"),
        pytest.param(smooth_chunks(300), {}, id="smooth chunks"),
        pytest.param(normal(200, 2), {}, id="few dimensions"),
        pytest.param(normal(200, 4).double() * 1e-12, {}, id="tiny"),
        pytest.param(normal(200, 4) * 1e6 + 1e9, {}, id="huge and far"),
        pytest.param(normal(4, 8).repeat(50, 1) + normal(200, 8) * 1e-4, {}, id="near duplicates"),
        pytest.param(normal(200, 4) * normal(200, 1, seed=1).exp(), {}, id="heavy tails"),
        pytest.param(normal(200, 4), {"weights": normal(200, seed=1).exp().numpy()}, id="weights"),
        pytest.param(normal(600, 4), {"groups": np.arange(600) ** 0.8 // 1}, id="small groups"),
    ],
)
def test_defaults_pick_each_target_as_often_as_its_weight(targets, options):
    coupling = solve_coupling(targets, **{"groups": None, **options})
    assert coupling.converged
    assert chi_squared(sample(coupling)[2], options.get("weights", np.ones(len(targets)))) < 0.01


@pytest.mark.parametrize("epsilon", [None, 0])
def test_identical_targets_share_by_weight_and_no_weight_is_never_picked(epsilon):
    targets = torch.tensor([0.0, -0.0, 0.0, 1.0, 1.0, 5.0])
    weights = np.array([1, 1, 1, 3, 1, 0])
    indices = sample(solve_coupling(targets, groups=None, weights=weights, epsilon=epsilon))[2]
    assert indices.max() == 4
    assert chi_squared(indices, weights[:5]) < 1e-3


@pytest.mark.parametrize("targets", [torch.ones(1, 3), torch.ones(4, 3)])
def test_targets_with_no_spread_are_picked_evenly(targets):
    assert chi_squared(sample(solve_coupling(targets, groups=None))[2], np.ones(len(targets))) < 1e-3


def test_noise_says_nothing_of_the_group_and_picks_within_it():
    targets = torch.tensor([-11.0, 9.0, -9.0, 11.0, 30.0])
    groups = ["low", "high", "low", "high", "alone"]
    noise, _, indices = sample(solve_coupling(targets, groups=groups, epsilon=0))
    means = torch.stack([noise[indices == index].mean() for index in range(5)])
    half_normal = (2 / np.pi) ** 0.5
    assert torch.allclose(means, half_normal * torch.tensor([-1.0, -1, 1, 1, 0]), atol=0.04)


def test_an_unfinished_solve_warns_with_the_true_distance(tmp_path):
    targets = normal(200, 30) * normal(200, 1, seed=1).exp()
    with pytest.warns(RuntimeWarning, match="not converged"):
        coupling = solve_coupling(targets, groups=None, max_rounds=1)
    assert not coupling.converged
    assert coupling.chi_squared == pytest.approx(chi_squared(sample(coupling)[2], np.ones(200)), rel=0.15)
    coupling.save(tmp_path / "unfinished")
    with pytest.warns(RuntimeWarning, match="not converged"):
        Coupling.load(tmp_path / "unfinished", targets)


def test_a_seed_fixes_the_result_and_global_state_is_untouched():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, again, other = (solve_coupling(normal(3, 2), groups=None, seed=seed) for seed in (1, 1, 2))
    sample(first, 4)
    assert torch.equal(first.potential, again.potential) and not torch.equal(first.potential, other.potential)
    assert torch.equal(before[0], torch.get_rng_state()) and (before[1] == np.random.get_state()[1]).all()


def test_a_small_solve_limits_only_its_own_thread(monkeypatch):
    evaluate = SemiDual.evaluate
    counts = set()

    def count_threads_and_evaluate(*arguments):
        with ThreadPoolExecutor(1) as other_thread:
            counts.add((torch.get_num_threads(), other_thread.submit(torch.get_num_threads).result()))
        return evaluate(*arguments)

    monkeypatch.setattr(SemiDual, "evaluate", count_threads_and_evaluate)
    torch.set_num_threads(3)
    try:
        solve_coupling(normal(3, 2), groups=None)
        assert counts == {(1, 3)}
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)


def test_a_saved_coupling_loads_for_its_own_targets_only(tmp_path):
    targets = normal(4, 2, 3)
    path = tmp_path / "coupling.npz"
    coupling = solve_coupling(targets, groups=[0, 0, 1, 1], weights=[1, 2, 3, 0])
    coupling.save(path)
    loaded = Coupling.load(path, targets.numpy())
    assert (loaded.identity, loaded.chi_squared) == (coupling.identity, coupling.chi_squared)
    assert torch.equal(sample(loaded, 99)[2], sample(coupling, 99)[2])
    for other in targets.flip(0), targets + 1e-6, targets.reshape(4, 6):
        with pytest.raises(ValueError, match="other targets"):
            Coupling.load(path, other)


def test_a_newer_or_damaged_file_is_refused_by_name(tmp_path):
    np.savez(tmp_path / "newer.npz", version=2)
    np.savez(tmp_path / "pickled.npz", version=np.array([{}]))
    (tmp_path / "empty.npz").touch()
    for name, message in ("newer", "version 2"), ("pickled", "not a saved"), ("empty", "not a saved"):
        with pytest.raises(ValueError, match=f"{name}.npz.*{message}"):
            Coupling.load(tmp_path / f"{name}.npz", torch.ones(2))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("targets", torch.empty(0, 2)),
        ("targets", [1.0, float("nan")]),
        ("targets", ["a", "b"]),
        ("groups", [0]),
        ("groups", "ab"),
        ("groups", {0: "a", 1: "a"}),
        ("groups", {"a", "b"}),
        ("groups", [0, float("nan")]),
        ("weights", [1]),
        ("weights", [1, -1]),
        ("weights", [0, 0]),
        ("epsilon", -1),
        ("epsilon", float("nan")),
        ("tolerance", 0),
        ("tolerance", None),
        ("device", "abacus"),
    ],
)
def test_bad_arguments_are_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        solve_coupling(**{"targets": [0.0, 1.0], "groups": None, name: value})


def test_groups_must_be_given():
    with pytest.raises(TypeError, match="groups"):
        solve_coupling([0.0, 1.0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("groups", [None, np.arange(300) % 7])
def test_solving_and_sampling_on_a_gpu(groups):
    before = torch.cuda.get_rng_state()
    coupling = solve_coupling(smooth_chunks(300).cuda(), groups=groups)
    noise, target, indices = sample(coupling)
    assert noise.is_cuda and target.is_cuda and indices.is_cuda
    assert chi_squared(indices.cpu(), np.ones(300)) < 0.01
    on_cpu = next(CouplingSampler(coupling, 40_000, seed=1, return_indices=True, device="cpu"))
    assert torch.equal(on_cpu[0], noise.cpu()) and (on_cpu[2] == indices.cpu()).float().mean() > 0.99
    assert torch.equal(before, torch.cuda.get_rng_state())

"""Semidiscrete optimal transport from Gaussian noise to a set of targets, by annealed L-BFGS on the semi-dual."""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robowin.checks import check_count
from robowin.flow.coupling import Coupling, Targets, check_epsilon
from robowin.flow.semidual import MIN_TEMPERATURE, Block, Evaluation, NoiseSample, SemiDual, Support
from robowin.loading.device import check_device
from robowin.transforms.base import on_one_core

# The default epsilon, as a share of the scores' spread.
EPSILON_SHARE = 0.05
MIN_SAMPLE_SIZE = 512
# A small problem is solved past its tolerance, as far as a few steps of this many scores and noises take it.
CHEAP_SCORES = 5e7
CHEAP_STEPS = 10
CHEAP_SAMPLE_SIZE = 100_000
# A small block takes many brief operations. On a busy machine, threads wait far longer for each other at each.
MAX_POINTS_ON_ONE_CORE = 4096

LBFGS_HISTORY = 20
MAX_LBFGS_STEPS = 100
# In units of the spread. It bounds a step where the sample shows no curvature.
MAX_STEP_LENGTH = 2.0
MIN_SAMPLING_ERROR = 1e-8


def solve_coupling(
    targets: Any,
    *,
    groups: Any,
    weights: Any = None,
    epsilon: float | None = None,
    seed: int = 0,
    tolerance: float = 0.05,
    max_rounds: int = 40,
    device: torch.device | str | None = None,
) -> Coupling:
    """Find the potential under which Gaussian noise picks each of `targets [m, ...]` as often as its weight.

    Args:
        targets: A tensor, array or nested list of real numbers.
        groups: A label for each target; noise is coupled within a group. `None` makes one group of all, which
            harms a policy that is conditioned on observations.
        weights: `[m]`, in any scale; equal by default. A target of weight 0 is never picked.
        epsilon: The softmax's temperature; 0 picks the best score. The default is 5% of the scores' spread.
        seed: Seeds the noise. Global random state is never touched.
        tolerance: The chi-squared distance between picked and wanted frequencies above which this warns.
        max_rounds: The most samples of noise to fit.
        device: Where to compute; by default, where the targets are.
    """
    check_epsilon(epsilon)
    check_count("seed", seed, least=0)
    check_count("max_rounds", max_rounds)
    if not (isinstance(tolerance, Real) and 0 < float(tolerance) < math.inf):
        raise ValueError(f"tolerance must be a finite number above 0, not {tolerance!r}.")
    checked = Targets.from_arguments(targets, groups, weights)
    device = check_device(device) or checked.values.device
    support = Support(checked)
    blocks = list(support.make_blocks())
    epsilon = _choose_epsilon(blocks) if epsilon is None else float(epsilon)
    cheap_distance = _estimate_cheap_distance(blocks)
    rng = np.random.default_rng(seed)

    potential = np.zeros(len(support.weights))
    chi_squared = 0.0
    for block in blocks:
        is_small = block.mass.numel() <= MAX_POINTS_ON_ONE_CORE
        with torch.autocast(device.type, enabled=False), on_one_core() if is_small else nullcontext():
            annealer = _Annealer(SemiDual.from_block(block, device), epsilon, rng)
            block_potential, distance = annealer.solve(cheap_distance, tolerance, max_rounds)
        has_mass = block.mass > 0
        potential[block.point_ids[has_mass.numpy()]] = block_potential.cpu()[has_mass].numpy()
        chi_squared += distance * float(block.group_weights.sum())
    by_target = torch.from_numpy(support.expand_to_targets(potential))
    return Coupling(checked, by_target, epsilon, chi_squared, float(tolerance)).warn_unless_converged()


def _choose_epsilon(blocks: Sequence[Block]) -> float:
    variance = sum(float(block.spread.square() @ block.group_weights) for block in blocks)
    return EPSILON_SHARE * math.sqrt(variance)


def _estimate_cheap_distance(blocks: Sequence[Block]) -> float:
    """The chi-squared distance that costs little to reach and confirm, which takes `(M + 64) / distance` noises."""
    cost = sum(block.mass.numel() * (block.mass.shape[1] + 64) for block in blocks)
    widest = max(block.mass.shape[1] for block in blocks)
    return max(cost / CHEAP_SCORES, max(widest, 10) / CHEAP_SAMPLE_SIZE)


@dataclass(frozen=True)
class _Annealer:
    """Fits ever larger noise samples at ever lower temperatures, so that the costly rounds start almost solved."""

    dual: SemiDual
    epsilon: float
    rng: np.random.Generator

    def solve(self, cheap_distance: float, tolerance: float, max_rounds: int) -> tuple[Tensor, float]:
        """Find the potential `[G, M]`, in the targets' own units, and its chi-squared distance."""
        final_temperature = (self.epsilon / self.dual.spread).clamp(MIN_TEMPERATURE, 1 / MIN_TEMPERATURE)
        if self.epsilon == 0 and self.dual.points.shape[2] == 1:
            potential = self._solve_one_dimension()
            distance = self._estimate_distance(potential, final_temperature, min(cheap_distance, tolerance) / 8)
            return potential * self.dual.spread, distance

        potential = self._guess_potential()
        temperature = 0.5
        sample_size = MIN_SAMPLE_SIZE
        distance = 1.0
        scores_computed = 0
        for rounds_left in reversed(range(max_rounds)):
            sample = self._make_sample(sample_size)
            potential, error, steps = _run_lbfgs(self.dual, potential, final_temperature.clamp(min=temperature), sample)
            scores_computed += steps * sample_size * potential.numel()
            is_cheap = scores_computed < CHEAP_STEPS * CHEAP_SCORES
            goal = min(cheap_distance if is_cheap else math.inf, 0.8 * tolerance)
            precision = max(min(distance / 4, 1), error, goal) / 4
            distance = self._estimate_distance(potential, final_temperature, precision)
            if max(distance, error) <= goal or not rounds_left:
                # That estimate may have been a lucky one, so the one to report comes from fresh noise.
                distance = self._estimate_distance(potential, final_temperature, goal / 8)
                if distance <= 1.25 * goal:
                    break
            if distance > 2 * error:
                temperature /= 2
            wanted_error = max(min(max(distance, error) / 4, 0.5), 0.6 * goal)
            sample_size = max(math.ceil(sample_size * error / wanted_error), sample_size)
        return potential * self.dual.spread, distance

    def _solve_one_dimension(self) -> Tensor:
        """Solve in closed form, where iteration is slowest: neighbours tie at the quantile between them."""
        points, order = self.dual.points[:, :, 0].sort(dim=1)
        mass_below = self.dual.mass.gather(1, order).cumsum(dim=1)[:, :-1]
        increments = -points.diff(dim=1) * torch.special.ndtri(mass_below.clamp(1e-15, 1 - 1e-15))
        return torch.zeros_like(points).scatter(1, order[:, 1:], increments.cumsum(dim=1))

    def _guess_potential(self) -> Tensor:
        """Lower far points, which would win too often. A lone one gets its mass where noise passes that quantile."""
        radius = self.dual.points.norm(dim=2)
        quantile = -torch.special.ndtri(self.dual.mass.clamp(1e-12, 0.5))
        return -radius * (radius / 2).minimum(quantile)

    def _estimate_distance(self, potential: Tensor, temperature: Tensor, precision: float) -> float:
        """Estimate chi-squared to within `precision`. From `N` noises, its error is about `sqrt(2M) / N`."""
        size = math.ceil((math.sqrt(2 * potential.shape[1]) + 8) / precision)
        return self.dual.estimate_chi_squared(potential, temperature, self._make_sample(size))

    def _make_sample(self, size: int) -> NoiseSample:
        return NoiseSample(max(size, MIN_SAMPLE_SIZE), int(self.rng.integers(2**63)))


class _CurvaturePair(NamedTuple):
    """L-BFGS's `s` and `y` `[G, M]`, and `rho [G, 1]`: 1 over their product, or 0 where that shows no curvature."""

    step: Tensor
    gradient_change: Tensor
    rho: Tensor


def _run_lbfgs(
    dual: SemiDual, potential: Tensor, temperature: Tensor, sample: NoiseSample
) -> tuple[Tensor, float, int]:
    """Maximize each group's objective on `sample`, until the misfit is small beside the sampling error.

    Returns the potential `[G, M]`, that sampling error, and the number of steps taken.
    """
    current = dual.evaluate(potential, temperature, sample)
    history: deque[_CurvaturePair] = deque(maxlen=LBFGS_HISTORY)
    step_size = torch.ones_like(temperature)
    steps = 0
    while steps < MAX_LBFGS_STEPS:
        gradient = dual.mass - current.frequency
        error = _estimate_sampling_error(dual, current, sample)
        # About the mass that one noise gives a point. A lighter point cannot be fitted on this sample.
        resolution = error / dual.mass.shape[1]
        if dual.sum_ratios(gradient.square(), dual.mass + resolution) <= error / 4:
            break
        diagonal = _estimate_hessian_diagonal(dual.mass, current, temperature, resolution)
        step = _apply_inverse_hessian(gradient, diagonal, history)
        step *= step_size * (MAX_STEP_LENGTH / step.abs().amax(dim=1, keepdim=True)).clamp(max=1)
        trial = dual.evaluate(potential + step, temperature, sample)
        history.append(_make_curvature_pair(step, trial.frequency - current.frequency))
        # Each group accepts or rejects its own step.
        accepted = trial.objective >= current.objective
        potential = potential + step * accepted
        current = Evaluation(*(new.where(accepted, old) for new, old in zip(trial, current, strict=True)))
        step_size = (step_size * 4).clamp(max=1).where(accepted, step_size / 2)
        steps += 1
    return potential, _estimate_sampling_error(dual, current, sample), steps


def _estimate_sampling_error(dual: SemiDual, current: Evaluation, sample: NoiseSample) -> float:
    """The chi-squared distance that a perfect fit to a sample of this size would leave."""
    variance = current.second_moment - current.frequency.square()
    return max(dual.sum_ratios(variance, dual.mass.maximum(current.frequency)) / sample.size, MIN_SAMPLING_ERROR)


def _estimate_hessian_diagonal(mass: Tensor, current: Evaluation, temperature: Tensor, resolution: float) -> Tensor:
    """The Hessian's diagonal `[G, M]`, averaged over the way from each point's frequency to its mass."""
    softness = 1 - current.second_moment / current.frequency
    midway = ((mass.sqrt() + current.frequency.sqrt()) / 2).square()
    return (midway + resolution / 4) * (softness / temperature).maximum(1 / (1 + temperature))


def _apply_inverse_hessian(gradient: Tensor, diagonal: Tensor, history: Sequence[_CurvaturePair]) -> Tensor:
    """Turn `gradient` into a search direction by L-BFGS's two-loop recursion."""
    direction = gradient.clone()
    alphas = []
    for step, gradient_change, rho in reversed(history):
        alphas.append(rho * _dot(step, direction))
        direction -= alphas[-1] * gradient_change
    direction /= diagonal
    for (step, gradient_change, rho), alpha in zip(history, reversed(alphas), strict=True):
        direction += (alpha - rho * _dot(gradient_change, direction)) * step
    return direction


def _make_curvature_pair(step: Tensor, gradient_change: Tensor) -> _CurvaturePair:
    product = _dot(step, gradient_change)
    return _CurvaturePair(step, gradient_change, product.reciprocal().where(product > 1e-18, 0.0))


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dim=1, keepdim=True)

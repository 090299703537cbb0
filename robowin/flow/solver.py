"""Semidiscrete optimal transport from Gaussian noise to a set of targets."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robowin.checks import check_count
from robowin.flow.coupling import Coupling, Targets, check_epsilon
from robowin.flow.scoring import COLDEST, Block, Draws, Picks, Problem, Sites
from robowin.loading.device import check_device

MEMORY = 20
# In units of the spread. It bounds a step where the sample shows no curvature.
LONGEST_MOVE = 2.0
ROUNDING = 1e-8

EPSILON_SHARE = 0.05
MAX_STEPS = 100
MIN_DRAWS = 512
# A small problem is solved past its tolerance, as far as a few steps of this many scores and draws take it.
CHEAP_SCORES = 5e7
CHEAP_STEPS = 10
CHEAP_DRAWS = 100_000
MOST_SITES_ON_ONE_THREAD = 4096


class Secant(NamedTuple):
    """A past move `[G, M]`, the fall in the gradient along it, and 1 over their product `[G, 1]`, or 0."""

    move: Tensor
    fall: Tensor
    scale: Tensor


class Fit(NamedTuple):
    """A potential `[G, M]`, the chi-squared distance that the sample's finite size leaves, and the steps taken."""

    potential: Tensor
    sampling_error: float
    steps: int


def ascend(problem: Problem, potential: Tensor, temperature: Tensor, draws: Draws, max_steps: int) -> Fit:
    """Climb the dual objective until the misfit on `draws` is small beside their sampling error."""
    mass = problem.mass
    picks = problem.picks(potential, temperature, draws)
    secants: deque[Secant] = deque(maxlen=MEMORY)
    step, taken = torch.ones_like(temperature), 0
    while taken < max_steps:
        gradient, error = mass - picks.frequency, _sampling_error(problem, picks, draws)
        # About what one draw gives a site. A lighter site cannot be fitted on this sample, and is not chased.
        grain = error / mass.shape[1]
        if problem.average(gradient.square(), mass + grain) <= error / 4:
            break
        move = _direction(gradient, _curvature(mass, picks, temperature, grain), secants)
        move *= step * (LONGEST_MOVE / move.abs().amax(dim=1, keepdim=True)).clamp(max=1)
        tried = problem.picks(potential + move, temperature, draws)
        secants.append(_secant(move, tried.frequency - picks.frequency))
        rose = tried.objective >= picks.objective
        potential = potential + move * rose
        picks = Picks(*(new.where(rose, old) for new, old in zip(tried, picks, strict=True)))
        step = (step * 4).clamp(max=1).where(rose, step / 2)
        taken += 1
    return Fit(potential, _sampling_error(problem, picks, draws), taken)


def _sampling_error(problem: Problem, picks: Picks, draws: Draws) -> float:
    variance = picks.square - picks.frequency.square()
    return max(problem.average(variance, problem.mass.maximum(picks.frequency)) / draws.size, ROUNDING)


def _curvature(mass: Tensor, picks: Picks, temperature: Tensor, grain: float) -> Tensor:
    """The Hessian's diagonal, averaged over the way from each site's frequency to its mass."""
    contested = 1 - picks.square / picks.frequency
    midway = ((mass.sqrt() + picks.frequency.sqrt()) / 2).square()
    return (midway + grain / 4) * (contested / temperature).maximum(1 / (1 + temperature))


def _direction(gradient: Tensor, curvature: Tensor, secants: Sequence[Secant]) -> Tensor:
    """The two-loop recursion, which applies the inverse Hessian that `secants` imply."""
    direction, amounts = gradient.clone(), []
    for move, fall, scale in reversed(secants):
        amounts.append(scale * _dot(move, direction))
        direction -= amounts[-1] * fall
    direction /= curvature
    for (move, fall, scale), amount in zip(secants, reversed(amounts), strict=True):
        direction += (amount - scale * _dot(fall, direction)) * move
    return direction


def _secant(move: Tensor, fall: Tensor) -> Secant:
    product = _dot(move, fall)
    return Secant(move, fall, product.reciprocal().where(product > 1e-18, 0.0))


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dim=1, keepdim=True)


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
        groups: A label for each target; noise is coupled within a group. `None` makes one group of all, which
            harms a policy that is conditioned on observations.
        weights: `[m]`, in any scale; equal by default. A target of weight 0 is never picked.
        epsilon: The softmax's temperature; 0 picks the best score. The default is 5% of the scores' spread.
        tolerance: The chi-squared distance between picked and wanted frequencies above which this warns.
        max_rounds: The most samples of noise to fit.
        device: Where to compute; by default, where the targets are.
    """
    check_epsilon(epsilon)
    check_count("seed", seed, least=0)
    check_count("max_rounds", max_rounds)
    if not (isinstance(tolerance, Real) and 0 < float(tolerance) < math.inf):
        raise ValueError(f"tolerance must be a finite number above 0, not {tolerance!r}.")
    checked = Targets.checked(targets, groups, weights)
    sites = Sites(checked)
    blocks = list(sites.blocks())
    epsilon = _default_epsilon(blocks) if epsilon is None else float(epsilon)
    affordable, seeds = _affordable_distance(blocks), np.random.default_rng(seed)
    device = check_device(device) or checked.values.device
    potential, distance = np.zeros(len(sites.weights)), 0.0
    for block in blocks:
        with torch.autocast(device.type, enabled=False), _useful_threads(block):
            search = _Search(Problem.of(block, device), epsilon, seeds)
            found, misfit = search.run(affordable, tolerance, max_rounds)
        real = block.mass > 0
        potential[block.sites[real.numpy()]] = found.cpu()[real].numpy()
        distance += misfit * float(block.group_weights.sum())
    by_target = torch.from_numpy(sites.to_targets(potential, len(checked)))
    return Coupling(checked, by_target, epsilon, distance, float(tolerance)).warn_unless_converged()


@contextmanager
def _useful_threads(block: Block) -> Iterator[None]:
    """A small block takes many brief operations. On a busy machine, threads wait far longer for each other at each."""
    threads = torch.get_num_threads()
    torch.set_num_threads(threads if block.mass.numel() > MOST_SITES_ON_ONE_THREAD else 1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _default_epsilon(blocks: Sequence[Block]) -> float:
    variance = sum(float(block.spread.square() @ block.group_weights) for block in blocks)
    return EPSILON_SHARE * math.sqrt(variance)


def _affordable_distance(blocks: Sequence[Block]) -> float:
    """Reaching and then confirming a distance takes about `(M + 64) / distance` draws for each site."""
    cost = sum(block.mass.numel() * (block.mass.shape[1] + 64) for block in blocks)
    widest = max(block.mass.shape[1] for block in blocks)
    return max(cost / CHEAP_SCORES, max(widest, 10) / CHEAP_DRAWS)


@dataclass(frozen=True)
class _Search:
    """Fits ever larger samples at ever lower temperatures, so that the costly rounds start almost solved."""

    problem: Problem
    epsilon: float
    seeds: np.random.Generator

    def run(self, affordable: float, tolerance: float, max_rounds: int) -> tuple[Tensor, float]:
        """The potential `[G, M]` in the targets' own units, and its chi-squared distance."""
        coldest = (self.epsilon / self.problem.spread).clamp(COLDEST, 1 / COLDEST)
        if self.epsilon == 0 and self.problem.points.shape[2] == 1:
            exact = self._on_a_line()
            return exact * self.problem.spread, self._distance(exact, coldest, noise=min(affordable, tolerance) / 8)
        potential, warmth, size, distance, scores = self._first_guess(), 0.5, MIN_DRAWS, 1.0, 0
        for rounds_left in reversed(range(max_rounds)):
            temperature = coldest.clamp(min=warmth)
            potential, error, steps = ascend(self.problem, potential, temperature, self._draws(size), MAX_STEPS)
            scores += steps * size * potential.numel()
            goal = min(affordable if scores < CHEAP_STEPS * CHEAP_SCORES else math.inf, 0.8 * tolerance)
            distance = self._distance(potential, coldest, noise=max(min(distance / 4, 1), error, goal) / 4)
            if max(distance, error) <= goal or not rounds_left:
                # That estimate may have been a lucky one, so the one to report is drawn afresh.
                distance = self._distance(potential, coldest, noise=goal / 8)
                if distance <= 1.25 * goal:
                    break
            if distance > 2 * error:
                warmth /= 2
            wanted_error = max(min(max(distance, error) / 4, 0.5), 0.6 * goal)
            size = max(math.ceil(size * error / wanted_error), size)
        return potential * self.problem.spread, distance

    def _on_a_line(self) -> Tensor:
        """The case that iteration is slowest at has a closed form: neighbours tie at the quantile between them."""
        places, order = self.problem.points[:, :, 0].sort(dim=1)
        below = self.problem.mass.gather(1, order).cumsum(dim=1)[:, :-1]
        rises = -places.diff(dim=1) * torch.special.ndtri(below.clamp(1e-15, 1 - 1e-15))
        return torch.zeros_like(places).scatter(1, order[:, 1:], rises.cumsum(dim=1))

    def _first_guess(self) -> Tensor:
        """Far sites would win too often. A lone one gets its mass where the noise passes that quantile."""
        radius = self.problem.points.norm(dim=2)
        quantile = -torch.special.ndtri(self.problem.mass.clamp(1e-12, 0.5))
        return -radius * (radius / 2).minimum(quantile)

    def _distance(self, potential: Tensor, temperature: Tensor, noise: float) -> float:
        """An estimate from enough draws `N` that its own noise, about `sqrt(2M) / N`, is below `noise`."""
        size = math.ceil((math.sqrt(2 * potential.shape[1]) + 8) / noise)
        return self.problem.chi_squared(potential, temperature, self._draws(size))

    def _draws(self, size: int) -> Draws:
        return Draws(max(size, MIN_DRAWS), int(self.seeds.integers(2**63)))

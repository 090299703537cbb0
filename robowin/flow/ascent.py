"""L-BFGS on one fixed sample of noise, with a memory and a step size for each group."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from robowin.flow.scoring import Draws, Picks, Problem

MEMORY = 20
# In units of the spread. It bounds a step where the sample shows no curvature.
LONGEST_MOVE = 2.0
ROUNDING = 1e-8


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

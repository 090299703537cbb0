"""Several steps as one."""

from collections.abc import Iterable, Sequence
from typing import Any

from robowin.transforms.batching import Chain, Step, flattened, run_as_batch


class Compose(Chain):
    """Apply `steps` in order. Ours run once a batch, up to the first callable that takes only a sample."""

    def __init__(self, steps: Iterable[Step]) -> None:
        if not isinstance(steps, Iterable):
            raise TypeError(f"Compose takes a list of callables, not {steps!r}.")
        self.steps: Sequence[Any] = tuple(flattened(steps))
        if strays := [step for step in self.steps if not callable(step)]:
            raise TypeError(f"Compose takes a list of callables, and this one holds {strays[0]!r}.")

    def __repr__(self) -> str:
        return f"Compose({list(self.steps)})"

    def __call__(self, sample: Any) -> Any:
        for step in self.steps:
            sample = step(sample)
        return sample

    def apply_batch(self, batch: Any) -> Any:
        return run_as_batch(self.steps, batch)

    def inverse(self, sample: Any) -> Any:
        """Undo the steps, last first. Each must have an `inverse`."""
        if final := [step for step in self.steps if not hasattr(step, "inverse")]:
            raise TypeError(f"{final[0]!r} has no inverse. Compose the steps to be undone without it.")
        for step in reversed(self.steps):
            sample = step.inverse(sample)
        return sample

"""`compare`: a table and a plot of results, with ratios only between those that agree."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

from benchmarks.act.agreement import FED_PASSES, Result, differences, loss_gap, pixel_gap
from benchmarks.act.backends import BACKENDS
from benchmarks.act.plot import draw
from benchmarks.act.run import RESULTS

RATES = ("first_epoch_rate", "later_epoch_rate")
READING = ("backend", "open s", "first batch s", "first epoch /s", "later epochs /s", "peak MB", "ratio", "data")
TRAINING = ("backend", "cold ms", "cold wait", "warm ms", "warm wait", "ceiling ms", "last loss", "ratio")


def compare(places: Sequence[Path], baseline_name: str | None, plot: Path) -> bool:
    """Print and draw the results in these folders and files, and return whether they all agree."""
    results = _load(places)
    baseline = _baseline(results, baseline_name)
    found = [differences(result, baseline, _twin(result, [baseline, *results])) for result in results]
    # A baseline that is not repeatable supports no ratio.
    references = [None if own or differences(baseline, baseline, baseline) else baseline for own in found]
    print(f"{baseline['experiment']['name']} on {baseline['environment']['device']}: medians of the rounds,")
    print(f"with the range of each rate. Ratios are to {baseline['backend']}: first and later, or cold and warm.\n")
    print(_table([READING, *map(_reading_row, results, references)]), end="\n\n")
    print(_table([TRAINING, *map(_training_row, results, references)]), end="\n\n")
    for result, own in zip(results, found, strict=True):
        if result["decoder"]:
            slow = "" if result["decoder"] == "torchcodec" else ", not with its faster torchcodec"
            print(f"{result['backend']} decoded with {result['decoder']}{slow}.")
        for difference in own:
            print(f"No ratio for {result['backend']}: {difference}.")
    draw(results, [reference is not None for reference in references], plot)
    print(f"Saved {plot}.")
    return not any(found)


def _load(places: Sequence[Path]) -> list[Result]:
    paths = [path for place in places for path in (place.glob(f"{RESULTS}/*.json") if place.is_dir() else [place])]
    if not paths:
        raise ValueError(f"There are no results in {', '.join(map(str, places))}. Make some with the run command.")
    return sorted(map(Result.load, paths), key=lambda result: list(BACKENDS).index(result["backend"]))


def _baseline(results: Sequence[Result], name: str | None) -> Result:
    for result in results:
        if name in (None, result["backend"]):
            return result
    raise ValueError(f"--baseline is {name!r}. Choose from {[result['backend'] for result in results]}.")


def _twin(result: Result, candidates: Sequence[Result]) -> Result:
    """The first that read the same bytes in the same setting, which may be `result` itself."""
    keys = ("pictures", "experiment", "environment")
    return next(other for other in candidates if all(other[key] == result[key] for key in keys))


def _reading_row(result: Result, baseline: Result | None) -> list[str]:
    seconds = [f"{median(result.reading(figure)):.3f}" for figure in ("open_s", "first_batch_s")]
    rates = [f"{median(each):,.0f} ({min(each):,.0f}-{max(each):,.0f})" for each in map(result.reading, RATES)]
    row = [result["backend"], *seconds, *rates, f"{result['peak_bytes'] / 1e6:,.0f}"]
    if baseline is None:
        return [*row, "-", "differs"]
    ratios = [median(result.reading(rate)) / median(baseline.reading(rate)) for rate in RATES]
    within = f"within {pixel_gap(result, baseline):.1f} levels, loss {loss_gap(result, baseline):.2%}"
    return [*row, _ratios(ratios), "exact" if result["pictures"] == baseline["pictures"] else within]


def _training_row(result: Result, baseline: Result | None) -> list[str]:
    row = [result["backend"]]
    for name in FED_PASSES:
        row += [f"{result.training(name, 'step_s') * 1e3:.1f}", f"{result.training(name, 'wait_share'):.2%}"]
    row += [f"{result.training('ceiling', 'step_s') * 1e3:.1f}", f"{result.fed_passes[0]['losses'][-1]:.4f}"]
    if baseline is None:
        return [*row, "-"]
    return [*row, _ratios([baseline.training(name, "step_s") / result.training(name, "step_s") for name in FED_PASSES])]


def _ratios(ratios: Sequence[float]) -> str:
    return " ".join(f"{ratio:.2f}x" for ratio in ratios)


def _table(rows: Sequence[Sequence[str]]) -> str:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows)

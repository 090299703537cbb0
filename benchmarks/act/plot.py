"""The picture that `compare` draws."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.act.agreement import FED_PASSES, Result


def draw(results: Sequence[Result], agrees: Sequence[bool], path: Path) -> None:
    figure = Figure(figsize=(14, 2 + 0.6 * len(results)), layout="constrained")
    rates, steps, memory = figure.subplots(1, 3, sharey=True)
    epochs = {"first epoch": "first_epoch_rate", "later epochs": "later_epoch_rate"}
    _bars(rates, "Samples a second", {k: [median(each.reading(v)) for each in results] for k, v in epochs.items()})
    passes = {name: [each.training(name, "step_s") * 1e3 for each in results] for name in (*FED_PASSES, "ceiling")}
    _bars(steps, "Milliseconds a training step", passes)
    _bars(memory, "Peak memory, MB", {"reading": [each["peak_bytes"] / 1e6 for each in results]})
    names = [each["backend"] + ("" if ok else "\n(not comparable)") for each, ok in zip(results, agrees, strict=True)]
    rates.set_yticks(range(len(results)), names)
    rates.invert_yaxis()
    figure.suptitle(results[0]["experiment"]["name"], parse_math=False)
    figure.savefig(path)


def _bars(axes: Any, title: str, series: Mapping[str, Sequence[float]]) -> None:
    height = 0.8 / len(series)
    for number, (label, values) in enumerate(series.items()):
        places = np.arange(len(values)) - 0.4 + (number + 0.5) * height
        axes.bar_label(axes.barh(places, values, height, label=label), fmt="{:,.0f}", padding=2, fontsize=8)
    axes.margins(x=0.15)
    axes.set_title(title)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.08), ncols=len(series), frameon=False)

"""Draw the results of lerobot_reader.py: python benchmarks/plot.py RESULTS.json docs/speed.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

BARS = {
    "cache off": (False, "later", "#b8c2cc"),
    "first epoch": ("auto", "first", "#6aa6d6"),
    "later epochs": ("auto", "later", "#1f5c99"),
}

results = [row for row in json.loads(Path(sys.argv[1]).read_text()) if row["interface"] == "Loader"]
works = list(dict.fromkeys(row["work"] for row in results if row["cache"] == "auto"))
figure = Figure((8, 0.52 * len(works) + 1), layout="constrained")
axes = figure.subplots()
for place, (label, (cache, rate, colour)) in enumerate(BARS.items()):
    rows = [row for row in results if row["cache"] == cache and row["work"] in works]
    ratios = [row[rate] / row["peer"] for row in rows]
    heights = [works.index(row["work"]) + (place - 1) * 0.28 for row in rows]
    bars = axes.barh(heights, [ratio - 1 for ratio in ratios], 0.28, left=1, color=colour, label=label)
    axes.bar_label(bars, [f"{ratio:.{int(ratio < 10)}f}x" for ratio in ratios], padding=2, fontsize=8)
axes.set(xscale="log", xlim=(1, 2000), xlabel="Samples a second under Loader, as a multiple of LeRobot's")
axes.set_xticks([1, 10, 100, 1000], ["1x", "10x", "100x", "1,000x"])
axes.set_yticks(range(len(works)), works)
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False, loc="lower right")
figure.savefig(sys.argv[2], dpi=100)

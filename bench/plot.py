"""Draws the plots of docs/performance.md from the JSON of `muster bench`.

python bench/plot.py sync.json sync.png "staleness p99, ms" "CPU, cores"
"""

import json
import re
import statistics
import sys
from pathlib import Path

from matplotlib import pyplot
from matplotlib.ticker import NullFormatter, StrMethodFormatter


def main(source: str, image: str, *measures: str) -> None:
    report = json.loads(Path(source).read_text())
    figure, panels = pyplot.subplots(1, len(measures), figsize=(4.5 * len(measures), 3.2), squeeze=False)
    for panel, measure in zip(panels[0], measures, strict=True):
        rows = [row for row in report["rows"] if row["measure"] == measure]
        sizes = [int(re.findall(r"\d+", row["load"])[0]) for row in rows]
        for column, (name, colour) in enumerate(zip(report["columns"], ["#c77700", "#1f62c9"], strict=True)):
            medians = [statistics.median(row["samples"][column]) for row in rows]
            panel.plot(sizes, medians, marker="o", label=name.capitalize(), color=colour)
        panel.set(title=measure, xlabel="nodes", xscale="log", yscale="log" if "ms" in measure else "linear")
        panel.set_xticks(sizes, list(map(str, sizes)))
        panel.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_minor_formatter(NullFormatter())
        panel.grid(alpha=0.3)
    panels[0][0].legend()
    figure.savefig(image, dpi=100, bbox_inches="tight")


if __name__ == "__main__":
    main(*sys.argv[1:])

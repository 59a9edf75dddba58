"""Draws the charts in docs/images from what `race --json` and `ordering --json` wrote in .tools."""

import json

import matplotlib.pyplot as plt
from matplotlib.ticker import EngFormatter

from benchmarks.race import WORKS
from benchmarks.report import figure
from benchmarks.servers import ROOT

OURS, THEIRS = "#2563eb", "#9aa4b2"
SHOWN = [
    "durable", "memory", "waiting-100", "waiting-1", "durable-4k", "memory-4k", "latency-durable", "latency-memory",
]  # fmt: skip
plt.rcParams |= {
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def save(name: str) -> None:
    plt.tight_layout()
    plt.savefig(ROOT / "docs/images" / name, metadata={"Date": None, "Creator": None})


def race() -> None:
    works = json.loads((ROOT / ".tools/race.json").read_text())
    _, axes = plt.subplots(len(SHOWN) // 2, 2, figsize=(9.5, 7.2), height_ratios=[7, 5, 3, 3])
    for title, plot in zip([WORKS[name].title for name in SHOWN], axes.flat):
        values = {name: figures[0] for name, figures in works[title].items()}
        bars = plot.barh(
            list(values), list(values.values()), color=[OURS if "HanMQ" in name else THEIRS for name in values]
        )
        plot.bar_label(bars, list(map(figure, values.values())), padding=3)
        unit = "p50 in µs, less is better" if title.startswith("One") else "messages a second"
        plot.set_title(f"{title}\n({unit})", loc="left", fontsize=9, fontweight="bold")
        plot.xaxis.set_major_formatter(EngFormatter())
        plot.margins(x=0.2)
        plot.invert_yaxis()
    save("race.svg")


def shares() -> None:
    systems = json.loads((ROOT / ".tools/ordering.json").read_text())["pool"]
    _, plot = plt.subplots(figsize=(7, 3.2))
    for (name, by_size), offset, color in zip(systems.items(), (-0.2, 0.2), (OURS, THEIRS)):
        plot.bar([int(size) + offset for size in by_size], list(by_size.values()), 0.4, label=name, color=color)
    sizes = range(1, 11)
    plot.plot(sizes, [100 * size / sum(sizes) for size in sizes], "k_", markersize=32, label="Expected")
    plot.set(xticks=sizes, xlabel="Transfer size (160 channels, prepare 0 to 0.5 s)", ylabel="Share of messages, %")
    plot.legend(frameon=False, markerscale=0.5)
    save("shares.svg")


if __name__ == "__main__":
    race()
    shares()

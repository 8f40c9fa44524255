"""The pictures: every ratio that has a target, and gzip's size against its speed of random reads."""

import json

import matplotlib
from matplotlib.figure import Figure

matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tfrfs", "font.size": 8}
BLUE, ORANGE = "#2a7ab0", "#d9822b"
LINES = {"tfrfs": (BLUE, "o-", 3), "tfrfs's default": (BLUE, "*", 12), "ArrayRecord": (ORANGE, "s-", 3)}


def draw(results):
    rows = list(map(json.loads, results.read_text().splitlines()))
    for key, figure_of, name in (("target", ratios, "performance.svg"), ("chart", curves, "gzip.svg")):
        if chosen := [row for row in rows if row.get(key)]:
            figure_of(chosen).savefig(results.with_name(name), metadata={"Date": None, "Creator": None})


def curves(rows):
    charts = list(dict.fromkeys(row["chart"] for row in rows))
    figure = Figure((8, 3 * -(-len(charts) // 2)), layout="constrained")
    for place, chart in enumerate(charts, 1):
        axes = figure.add_subplot(-(-len(charts) // 2), 2, place, title=chart.capitalize(), yscale="log")
        for line, (colour, style, size) in LINES.items():
            points = [row for row in rows if (row["chart"], row["line"]) == (chart, line) and row["x"] < 2.2]
            axes.plot(*([row[axis] for row in points] for axis in "xy"), style, color=colour, ms=size, label=line)
            for row in points:
                axes.annotate(row["label"], (row["x"], row["y"]), (4, -7), textcoords="offset points", color=colour)
        plain_log_labels(axes.yaxis)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.supxlabel("size, as a multiple of TensorFlow's gzip (labels: chunk_size, and records in a group)")
    figure.supylabel("thousands of single reads a second")
    return figure


def plain_log_labels(axis):
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(lambda value, _: f"{value:g}" if str(value)[0] in "25" else "")


def ratios(rows):
    figure = Figure((8, 0.9 + 0.19 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    colours = [BLUE if row["met"] else ORANGE for row in rows]
    axes.barh(places, [row["ratio"] - 1 for row in rows], 0.7, left=1, color=colours)
    axes.scatter([row["target"] for row in rows], places, marker="|", color="black", zorder=3, label="target")
    for place, row in enumerate(rows):
        axes.text(1.06 * max(1, row["ratio"], row["target"]), place, f"{row['ratio']:.3g}", va="center")
    axes.set_yticks(places, [row["job"] for row in rows])
    axes.set_xscale("log")
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel="times as fast as the peer or baseline (orange: short of its target)")
    plain_log_labels(axes.xaxis)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="center right", frameon=False)
    return figure

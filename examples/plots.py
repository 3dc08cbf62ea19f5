"""compare.py's figure: accuracy curves and, as diagnostics, matrices, loss curves and a t-SNE."""

from __future__ import annotations

__lazy_modules__ = ["hidden_tsne"]  # scikit-learn takes a second to import

import csv
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from textwrap import fill
from typing import Any

import hidden_tsne
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from run_groups import Curve, RunGroup, escape_control_characters, log_note

type Panel = Callable[[Axes], None]
type Losses = dict[tuple[str, str, str], dict[str, float]]  # (task, stage, step) -> term -> value

MARKERS = "os^Dv<>"  # 7 markers and 10 colors give 70 distinct pairs
STYLE: Any = {
    "text.parse_math": False,  # a $ in a name stays text
    "pdf.fonttype": 42,  # publishers reject the default, Type 3
    "axes.titlesize": 10,
    "legend.fontsize": 9,
    "legend.frameon": False,
}


def wrap_text(text: str, width: int = 50) -> str:
    return fill(escape_control_characters(text), width)


def draw_curves(axes: Axes, curves: list[Curve]) -> None:
    """Draw the mean over seeds, with a band of one standard deviation."""
    lines = []
    for index, (_, accuracies) in enumerate(curves):
        task_numbers = np.arange(len(accuracies)) + 1
        mean = np.array([fmean(values) if values else np.nan for values in accuracies])
        std = np.array([stdev(values) if len(values) > 1 else 0 for values in accuracies])
        color, marker = f"C{index % 10}", MARKERS[index % len(MARKERS)]
        lines += axes.plot(task_numbers, mean, color=color, marker=marker, markersize=4)
        axes.fill_between(task_numbers, mean - std, mean + std, color=color, alpha=0.2, linewidth=0)
    axes.set(xlabel="Completed tasks", ylabel="Accuracy (%)")
    axes.set_xlim(0.7, max(len(curve.accuracies) for curve in curves) + 0.3)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    # A legend that collects the labels itself omits those that start with an underscore.
    names = [wrap_text(curve.name, 65) for curve in curves]
    if len(names) <= 4 and max(map(len, names)) <= 25:
        axes.legend(lines, names)
    else:  # it would cover the curves
        axes.figure.legend(lines, names, loc="outside upper left")


def compute_mean_matrix(group: RunGroup) -> np.ndarray:
    """Return the mean over seeds, [after task, on task]; NaN where a task was not evaluated."""
    task_count = len(group.key.task_names)
    matrices = np.full((len(group.seeds), task_count, task_count), np.nan)
    for matrix, seed in zip(matrices, group.seeds.values(), strict=True):
        for index, row in enumerate(seed.record.get("accuracy_matrix", [])):
            matrix[index, : len(row)] = np.array(row, float)
    return matrices.mean(0)


def draw_matrix(axes: Axes, name: str, matrix: np.ndarray) -> None:
    edge, font_size = len(matrix) + 0.5, min(10, 120 / len(matrix))
    extent = (0.5, edge, edge, 0.5)
    axes.imshow(matrix, "viridis", vmin=0, vmax=100, extent=extent, aspect="auto")
    for row, column in np.argwhere(~np.isnan(matrix)).tolist():
        color = "black" if matrix[row, column] > 55 else "white"
        style: Any = {"ha": "center", "va": "center", "color": color, "size": font_size}
        axes.text(column + 1, row + 1, f"{matrix[row, column]:.0f}", **style)
    axes.set(title=wrap_text(f"Accuracy (%): {name}"), xlabel="On task", ylabel="After task")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))


def read_losses(path: Path) -> Losses:
    """Return each step's loss terms, in the order of training."""
    losses: Losses = defaultdict(dict)
    try:
        with path.open(newline="", encoding="utf-8") as file:
            for task, stage, step, term, value in list(csv.reader(file))[1:]:
                losses[task, stage, step][term] = float(value)
    except (OSError, ValueError, csv.Error) as error:
        log_note(f"cannot plot all of {path}: {error}")
    return losses


def draw_losses(axes: Axes, title: str, losses: Losses) -> None:
    terms = list(dict.fromkeys(term for values in losses.values() for term in values))
    table = [[values.get(term, np.nan) for term in terms] for values in losses.values()]
    axes.set_yscale("symlog", linthresh=0.01)  # terms differ by orders of magnitude, and may be 0
    lines = axes.plot(np.arange(len(losses)) + 1, table, linewidth=0.8)
    _, task_starts = np.unique([task for task, _, _ in losses], return_index=True)
    for start in task_starts:
        axes.axvline(start + 0.5, color="gray", linewidth=0.6, linestyle=":")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(title=wrap_text(title), xlabel="Step (a dotted line starts a task)")
    axes.legend(lines, map(wrap_text, terms), loc="upper left", bbox_to_anchor=(1, 1))


def draw_tsne(axes: Axes, name: str, points: np.ndarray, labels: list[str]) -> None:
    distinct_labels = list(dict.fromkeys(labels))
    clusters = [points[np.array(labels) == label] for label in distinct_labels]
    handles = [axes.scatter(cluster[:, 0], cluster[:, 1], s=12) for cluster in clusters]
    axes.set(title=wrap_text(f"t-SNE of h: {name}"), xticks=[], yticks=[])
    names = [wrap_text(label, 18) for label in distinct_labels]
    axes.legend(handles, names, fontsize=7, loc="upper left", bbox_to_anchor=(1, 1))


def create_diagnostic_panels(group: RunGroup) -> list[Panel]:
    """Return a panel for the accuracy matrix and, of the first seed, the losses and the t-SNE."""
    panels: list[Panel] = []
    matrix, seed = compute_mean_matrix(group), min(group.seeds)
    if not np.isnan(matrix[:-1]).all():  # --no-matrix stores only the last row
        panels.append(partial(draw_matrix, name=group.name, matrix=matrix))
    if not (directory := group.first_seed.directory):
        return panels
    if losses := read_losses(directory / f"losses-{seed}.csv"):
        title = f"Losses of seed {seed}: {group.name}"
        panels.append(partial(draw_losses, title=title, losses=losses))
    try:
        if script := hidden_tsne.import_script(group.key.script):
            points, labels = hidden_tsne.compute_tsne(script, directory, seed)
            panels.append(partial(draw_tsne, name=group.name, points=points, labels=labels))
    except Exception as error:  # a script that was edited since the run can fail in any way
        log_note(f"no t-SNE of {directory}: {error}")
    return panels


def save_comparison(groups: list[RunGroup], path: Path, diagnostics: bool = False) -> Figure | None:
    """Save the figure in the format of the path's suffix. Return None if it would be empty."""
    curves = [group.curve for group in groups if any(group.curve.accuracies)]
    panels: list[Panel] = [partial(draw_curves, curves=curves)] if curves else []
    for group in groups if diagnostics else []:
        panels += create_diagnostic_panels(group)
    if not panels:
        return None
    column_count = 2 if len(panels) == 4 else min(len(panels), 3)
    row_count = math.ceil(len(panels) / column_count)
    size = 5.5 * column_count, 3.4 * row_count + 0.25 * len(curves)  # the legend needs height
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=size, layout="constrained")
        for number, draw_panel in enumerate(panels, 1):
            draw_panel(figure.add_subplot(row_count, column_count, number))
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, format=path.suffix[1:] or "png", dpi=110 if diagnostics else 200)
    return figure

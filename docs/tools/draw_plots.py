"""Redraw the docs' plots.

    python docs/tools/draw_plots.py [NAME ...]

`banking77` and `distillation` come from recorded runs. The others train on a sample with MiniLM,
for a minute or two each, and keep that run in runs/plots/.
"""

import argparse
import json
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

import matplotlib
import numpy as np
import plots
import torch
from matplotlib.figure import Figure
from run_groups import Curve, collect_accuracies
from sklearn.manifold import TSNE

import classic
import common
import increprotonet
import sckd

DOCS = Path(__file__).parents[1]
RESULTS = DOCS / "results"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
BANKING77_FILES = {
    "SCKD": "sckd-banking77.json",
    "DER++": "der-banking77.json",
    "Fine-tuning": "sckd-banking77-finetune.json",
}


def train_on_sample(script: ModuleType, sample: str, name: str, **settings: Any) -> Any:
    """Train `script` on examples/SAMPLE into runs/plots/NAME, and return its Config."""
    data, out = DOCS.parent / "examples" / sample, f"runs/plots/{name}"
    config = script.Config(data=data, encoder=ENCODER, out=out, overwrite=True, **settings)
    script.train(config)
    return config


def draw_banking77(figure: Figure) -> None:
    """The accuracy after each task: the mean and the standard deviation over all recorded seeds."""
    curves = []
    for name, file_name in BANKING77_FILES.items():
        records = json.loads((RESULTS / file_name).read_bytes())["runs"]
        if not all(accuracies := collect_accuracies(records)):
            sys.exit(f"error: {file_name} lacks some tasks' accuracy; record it with --matrix")
        curves.append(Curve(name, accuracies))
    figure.set_size_inches(7, 3.4)
    plots.draw_curves(axes := figure.subplots(), curves)
    axes.set(xlabel="Completed tasks (Banking77, 11 new intents each)", ylim=(0, 100))


def draw_sckd(figure: Figure) -> None:
    """Each unweighted loss term during the second task."""
    losses = plots.read_losses(Path(train_on_sample(sckd, "relations", "sckd").out, "losses-0.csv"))
    titles = {"adapt": "step 1: adapt", "task": "step 6: the task", "memory": "step 7: the memory"}
    panels = figure.subplots(1, len(titles), sharey=True)
    for axes, (stage, title) in zip(panels, titles.items(), strict=True):
        steps = [terms for key, terms in losses.items() if key[:2] == ("2", stage)]
        for name in ("csf", "pd", "dtr", "con", "rd", "fd"):
            values = [terms[name] for terms in steps if name in terms]
            axes.plot(range(1, len(values) + 1), values, label=f"L_{name}")
        axes.set(title=title, xlabel="batch", yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")  # the default needs math text, which STYLE disables
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")


def draw_classic(figure: Figure) -> None:
    """Each task's mask over the first adapter's hidden units."""
    variants = {"default: a mask starts on the claimed units": True, "--no-inherit": False}
    colors = np.array([(1, 1, 1), (0.12, 0.47, 0.71), (1, 0.5, 0.05), (0.17, 0.63, 0.17)])
    for axes, (title, inherit) in zip(figure.subplots(2, 1), variants.items(), strict=True):
        name = f"classic-{inherit}"
        model = classic.load(train_on_sample(classic, "aspects", name, epochs=10, inherit=inherit))
        unit_count = model.adapters[0].input_projection.out_features
        is_open = (model.masks[:, 0, :unit_count] > 0.5).cpu().numpy()  # [tasks, units]
        claiming_tasks = is_open.argmax(0) + 1
        order = np.lexsort(~is_open[::-1])  # the first task's units, then the second's, …
        image = colors[(is_open * claiming_tasks)[:, order]]
        axes.imshow(image, aspect="auto", interpolation="none")
        axes.set(title=title, yticks=range(3), yticklabels=[f"mask {t}" for t in (1, 2, 3)])
    axes.set(xlabel="units, sorted. Color: the task that claimed the unit. White: closed")


def draw_increprotonet(figure: Figure) -> None:
    """The test examples and the prototypes in one t-SNE, without and with the alignment."""
    config = train_on_sample(increprotonet, "relations", "increprotonet", base_steps=60)
    model = increprotonet.load(config)
    examples = common.collect_examples(common.load_tasks(config), "test")
    f, g = model.embed(model.encoder.tokenizer(examples))
    base, novel = model.prototypes, torch.stack(list(model.novel.values()))
    queries = {"before: (f + g)/2": (f + g) / 2, "after: z": increprotonet.align(f, g, base, novel)}
    points = TSNE(random_state=0).fit_transform(torch.cat([*queries.values(), base, novel]).cpu())
    *query_points, prototype_points = np.split(points, [len(examples), 2 * len(examples)])
    colors = {label: "C0" if label in model.base else "C1" for label in model.labels}
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, title, panel_points in zip(panels, queries, query_points, strict=True):
        axes.scatter(*panel_points.T, s=10, c=[colors[example.label] for example in examples])
        axes.scatter(*prototype_points.T, s=150, c=[*colors.values()], marker="*", edgecolors="k")
        axes.set(title=title, xticks=[], yticks=[])
    figure.supxlabel("dots: test examples; stars: prototypes; blue: base; orange: novel", size=10)


def draw_distillation(figure: Figure) -> None:
    """The student's accuracy against its KL divergence from the teacher, for each objective."""
    axes = figure.subplots()
    for path in sorted(RESULTS.glob("distillation-*.json")):
        name, results = path.stem.removeprefix("distillation-"), json.loads(path.read_bytes())
        if name == "teacher":
            continue
        point = results["mean"]["kl"], results["mean"]["accuracy"]
        axes.errorbar(*point, results["std"]["accuracy"], fmt="o", color="C0", elinewidth=0.5)
        offset, alignment = ((-6, -3), "right") if name in ("sskd", "kd") else ((5, 1), "left")
        axes.annotate(name, point, offset, textcoords="offset points", ha=alignment)
    axes.set(xlabel="KL from the teacher (nats)", ylabel="Student accuracy (%)", xlim=(0.1, 0.9))


PLOTS = {
    "banking77": draw_banking77,
    "sckd": draw_sckd,
    "classic": draw_classic,
    "increprotonet": draw_increprotonet,
    "distillation": draw_distillation,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", choices=PLOTS, help="the plots to draw (default: all)")
    for name in parser.parse_args().names or PLOTS:
        with matplotlib.rc_context(plots.STYLE):
            PLOTS[name](figure := Figure(figsize=(9, 3.2), layout="constrained"))
            figure.savefig(DOCS / f"{name}.png", dpi=100)


if __name__ == "__main__":
    main()

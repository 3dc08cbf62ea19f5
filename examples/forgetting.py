"""A first lesson: watch a network forget, and test the DER paper's account of why replay works.

Six methods learn the digits two at a time, from the same weights and the same stream. The paper
claims that logits stored during training (DER) lose nothing against logits stored at each task's
end (FDR), and that they give flatter minima and better calibration than either FDR or labels (ER).

    python examples/forgetting.py                      # MNIST
    python examples/forgetting.py --data seq-digits    # seconds, with no download

Each method has the authors' settings. FDR here is DER, with its settings, but with logits from each
task's end. The plot needs matplotlib: pip install -e ".[plot]"
"""

import argparse
import copy
import sys
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure, SubFigure
from torch import Tensor, nn

import common
import der

METHODS: dict[str, Literal["sgd", "er", "der", "der++"]] = {  # each name's der.py --method
    "SGD": "sgd",
    "LwF": "sgd",
    "ER": "er",
    "FDR": "der",
    "DER": "der",
    "DER++": "der++",
}
EVALUATIONS_PER_TASK = 5
NOISE_STDS = np.linspace(0, 0.05, 6)  # of the Gaussian noise that is added to every weight

type Measurements = dict[str, np.ndarray]  # of one run; or stacked, with the seed on axis 0

# ---- The two methods that der.py lacks -----------------------------------------------------------


class BoundaryReservoir(der.Reservoir):
    """FDR's memory: a task's examples are added at its end, with the logits of that moment."""

    def add(self, x: Tensor, y: Tensor, z: Tensor) -> None:
        """Ignore the batches that `der.train_on_stream` adds during a task."""

    @torch.no_grad()
    def end_task(self, network: nn.Module, x: Tensor, y: Tensor) -> None:
        super().add(x, y, network(x))


def lwf_loss(logits: Tensor, y: Tensor, old_logits: Tensor) -> Tensor:
    """LwF stores nothing. On the new images, it distils the old network's old classes."""
    # ℓ(y, f(x)) + α·CE(softmax(h_old(x)/T), softmax(h(x)/T)),   α = 1, T = 2
    soft_loss = F.cross_entropy(logits[:, : old_logits.shape[1]] / 2, (old_logits / 2).softmax(1))
    return F.cross_entropy(logits, y) + soft_loss


def train_lwf(
    learner: der.Learner, teacher: nn.Module, batches: list[der.Pair], old_class_count: int
) -> None:
    for x, y in batches:
        lwf_loss(learner.network(x), y, teacher(x)[:, :old_class_count]).backward()
        learner.optimizer.step()
        learner.optimizer.zero_grad()


# ---- The measurements ----------------------------------------------------------------------------


def compute_accuracies(logits: Tensor, y: Tensor, task_classes: range) -> tuple[float, float]:
    """Return the accuracy among all classes (Class-IL), and among the task's (Task-IL)."""
    predictions = logits.argmax(1), task_classes.start + logits[:, task_classes].argmax(1)
    class_il, task_il = (common.compute_accuracy(y.tolist(), p.tolist()) for p in predictions)
    return class_il, task_il


@torch.no_grad()
def compute_perturbed_loss(network: nn.Module, x: Tensor, y: Tensor, noise_std: float) -> float:
    """At a flat minimum, noise on the weights adds little loss. Average 10 samples of noise."""
    losses, weights = [], dict(network.named_parameters())
    for _ in range(10):
        noise = {name: noise_std * torch.randn_like(w) for name, w in weights.items()}
        for sign in (1, -1):  # the first-order terms cancel, which leaves the curvature
            perturbed_weights = {name: w + sign * noise[name] for name, w in weights.items()}
            logits = torch.func.functional_call(network, perturbed_weights, x)
            losses.append(F.cross_entropy(logits, y))
    return torch.stack(losses).mean().item()


def compute_fisher_trace(network: nn.Module, x: Tensor, y: Tensor) -> float:
    """tr F = the mean over examples of ‖∇ℓ‖². It is low where the minimum is flat."""
    total, weights = 0.0, list(network.parameters())
    for image, label in zip(x.split(1), y.split(1), strict=True):
        gradients = torch.autograd.grad(F.cross_entropy(network(image), label), weights)
        total += sum(gradient.square().sum().item() for gradient in gradients)
    return total / len(y)


def compute_reliability_table(logits: Tensor, y: Tensor) -> np.ndarray:
    """For 10 confidence bins: the prediction count, the summed confidence, the correct count."""
    confidences, predictions = logits.softmax(1).max(1)
    bins = (10 * confidences).long().clamp(max=9)
    weights = torch.ones_like(confidences), confidences, (predictions == y).float()
    return np.stack([np.bincount(bins, weight, minlength=10) for weight in weights])


def compute_calibration_error(reliability_table: np.ndarray) -> float:
    """ECE = Σ_bins (n_bin/n)·|accuracy − confidence|, in percent."""
    counts, confidence_sums, correct_counts = reliability_table
    return 100 * np.abs(correct_counts - confidence_sums).sum() / counts.sum()


def measure_flatness(network: nn.Module, batches: list[der.Pair]) -> Measurements:
    """Measure on a sample of 2,000 of the training images."""
    x, y = der.make_shuffled_batches(der.concatenate_batches(batches), 2000)[0]
    losses = [compute_perturbed_loss(network, x, y, noise_std) for noise_std in NOISE_STDS]
    fisher_trace = compute_fisher_trace(network, x, y)
    return {"perturbed_losses": np.array(losses), "fisher_trace": np.array(fisher_trace)}


# ---- One run -------------------------------------------------------------------------------------


def run_method(name: str, data: str, buffer_size: int, seed: int) -> Measurements:
    config = der.Config(data=data, method=METHODS[name], buffer_size=buffer_size)
    config = der.resolve_config(config.apply_defaults({"device": "cpu", "precision": "fp32"}))
    torch.manual_seed(seed)
    tasks = der.create_image_tasks(config)
    streams = [list(der.iterate_epochs([task], config)) for task in tasks]
    learner = der.build_learner(config, common.Checkpoint(config.script, {}, {}))
    network, optimizer = learner.network, learner.optimizer
    buffer = BoundaryReservoir(buffer_size) if name == "FDR" else learner.buffer
    accuracies = np.full((len(tasks), EVALUATIONS_PER_TASK, len(tasks), 2), np.nan)
    tables = []

    for task_index, stream in enumerate(streams):
        teacher, seen_tasks = copy.deepcopy(network).requires_grad_(False), tasks[: task_index + 1]
        segments = np.array_split(range(len(stream)), EVALUATIONS_PER_TASK)
        for evaluation_index, steps in enumerate(segments):
            batches = [stream[step] for step in steps]
            if name == "LwF" and task_index:
                train_lwf(learner, teacher, batches, old_class_count=2 * task_index)
            else:
                logger = common.LossLogger()
                der.train_on_stream(network, optimizer, buffer, batches, config, logger)
            for index, task in enumerate(seen_tasks):
                x, y = task.eval_data
                pair = compute_accuracies(network(x), y, task.classes or range(10))
                accuracies[task_index, evaluation_index, index] = pair
        if isinstance(buffer, BoundaryReservoir):
            buffer.end_task(network, *der.concatenate_batches(stream))
        x, y = der.concatenate_batches(task.eval_data for task in seen_tasks)
        tables.append(compute_reliability_table(network(x).detach(), y))

    return measure_flatness(network, [batch for stream in streams for batch in stream]) | {
        "accuracies": accuracies.reshape(
            -1, len(tasks), 2
        ),  # [evaluation, task, Class- or Task-IL]
        "calibration_errors": np.array([compute_calibration_error(table) for table in tables]),
        "reliability_table": tables[-1],
    }


# ---- The table and the plot ----------------------------------------------------------------------


def format_table(results: dict[str, Measurements]) -> str:
    lines = ["| method | Class-IL | Task-IL | loss | its rise under noise | Fisher trace | ECE |"]
    lines.append("|---" * 7 + "|")
    for name, measurements in results.items():
        class_il, task_il = measurements["accuracies"][:, -1].mean(1).T
        losses, errors = measurements["perturbed_losses"], measurements["calibration_errors"]
        columns = [class_il, task_il, losses[:, 0], losses[:, -1] - losses[:, 0]]
        columns += [measurements["fisher_trace"], errors[:, -1]]
        stds = [f" ± {x.std(ddof=1):.2f}" if len(x) > 1 else "" for x in columns]
        cells = [f"{x.mean():.2f}{std}" for x, std in zip(columns, stds, strict=True)]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def plot_accuracies(figure: SubFigure, results: dict[str, Measurements]) -> None:
    grid = figure.subplots(2, len(results), sharex=True, sharey=True)
    for column, (name, measurements) in zip(grid.T, results.items(), strict=True):
        curves = measurements["accuracies"].mean(0)
        task_counts = np.arange(1, len(curves) + 1) / EVALUATIONS_PER_TASK
        for row, axes in enumerate(column):
            lines = axes.plot(task_counts, curves[..., row])
            axes.set(title=f"{name}: {curves[-1, :, row].mean():.0f}%", xticks=range(6))
        column[1].set(xlabel="tasks completed")
    grid[0, 0].set(ylabel="accuracy with no task id, %")
    grid[1, 0].set(ylabel="given the task id, %")
    task_names = [f"digits {first} and {first + 1}" for first in range(0, 10, 2)]
    figure.legend(lines, task_names, loc="outside upper center", ncols=5, frameon=False)


def plot_flatness_and_calibration(figure: SubFigure, results: dict[str, Measurements]) -> None:
    noise_axes, fisher_axes, error_axes, reliability_axes = figure.subplots(1, 4)
    for name, color in {"ER": "black", "FDR": "grey", "DER": "C9", "DER++": "C6"}.items():
        measurements, style = results[name], {"color": color, "marker": ".", "label": name}
        losses = measurements["perturbed_losses"]
        noise_axes.plot(NOISE_STDS, (losses - losses[:, :1]).mean(0), **style)
        fisher_axes.bar(name, measurements["fisher_trace"].mean(), color=color)
        error_axes.plot(range(1, 6), measurements["calibration_errors"].mean(0), **style)
        table = measurements["reliability_table"].sum(0)
        counts, confidence_sums, correct_counts = table[:, table[0] >= 20]  # small bins are noisy
        reliability_axes.plot(confidence_sums / counts, correct_counts / counts, **style)
    reliability_axes.plot([0, 1], [0, 1], ":", color="black")
    noise_axes.set(title="rise in the training loss", xlabel="std of the noise on the weights")
    figure.legend(*noise_axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    fisher_axes.set(title="Fisher trace")
    error_axes.set(title="calibration error, %", xlabel="after task", xticks=range(1, 6))
    reliability_axes.set(title="reliability at the end", xlabel="confidence", ylabel="accuracy")


def plot_results(results: dict[str, Measurements]) -> Figure:
    figure = Figure(figsize=(12, 8), layout="constrained")
    upper, lower = figure.subfigures(2, 1, squeeze=False, height_ratios=(3, 2))[:, 0]
    plot_accuracies(upper, results)
    plot_flatness_and_calibration(lower, results)
    return figure


def parse_arguments() -> argparse.Namespace:
    description, formatter = (__doc__ or "").splitlines()[0], argparse.ArgumentDefaultsHelpFormatter
    parser = argparse.ArgumentParser(description=description, formatter_class=formatter)
    add_flag = parser.add_argument
    add_flag("--data", choices=["seq-mnist", "seq-digits"], default="seq-mnist", help="the stream")
    add_flag("--buffer-size", type=int, default=500, help="|M|: examples in the buffer")
    add_flag("--seeds", type=int, nargs="+", default=[0, 1], help="random seeds, one run each")
    add_flag("--figure", default="forgetting.png", help="the file to write the plot to")
    return parser.parse_args()


def main() -> None:
    flags, results = parse_arguments(), {}
    try:
        for name in common.show_progress(METHODS, "methods"):
            runs = [run_method(name, flags.data, flags.buffer_size, seed) for seed in flags.seeds]
            results[name] = {key: np.stack([run[key] for run in runs]) for key in runs[0]}
        print(format_table(results))
        plot_results(results).savefig(flags.figure, dpi=100)
    except (common.UserError, OSError, ValueError, MemoryError) as error:
        sys.exit(f"error: {error}")
    common.log_message(f"wrote {flags.figure}")


if __name__ == "__main__":
    main()

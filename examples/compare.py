"""Compare runs of any script: print Markdown tables, plot the accuracy, write a paper's table.

    python examples/compare.py runs/sckd runs/der --names SCKD DER++ --table accuracy.tex

Runs that differ only in seed form one row, so seeds can run in parallel, each into its own --out.
Any other difference gives a separate row, whose name states the difference. Only the t-SNE of
--diagnostics needs a checkpoint or torch; everything else comes from a run's JSON and CSV files.
"""

from __future__ import annotations

__lazy_modules__ = ["scipy.special", "sklearn.metrics"]

import argparse
import sys
from collections import Counter, defaultdict
from math import sqrt
from pathlib import Path
from statistics import fmean, stdev

from run_groups import (
    Prediction,
    RunGroup,
    escape_control_characters,
    list_evaluation_hashes,
    load_and_group_runs,
    log_note,
)
from scipy.special import stdtrit
from sklearn.metrics import f1_score
from table_formats import (
    FORMATTERS,
    escape_markdown,
    format_markdown_table,
    format_mean_std,
    write_accuracy_table,
)

SEED_DEPENDENT_DATASETS = ("perm-mnist", "rot-mnist")  # each seed transforms the test images


# ---- Statistics ----------------------------------------------------------------------------------


def compute_micro_f1(predictions: list[Prediction], negative_label: str) -> float | None:
    """Return F1 over all labels but `negative_label`, or None if that label does not occur."""
    targets = [prediction.target.casefold() for prediction in predictions]
    predicted = [prediction.predicted.casefold() for prediction in predictions]
    labels = {*targets, *predicted}
    if negative_label.casefold() not in labels:
        return None
    positives = sorted(labels - {negative_label.casefold()})
    return 100 * f1_score(targets, predicted, labels=positives, average="micro", zero_division=0)


def have_same_data(first: RunGroup, second: RunGroup) -> bool:
    if (first.key.data_hashes, first.key.is_dev) != (second.key.data_hashes, second.key.is_dev):
        return False
    if not first.key.parent and not second.key.parent:
        return True
    first_record, second_record = first.first_seed.record, second.first_seed.record
    return list_evaluation_hashes(first_record) == list_evaluation_hashes(second_record)


def format_paired_difference(group: RunGroup, baseline: RunGroup, metric: str) -> str:
    """Return group − baseline, paired by seed if they have two in common, or else by example."""
    if group.key.progress or baseline.key.progress:
        return "not paired: unfinished"
    if not have_same_data(group, baseline):
        return "not paired: other data"
    if any(metric not in seed.metrics for x in (group, baseline) for seed in x.seeds.values()):
        return f"not paired: no {metric}"
    shared_seeds = sorted(group.seeds.keys() & baseline.seeds.keys())
    if len(shared_seeds) > 1:
        pairs = [(group.seeds[k].metrics, baseline.seeds[k].metrics) for k in shared_seeds]
        differences = [first[metric] - second[metric] for first, second in pairs]
        return f"{format_confidence_interval(differences)} over {len(shared_seeds)} seeds"

    seed, baseline_seed = min(shared_seeds or group.seeds), min(shared_seeds or baseline.seeds)
    differences = compute_example_differences(
        group.seeds[seed].predictions, baseline.seeds[baseline_seed].predictions
    )
    has_other_images = not shared_seeds and group.dataset in SEED_DEPENDENT_DATASETS
    if metric != "accuracy" or len(differences) < 2 or has_other_images:
        return "not paired: needs two shared seeds"
    seeds = f"seed {seed}" if shared_seeds else f"seeds {seed} and {baseline_seed}"
    return f"{format_confidence_interval(differences)} over {len(differences)} examples of {seeds}"


def compute_example_differences(first: list[Prediction], second: list[Prediction]) -> list[float]:
    """Return values whose mean is the difference in accuracy; [] if the examples do not match."""
    if [(x.task, x.target) for x in first] != [(x.task, x.target) for x in second]:
        return []
    # Accuracy is a mean over tasks, so an example of a small task has a larger weight.
    task_sizes = Counter(prediction.task for prediction in first)
    weights = {task: 100 * len(first) / (len(task_sizes) * n) for task, n in task_sizes.items()}
    return [
        weights[a.task] * ((a.predicted == a.target) - (b.predicted == b.target))
        for a, b in zip(first, second, strict=True)
    ]


def format_confidence_interval(differences: list[float]) -> str:
    """Return the mean and its 95% interval by Student's t distribution."""
    mean, count = fmean(differences), len(differences)
    margin = stdtrit(count - 1, 0.975) * stdev(differences) / sqrt(count)
    return f"{mean:+z.2f} ({mean - margin:+z.2f} to {mean + margin:+z.2f})"


# ---- The printed tables --------------------------------------------------------------------------


def format_metric_table(groups: list[RunGroup], negative_label: str | None = None) -> str:
    """Return a row for each group: its final metrics, and its difference from the first group."""
    names = [name for group in groups for seed in group.seeds.values() for name in seed.metrics]
    names = sorted(dict.fromkeys(names), key=lambda name: name not in ("accuracy", "both"))
    columns = {"run": [group.name for group in groups]}
    columns["seeds"] = [str(len(group.seeds)) for group in groups]
    for name in names:
        values = [[seed.metrics.get(name) for seed in group.seeds.values()] for group in groups]
        columns[name] = list(map(format_seed_values, values))
    if negative_label is not None:
        columns[f"micro-F1 without {negative_label}"] = format_micro_f1(groups, negative_label)
    baseline, *others = groups
    metric = next((name for name in names if name in baseline.first_seed.metrics), None)
    if others and metric:
        differences = [format_paired_difference(group, baseline, metric) for group in others]
        columns[f"{metric} minus the first run's (95% interval)"] = ["", *differences]
    rows = [list(map(escape_markdown, row)) for row in zip(*columns.values(), strict=True)]
    return format_markdown_table(list(map(escape_markdown, columns)), rows)


def format_seed_values(values: list[float | None]) -> str:
    """Return mean ± std, or "" unless every seed has a value."""
    numbers = [value for value in values if value is not None]
    return format_mean_std(numbers) if len(numbers) == len(values) else ""


def format_micro_f1(groups: list[RunGroup], negative_label: str) -> list[str]:
    cells = []
    for group in groups:
        values = [compute_micro_f1(s.predictions, negative_label) for s in group.seeds.values()]
        cells.append(format_seed_values(values))
    if not any(cells):
        cause = f"no run has stored predictions with the label {negative_label!r}"
        raise ValueError(f"--negative: {cause}; --labels 100 lists the labels")
    return cells


def format_label_table(groups: list[RunGroup], label_count: int) -> str:
    """Return each group's least accurate labels and their confusions, over all its seeds."""
    rows = []
    for group in groups:
        confusions = defaultdict[str, Counter[str]](Counter)  # target -> predicted -> count
        for seed in group.seeds.values():
            for prediction in seed.predictions:
                confusions[prediction.target][prediction.predicted] += 1
        ranking = sorted((100 * n[label] / n.total(), label) for label, n in confusions.items())
        for rank, (accuracy, label) in enumerate(ranking[:label_count]):
            counts = confusions[label]
            errors = [f"{other} ({n})" for other, n in counts.most_common() if other != label]
            cells = [label, str(counts.total()), f"{accuracy:.2f}", ", ".join(errors[:3])]
            rows.append(list(map(escape_markdown, ["" if rank else group.name, *cells])))
    header = ["run", "label", "predictions", "accuracy", "confused with"]
    return format_markdown_table(header, rows) if rows else ""


# ---- The command ---------------------------------------------------------------------------------


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    add = parser.add_argument
    add("runs", nargs="+", type=Path, help="--out directories or results files, the baseline first")
    add("--names", nargs="+", metavar="NAME", help="a name for each row (default: its settings)")
    table_help = "write the accuracy after each task to this .tex, .csv or .md file (default: none)"
    add("--table", metavar="FILE", type=Path, help=table_help)
    add("--negative", metavar="LABEL", help="add micro-F1 over all other labels (default: none)")
    labels_help = "print each run's N least accurate labels (default: %(default)s)"
    add("--labels", metavar="N", type=int, default=3, help=labels_help)
    figure_help = "plot the accuracy curves to this .png, .pdf or .svg file (default: %(default)s)"
    add("--figure", metavar="FILE", type=Path, default="compare.png", help=figure_help)
    options = parser.add_mutually_exclusive_group()
    options.add_argument("--no-figure", action="store_true", help="plot nothing (default: off)")
    diagnostics_help = "add accuracy matrices, loss curves and a t-SNE to --figure (default: off)"
    options.add_argument("--diagnostics", action="store_true", help=diagnostics_help)
    arguments = parser.parse_args()
    if arguments.labels < 0:
        raise ValueError(f"--labels must be 0 or more, not {arguments.labels}")
    if arguments.table and arguments.table.suffix.lower() not in FORMATTERS:
        raise ValueError(f"--table {arguments.table} must end in one of {', '.join(FORMATTERS)}")
    return arguments


def rename_groups(groups: list[RunGroup], names: list[str]) -> None:
    if len(names) != len(groups):
        rows = "; ".join(f"({number}) {group.name}" for number, group in enumerate(groups, 1))
        raise ValueError(f"--names needs one name for each row, not {len(names)}: {rows}")
    for group, name in zip(groups, names, strict=True):
        log_note(f"{name} is {group.name}")  # the new name hides "dev split" or "unfinished"
        group.name = name


def save_figure(groups: list[RunGroup], path: Path, diagnostics: bool) -> None:
    try:
        import plots  # matplotlib is in the extra `plot`
    except ModuleNotFoundError as error:
        log_note(f"no figure without {error.name}; install it, or give --no-figure")
        return
    if plots.save_comparison(groups, path, diagnostics):
        log_note(f"wrote {path}")
    else:
        log_note("no figure, since no run records an accuracy after each task")


def main() -> None:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console's encoding may lack ±
    try:
        arguments = parse_arguments()
        if not (groups := load_and_group_runs(arguments.runs)):
            sys.exit(1)  # a note has stated why each path was skipped
        if arguments.names:
            rename_groups(groups, arguments.names)
        print(format_metric_table(groups, arguments.negative))
        if label_table := format_label_table(groups, arguments.labels):
            print(f"\n{label_table}")
        if arguments.table:
            write_accuracy_table([group.curve for group in groups], arguments.table)
            log_note(f"wrote {arguments.table}")
        if not arguments.no_figure:
            save_figure(groups, arguments.figure, arguments.diagnostics)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {escape_control_characters(str(error))}")


if __name__ == "__main__":
    main()

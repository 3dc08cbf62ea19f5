"""Read stored runs, group the seeds of each experiment, and name the groups. It needs no torch."""

from __future__ import annotations

import hashlib
import json
import shlex
import sys
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

type JsonObject = dict[str, Any]

FORMAT_VERSION = 3  # common.FORMAT_VERSION; importing it would import torch
# These flags change no metric, or the record identifies their effect by a hash.
IGNORED_FLAGS = {"data", "encoder", "after", "seeds", "device", "precision", "out"}
IGNORED_FLAGS |= {"resume", "overwrite", "tensorboard", "predict", "scores", "support"}


class Prediction(NamedTuple):
    task: str
    target: str
    predicted: str


class Curve(NamedTuple):
    name: str
    accuracies: list[list[float]]  # [task, seed]; a task's list is empty unless all seeds have one


@dataclass
class Seed:
    record: JsonObject  # its entry in results.json
    directory: Path | None  # None for a results file that was copied out of its directory
    predictions: list[Prediction] = field(default_factory=list)  # after the last task

    @property
    def metrics(self) -> dict[str, float]:
        return {k: v for k, v in self.record.items() if isinstance(v, float) and k != "seconds"}


@dataclass
class GroupingKey:
    """Everything that a metric depends on, except the seed."""

    script: str
    code_hash: str
    encoder_hash: str | None
    precision: str
    settings: JsonObject
    is_dev: bool
    task_names: list[str]  # sorted
    data_hashes: list[str]  # sorted
    task_order: list[str]  # empty if the seed chooses it
    parent: str  # --after
    evaluation_hashes: list[str]  # with --after; otherwise data_hashes determine them
    progress: str  # empty if all tasks are completed


@dataclass
class RunGroup:
    """The seeds that have one grouping key: a row of a table."""

    config: JsonObject
    key: GroupingKey
    seeds: dict[int, Seed]
    name: str = ""

    @property
    def dataset(self) -> str:
        return Path(self.config["data"]).name

    @property
    def method(self) -> str:
        return str(self.config.get("method", self.key.script))

    @property
    def encoder(self) -> str:
        return Path(self.config.get("encoder") or "").name

    @property
    def first_seed(self) -> Seed:
        return self.seeds[min(self.seeds)]

    @property
    def curve(self) -> Curve:
        return Curve(self.name, collect_accuracies([seed.record for seed in self.seeds.values()]))


def collect_accuracies(records: list[JsonObject]) -> list[list[float]]:
    """Return each seed's mean accuracy on the evaluated tasks after each task, [task, seed]."""
    matrices = [record.get("accuracy_matrix", []) for record in records]
    accuracies = []
    for rows in zip_longest(*matrices, fillvalue=()):  # one row of each seed's matrix
        evaluated_rows = [[x for x in row if x is not None] for row in rows]
        accuracies.append([fmean(row) for row in evaluated_rows] if all(evaluated_rows) else [])
    return accuracies


def escape_control_characters(text: str) -> str:
    """Write escape sequences and line breaks as Python does, so that a terminal shows them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def log_note(message: str) -> None:
    print(f"note: {escape_control_characters(message)}", file=sys.stderr)


# ---- Reading and grouping ------------------------------------------------------------------------


def load_and_group_runs(paths: list[Path]) -> list[RunGroup]:
    """Return the named groups in the order of `paths`. A path that is not a run is skipped."""
    groups: list[RunGroup] = []
    for path in paths:
        if not path.exists():
            raise ValueError(f"{path} does not exist; give a run's --out directory")
        try:
            single_seed_groups = read_results(path)
        except (OSError, ValueError) as error:
            log_note(f"skipped {path}: {error}")
        except (LookupError, TypeError, AttributeError, RecursionError) as error:
            log_note(f"skipped {path}: not a plaincl run ({error!r})")
        else:
            for group in single_seed_groups:
                merge_group(groups, group, path)
    for group in groups:
        group.name = format_run_name(group, groups)
    return groups


def read_results(path: Path) -> list[RunGroup]:
    """Return a group for each seed of a run's directory or of a results file."""
    file = path / "results.json" if path.is_dir() else path
    directory = file.parent if file.name == "results.json" else None
    results = json.loads(file.read_bytes())
    validate_format(results["format"], directory or file)
    groups = []
    for record in results["runs"]:
        seed, key = Seed(record, directory), build_grouping_key(results, record)
        if directory and not key.progress:  # an unfinished run's predictions are of fewer tasks
            seed.predictions = read_predictions(directory / f"answers-{record['seed']}.json")
        groups.append(RunGroup(results["config"], key, {record["seed"]: seed}))
    return groups


def validate_format(version: int, path: Path) -> None:
    if version != FORMAT_VERSION:
        output = path.with_stem(f"{path.stem}-migrated") if path.is_file() else f"{path}-migrated"
        command = shlex.join(["python", "examples/migrate.py", str(path), "--out", str(output)])
        hint = f"convert it: {command}" if version < FORMAT_VERSION else "upgrade plaincl"
        raise ValueError(f"it has format {version}, not {FORMAT_VERSION}; {hint}")


def read_predictions(path: Path) -> list[Prediction]:
    """Sort by task alone: seeds differ in the order of tasks, not of a task's examples."""
    if not path.exists():
        return []
    columns = json.loads(path.read_bytes())
    targets, predicted = map(str, columns["label"]), map(str, columns["predicted"])
    predictions = map(Prediction._make, zip(columns["task"], targets, predicted, strict=True))
    return sorted(predictions, key=lambda prediction: prediction.task)


def build_grouping_key(results: JsonObject, record: JsonObject) -> GroupingKey:
    config, fingerprints = results["config"], record["prints"]
    settings = {name: config[name] for name in config.keys() - IGNORED_FLAGS}
    # A switch that is newer than a run was off in it, so off and absent are equal.
    settings = {name: x for name, x in settings.items() if x is not None and x is not False}
    is_benchmark = config["data"] != "python" and not Path(config["data"]).is_absolute()
    is_continued = fingerprints["start"] and not config.get("base")  # --base adds no task
    parent = (config.get("after") or "another run") if is_continued else ""
    completed_count, planned_count = len(record["tasks"]), record["planned"]
    return GroupingKey(
        script=results["script"],
        code_hash=fingerprints["code"],
        encoder_hash=fingerprints.get("encoder") or config.get("encoder"),  # old runs have no hash
        precision="bf16" if record["bf16"] else "fp32",
        settings=settings,
        is_dev=bool(config.get("dev")),
        task_names=sorted(record["tasks"]),
        data_hashes=sorted(record["data"]),
        task_order=[] if is_benchmark or config.get("shuffle") else record["data"],
        parent=parent,
        evaluation_hashes=list_evaluation_hashes(record) if parent else [],
        progress=f"{completed_count} of {planned_count}" if completed_count < planned_count else "",
    )


def list_evaluation_hashes(record: JsonObject) -> list[str]:
    """Identify the examples behind the final accuracy. With --after, old tasks may have none."""
    last_row = record.get("accuracy_matrix", [[]])[-1]
    pairs = zip(record["scored"], last_row, strict=False)
    return sorted(examples_hash for examples_hash, accuracy in pairs if accuracy is not None)


def merge_group(groups: list[RunGroup], new_group: RunGroup, path: Path) -> None:
    """Add the one seed of `new_group` to the group with its key. A duplicate counts once."""
    group = next((group for group in groups if group.key == new_group.key), new_group)
    if group is new_group:
        groups.append(group)
    [(number, seed)] = new_group.seeds.items()
    existing_seed = group.seeds.setdefault(number, seed)
    if existing_seed.metrics != seed.metrics:
        paths = f"{existing_seed.directory or 'an earlier file'} and {path}"
        cause = f"have seed {number} with equal settings but different metrics"
        raise ValueError(f"{paths} {cause}; omit one of them")
    if seed.directory and not existing_seed.directory:  # a directory has more than a results file
        group.seeds[number] = seed


# ---- Names ---------------------------------------------------------------------------------------


def format_run_name(group: RunGroup, groups: list[RunGroup]) -> str:
    """Return the method and the data set, then what distinguishes `group` from similar groups."""
    script = group.key.script
    method = group.method if group.method == script else f"{group.method} ({script}.py)"
    settings = list_distinguishing_settings(group, groups)
    return ", ".join([method, group.dataset, *settings, *list_qualifiers(group, groups)])


def list_distinguishing_settings(group: RunGroup, groups: list[RunGroup]) -> list[str]:
    same_dataset = [other for other in groups if other.dataset == group.dataset]
    same_method = [
        other
        for other in same_dataset
        if other.method == group.method or other.key.script == group.key.script
    ]
    settings = []
    for name, value in group.config.items():
        # In unrelated scripts, only the flags that select the examples have the same meaning.
        compared_groups = same_dataset if name in ("shots", "ways") else same_method
        values = [other.config.get(name) for other in compared_groups]
        is_shown_elsewhere = name in IGNORED_FLAGS or name in ("method", "dev", "shuffle")
        if not is_shown_elsewhere and is_distinguishing_value(value, values):
            settings.append(f"{name}={value}")
    return settings


def is_distinguishing_value(value: object, values: list[object]) -> bool:
    if value is True and None not in values and values.count(True) >= len(values) / 2:
        return False  # among ablations, each is named by the switch that it turned off
    return value is not None and values.count(value) < len(values)


def list_qualifiers(group: RunGroup, groups: list[RunGroup]) -> list[str]:
    """Describe the parts of the grouping key that are not settings."""
    key = group.key

    def differs_in(attribute: str, others: list[RunGroup]) -> bool:
        return any(getattr(other.key, attribute) != getattr(key, attribute) for other in others)

    same_script = [other for other in groups if other.key.script == key.script]
    same_dataset = [other for other in groups if other.dataset == group.dataset]
    same_encoder = [other for other in same_dataset if other.encoder == group.encoder]
    same_progress = [other for other in same_dataset if other.key.progress == key.progress]
    ordered = [other for other in same_progress if other.key.task_order and key.task_order]
    continued = [other for other in same_progress if other.key.parent and key.parent]
    same_examples = [other for other in same_script if other.key.data_hashes == key.data_hashes]
    has_other_data = differs_in("data_hashes", same_progress) or differs_in("task_order", ordered)
    has_other_data |= differs_in("evaluation_hashes", continued)
    data_hash = hash_json([key.task_order or key.data_hashes, key.evaluation_hashes])
    conditions = {
        group.encoder: group.encoder and len(same_encoder) < len(same_dataset),
        f"code {key.code_hash[:7] or 'unknown'}": differs_in("code_hash", same_script),
        f"encoder {hash_json(key.encoder_hash)}": differs_in("encoder_hash", same_encoder),
        f"data {data_hash}": has_other_data,
        f"tasks {hash_json(key.task_names)}": differs_in("task_names", same_examples),
        key.precision: differs_in("precision", same_dataset),
        "shuffled": group.config.get("shuffle"),
        f"after {key.parent}": key.parent,
        "dev split": key.is_dev,
        f"unfinished: {key.progress}": key.progress,
    }
    return [qualifier for qualifier, condition in conditions.items() if condition]


def hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:7]

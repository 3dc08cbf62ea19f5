"""Convert a run of format 1 or 2 to the current format. The original is never changed.

    python examples/migrate.py runs/old --out runs/new

OLD is a run's directory, a directory of runs, or one results file. A run of a renamed copy of a
script is recognized by its flags. Format 1 stored relative paths, and its memory as row numbers, so
run this where the run was trained, or give --data and --encoder.
"""

import argparse
import csv
import hashlib
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import class_means
import class_means_episodes
import der_images
import distillation
import torch

import classic
import common
import der
import increprotonet
import sckd
from common import Checkpoint, Example, JsonObject, State, Task, UserError

# A flag that only one script has, and that script's Config. The first match counts.
FLAG_TO_CONFIG: dict[str, type[common.Config]] = {
    "pseudo_samples": sckd.Config,
    "adapter_size": classic.Config,
    "meta_steps": increprotonet.Config,
    "flip": der_images.Config,
    "replay_size": der.Config,
    "skip_layers": class_means.Config,
    "phase_1": class_means_episodes.Config,
    "teacher_epochs": distillation.Config,
}
IMAGE_TASK_COUNTS = {"seq-mnist": 5, "seq-digits": 5, "perm-mnist": 20, "rot-mnist": 20}


class DamagedFileError(UserError):
    """A checkpoint or a results file cannot be read."""


@dataclass
class Options:
    data: str | None = None  # the new location of the run's data
    encoder: str | None = None  # the new location of the run's encoder
    memory: bool = True


@dataclass
class OldSeed:
    """One seed, as it was stored. `state` is empty if only results.json has the seed."""

    path: Path
    script: str
    config: JsonObject
    record: JsonObject
    state: State = field(default_factory=dict)
    label_to_task: dict[str, str] = field(default_factory=dict)

    @property
    def config_class(self) -> type[common.Config]:
        classes = (cls for name, cls in FLAG_TO_CONFIG.items() if name in self.config)
        return next(classes, common.TextConfig)

    @property
    def is_format_1(self) -> bool:
        return "prints" not in self.record  # a directory of format 2 can have seeds of format 1

    @property
    def is_joint_der(self) -> bool:
        return "replay_size" in self.config and self.config["method"] == "joint"

    @property
    def has_text(self) -> bool:
        has_encoder = any(spec.name == "encoder" for spec in fields(self.config_class))
        return has_encoder and self.config["data"] not in der.IMAGE_STREAMS

    @property
    def kind(self) -> str:
        """Format 1 stored no kind for the scripts that had only one."""
        default = "aspect" if self.config_class is classic.Config else "relation"
        return self.state.get("kind", default) if self.has_text else ""


# ---- Settings and records ------------------------------------------------------------------------


def convert_config(old: OldSeed, options: Options) -> Any:
    """Return the run's Config, in which a newer flag has the value of the old behaviour."""
    names = {spec.name for spec in fields(old.config_class)}
    values: JsonObject = {"min_steps": 0, "accumulation": 1} | old.config
    values["data"] = options.data or values["data"]
    values["encoder"] = options.encoder or values.get("encoder")
    # With no aspects the window has no effect, and keeps its default. SCKD ignored its window.
    may_have_aspects = old.has_text and values["data"] not in ("fewrel", "banking77")
    has_aspects = old.kind == "aspect" if old.state else may_have_aspects
    if has_aspects and old.config_class is not sckd.Config:
        default_window = 0 if old.is_format_1 or values["data"] == "asc" else 2
        values["aspect_window"] = old.state.get("window", default_window)
    for script in (classic, increprotonet):
        if old.config_class is script.Config:
            recipe = tuple(values[name] for name in script.RECIPE_FLAGS)
            values["recipe"] = "authors" if recipe == script.RECIPES["authors"] else "short"
    config = old.config_class(**{name: values[name] for name in names & values.keys()})
    return config.apply_defaults(config.get_flag_defaults())


def get_custom_settings(old: OldSeed) -> JsonObject:
    """Return the flags that a user added to a copy of the script."""
    names = {spec.name for spec in fields(old.config_class) + fields(common.TextConfig)}
    return {name: value for name, value in old.config.items() if name not in names}


def load_old_tasks(old: OldSeed, config: Any) -> list[Task[Any]]:
    """Return the tasks that the run's data has now, with their hashes; none if it is gone."""
    if task_count := IMAGE_TASK_COUNTS.get(config.data):
        return [Task(f"task {n}", data_hash=f"{config.data} {n}") for n in range(1, task_count + 1)]
    if config.data == "mnist-360":
        return [Task("all digits", data_hash=config.data)]
    tasks: Sequence[Task[Any]] = []
    try:
        if old.config_class is der_images.Config:
            tasks = der_images.load_tasks(replace(config, device="cpu"), 0, None)
        elif old.config_class is increprotonet.Config:
            tasks = increprotonet.split_base_and_novel(config)[0][: 1 if config.dev else None]
        elif old.has_text:
            tasks = common.load_tasks(config, old.record["seed"])
    except UserError as error:
        common.log_message(f"note: {old.path}: cannot read the run's data: {error}")
    return [replace(task, data_hash=common.hash_task(task)) for task in tasks]


def convert_record(old: OldSeed, tasks: list[Task[Any]]) -> JsonObject:
    # `start` had a value for each seed. The seeds that continue one run must now share it.
    parent = old.config.get("after")
    start = hashlib.sha256(parent.encode()).hexdigest()[:16] if parent else ""
    record = old.record | {"prints": {"code": ""} | old.record.get("prints", {}) | {"start": start}}
    if old.config_class is increprotonet.Config:
        record = merge_phases(record)
    if old.is_joint_der:
        record = split_joint_task(record, tasks)
    if old.config_class is class_means_episodes.Config:
        record["tasks"] = ["episodes"]
    split = "dev" if old.config["dev"] else "test"
    hashes = {task.data_hash: common.hash_examples(getattr(task, split)) for task in tasks}
    unknown_hash = "" if old.has_text else common.hash_examples([])
    record.setdefault("scored", [hashes.get(key, unknown_hash) for key in record["data"]])
    record.setdefault("planned", max(len(tasks), len(record["tasks"])))
    return record


def merge_phases(record: JsonObject) -> JsonObject:
    """IncreProtoNet's "phase 1" and "phase 2" become the task "base", which both complete."""
    has_phase_2 = len(record["tasks"]) > 1
    changes = {"tasks": ["base", *record["tasks"][2:]] if has_phase_2 else []}
    changes["data"] = record["data"][1:]
    if "scored" in record:
        changes["scored"] = record["scored"][:1] + record["scored"][2:] if has_phase_2 else []
        changes["planned"] = record["planned"] - 1
    return record | changes


def split_joint_task(record: JsonObject, tasks: list[Task[Any]]) -> JsonObject:
    """DER's joint baseline had the one task "all tasks", whose hash listed those of its parts."""
    record = {name: value for name, value in record.items() if name not in ("scored", "planned")}
    [joined_hashes] = record["data"]
    parts = [task for task in tasks if task.data_hash in joined_hashes]
    if " ".join(sorted(task.data_hash for task in parts)) != joined_hashes:  # their names are lost
        parts = [Task(f"task {n}", data_hash=h) for n, h in enumerate(joined_hashes.split(), 1)]
    record["tasks"] = [task.name for task in parts]
    record["data"] = [task.data_hash for task in parts]
    return record


def convert_losses(old: OldSeed, record: JsonObject) -> str:
    """Return losses-K.csv, with the task numbers of the converted `record`."""
    path = old.path.with_name(f"losses-{record['seed']}.csv")
    losses = path.read_bytes().decode() if path.exists() else Checkpoint.losses
    if old.config_class is increprotonet.Config:
        return re.sub(r"(?m)^2,", "1,", losses)
    return re.sub(r"(?m)^1,", f"{len(record['tasks'])},", losses) if old.is_joint_der else losses


def compute_encoder_hash(config: Any, kind: str) -> str:
    """Format 1 knew its encoder by name alone, so hash the encoder that has that name now."""
    if not getattr(config, "vectors", None):
        return common.Encoder(replace(config, device="cpu"), kind).pretrained_hash
    if not Path(config.vectors).exists():  # a trained model has its vectors
        return ""
    with open(config.vectors, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


# ---- The state and the memory --------------------------------------------------------------------


def convert_state(old: OldSeed, config: Any, checkpoint: Checkpoint) -> State:
    """Keys that a copy of a script added stay as they are."""
    obsolete_keys = ("kind", "window", "memory", "relations")
    state = {key: value for key, value in old.state.items() if key not in obsolete_keys}
    if "relations" in old.state:
        state["labels"] = old.state["relations"]
    if "stage" in state and old.config_class is increprotonet.Config:
        state["phase"] = min(state.pop("stage") + 1, 2)
        state["base_hash"] = old.record["data"][0]
    if "seen" in state:  # DER's buffer had all its slots, filled or not
        seen = state.pop("seen")
        columns = zip("xyz", state["buffer"], strict=False)
        filled = {name: column[:seen].clone() for name, column in columns if len(column)}
        state["buffer"] = {"seen": seen, "columns": filled}
    if old.config_class is class_means.Config and old.is_format_1:  # it stored the skipped layers
        encoder = common.load_encoder(replace(config, device="cpu"), checkpoint)
        keys = class_means.Model(config, encoder).get_state()["model"]
        state["model"] = {key: state["model"][key] for key in keys}
    if old.config_class is classic.Config:
        return convert_classic_state(state, config, checkpoint)
    return state


def convert_classic_state(state: State, config: classic.Config, checkpoint: Checkpoint) -> State:
    """The adapters moved into the encoder, and each task's mask became its embedding."""
    config = replace(config, device="cpu", precision="fp32")
    model = classic.Model(config, common.load_encoder(config, checkpoint))
    # m = σ(s_max·e). A mask that had rounded to 0 or 1 gives the limit of e, ±6.
    embeddings = (state.pop("masks").double().logit() / classic.S_MAX).clamp(-6, 6).float()
    model.embedding.data.copy_(embeddings[-1])
    module_names = {module: name for name, module in model.named_modules()}
    weights = model.state_dict()
    for key, weight in state["model"].items():
        if match := re.fullmatch(r"adapters\.(\d+)\.(first|second)\.(\w+)", key):
            adapter = model.adapters[int(match[1])]
            layer = adapter.input_projection if match[2] == "first" else adapter.output_projection
            key = f"{module_names[layer]}.{match[3]}"
        weights[key] = weight
    return state | {"model": weights, "task_embeddings": embeddings}


def get_memory_keys(old: OldSeed) -> list[Any]:
    """Return the memory's row numbers (format 1) or its examples' hashes (format 2)."""
    if old.is_format_1 and old.has_text and old.state.get("buffer"):
        return old.state["buffer"][0][: old.state["seen"]].tolist()
    return old.state.get("memory", [])


def recover_memory(old: OldSeed, get_tasks: Callable[[], list[Task[Any]]]) -> list[Example]:
    keys, hint = get_memory_keys(old), "or --no-memory to convert it for --predict alone"
    if keys and old.is_format_1:
        tasks = get_tasks()[: len(old.record["data"])]
        if [task.data_hash for task in tasks] != old.record["data"]:
            cause = "its memory is row numbers, which need the data that it was trained on"
            raise UserError(f"{old.path}: {cause}; give --data DIRECTORY, {hint}")
        splits = ["train", "dev", "test"] if "buffer" in old.state else ["train"]
        examples = common.collect_examples(tasks, *splits)
        return [examples[row_number] for row_number in keys]
    path = old.path.with_name(f"memory-{old.record['seed']}.jsonl")
    hash_to_example = index_by_hash(read_memory_file(path))
    if not hash_to_example.keys() >= set(keys):
        hash_to_example |= index_by_hash(common.collect_examples(get_tasks(), "train"))
    if not hash_to_example.keys() >= set(keys):
        raise UserError(f"{path} is missing or was changed; restore it, give --data, {hint}")
    return [hash_to_example[key] for key in keys]


def read_memory_file(path: Path) -> list[Example]:
    try:
        rows = [json.loads(line) for line in path.read_bytes().splitlines()]
        return [Example(**row | {"entities": tuple(map(tuple, row["entities"]))}) for row in rows]
    except (OSError, ValueError, TypeError, KeyError):  # the caller reports the missing examples
        return []


def index_by_hash(examples: list[Example]) -> dict[str, Example]:
    return {common.hash_examples([example]): example for example in examples}


def convert_seed(old: OldSeed, options: Options) -> Checkpoint:
    """Return the seed's settings and record and, if it has a checkpoint, all that belongs to it."""
    config = convert_config(old, options)
    needs_tasks = old.is_format_1 or old.is_joint_der
    tasks = load_old_tasks(old, config) if needs_tasks else []
    record = convert_record(old, tasks)
    checkpoint = Checkpoint(old.script, config.to_json() | get_custom_settings(old), record)
    if old.path.suffix != ".pt":
        return checkpoint
    checkpoint.kind = old.kind
    if old.is_format_1 and old.has_text:
        record["prints"] = record["prints"] | {"encoder": compute_encoder_hash(config, old.kind)}
    checkpoint.state = convert_state(old, config, checkpoint)
    checkpoint.losses = convert_losses(old, record)
    steps = {tuple(row[:3]) for row in csv.reader(checkpoint.losses.splitlines()[1:])}
    checkpoint.step_count = len(steps)
    checkpoint.label_to_task = convert_label_to_task(old, checkpoint, tasks)
    if options.memory:
        checkpoint.memory = recover_memory(old, lambda: tasks or load_old_tasks(old, config))
    else:  # placeholders that are never written, so that --resume and --after reject the run
        checkpoint.memory = [Example(str(key)) for key in get_memory_keys(old)]
    return checkpoint


def convert_label_to_task(
    old: OldSeed, checkpoint: Checkpoint, tasks: list[Task[Any]]
) -> dict[str, str]:
    """A label's task is "" if neither the run nor its data has it."""
    labels = checkpoint.state.get("labels", []) if old.has_text else []
    label_to_task: dict[str, str] = dict.fromkeys(labels, "") | old.label_to_task
    names = dict(zip(checkpoint.record["data"], checkpoint.record["tasks"], strict=True))
    for task in reversed([task for task in tasks if task.data_hash in names]):  # the first wins
        label_to_task |= {example.label: names[task.data_hash] for example in task.train}
    if old.config_class is increprotonet.Config:
        label_to_task |= {label: "base" for label in labels}
    return label_to_task


# ---- Files ---------------------------------------------------------------------------------------


def read_stored_file(path: Path) -> JsonObject:
    """Read a checkpoint or a results file of format 1 or 2."""
    try:
        if path.suffix == ".pt":
            stored = torch.load(path, "cpu", weights_only=True)
        else:
            stored = json.loads(path.read_bytes())
        format_version = stored["format"]
    except Exception as error:  # a damaged file can fail in any way
        cause = f"not a checkpoint or a results file of plaincl ({type(error).__name__})"
        raise DamagedFileError(f"{path}: {cause}; restore it, or move it away") from error
    if format_version not in (1, 2):
        raise UserError(f"{path} has format {format_version}; only formats 1 and 2 need converting")
    return stored


def convert_results(path: Path, options: Options) -> tuple[JsonObject, dict[int, Checkpoint]]:
    """Return a results file's converted content, and its seeds. Its other keys stay as they are."""
    results = read_stored_file(path)
    old_seeds = [OldSeed(path, results["script"], results["config"], r) for r in results["runs"]]
    seeds = {old.record["seed"]: convert_seed(old, options) for old in old_seeds}
    results["format"], results["config"] = common.FORMAT_VERSION, [*seeds.values()][-1].config
    results["runs"] = [seed.record for seed in seeds.values()]
    return results, seeds


def serialize_json(content: JsonObject) -> bytes:
    return (json.dumps(content, indent=1, ensure_ascii=False) + "\n").encode()


def convert_run(source: Path, destination: Path, options: Options) -> None:
    """Convert the checkpoints and the results.json of one directory, a seed at a time."""
    paths = common.find_checkpoints(source)
    try:
        results, seeds = convert_results(source / "results.json", options)
    except DamagedFileError:
        if not paths:
            raise
        common.log_message(f"note: rebuilding {source / 'results.json'} from the checkpoints")
        results, seeds = {}, {}
    for seed, path in paths.items():
        stored = read_stored_file(path)
        # Seeds could differ in --precision, which they must now share.
        precision = results.get("config", {}).get("precision")
        config = stored["config"] | ({"precision": precision} if precision else {})
        contents = stored["record"], stored["state"], stored.get("homes", {})
        checkpoint = convert_seed(OldSeed(path, stored["script"], config, *contents), options)
        files = common.serialize_checkpoint(checkpoint)
        if not options.memory:
            files.pop(f"memory-{seed}.jsonl", None)
        common.write_atomically({destination / name: content for name, content in files.items()})
        seeds.pop(seed, None)
        seeds[seed] = replace(checkpoint, state={})  # after a kill, it is ahead of results.json
    fingerprints = [checkpoint.record["prints"] for checkpoint in seeds.values()]
    if encoder_hash := max(entry.get("encoder", "") for entry in fingerprints):
        for entry in fingerprints:  # for a seed of format 1 that has no checkpoint
            entry.setdefault("encoder", encoder_hash)
    updated = json.loads(common.serialize_results(seeds))
    results = results | updated | {"versions": results.get("versions", updated["versions"])}
    common.write_atomically({destination / "results.json": serialize_json(results)})


def convert_directory(source: Path, destination: Path, options: Options) -> None:
    """Convert every run at or below `source`, and copy its other files, such as answers-K.json."""
    paths = [*source.rglob("results.json"), *source.rglob("seed-[0-9]*.pt")]
    if not (directories := sorted({path.parent for path in paths})):
        raise UserError(f"{source} has no run; give the --out directory of a trained run")
    # features-K/ was a cache of format 1.
    patterns = "seed-[0-9]*.pt", "memory-[0-9]*.jsonl", ".lock", ".plaincl-*", "features-[0-9]*"
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns(*patterns))
    for directory in directories:
        convert_run(directory, destination / directory.relative_to(source), options)


def migrate_run(source: str | Path, destination: str | Path, **options: Any) -> None:
    """Write `destination` whole or not at all. `options` are the fields of Options."""
    source, destination = Path(source), Path(destination)
    if not source.exists():
        raise UserError(f"{source} does not exist; give a run's directory or its results file")
    if destination.exists() or destination.resolve().is_relative_to(source.resolve()):
        raise UserError(f"--out {destination} exists or is inside {source}; give a new path")
    if source.suffix == ".pt":
        raise UserError(f"{source} is one file of a run; give its directory, {source.parent}")
    if source.is_file():
        results, _ = convert_results(source, Options(**options))
        return common.write_atomically({destination: serialize_json(results)})
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".plaincl-", dir=destination.parent) as temporary:
        convert_directory(source, Path(temporary, "run"), Options(**options))
        Path(temporary, "run").rename(destination)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("old", metavar="OLD", help="a run's directory, or one results file")
    parser.add_argument("--out", required=True, help="the new directory or file to write")
    parser.add_argument("--data", help="the data's directory, if it moved (default: the run's)")
    parser.add_argument("--encoder", help="the encoder, if it moved (default: the run's)")
    memory_help = "convert the memory; without it, a run can only predict (default: True)"
    parser.add_argument(
        "--memory", action=argparse.BooleanOptionalAction, default=True, help=memory_help
    )
    options = vars(parser.parse_args())
    source, destination = options.pop("old"), options.pop("out")
    try:
        migrate_run(source, destination, **options)
    except (UserError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    print(f"wrote {destination} in format {common.FORMAT_VERSION}")


if __name__ == "__main__":
    main()

"""Time the scripts against plain PyTorch, one process after another. For Linux.

    python docs/tools/benchmark.py [PART ...] [--device cuda]

Each part replaces its own entries in docs/results/speed.json, or with a GPU in speed-cuda.json.

    sckd, der, classic, increprotonet   whole processes, against the loops of baselines.py
    step                                one training step of BERT-base, and its matrix floor
    interfaces                          --help, and --predict on 10 and on 100,000 sentences

A GPU runs the papers' own streams. On a CPU, DER runs all of Permuted MNIST, and the text methods
run BERT-base on a few real examples.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import torch

import common
from common import JsonObject

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "examples"))

import baselines  # noqa: E402

METHODS = ("sckd", "der", "classic", "increprotonet")
CPU_SETTINGS: dict[str, JsonObject] = {
    "sckd": dict(adapt_epochs=3, task_epochs=8, first_task_epochs=1, memory_epochs=2),
    "der": dict(data="perm-mnist"),
    "classic": dict(epochs=3, lr=1e-3, adapter_size=2000),
    "increprotonet": dict(base_steps=4, batch_size=16, meta_steps=50, test_episodes=40),
}
# Training and test examples of each label, and the number of labels in each task.
CPU_STREAMS = {
    "sckd": (4, 45, [4, 4]),
    "classic": (16, 6, [2] * 4),
    "increprotonet": (12, 20, [6, 2]),
}
GPU_SETTINGS: dict[str, JsonObject] = {
    "sckd": {},
    "der": dict(data="cifar10", epochs=2),
    "classic": {},
    "increprotonet": {},
}


# ---- Inputs --------------------------------------------------------------------------------------


def write_examples(path: Path, examples: list[tuple[str, common.Example]]) -> Path:
    """Write each example, with its task's name, as a line of JSON."""
    lines = []
    for task, example in examples:
        text, offsets = example.text, [offset for entity in example.entities for offset in entity]
        for offset, marker in sorted(zip(offsets, common.MARKERS, strict=False), reverse=True):
            text = text[:offset] + marker + text[offset:]
        row = {"task": task, "label": example.label, "aspect": example.aspect, "text": text}
        lines.append(json.dumps(row) + "\n")
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(lines))
    return path


def write_cpu_stream(method: str, directory: Path) -> str:
    """Write the first tasks of a benchmark, reduced to a few labels and a few examples of each."""
    train_count, test_count, label_counts = CPU_STREAMS[method]
    tasks = common.load_tasks(common.TextConfig(data="asc" if method == "classic" else "fewrel"))
    tasks = tasks[2:] if method == "classic" else tasks
    for split, count in (("train", train_count), ("test", test_count)):
        examples = []
        for task, label_count in zip(tasks, label_counts, strict=False):
            groups = common.group_by_label(getattr(task, split), count)
            examples += [
                (task.name, e) for name in sorted(groups)[:label_count] for e in groups[name]
            ]
        write_examples(directory / f"{split}.jsonl", examples)
    return str(directory)


# ---- Measurements, each in a process of its own --------------------------------------------------


def time_process(*arguments: object) -> tuple[float, list[str]]:
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, *map(str, arguments)], text=True)
    return round(time.perf_counter() - start, 2), output.splitlines()


def run_in_subprocess(function: Callable[..., JsonObject], *arguments: object) -> JsonObject:
    seconds, lines = time_process(__file__, "--call", json.dumps([function.__name__, *arguments]))
    measurements = {"seconds": seconds} | json.loads(lines[-1])
    print(function.__name__, *arguments[:2], measurements, file=sys.stderr)
    return measurements


def time_median(function: Callable[[], object], repeat_count: int) -> float:
    durations = []
    for _ in range(repeat_count + 1):
        start = time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start)
    return median(durations[1:])  # the first call is a warm-up


def measure_run(script_name: str, variant: str, settings: JsonObject) -> JsonObject:
    script = getattr(baselines, script_name)
    if settings["device"] == "cpu":
        baselines.increprotonet.VALIDATION_EPISODES = 20  # in proportion to the short stream
    if "der" not in script_name:
        _ = common.transformers.BertModel  # imports it, so that the timer starts after the imports
    start = time.perf_counter()
    config = script.Config(**settings, precision="auto" if variant == "ours" else "fp32")
    if variant == "plain":
        common.seed_generators(0)
        accuracy = getattr(baselines, f"train_{script_name}")(script.resolve_config(config))
    else:
        means = script.train(config)["mean"]
        accuracy = means.get("accuracy", means.get("both"))
    measurements = {"seconds_after_imports": time.perf_counter() - start, "accuracy": accuracy}
    # Not getrusage, which would count the parent's peak as well.
    [peak_kb] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    measurements["peak_gb"] = int(peak_kb) * 1024 / 1e9
    if settings["device"] != "cpu":
        measurements["peak_gpu_gb"] = torch.cuda.max_memory_reserved() / 1e9
    return {name: round(value, 2) for name, value in measurements.items()}


def measure_step(variant: str, device: str) -> JsonObject:
    """Time the forward pass, the backward pass and Adam on 16 FewRel sentences, with dropout."""
    precision = "auto" if variant == "ours" else "fp32"
    config = common.resolve_config(common.TextConfig(device=device, precision=precision))
    encoder = (baselines.PlainEncoder if variant == "plain" else common.Encoder)(config, "relation")
    optimizer = torch.optim.Adam(encoder.parameters(), 1e-5, fused=variant != "plain" or None)
    data = encoder.tokenizer(common.load_tasks(config)[0].train)
    common.seed_generators(0)
    batches = common.sample_batch_indices(len(data), 16)[: 5 if device == "cpu" else 50]

    def take_steps() -> None:
        for indices in batches:
            baselines.take_step(encoder(data[indices]).square().mean(), optimizer)

    seconds = time_median(take_steps, 1 if device == "cpu" else 3) / len(batches)
    # The floor: the linear layers' FLOPs on the real tokens, at the rate of a large product.
    size = 2048 if device == "cpu" else 8192
    matrix = torch.randn(size, size, device=device, dtype=encoder.dtype)
    flops_per_second = 2 * size**3 / time_median(lambda: matrix @ matrix.T, 9)
    weight_count = sum(weight.numel() for weight in encoder.model.encoder.parameters())
    token_count = int(data[torch.cat(batches)].attention_mask.sum()) / len(batches)
    floor_seconds = 6 * weight_count * token_count / flops_per_second
    return {"seconds": round(seconds, 5), "floor_seconds": round(floor_seconds, 5)}


# ---- The parts -----------------------------------------------------------------------------------


def compare_runs(method: str, device: str, scratch: Path) -> JsonObject:
    settings = (CPU_SETTINGS if device == "cpu" else GPU_SETTINGS)[method] | {"device": device}
    if device == "cpu" and method in CPU_STREAMS:
        settings["data"] = write_cpu_stream(method, scratch / "data")
    script_name = "der_images" if settings.get("data") == "cifar10" else method
    runs = {}
    for variant in ("ours", "plain"):
        out = {"out": str(scratch / variant)}
        runs[variant] = run_in_subprocess(measure_run, script_name, variant, settings | out)
    speedup = round(runs["plain"]["seconds"] / runs["ours"]["seconds"], 1)
    return {"speedup": {"plain": speedup}, "runs": runs}


def time_interfaces(device: str, scratch: Path) -> JsonObject:
    """A CPU predicts with MiniLM, and a GPU with BERT-base."""
    command = [ROOT / "sckd.py", "--device", device, "--out", scratch / "run"]
    encoder = ["--encoder", "sentence-transformers/all-MiniLM-L6-v2"] if device == "cpu" else []
    epochs = "--adapt-epochs 1 --task-epochs 0 --first-task-epochs 0 --memory-epochs 0".split()
    time_process(*command, *encoder, *epochs, "--data", write_cpu_stream("sckd", scratch / "data"))
    seconds = {"help": time_process(ROOT / "sckd.py", "--help")[0]}
    examples = common.collect_examples(common.load_tasks(common.TextConfig(shots=10)))
    for count in (10, 100_000):
        rows = [("", example) for example in islice(cycle(examples), count)]
        path = write_examples(scratch / "rows.jsonl", rows)
        seconds[f"predict_{count}"] = time_process(*command, "--predict", path)[0]
    return seconds


def describe_hardware(device: str) -> JsonObject:
    [cpu, *_] = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = f"{cpu}, {torch.get_num_threads()} threads"
    dtype = common.select_dtype(common.Config(device=device, precision="auto"))
    hardware = name if device == "cpu" else torch.cuda.get_device_name(device)
    return {"hardware": hardware, "bf16": dtype == torch.bfloat16, "torch": torch.__version__}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help="what to time (default: all parts)")
    parser.add_argument("--device", default="cpu", help="cpu or cuda (default: cpu)")
    parser.add_argument("--out", type=Path, default=ROOT / "docs/results", help="output directory")
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        return print(json.dumps(globals()[options.call[0]](*options.call[1:])))
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "32")  # as a script's command line does
    device = options.device
    path = options.out / ("speed.json" if device == "cpu" else "speed-cuda.json")
    report = (json.loads(path.read_text()) if path.exists() else {}) | describe_hardware(device)
    for part in options.parts or [*METHODS, "step", "interfaces"]:
        with tempfile.TemporaryDirectory() as scratch:
            if part == "step":
                report[part] = {
                    x: run_in_subprocess(measure_step, x, device) for x in ("ours", "plain")
                }
            elif part == "interfaces":
                report[part] = time_interfaces(device, Path(scratch))
            else:
                for key, entry in compare_runs(part, device, Path(scratch)).items():
                    report.setdefault(key, {})[part] = entry
        path.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()

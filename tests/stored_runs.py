"""Hand-written run directories, and a runner for compare.py's command line."""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import compare
import run_groups

import common

FINGERPRINTS = {"code": "c0dec0de", "encoder": "weights", "start": ""}


def write_run(out, accuracies=None, predictions=None, script="mine", record=None, **flags):
    """Write a run of two tasks. `accuracies` is by seed; a prediction is (task, target, label)."""
    config = {"data": str(Path("rows").resolve()), "encoder": "bert", "lr": 0.1} | flags
    defaults = {"tasks": ["a", "b"], "data": ["1", "2"], "scored": ["3", "4"], "planned": 2}
    defaults |= {"prints": FINGERPRINTS, "bf16": False, "seconds": float(len(out))}
    records = []
    Path(out).mkdir()
    for seed, accuracy in (accuracies or {0: 50.0}).items():
        metrics = {"accuracy": accuracy, "accuracy_matrix": [[accuracy], [accuracy, accuracy]]}
        records.append(defaults | {"seed": seed} | metrics | (record or {}))
        if predictions:
            tasks, targets, labels = zip(*predictions, strict=True)
            columns = {"task": tasks, "label": targets, "predicted": labels}
            Path(out, f"answers-{seed}.json").write_text(json.dumps(columns))
    results = {"format": common.FORMAT_VERSION, "script": script, "config": config, "runs": records}
    Path(out, "results.json").write_text(json.dumps(results))
    return out


def write_matrices(out, *matrices, **flags):
    """Write a run with one accuracy matrix for each seed."""
    path = Path(write_run(out, dict.fromkeys(range(len(matrices)), 50.0), **flags), "results.json")
    results = json.loads(path.read_text())
    for record, matrix in zip(results["runs"], matrices, strict=True):
        record["accuracy_matrix"] = matrix
    path.write_text(json.dumps(results))
    return out


def load_groups(*paths):
    return run_groups.load_and_group_runs([Path(path) for path in paths])


def run_compare(*arguments):
    with patch.object(sys, "argv", ["compare.py", *map(str, arguments)]):
        compare.main()

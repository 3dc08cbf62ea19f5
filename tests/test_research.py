"""docs/research.md runs as it is written, with a tiny encoder, small data and few epochs."""

import json
import os
import runpy
import shutil
import sys
from pathlib import Path

from doc_pages import (
    DOCUMENTED_ENCODER,
    apply_diff,
    find_code_blocks,
    iterate_commands,
    requires_bash,
)
from support import ROOT, generate_relation_rows, read_losses, write_dataset

import common

TEST_FLAGS = "--adapt-epochs 1 --task-epochs 1 --first-task-epochs 1 --memory-epochs 1".split()
TEST_FLAGS += "--device cpu --precision fp32 --batch-size 64".split()


class DownloadRequested(BaseException):
    """Stops a command that has accepted its flags and needs a benchmark's file."""


def reject_download(*_):
    raise DownloadRequested


def run_command(arguments, monkeypatch):
    """Run a command in this process, and return its error message or None."""
    is_training = not arguments[0].startswith("examples/")
    monkeypatch.setattr(sys, "argv", arguments + TEST_FLAGS * is_training)
    try:
        runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")
    except SystemExit as error:
        return error.code
    except DownloadRequested:  # the tests are offline, so generated data replaces FewRel
        assert arguments[0] == "examples/fewrel_dev.py"
        Path(arguments[-1]).parent.mkdir(exist_ok=True)
        write_dataset(arguments[-1], generate_relation_rows, task_count=2)


def run_page(text, monkeypatch, capsys):
    """Return the rows of each table that compare.py prints, and the Python block's variables."""
    assignments, errors, expected_errors, tables, variables = [], [], [], [], {}
    for language, block in find_code_blocks(text):
        if language == "diff":
            apply_diff(Path("mine.py"), block)
        elif language == "text":
            expected_errors.append(block.strip())
        elif language == "python":
            exec(block, variables)
        else:
            for arguments in iterate_commands(block, assignments):
                errors += filter(None, [run_command(arguments, monkeypatch)])
                output = capsys.readouterr().out
                if arguments[0] == "examples/compare.py":
                    tables.append(output.split("\n\n")[0].splitlines()[2:])
    assert errors == expected_errors and len(errors) == 1
    return tables, variables


def read_results(directory):
    return json.loads(Path(directory, "results.json").read_bytes())


@requires_bash
def test_research_page_runs_as_written(tiny_encoder_path, monkeypatch, capsys):
    shutil.copy(ROOT / "sckd.py", ".")
    shutil.copytree(ROOT / "examples", "examples")
    write_dataset("next-week", generate_relation_rows, task_count=1)
    monkeypatch.setattr(common, "download_file", reject_download)
    text = (ROOT / "docs/research.md").read_text(encoding="utf-8")
    text = text.replace(DOCUMENTED_ENCODER, tiny_encoder_path)
    (sweep, report, versions), variables = run_page(text, monkeypatch, capsys)

    # The new term is logged and trained on, and it is 0 in the ablation.
    ablated, weighted = read_losses("runs/ablation"), read_losses("runs/sweep/1-10")
    assert set(ablated["mse"]) == {0} and max(weighted["mse"]) > 0
    assert ablated["csf"] != weighted["csf"]

    assert sorted(row.split(" | ")[0] for row in sweep) == sorted(
        f"| sckd (mine.py), relations, weight={weight:.1f}, gamma={gamma:.1f}, dev split"
        for gamma, weight in [(10, 0), (1, 0.1), (10, 0.1), (1, 1), (10, 1)]
    )
    assert all("over 60 examples of seed 0" in row for row in sweep[1:])
    accuracy = read_results("runs/original")["mean"]["accuracy"]
    assert report[0].startswith(f"| SCKD | 3 | {accuracy:.2f} ± ")
    assert report[1].startswith("| Ours | 3 |") and report[1].endswith("over 3 seeds |")
    assert f"{accuracy:.2f}" in Path("accuracy.tex").read_text(encoding="utf-8")
    assert Path("accuracy.pdf").read_bytes().startswith(b"%PDF")
    assert len(versions) == 2 and all(", code " in row for row in versions)

    for seed in range(3):  # --overwrite replaced each seed by the edited code's
        assert read_losses("runs/mine", seed).keys() & {"l1", "mse"} == {"l1"}
    continued = read_results("runs/next")
    assert continued["runs"][0]["tasks"][3:] == ["t0"] and continued["config"]["weight"] == 0.1
    memory_labels = {example.label for example in variables["model"].memory}
    assert len(memory_labels) == len(variables["hidden"]) == 12
    assert list(variables["predictions"]["head"][:2]) == ["Helsinki", "Elbe"]

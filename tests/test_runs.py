"""A run's directory: when a command trains, which files it writes, and what it protects."""

import csv
import json
import random
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from support import (
    TEST_SETTINGS,
    are_models_equal,
    make_test_config,
    parametrize_scripts,
    read_checkpoint,
    read_directory_bytes,
    read_run_metrics,
    write_csv,
)

import classic
import common
import der
import increprotonet
import sckd
from common import UserError


def make_digits_config(**changes):
    settings = {"data": "seq-digits", "epochs": 1, "batch_size": 128, "device": "cpu", "out": "out"}
    return der.Config(**settings | changes)


def iterate_plain_runs(data, **changes):
    """Runs with no model."""
    return common.iterate_runs(common.resolve_config(common.TextConfig(data=data, **changes)))


def list_default_directories():
    return sorted(path.parent.name for path in Path("runs").glob("*/results.json"))


def test_default_directory_is_new_for_each_command():
    for _ in range(3):
        der.train(der.Config(data="seq-digits", epochs=1, batch_size=128))
    name = "der-seq-digits-batch_size=128-epochs=1"
    assert list_default_directories() == [name, f"{name}-2", f"{name}-3"]


def test_resume_and_load_take_the_newest_default_directory(tiny_encoder_path):
    for _ in range(2):
        der.train(make_test_config(der, tiny_encoder_path, task_count=1, out=None))
    config = make_test_config(der, tiny_encoder_path, task_count=2, out=None)
    der.train(replace(config, resume=True))
    task_counts = [
        len(read_run_metrics(Path("runs", name))[0]["tasks"]) for name in list_default_directories()
    ]
    assert task_counts == [1, 2] and len(der.load(config).labels) == 8


def test_default_directories_separate_data_directories_of_one_name(tiny_encoder_path):
    label_counts = {"a/data": 4, "b/data": 8}
    for data, label_count in label_counts.items():
        config = make_test_config(der, tiny_encoder_path, label_count // 4, out=None, resume=True)
        der.train(replace(config, data=shutil.copytree("data", data)))
    assert len(list_default_directories()) == 2
    for data, label_count in label_counts.items():
        assert len(der.load(replace(config, data=data)).labels) == label_count


def test_output_directory_may_have_the_name_of_its_benchmark():
    results = der.train(make_digits_config(out="seq-digits"))
    assert results["config"]["data"] == "seq-digits"
    assert der.load(der.Config(out="seq-digits", device="cpu")).head.out_features == 10
    assert der.train(der.Config(out="seq-digits", resume=True))["runs"] == results["runs"]


def test_existing_seed_needs_resume_or_overwrite(capsys):
    der.train(config := make_digits_config())
    files, metrics = read_directory_bytes("out"), read_run_metrics("out")
    capsys.readouterr()
    with pytest.raises(UserError, match="--resume or --overwrite"):
        der.train(replace(config, seeds=(1, 0)))
    assert read_directory_bytes("out") == files
    der.train(replace(config, resume=True))
    assert "5/5" not in capsys.readouterr().out
    der.train(replace(config, overwrite=True))
    assert "5/5" in capsys.readouterr().out and read_run_metrics("out") == metrics


def test_new_seed_joins_the_mean_and_standard_deviation(capsys):
    [first] = der.train(make_digits_config(seeds=2))["runs"]
    assert "±" not in capsys.readouterr().out
    results = der.train(make_digits_config(seeds=1))
    second = results["runs"][0]
    assert results["runs"][1] == first and second["accuracy"] != first["accuracy"]
    assert results["mean"]["accuracy"] == (first["accuracy"] + second["accuracy"]) / 2
    difference = abs(first["accuracy"] - second["accuracy"])
    assert results["std"]["accuracy"] == pytest.approx(difference / 2**0.5)
    assert "±" in capsys.readouterr().out


def test_mean_covers_only_the_seeds_with_most_tasks(tiny_encoder_path):
    der.train(make_test_config(der, tiny_encoder_path, task_count=1))
    results = der.train(make_test_config(der, tiny_encoder_path, task_count=2, seeds=1))
    assert [len(run["tasks"]) for run in results["runs"]] == [1, 2]
    assert results["mean"]["accuracy"] == results["runs"][1]["accuracy"]


def test_new_seed_must_match_the_settings_data_encoder_and_script(encoder_paths):
    der.train(config := make_test_config(der, encoder_paths["bert"], task_count=1))
    files, train_path = read_directory_bytes("out"), Path(shutil.copytree("data", "b"), "train.csv")
    train_path.write_text(train_path.read_text().replace(" owns ", " has ", 1))
    for changes, message in [
        ({"alpha": 2.0}, "--alpha 0.5, not 2.0"),
        ({"data": "b"}, "other data"),
        ({"encoder": encoder_paths["distilbert"]}, "another --encoder"),
    ]:
        with pytest.raises(UserError, match=message):
            der.train(replace(config, seeds=1, **changes))
    with pytest.raises(UserError, match="written by der.py"):
        sckd.train(make_test_config(sckd, config.encoder, task_count=1, seeds=1))
    assert read_directory_bytes("out") == files


def test_overwrite_deletes_only_the_files_of_mismatched_seeds():
    der.train(config := make_digits_config(seeds=(0, 1)))
    Path("out/notes.txt").write_text("keep")
    assert len(der.train(replace(config, seeds=1, overwrite=True))["runs"]) == 2
    [run] = der.train(replace(config, seeds=1, overwrite=True, alpha=0.1))["runs"]
    expected = {"seed-1.pt", "losses-1.csv", "answers-1.json", "results.json", "notes.txt"}
    assert run["seed"] == 1 and read_directory_bytes("out").keys() == expected


def test_overwrite_keeps_the_old_run_if_the_loss_diverges():
    der.train(config := make_digits_config())
    files = read_directory_bytes("out")
    with pytest.raises(UserError, match="is (nan|inf) at step .*--lr"):
        der.train(replace(config, overwrite=True, lr=1e12, batch_size=16))
    assert read_directory_bytes("out") == files


def test_locked_directory_is_rejected_until_it_is_released():
    with FileLock("out/.lock"), pytest.raises(UserError, match="another process is using out"):
        der.train(make_digits_config())
    assert len(der.train(make_digits_config())["runs"]) == 1


@pytest.mark.parametrize("content", [None, "", "[]"])
def test_damaged_results_file_blocks_nothing(content, tiny_encoder_path):
    def damage_results():
        Path("out/results.json").unlink()
        if content is not None:
            Path("out/results.json").write_text(content)

    der.train(config := make_test_config(der, tiny_encoder_path, task_count=1, seeds=(0, 1)))
    expected = read_run_metrics("out")
    damage_results()
    assert len(list(der.predict(config, "data/test.csv"))) == 20
    for option in ("resume", "overwrite"):
        der.train(replace(config, seeds=1, **{option: True}))
        assert read_run_metrics("out") == expected
        damage_results()


def test_damaged_checkpoint_is_named_and_can_be_replaced():
    der.train(config := make_digits_config(resume=True))
    expected = read_run_metrics("out")
    Path("out/seed-0.pt").write_bytes(Path("out/seed-0.pt").read_bytes()[:999])
    with pytest.raises(UserError, match="seed-0.pt .*delete it"):
        der.train(config)
    Path("out/seed-0.pt").unlink()
    with pytest.raises(UserError, match="no seed-0.pt to resume; give --overwrite"):
        der.train(config)
    der.train(replace(config, resume=False, overwrite=True))
    assert read_run_metrics("out") == expected


@pytest.mark.parametrize("version, hint", [(2, "examples/migrate.py out --out"), (4, "upgrade")])
def test_checkpoint_of_another_format_names_the_next_step(version, hint):
    Path("out").mkdir()
    torch.save({"format": version}, "out/seed-0.pt")
    for function in (der.train, der.load):
        with pytest.raises(UserError, match=f"has format {version}, not 3.*{hint}"):
            function(make_digits_config(resume=True))


def test_random_generators_depend_only_on_the_seed_and_the_task_index(relations_directory):
    def sample_values(seed, extra_count):
        for run in iterate_plain_runs(relations_directory, seeds=seed):
            for _ in run.iterate_remaining_tasks():
                yield from (random.random(), np.random.rand(), torch.rand(1).item())
                random.randbytes(extra_count), np.random.rand(extra_count), torch.rand(extra_count)

    values = list(sample_values(0, extra_count=0))
    assert list(sample_values(0, extra_count=9)) == values
    assert len({*values, *sample_values(1, extra_count=0)}) == 18


def test_saved_state_is_unaffected_by_later_training(relations_directory, monkeypatch):
    write_atomically, was_trained = common.write_atomically, threading.Event()

    def write_after_training(contents):
        was_trained.wait(timeout=10)
        write_atomically(contents)

    monkeypatch.setattr(common, "write_atomically", write_after_training)
    state = {"model": {"weight": torch.zeros(1)}, "labels": ["a"]}
    for run in iterate_plain_runs(relations_directory, out="out"):
        run.save_task(state, {})
        state["model"]["weight"] += 1
        state["labels"].append("b")
        was_trained.set()
    assert read_checkpoint("out")["state"] == {"model": {"weight": 0}, "labels": ["a"]}


def test_failed_save_stops_the_run_at_the_next_task(relations_directory):
    Path("out/losses-0.csv").mkdir(parents=True)
    with pytest.raises(UserError, match="cannot write .*losses-0.csv"):
        for run in iterate_plain_runs(relations_directory, out="out"):
            for _ in run.iterate_remaining_tasks():
                run.save_task({}, {})
    assert (run.completed_task_count, len(run.tasks)) == (2, 3)


def test_run_logs_terms_by_task_stage_and_step_and_prints_each_task(relations_directory, capsys):
    for run in iterate_plain_runs(relations_directory, out="out"):
        for index, _ in enumerate(run.iterate_remaining_tasks()):
            for value in run.logger.track_stage("adapt", [0.5, 0.25]):
                run.logger.log(a=torch.tensor(value, requires_grad=True), b=index)
            run.save_task({}, {"accuracy": [90.0, 60.0, 30.0][-1 - index :]})
    rows = list(csv.reader(Path("out/losses-0.csv").read_text().splitlines()))
    assert rows[0] == ["task", "stage", "step", "term", "value"] and len(rows) == 13
    assert rows[-2:] == [["3", "adapt", "2", "a", "0.25"], ["3", "adapt", "2", "b", "2"]]
    expected = "seed 0  3/3 't2'  accuracy 60.00  by task: 90 60 30"
    assert capsys.readouterr().out.splitlines()[-1] == expected


@pytest.mark.parametrize("script", [sckd, der, classic], ids=lambda script: script.__name__)
def test_dev_flag_evaluates_the_dev_examples(script, tiny_encoder_path):
    config = make_test_config(script, tiny_encoder_path, task_count=1, dev=True)
    rows = list(TEST_SETTINGS[script][0]("dev", 0))[2:]
    write_csv("data/dev.csv", rows)
    accuracy = script.train(config)["mean"]["accuracy"]
    targets = [row["label"] for row in rows]
    predictions = [prediction["label"] for prediction in script.predict(config, rows)]
    stored = json.loads(Path("out/answers-0.json").read_text())
    assert (stored["label"], stored["predicted"]) == (targets, predictions)
    assert accuracy == pytest.approx(100 * np.mean(np.array(targets) == predictions))


@parametrize_scripts
def test_no_matrix_changes_no_weight_and_no_final_metric(script, tiny_encoder_path):
    config = make_test_config(script, tiny_encoder_path, 3 if script is increprotonet else 2)
    expected = script.train(config)["mean"]
    means = script.train(replace(config, matrix=False, out="final"))["mean"]
    assert are_models_equal("out", "final") and "bwt" not in means
    assert means and means.items() <= expected.items()


@parametrize_scripts
def test_training_accepts_a_single_example_and_a_returning_label(script, tiny_encoder_path):
    task_count = 3 if script is increprotonet else 2  # a base relation cannot return
    config, generate_rows = (
        make_test_config(script, tiny_encoder_path, task_count),
        TEST_SETTINGS[script][0],
    )
    rows = [row for task in range(task_count) for row in generate_rows("train", task)]
    returning_row = next(generate_rows("train", task_count - 2)) | {"task": rows[-1]["task"]}
    write_csv("data/train.csv", [*rows[:-7], returning_row])
    script.train(config)
    [prediction] = script.predict(replace(config, scores=True), rows[:1])
    assert prediction["scores"].keys() == {row["label"] for row in rows}
    assert sum(prediction["scores"].values()) == pytest.approx(1, abs=1e-3)


@parametrize_scripts
def test_only_the_memory_file_contains_sentences(script, tiny_encoder_path):
    config = make_test_config(script, tiny_encoder_path, task_count=2)
    rows = {split: list(TEST_SETTINGS[script][0](split, 0)) for split in ("train", "test")}
    texts = {example.text for example in common.read_examples(rows["train"] + rows["test"])}
    for split in rows:
        rows[split] += TEST_SETTINGS[script][0](split, 1)
    script.train(replace(config, data=rows))  # the stored config must not hold `data` either
    files = read_directory_bytes("out")
    memory = list(map(json.loads, files.pop("memory-0.jsonl", b"").splitlines()))
    assert len(memory) == {sckd: 8, der: 10}.get(script, 0)
    assert not any(text.encode() in content for text in texts for content in files.values())
    assert read_checkpoint("out")["memory"] == []

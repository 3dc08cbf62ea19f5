"""examples/migrate.py, on runs that the releases of formats 1 and 2 stored."""

import csv
import json
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import class_means
import migrate
import pytest
import torch
from support import (
    ROOT,
    are_models_equal,
    are_weights_equal,
    generate_aspect_rows,
    generate_relation_rows,
    read_checkpoint,
    read_losses,
    write_csv,
    write_dataset,
)

import classic
import common
import der
import increprotonet
import sckd

FIXTURES = ROOT / "tests/fixtures"
EXPECTED = {
    f"{directory}/{name}": expected
    for directory in ("format1", "format2")
    for name, expected in json.loads((FIXTURES / directory / "expected.json").read_text()).items()
}
ROW_GENERATORS = {"relations": generate_relation_rows, "aspects": generate_aspect_rows}
# Each has its own test below.
SPECIAL_RUNS = {f"format2/{name}" for name in ("mine", "der_digits", "der_joint")}
TEXT_RUNS = sorted(EXPECTED.keys() - SPECIAL_RUNS)
RESULT_DIRECTORIES = sorted(
    path.parent.relative_to(FIXTURES).as_posix()
    for path in FIXTURES.glob("format*/**/results.json")
)


def get_script(run):
    scripts = class_means, classic, der, increprotonet, sckd
    return next(script for script in scripts if Path(run).name.startswith(script.__name__))


def copy_fixture(run):
    """Copy the run to ./old, beside the encoder and the data at the paths that it stored."""
    for name in ("encoder", "relations", "aspects"):
        shutil.copytree(FIXTURES / "format1" / name, name)
    shutil.copytree(FIXTURES / run, "old")


def migrate_fixture(run):
    copy_fixture(run)
    migrate.migrate_run("old", "new")


def read_tree(directory):
    paths = [path for path in Path(directory).rglob("*") if path.is_file()]
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def read_results(directory):
    return json.loads(Path(directory, "results.json").read_text())


def assert_equal_predictions(run, predictions):
    labels, confidences = zip(*EXPECTED[run]["predictions"], strict=True)
    predictions = list(predictions)
    assert tuple(prediction["label"] for prediction in predictions) == labels
    assert [p["confidence"] for p in predictions] == pytest.approx(confidences, abs=3e-4)


def predict_test_file(run, script=None):
    script = script or get_script(run)
    config = script.Config(out="new", device="cpu", precision="fp32")
    return script.predict(config, Path(EXPECTED[run]["data"], "test.csv"))


def resume_run(script, **changes):
    return script.train(script.Config(out="new", resume=True, device="cpu", seeds=0, **changes))


@pytest.mark.parametrize("run", [*TEXT_RUNS, "format2/der_joint"])
def test_migrate_keeps_predictions(run):
    migrate_fixture(run)
    assert_equal_predictions(run, predict_test_file(run))


@pytest.mark.parametrize("run", RESULT_DIRECTORIES)
def test_migrate_keeps_metrics_losses_and_answers(run):
    migrate_fixture(run)
    assert read_tree("old") == read_tree(FIXTURES / run)
    old, new = read_results("old"), read_results("new")
    assert new["format"] == common.FORMAT_VERSION
    for key in ("script", "versions", "mean", "std"):
        assert new[key] == old[key]
    for name in old["config"].keys() - {"data", "encoder", "after"}:
        assert new["config"][name] == old["config"][name]
    for old_record, record in zip(old["runs"], new["runs"], strict=True):
        for name in old_record.keys() - {"tasks", "data", "scored", "planned", "prints"}:
            assert record[name] == old_record[name]
        assert len(record["tasks"]) == len(record["data"]) == len(record["scored"])
    for seed in (int(path.stem[7:]) for path in Path("old").glob("losses-*.csv")):
        assert read_losses("new", seed) == read_losses("old", seed)
    for path in Path("old").glob("answers-*.json"):
        assert Path("new", path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("run", TEXT_RUNS)
def test_migrated_run_trains_a_further_task(run):
    """--after sees only the new task's examples, and must give the model that --resume gives."""
    migrate_fixture(run)
    script, data = get_script(run), EXPECTED[run]["data"]
    before, old_losses = read_results("new")["runs"][0], Path("new/losses-0.csv").read_bytes()
    if script is not increprotonet:  # it has no --after
        write_dataset("third", lambda split, _: ROW_GENERATORS[data](split, 2), 1)
        script.train(script.Config(data="third", after="new", out="later", device="cpu"))
    write_dataset(data, ROW_GENERATORS[data], 3)
    after = resume_run(script)["runs"][0]
    assert after["tasks"] == ["base" if script is increprotonet else "t0", "t1", "t2"]
    assert after.get("accuracy_matrix", [])[:2] == before.get("accuracy_matrix", [])
    assert Path("new/losses-0.csv").read_bytes().startswith(old_losses)
    assert script is increprotonet or are_models_equal("later", "new")


@pytest.mark.parametrize("run", ["format1/sckd", "format2/sckd"])
def test_old_format_error_gives_a_command_that_works(run, monkeypatch):
    copy_fixture(run)
    with pytest.raises(common.UserError, match="has format [12], not 3") as error:
        sckd.load(sckd.Config(out="old"))
    command = shlex.split(re.search("python (.*)", str(error.value))[1])
    assert (ROOT / command[0]).samefile(migrate.__file__)
    monkeypatch.setattr(sys, "argv", command)
    migrate.main()
    model = sckd.load(sckd.Config(out=command[-1], device="cpu"))
    assert [example.label for example in model.memory] == model.labels


def test_migrated_after_run_resumes_all_seeds():
    """The run continued another on t2, with two seeds. Neither that run nor t0 and t1 are here."""
    migrate_fixture("format2/sckd_after")
    rows = [row | {"task": "t3"} for row in generate_relation_rows("dev", 0)]
    data = {split: [*generate_relation_rows(split, 2), *rows] for split in ("train", "test")}
    data["dev"] = list(generate_relation_rows("dev", 2))
    results = sckd.train(sckd.Config(data=data, out="new", resume=True, device="cpu"))
    assert [record["tasks"] for record in results["runs"]] == [["t0", "t1", "t2", "t3"]] * 2


def test_migrate_resolves_sckd_row_numbers():
    migrate_fixture("format1/sckd")
    train = list(common.read_examples("relations/train.csv"))
    expected = [train[number] for number in read_checkpoint("old")["state"]["memory"]]
    assert sckd.load(sckd.Config(out="new", device="cpu")).memory == expected


@pytest.mark.parametrize("run", ["format1/der", "format2/der"])
def test_migrate_keeps_der_buffer_and_optimizer(run):
    migrate_fixture(run)
    old = read_checkpoint("old")["state"]
    learner = der.build_learner(*common.load_trained(der.Config(out="new", device="cpu")))
    _, targets, logits = old["buffer"]
    assert learner.buffer.seen == old["seen"]
    assert torch.equal(learner.buffer.columns["z"], logits)
    assert [e.label for e in learner.network.memory] == [old["labels"][i] for i in targets]
    head_state = learner.optimizer.state[learner.network.head.weight]
    assert are_weights_equal(head_state, old["optimizer"]["state"][39])


def test_migrated_der_resumes_an_image_stream():
    migrate_fixture("format2/der_digits")
    network = der.load(der.Config(out="new", device="cpu", precision="fp32"))
    _, (images, _) = der.load_images("seq-digits", dev=False)
    predictions = common.format_predictions(network(images[:40]).detach(), range(10), False)
    assert_equal_predictions("format2/der_digits", predictions)
    matrix = resume_run(der)["runs"][0]["accuracy_matrix"]
    assert matrix[:3] == read_results("old")["runs"][0]["accuracy_matrix"]
    assert len(matrix) == 5


def test_migrate_splits_the_joint_task(capsys):
    migrate_fixture("format2/der_joint")
    assert resume_run(der)["runs"][0]["tasks"] == ["t0", "t1"]
    assert "already completed" in capsys.readouterr().err
    with open("new/losses-0.csv", newline="") as file:
        assert {row["task"] for row in csv.DictReader(file)} == {"2"}


@pytest.mark.parametrize("run", ["format1/classic", "format2/classic"])
def test_migrate_keeps_classic_masks(run):
    migrate_fixture(run)
    masks = classic.load(classic.Config(out="new", device="cpu")).masks
    torch.testing.assert_close(masks, read_checkpoint("old")["state"]["masks"])


def test_migrated_increprotonet_resumes_after_phase_1():
    migrate_fixture("format2/increprotonet_phase_1")
    assert resume_run(increprotonet)["runs"][0]["tasks"] == ["base", "t1"]
    old, new = (read_checkpoint(out)["state"]["model"] for out in ("old", "new"))
    assert torch.equal(new["f.convolution.weight"], old["f.convolution.weight"])
    assert not torch.equal(new["g.convolution.weight"], old["g.convolution.weight"])


@pytest.mark.parametrize("run", ["format1/increprotonet", "format2/increprotonet"])
def test_migrated_increprotonet_serves_as_base(run):
    migrate_fixture(run)
    settings = {"meta_steps": 1, "test_episodes": 2, "device": "cpu", "precision": "fp32"}
    config = increprotonet.Config(data="relations", base="new", out="later", **settings)
    record = increprotonet.train(config)["runs"][0]
    assert record["phase_1"] == read_results("old")["runs"][0]["phase_1"]


def test_migrate_keeps_a_renamed_copy_and_its_flag():
    @dataclass
    class Config(sckd.Config):
        weight: float = 1.0

    Config.script = "mine"
    migrate_fixture("format2/mine")
    config = Config(out="new", device="cpu", precision="fp32")
    assert common.load_trained(config)[0].weight == 0.25
    assert_equal_predictions("format2/mine", sckd.predict(config, Path("relations/test.csv")))


def test_migrate_converts_subdirectories():
    """The teacher's checkpoint is too large to be a fixture, so only the student's is there."""
    migrate_fixture("format2/distillation")
    for name in ("teacher", "none", "kd"):
        assert read_results(f"new/{name}")["format"] == common.FORMAT_VERSION
    checkpoint, old_state = common.load_checkpoint("new/kd"), read_checkpoint("old/kd")["state"]
    assert checkpoint.kind == ""
    assert torch.equal(checkpoint.state["classifier.weight"], old_state["classifier.weight"])


def test_migrate_converts_a_single_results_file():
    migrate_fixture("format2/increprotonet")
    Path("old.json").write_text(json.dumps(read_results("old") | {"commit": "abc"}))
    migrate.migrate_run("old.json", "new.json")
    assert json.loads(Path("new.json").read_text()) == read_results("new") | {"commit": "abc"}


def test_migrate_rebuilds_an_empty_results_file():
    copy_fixture("format2/classic")
    expected = read_results("old")["mean"]
    Path("old/results.json").write_text("")
    migrate.migrate_run("old", "new")
    assert read_results("new")["mean"] == expected


def test_migrate_needs_moved_data_for_row_numbers():
    copy_fixture("format1/sckd")
    Path("relations").rename("moved")
    paths = set(Path().iterdir())
    with pytest.raises(common.UserError, match="row numbers.*give --data"):
        migrate.migrate_run("old", "new")
    assert set(Path().iterdir()) == paths
    migrate.migrate_run("old", "new", data="moved")
    write_dataset("moved", generate_relation_rows, 3)
    assert resume_run(sckd)["runs"][0]["tasks"] == ["t0", "t1", "t2"]


def test_migrate_rejects_changed_data_for_row_numbers():
    copy_fixture("format1/der")
    rows = [row for task in range(2) for row in generate_relation_rows("dev", task)]
    write_csv("relations/train.csv", rows)
    with pytest.raises(common.UserError, match="row numbers"):
        migrate.migrate_run("old", "new")


def test_migrate_needs_no_data_for_format_2():
    copy_fixture("format2/sckd")
    train = set(common.read_examples("relations/train.csv"))
    shutil.rmtree("relations")
    migrate.migrate_run("old", "new")
    memory = sckd.load(sckd.Config(out="new", device="cpu")).memory
    assert len(memory) == 8 and set(memory) < train


def test_migrate_without_memory_predicts_but_cannot_continue():
    copy_fixture("format2/sckd")
    migrate.migrate_run("old", "new", memory=False)
    assert not list(Path("new").glob("memory-*"))
    assert_equal_predictions("format2/sckd", predict_test_file("format2/sckd"))
    with pytest.raises(common.UserError, match="memory-0.jsonl is missing"):
        resume_run(sckd)


def test_migrate_takes_a_moved_encoder():
    copy_fixture("format1/classic")
    Path("encoder").rename("moved")
    with pytest.raises(common.UserError, match="--encoder"):
        migrate.migrate_run("old", "new")
    migrate.migrate_run("old", "new", encoder="moved")
    assert_equal_predictions("format1/classic", predict_test_file("format1/classic"))


@pytest.mark.parametrize(
    ("source", "destination", "message"),
    [
        ("old", "new", "exists or is inside"),
        ("old", "old/new", "exists or is inside"),
        ("absent", "other", "does not exist"),
        ("encoder", "other", "has no run"),
        ("old/seed-0.pt", "other", "give its directory"),
        ("new", "other", "has format 3"),
        ("encoder/config.json", "other", "not a checkpoint or a results file"),
    ],
)
def test_migrate_rejects_invalid_paths(source, destination, message):
    migrate_fixture("format2/sckd")
    files = read_tree(".")
    with pytest.raises(common.UserError, match=message):
        migrate.migrate_run(source, destination)
    assert read_tree(".") == files

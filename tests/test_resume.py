"""--resume: an interrupted or extended run equals an uninterrupted one."""

import shutil
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from support import (
    are_models_equal,
    make_test_config,
    parametrize_scripts,
    read_directory_bytes,
    read_losses,
    read_run_metrics,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import common
import der
import increprotonet
import sckd
from common import UserError


@contextmanager
def interrupt_training(completed_task_count, seed=0):
    """Raise KeyboardInterrupt when the next task is trained but not yet saved."""
    save_task = common.Run.save_task

    def save_or_interrupt(run, *arguments, **options):
        if (run.completed_task_count, run.seed) == (completed_task_count, seed):
            raise KeyboardInterrupt
        save_task(run, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(common.Run, "save_task", save_or_interrupt)
        yield


@contextmanager
def limit_file_size(byte_count):
    """A write beyond `byte_count` is partial and then fails, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def resume_run(script, **changes):
    return script.train(script.Config(out="out", resume=True, device="cpu", **changes))


def assert_runs_equal(first, second):
    assert read_run_metrics(first) == read_run_metrics(second)
    assert read_losses(first) == read_losses(second)
    assert are_models_equal(first, second)


def read_scalars(directory):
    """Return the (step, value) pairs that TensorBoard shows for each tag."""
    events = EventAccumulator(directory).Reload()
    tags = events.Tags()["scalars"]
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in tags}


@parametrize_scripts
def test_resume_inherits_settings_and_matches_an_uninterrupted_run(
    script, tiny_encoder_path, capsys
):
    config = make_test_config(script, tiny_encoder_path, task_count=2)
    expected = script.train(replace(config, out="expected"))
    with interrupt_training(completed_task_count=1):
        script.train(config)
    capsys.readouterr()
    results = resume_run(script)
    assert capsys.readouterr().out.count("seed 0") == 1
    assert results["config"] == expected["config"] | {"resume": True}
    assert_runs_equal("out", "expected")


def test_resume_between_the_phases_of_increprotonet(tiny_encoder_path, monkeypatch):
    config = make_test_config(increprotonet, tiny_encoder_path, task_count=2)
    increprotonet.train(replace(config, out="expected"))
    with interrupt_training(completed_task_count=0):
        increprotonet.train(config)
    with pytest.raises(UserError, match="before phase 2 ended.*--resume"):
        increprotonet.load(config)
    monkeypatch.delattr(increprotonet, "train_phase_1")
    resume_run(increprotonet)
    assert_runs_equal("out", "expected")


def test_resume_on_images_starts_or_continues_with_one_command():
    config = der.Config(data="seq-digits", epochs=1, batch_size=64, device="cpu", resume=True)
    der.train(replace(config, out="expected"))
    for completed_task_count in (0, 2):
        with interrupt_training(completed_task_count):
            der.train(replace(config, out="out"))
    der.train(replace(config, out="out"))
    assert_runs_equal("out", "expected")


def test_resume_trains_an_appended_task_despite_a_change_of_case(tiny_encoder_path):
    der.train(make_test_config(der, tiny_encoder_path, task_count=1))
    der.train(make_test_config(der, tiny_encoder_path, task_count=2, out="expected"))
    train_path = Path("data/train.csv")
    train_path.write_text(train_path.read_text().replace("t0,owns,", "T0,Owns,"))
    resume_run(der)
    assert_runs_equal("out", "expected")


def test_resume_inherits_the_seeds_and_their_shuffled_orders(tiny_encoder_path):
    config = make_test_config(der, tiny_encoder_path, shuffle=True, shots=2, seeds=(0, 1))
    first, second = der.train(replace(config, out="expected"))["runs"]
    assert first["tasks"] != second["tasks"]
    with interrupt_training(completed_task_count=2):
        der.train(config)
    resume_run(der)
    assert_runs_equal("out", "expected")


def test_resume_continues_a_seed_that_a_later_command_added(tiny_encoder_path):
    der.train(config := make_test_config(der, tiny_encoder_path, task_count=2))
    with interrupt_training(completed_task_count=1, seed=1):
        der.train(replace(config, seeds=1))
    assert [run["tasks"] for run in resume_run(der)["runs"]] == [["t0", "t1"]] * 2


def test_resume_inherits_the_base_run_for_seeds_that_had_not_started(
    tiny_encoder_path, monkeypatch
):
    config = make_test_config(increprotonet, tiny_encoder_path, task_count=2)
    increprotonet.train(replace(config, out="base"))
    monkeypatch.delattr(increprotonet, "train_phase_1")
    with interrupt_training(completed_task_count=1):
        increprotonet.train(replace(config, base="base", seeds=(0, 1)))
    assert len(resume_run(increprotonet)["runs"]) == 2


def test_resume_rejects_other_settings_data_encoder_or_script(encoder_paths):
    der.train(make_test_config(der, encoder_paths["bert"], task_count=2))
    files, train_path = read_directory_bytes("out"), Path(shutil.copytree("data", "b"), "train.csv")
    train_path.write_text(train_path.read_text().replace(" owns ", " has ", 1))
    make_test_config(der, encoder_paths["bert"], task_count=3)
    for changes, message in [
        ({"alpha": 2.0}, "--alpha 0.5, not 2.0"),
        ({"precision": "bf16"}, "--precision fp32, not bf16"),
        ({"data": "b"}, "completed task 't0' with other data"),
        ({"encoder": encoder_paths["distilbert"]}, "other weights"),
    ]:
        with pytest.raises(UserError, match=message):
            resume_run(der, **changes)
    with pytest.raises(UserError, match="der.py"):
        resume_run(sckd)
    assert read_directory_bytes("out") == files


def test_resume_accepts_a_moved_encoder(tiny_encoder_path):
    der.train(make_test_config(der, shutil.copytree(tiny_encoder_path, "old"), task_count=1))
    make_test_config(der, "old", task_count=2)
    [run] = resume_run(der, encoder=Path("old").rename("new"))["runs"]
    assert run["tasks"] == ["t0", "t1"]


@pytest.mark.parametrize("task_count", [1, 2], ids=["completed", "extended"])
def test_resume_warns_when_the_code_has_changed(task_count, tiny_encoder_path, monkeypatch, capsys):
    der.train(make_test_config(der, tiny_encoder_path, task_count=1))
    resume_run(der)
    assert "code has changed" not in capsys.readouterr().err
    make_test_config(der, tiny_encoder_path, task_count)
    monkeypatch.setattr(der.Config, "code_hash", "edited")
    resume_run(der)
    assert "code has changed" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["memory-0.jsonl", "seed-0.pt"])
@pytest.mark.usefixtures("capsys")  # otherwise stderr is a file, and the limit applies to it
def test_full_disk_changes_no_file_and_the_run_resumes(name, tiny_encoder_path):
    der.train(make_test_config(der, tiny_encoder_path, task_count=1))
    der.train(make_test_config(der, tiny_encoder_path, task_count=2, out="expected"))
    files = read_directory_bytes("out")
    with limit_file_size(len(files[name]) // 2), pytest.raises(UserError, match=name):
        resume_run(der)
    assert read_directory_bytes("out") == files
    assert {path.name for path in Path("out").iterdir()} <= {*files, ".lock"}
    resume_run(der)
    assert_runs_equal("out", "expected")


def test_resume_restores_a_truncated_losses_file(tiny_encoder_path):
    der.train(make_test_config(der, tiny_encoder_path, task_count=1))
    der.train(make_test_config(der, tiny_encoder_path, task_count=2, out="expected"))
    Path("out/losses-0.csv").write_text("task,stage,st")
    resume_run(der)
    assert_runs_equal("out", "expected")


def test_tensorboard_has_every_term_and_metric_on_one_step_across_resume(tiny_encoder_path):
    with interrupt_training(completed_task_count=1):
        sckd.train(make_test_config(sckd, tiny_encoder_path, task_count=2, tensorboard=True))
    results = resume_run(sckd)
    scalars, losses = read_scalars("out/tensorboard-0"), read_losses("out")
    for term, values in losses.items():
        assert [value for _, value in scalars[f"losses/{term}"]] == pytest.approx(values)
    step_count = len(losses["loss"])
    assert [step for step, _ in scalars["losses/loss"]] == list(range(1, step_count + 1))
    assert len(scalars["metrics/accuracy"]) == 2
    for name, mean in results["mean"].items():
        assert scalars[f"metrics/{name}"][-1] == (step_count, pytest.approx(mean))


def test_tensorboard_shows_every_task_of_only_the_newest_run():
    """Twelve saves within a second, so file names cannot give the order of the events."""
    tasks = [common.Task(f"t{index}", data_hash=str(index)) for index in range(12)]
    config = common.resolve_config(common.Config(out="out", tensorboard=True, overwrite=True))
    for value in (1.0, 2.0):
        for run in common.iterate_runs(config, lambda *_: tasks):
            for _ in run.iterate_remaining_tasks():
                for _ in run.logger.track_stage("adapt", [0]):
                    run.logger.log(loss=value)
                run.save_task({}, {})
    expected = [(step, 2.0) for step in range(1, 13)]
    assert read_scalars("out/tensorboard-0")["losses/loss"] == expected


def test_missing_tensorboard_is_reported_before_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    monkeypatch.delattr(der, "train_on_stream")
    with pytest.raises((UserError, ModuleNotFoundError), match="tensorboard"):
        der.train(der.Config(data="seq-digits", tensorboard=True))

"""--after: a new task is trained from an earlier run, whose examples may be gone."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support import (
    TEST_SETTINGS,
    are_models_equal,
    generate_aspect_rows,
    generate_relation_rows,
    make_test_config,
    read_directory_bytes,
    read_run_metrics,
    write_csv,
)

import classic
import der
import increprotonet
import sckd
from common import UserError


def write_tasks(name, train_tasks, test_tasks, generate_rows=generate_relation_rows, omit=""):
    """Write the training rows of some tasks and the test rows of some, without column `omit`."""
    Path(name).mkdir()
    for split, tasks in (("train", train_tasks), ("dev", train_tasks), ("test", test_tasks)):
        rows = [row for task in tasks for row in generate_rows(split, task)]
        rows = [{column: cell for column, cell in row.items() if column != omit} for row in rows]
        write_csv(Path(name, f"{split}.csv"), rows)
    return name


def read_metrics_without_hashes(out):
    return read_run_metrics(out)[0] | {"prints": None, "data": None}


def assert_runs_equal(first, second):
    assert read_metrics_without_hashes(first) == read_metrics_without_hashes(second)
    assert are_models_equal(first, second)


@pytest.fixture
def next_config(tiny_encoder_path):
    """Train task t0 into ./parent, and return a config that adds task t1."""
    der.train(make_test_config(der, tiny_encoder_path, task_count=1, out="parent"))
    return der.Config(data=write_tasks("week", [1], [1]), after="parent", out="out", device="cpu")


@pytest.mark.parametrize("script", [sckd, der, classic], ids=lambda script: script.__name__)
def test_after_matches_uninterrupted_run_without_old_data(script, tiny_encoder_path):
    task_count = 3 if script is der else 2
    script.train(config := make_test_config(script, tiny_encoder_path, task_count))
    for task in range(task_count):
        data = write_tasks("week", [task], range(task + 1), TEST_SETTINGS[script][0])
        first_or_next = script.Config(after=f"run{task - 1}", device="cpu") if task else config
        script.train(replace(first_or_next, data=data, out=f"run{task}"))
        shutil.rmtree(data)
        shutil.rmtree(f"run{task - 1}", ignore_errors=True)
    assert_runs_equal("out", f"run{task_count - 1}")


def test_after_inherits_every_setting_that_is_not_given(tiny_encoder_path):
    config = make_test_config(sckd, tiny_encoder_path, 1, recipe="paper", memory_size=3, gamma=7.0)
    parent = sckd.train(config)["config"]
    flags = {"data": write_tasks("week", [1], [1]), "after": "out", "alpha": 4.0, "device": "cpu"}
    child = sckd.train(sckd.Config(out="child", **flags))["config"]
    assert {name for name in child if child[name] != parent[name]} == {"data", "after", "alpha"}
    assert (child["alpha"], child["temperature"]) == (4.0, 0.08)
    assert len(sckd.load(sckd.Config(out="child", device="cpu")).memory) == 8 * 3


@pytest.mark.parametrize("script, option", [(der, "after"), (increprotonet, "base")])
def test_explicit_encoder_equal_to_the_default_is_kept(script, option, tiny_encoder_path):
    script.train(make_test_config(script, tiny_encoder_path, task_count=1))
    config = script.Config(data="data", out="child", **{option: "out"})
    assert Path(script.resolve_config(config).encoder).samefile(tiny_encoder_path)
    default = config.get_flag_defaults()["encoder"]
    assert script.resolve_config(replace(config, encoder=default)).encoder == default


@pytest.mark.parametrize("omit", ["", "task"], ids=["task column", "no task column"])
def test_after_with_shots_accepts_data_with_or_without_old_tasks(omit, tiny_encoder_path):
    config = make_test_config(der, tiny_encoder_path, ways=4, shots=2)
    der.train(replace(config, data=write_tasks("all", range(3), range(3), omit=omit)))
    der.train(replace(config, data=write_tasks("old", [0, 1], [0, 1], omit=omit), out="parent"))
    files = read_directory_bytes("parent")
    for data in ("all", write_tasks("new", [2], range(3), omit=omit)):
        der.train(replace(config, data=data, out=f"{data}-child", after="parent"))
        assert_runs_equal("out", f"{data}-child")
    assert read_directory_bytes("parent") == files


def test_shots_apply_to_a_new_task_with_the_first_tasks_labels(tiny_encoder_path):
    config = make_test_config(der, tiny_encoder_path, shots=2)
    for out, tasks, after in [("all", [0, 1], None), ("parent", [0], None), ("new", [1], "parent")]:
        data = write_tasks(f"{out}-data", tasks, tasks, generate_aspect_rows)
        der.train(replace(config, data=data, out=out, after=after))
    assert are_models_equal("all", "new")


def test_after_evaluates_only_tasks_with_test_examples(next_config):
    both = replace(next_config, data=write_tasks("both", [1], [0, 1]))
    accuracies = der.train(both)["runs"][0]["accuracy_matrix"][-1]
    for task, expected in enumerate([[accuracies[0], None], [None, accuracies[1]]]):
        data = write_tasks(f"test{task}", [1], [task])
        [run] = der.train(replace(next_config, data=data, out=f"out{task}"))["runs"]
        assert run["accuracy_matrix"][-1] == expected
        assert run["accuracy"] == accuracies[task] and ("bwt" in run) == (task == 0)


def test_changed_test_examples_of_an_old_task_give_no_forgetting(next_config):
    rows = [next(generate_relation_rows("test", 0)), *generate_relation_rows("test", 1)]
    write_csv("week/test.csv", rows)
    [run] = der.train(next_config)["runs"]
    assert run["accuracy_matrix"][0] == [None] and "forgetting" not in run


def test_after_reports_the_numbers_of_new_and_known_labels(next_config, capsys):
    for path in Path("week").iterdir():
        path.write_text(path.read_text().replace(",sees,", ",owns,"))
    der.train(next_config)
    assert "4 labels (3 new, 1 known)" in capsys.readouterr().err


def test_after_rejects_an_incompatible_parent(next_config, encoder_paths):
    for changes, message in [
        ({"out": "parent", "overwrite": True}, "needs a new --out"),
        ({"after": "nowhere"}, "nowhere has no checkpoint"),
        ({"buffer_size": 3}, "--buffer-size 10, not 3"),
        ({"encoder": encoder_paths["distilbert"]}, "other weights"),
        ({"data": "data"}, "no task that parent has not completed"),
        ({"data": write_tasks("aspects", [1], [1], generate_aspect_rows)}, "kind 'relation'"),
        ({"data": write_tasks("unknown", [1], [2])}, "no training example has the label"),
    ]:
        with pytest.raises(UserError, match=message):
            der.train(replace(next_config, **changes))
    with pytest.raises(UserError, match="der.py"):
        sckd.train(sckd.Config(data="week", after="parent"))
    assert not read_directory_bytes("out")


def test_new_examples_of_a_completed_task_train_under_a_new_name(next_config):
    for path in Path("week").iterdir():
        path.write_text(path.read_text().replace("t1,", "t0,"))
    with pytest.raises(UserError, match="give new examples a new task name"):
        der.train(next_config)
    for path in Path("week").iterdir():
        path.write_text(path.read_text().replace("t0,", "renamed,"))
    assert der.train(next_config)["runs"][0]["tasks"] == ["t0", "renamed"]


def test_resume_without_the_old_tasks_advises_after(next_config):
    with pytest.raises(UserError, match="give --after parent, and a new --out"):
        der.train(der.Config(data="week", out="parent", resume=True))
    assert der.train(next_config)["runs"][0]["tasks"] == ["t0", "t1"]


def test_child_run_resumes_after_its_parent_is_deleted(next_config):
    der.train(next_config)
    shutil.rmtree("week")
    write_tasks("week", [1, 2], [1, 2])
    der.train(replace(next_config, out="expected"))
    shutil.rmtree("parent")
    der.train(der.Config(out="out", resume=True, device="cpu"))
    assert_runs_equal("out", "expected")


def test_seeds_in_one_directory_must_have_the_same_parent(next_config, tiny_encoder_path):
    der.train(make_test_config(der, tiny_encoder_path, task_count=1, out="other", alpha=0.1))
    der.train(next_config)
    with pytest.raises(UserError, match="seed 0 in out"):
        der.train(replace(next_config, after="other", alpha=0.5, seeds=1))
    assert len(der.train(replace(next_config, seeds=1))["runs"]) == 2


def test_after_needs_the_unchanged_memory_file_but_predict_does_not(next_config):
    path = Path("parent/memory-0.jsonl")
    content = path.read_text()
    for changed in (content.split("\n", 1)[1], content.replace("entities", "spans")):
        path.write_text(changed)
        with pytest.raises(UserError, match="memory-0.jsonl is missing or was changed; restore"):
            der.train(next_config)
    path.unlink()
    assert len(list(der.predict(der.Config(out="parent"), "data/test.csv"))) == 20
    path.write_text(content)
    assert der.train(next_config)["runs"][0]["tasks"] == ["t0", "t1"]


@pytest.mark.parametrize("script", [sckd, der], ids=lambda script: script.__name__)
def test_joint_training_rejects_after(script, tiny_encoder_path):
    script.train(make_test_config(script, tiny_encoder_path, task_count=1, method="joint"))
    with pytest.raises(UserError, match="--method joint"):
        script.train(script.Config(data=write_tasks("week", [1], [1]), after="out"))

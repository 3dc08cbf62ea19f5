"""load_tasks: how a directory or Python objects become tasks, and what a run reports of them."""

import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from support import (
    ROOT,
    TEST_SETTINGS,
    are_models_equal,
    generate_relation_rows,
    make_test_config,
    read_run_metrics,
    write_dataset,
)

import common
import der
import increprotonet
from common import Example, Task, UserError


def load_tasks(data=".", seed=0, **options):
    return common.load_tasks(common.TextConfig(data=data, **options), seed)


def write_splits(train, test=None):
    Path("train.csv").write_text(train, encoding="utf-8")
    Path("test.csv").write_text(test or train, encoding="utf-8")


def start_run():
    """Load and validate the data in the working directory."""
    config = common.TextConfig(data=".", out=".out")
    return next(common.iterate_runs(common.resolve_config(config)))


def test_labels_and_tasks_ignore_case():
    write_splits("task,label,text\nGeo,P1,a\ngeo ,p1,b\n")
    [task] = load_tasks()
    assert (task.name, [example.label for example in task.train + task.test]) == ("Geo", ["P1"] * 4)


def test_integer_label_equals_its_float_and_na_is_a_label():
    write_splits("text,label\na,1\nb,1.0\nc,1.5\nd,10\ne,NA\nf,None\n", "text,label\ng,10.0\n")
    [task] = load_tasks()
    assert [e.label for e in task.train + task.test] == "1 1 1.5 10 NA None 10".split()


def test_domain_column_names_the_tasks():
    write_splits("domain,polarity,term,sentence\ncars,good,door,a door\nhats,good,brim,a brim\n")
    assert [(task.name, task.train) for task in load_tasks()] == [
        ("cars", [Example("a door", "good", aspect="door")]),
        ("hats", [Example("a brim", "good", aspect="brim")]),
    ]


def test_ways_groups_labels_and_shots_limits_the_later_tasks():
    write_splits("label,text\n" + "".join(f"{label},x\n" for label in "abcde" * 3))
    tasks = load_tasks(ways=2, shots=1)
    assert ["".join(e.label for e in task.train) for task in tasks] == ["ababab", "cd", "e"]


def test_test_file_needs_a_task_column_only_for_a_label_in_two_tasks():
    train, test = "task,label,text\nx,a,1\ny,b,2\n", "label,text\nb,3\na,4\n"
    write_splits(train, test)
    assert [task.test[0].label for task in load_tasks()] == ["a", "b"]
    write_splits(train + "y,a,5\n", test)
    with pytest.raises(UserError, match="test.csv, row 3: the task is missing"):
        load_tasks()
    write_splits(train + "y,a,5\n", "label,text,task\nb,3,\na,4,y\n")
    assert [len(task.test) for task in load_tasks()] == [0, 2]


@pytest.mark.parametrize(
    "train, test, message",
    [
        ("x,a", "x,typo", "test.csv, row 2: no training example has the label 'typo'"),
        ("x,a", "y,a", "test.csv, row 2: no training example has the task 'y'"),
        ("x,a|,b", "x,a", "train.csv, row 3: the task is missing"),
        ("x,a|y,b", "x,a", "task 'y' has no test example"),
    ],
)
def test_inconsistent_splits_are_rejected(train, test, message):
    def format_table(rows):
        return "task,label,text\n" + "".join(f"{row},text\n" for row in rows.split("|"))

    write_splits(format_table(train), format_table(test))
    with pytest.raises(UserError, match=message):
        start_run()


def test_unlabelled_test_file_can_be_replaced_by_the_dev_file():
    write_splits("text,label\na,x\n", "index,text\n0,b\n")
    Path("validation.jsonl").write_text('{"text": "c", "label": "x"}')
    with pytest.raises(UserError, match="test.csv, row 2: no label .*rename the dev file to test"):
        load_tasks()
    Path("test.csv").unlink()
    Path("validation.jsonl").rename("test.jsonl")
    assert load_tasks()[0].test == [Example("c", "x")]


def test_validation_file_is_the_dev_split():
    write_splits("text,label\na,x\n")
    Path("validation.jsonl").write_text('{"text": "c", "label": "x"}')
    assert load_tasks()[0].dev == [Example("c", "x")]


def test_directory_needs_exactly_one_file_per_split_within_the_size_limit():
    write_dataset(".", generate_relation_rows)
    Path("train.tsv").touch()
    with pytest.raises(UserError, match="needs one of .*train.csv.*and has .*train.tsv"):
        load_tasks()
    Path("train.csv").unlink()
    with open("train.tsv", "wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(UserError, match="train.tsv: larger than the limit of 1 GiB"):
        load_tasks()
    Path("train.tsv").rename("train.xml")
    with pytest.raises(UserError, match="has .*train.xml.*convert.py"):
        load_tasks()


def test_tacred_is_split_as_in_the_paper():
    labels = ["no_relation", "org:founded_by", *(f"per:{number}" for number in range(40))]
    spans = {"subj_start": 0, "subj_end": 1, "obj_start": 2, "obj_end": 2}
    rows = [{"token": list("abc"), "relation": label, **spans} for label in labels]
    Path("train.json").write_text(json.dumps(rows * 101))
    Path("test.json").write_text(json.dumps(rows))
    tasks = load_tasks(shots=5)
    assert [len(task.train) for task in tasks] == [6 * 100] + [5 * 5] * 7
    assert tasks[0].train[0] == Example("a b c", "org:founded_by", ((0, 3), (4, 5)))


@pytest.mark.parametrize("name, label_count", [("relations", 12), ("aspects", 3)])
def test_sample_data_shares_no_sentence_between_splits(name, label_count):
    tasks = load_tasks(ROOT / "examples" / name)
    train, test = (common.collect_examples(tasks, split) for split in ("train", "test"))
    assert (len(tasks), len(common.group_by_label(train))) == (3, label_count)
    assert not {example.text for example in train} & {example.text for example in test}


def test_shuffle_samples_the_order_and_the_shots_from_the_seed(relations_directory):
    def sample_tasks(seed, **options):
        return load_tasks(relations_directory, seed, shuffle=True, **options)

    assert load_tasks(relations_directory, 0, shots=2) == load_tasks(
        relations_directory, 1, shots=2
    )
    assert sample_tasks(1, shots=2) == sample_tasks(1, shots=2)
    assert {sample_tasks(seed)[0].name for seed in range(12)} == {"t0", "t1", "t2"}
    streams = [sample_tasks(seed, shots=2) for seed in range(12)]
    assert {" ".join(task.name for task in tasks) for tasks in streams} == {"t0 t1 t2", "t0 t2 t1"}
    assert all([len(task.train) for task in tasks] == [32, 8, 8] for tasks in streams)
    assert len({frozenset(tasks[1].train + tasks[2].train) for tasks in streams}) == 12


def test_run_reports_the_data_and_its_likely_mistakes(capsys):
    rows = ["ada,x", "bo,x", "cy,x", "di,x", "ed,y", "flo,y", "ada,y", "gus,z"]
    train = "text,label,week\n" + "".join(f"{row},1\n" for row in rows)
    write_splits(train, "text,label\nhal,x\nbo,x\n")
    Path("held-out.csv").touch()
    start_run()
    assert [line for line in capsys.readouterr().err.splitlines() if ".out" not in line] == [
        "note: unused files in .: ['held-out.csv']",
        "note: train.csv: unused columns: ['week']",
        "read 1 tasks, 3 labels (3 new, 0 known), 8 train, 0 dev and 2 test examples (plain)",
        "note: examples in both train and test: 1, such as ['test.csv, row 3']",
        "note: equal examples with different labels: 1, such as ['train.csv, row 2']",
        "note: labels with a single example: 1, such as ['z']",
    ]


def test_run_reports_tasks_that_only_the_test_file_names(capsys):
    write_splits("text,label\na,x\nb,x\n", "text,label,domain\nc,x,cars\nd,x,hats\n")
    start_run()
    notes = [line for line in capsys.readouterr().err.splitlines() if line.startswith("note")]
    assert len(notes) == 1 and "task" in notes[0]


@pytest.mark.parametrize(
    "texts, message",
    [
        (["plain", "<e1>a</e1> <e2>b</e2>", "<e1>b</e1> <e2>a</e2>"], "row 2: expected <e1>"),
        (["<e1>Иван</e1> видит <e2>реку</e2>."], "most of the text is unknown.*multilingual"),
    ],
)
def test_unusable_text_is_rejected_before_training(texts, message, tiny_encoder_path, monkeypatch):
    write_splits("text,label\n" + "".join(f"{text},x\n" for text in texts))
    monkeypatch.delattr(der, "learn_text_task")
    with pytest.raises(UserError, match=message):
        der.train(der.Config(data=".", encoder=tiny_encoder_path))


@pytest.mark.parametrize("script", [der, increprotonet], ids=lambda script: script.__name__)
def test_python_data_trains_like_a_directory(script, tiny_encoder_path):
    config = make_test_config(script, tiny_encoder_path, task_count=2, seeds=1)
    script.train(config)
    generate_rows, splits = TEST_SETTINGS[script][0], ("train", "dev", "test")
    frames = {split: pd.read_csv(f"data/{split}.csv") for split in splits}
    tasks = [
        Task(f"t{index}", *(list(common.read_examples(generate_rows(s, index))) for s in splits))
        for index in range(2)
    ]
    for out, data in (("frames", frames), ("tasks", tasks)):
        script.train(replace(config, data=data, out=out))
        assert read_run_metrics(out) == read_run_metrics("out")
        assert Path(out, "losses-1.csv").read_text() == Path("out/losses-1.csv").read_text()


def test_python_examples_get_distinct_row_numbers_and_resume(tiny_encoder_path):
    examples = [Example("good", 1), Example("bad", 0), Example("great", 1)]
    tasks = [Task("first", examples, test=examples), Task("second", examples, test=examples[:2])]
    config = make_test_config(der, tiny_encoder_path, data=tasks, resume=True)
    der.train(replace(config, data=tasks[:1]))
    der.train(config)
    der.train(replace(config, out="expected"))
    assert are_models_equal("out", "expected")
    stored = json.loads(Path("out/answers-0.json").read_text())
    assert len(set(zip(stored["task"], stored["row"], strict=True))) == 5
    assert stored["label"] == list("10110") and tasks[0].train == examples


def test_python_example_accepts_entities_as_lists():
    examples = [Example("ada owns bo", "owns", [[0, 3], [9, 11]])]
    [task] = load_tasks([Task("first", examples, test=examples)])
    assert task.train[0].entities == ((0, 3), (9, 11))


@pytest.mark.parametrize(
    "data, message",
    [
        (pd.DataFrame({"text": ["a", "b"], "label": "x"}), "a DataFrame for each split"),
        ({"training": []}, r"a dict of \['train', 'dev', 'test'\]"),
        ([Example("a", "x")], "a list of Tasks"),
        ({"train": []}, "no training examples"),
        ({"train": [Example("a", "x")], "test": [Example("b")]}, "test.*row 1: the label"),
        ([Task("first", [Example("a", "x"), Example("b")])], "first.*row 2: the label"),
        ([Task("first", [Example("a b", "x", ((0, 1), (5, 9)))])], "row 1: entities must be"),
    ],
)
def test_invalid_python_data_is_rejected_with_its_location(data, message):
    with pytest.raises(UserError, match=message):
        der.train(der.Config(data=data))

"""examples/fewrel_dev.py: the benchmark's shape, and none of its sentences."""

import json
from collections import Counter
from pathlib import Path

import fewrel_dev
import pytest

import common

NAMES = {"P1": "river", "P2": "original language of film or TV show"}
LABELS = {"P1": "river", "P2": "original language of work"}


def build_fewrel_row(relation_id, number):
    tokens = ["Zoë", "'s", relation_id, "no.", str(number)]
    return {"tokens": tokens, "h": ["", "", [[0]]], "t": ["", "", [[3, 4]]]}


def build_benchmark(shots):
    """Two tasks of one relation. Each `shots` uses other sentences, in another spelling."""
    return [
        common.Task(
            f"cluster {key}",
            train=[common.Example(f"zoe ' s {key.lower()} no . {shots}", label)],
            test=[common.Example(f"zoe ' s {key.lower()} no . 0", label)],
        )
        for key, label in LABELS.items()
    ]


@pytest.fixture
def small_fewrel(monkeypatch):
    """Each file has exactly as many unused sentences as --shots 2 needs, and every row twice."""
    directory = Path("cache/fewrel")
    directory.mkdir(parents=True)
    names = {key: [name, "a description"] for key, name in NAMES.items()}
    (directory / "pid2name.json").write_text(json.dumps(names))
    for name, key, count in (("train_wiki.json", "P1", 184), ("val_wiki.json", "P2", 86)):
        rows = [build_fewrel_row(key, number) for number in range(count)]
        (directory / name).write_text(json.dumps({key: rows * 2}))
    monkeypatch.setenv("PLAINCL_DATA", "cache")
    monkeypatch.setattr(fewrel_dev, "load_benchmark", build_benchmark)


def build_and_load(out, *options):
    fewrel_dev.main(["--out", out, "--shots", "2", *options])
    return common.load_tasks(common.TextConfig(data=out))


def test_dataset_mirrors_the_benchmark_with_other_sentences(small_fewrel):
    tasks = build_and_load("out")
    sizes = [(task.name, len(task.train), len(task.dev), len(task.test)) for task in tasks]
    assert sizes == [("cluster P1", 100, 40, 40), ("cluster P2", 2, 40, 40)]
    for task, (key, label), count in zip(tasks, LABELS.items(), (184, 86), strict=True):
        examples = common.collect_examples([task])
        expected = [f"Zoë 's {key} no. {n}" for n in range(count) if n not in (0, 2, 5, 10)]
        assert Counter(example.text for example in examples) == Counter(expected)
        for example in examples:
            assert example.label == label
            assert example.entities == ((0, 3), (10, len(example.text)))


def test_seed_determines_the_sample(small_fewrel):
    assert build_and_load("a") == build_and_load("b") != build_and_load("c", "--seed", "1")


def test_output_directory_is_never_overwritten():
    Path("train.csv").write_text("mine")
    with pytest.raises(SystemExit, match="is not empty"):
        fewrel_dev.main(["--out", "."])
    assert Path("train.csv").read_text() == "mine"

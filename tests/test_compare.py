"""compare.py's grouping, statistics and tables, and the tool that fills the docs' tables."""

import csv
import json
import re
import shutil
from pathlib import Path

import compare
import pytest
import tables
from stored_runs import FINGERPRINTS, load_groups, run_compare, write_matrices, write_run
from support import ROOT, generate_plain_rows, make_test_config, run_python

import der
import increprotonet
from common import Example, Task

CONTINUED = {"prints": FINGERPRINTS | {"start": "f"}}
PREDICTIONS = [("a", "None", "None")] * 5 + [("a", "None", "x"), ("a", "x", "x")]
PREDICTIONS += [("a", "x", "None"), ("a", "x", "None"), ("a", "x", "y"), ("b", "y", "y")]


def parse_table(table):
    header, _, *rows = (line[2:-2].split(" | ") for line in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def compute_metric_rows(*paths, negative_label=None):
    return parse_table(compare.format_metric_table(load_groups(*paths), negative_label))


def get_difference(*paths):
    return list(compute_metric_rows(*paths)[1].values())[-1]


def write_table(path, *arguments):
    run_compare(*arguments, "--table", path, "--no-figure")
    return Path(path).read_text(encoding="utf-8-sig")


# ---- Grouping and names --------------------------------------------------------------------------


def test_grouping_pools_seeds_across_directories_and_counts_each_once():
    write_run("a", {0: 40.0})
    write_run("again", {0: 40.0})
    runtime_flags = {"device": "cuda", "resume": True, "tensorboard": True}
    write_run("moved", {1: 50.0, 2: 90.0}, data="/new/rows", encoder="/new/bert", **runtime_flags)
    expected = {"run": "mine, rows", "seeds": "3", "accuracy": "60.00 ± 26.46"}  # √(1400 / 2)
    assert compute_metric_rows("a", "moved", "again", "a/results.json") == [expected]


def test_grouping_rejects_one_seed_with_two_results():
    with pytest.raises(SystemExit, match="error: a and b have seed 0 .* omit one"):
        run_compare(write_run("a", {0: 40.0}), write_run("b", {0: 41.0}))


@pytest.mark.parametrize(
    "change, expected",
    [
        ({"lr": 0.2}, "lr=0.2"),
        ({"weight": 0.0}, "weight=0.0"),
        ({"switch": True}, "switch=True"),
        ({"layers": [1, 2]}, "layers=[1, 2]"),
        ({"script": "other"}, "other, rows"),
        ({"method": "lwf", "lr": 0.2}, "lwf (mine.py), rows, lr=0.2"),
        ({"dev": True}, "dev split"),
        ({"shuffle": True}, "shuffled"),
        ({"record": {"bf16": True}}, "bf16"),
        ({"record": {"planned": 3}}, "unfinished: 2 of 3"),
        ({"record": {"data": ["1", "3"]}}, ", data "),
        ({"record": {"data": ["2", "1"]}}, ", data "),
        ({"record": {"tasks": ["a", "c"]}}, ", tasks "),
        ({"record": {"prints": FINGERPRINTS | {"code": ""}}}, "code unknown"),
        ({"record": {"prints": FINGERPRINTS | {"code": "1234567890"}}}, "code 1234567"),
        ({"record": {"prints": FINGERPRINTS | {"encoder": "other"}}}, ", encoder "),
        ({"record": {"prints": FINGERPRINTS | {"encoder": "other"}}, "encoder": "x/big"}, ", big"),
        ({"record": CONTINUED, "after": "runs/old"}, "after runs/old"),
    ],
)
def test_grouping_separates_and_names_unlike_runs(change, expected):
    original, changed = load_groups(write_run("a"), write_run("b", {1: 60.0}, **change))
    assert expected in changed.name and original.name != changed.name


def test_run_name_of_an_ablation_has_only_its_disabled_switch():
    switches = {"a": (True, True), "b": (False, True), "c": (True, False)}
    groups = load_groups(*(write_run(out, x=x, y=y) for out, (x, y) in switches.items()))
    suffixes = [group.name.removeprefix("mine, rows") for group in groups]
    assert suffixes == ["", ", x=False", ", y=False"]


def test_grouping_pools_shuffled_seeds_with_different_orders_and_parents():
    for seed, order in enumerate((["1", "2"], ["2", "1"])):
        record = {"data": order, "scored": order, "prints": FINGERPRINTS | {"start": f"p{seed}"}}
        write_run(f"s{seed}", {seed: 50.0}, record=record, shuffle=True, after="old")
    [group] = load_groups("s0", "s1")
    assert (group.name, list(group.seeds)) == ("mine, rows, shuffled, after old", [0, 1])


def test_grouping_treats_a_missing_switch_as_off():
    [group] = load_groups(write_run("a"), write_run("b", {1: 60.0}, switch=False))
    assert list(group.seeds) == [0, 1]


def test_run_name_does_not_call_a_base_run_continued():
    [group] = load_groups(write_run("a", record=CONTINUED, base="runs/base"))
    assert group.name == "mine, rows"


def test_metric_table_has_a_column_for_a_custom_metric():
    first, second = compute_metric_rows(write_run("a"), write_run("b", record={"drift": 1.5}, lr=1))
    assert (first["drift"], second["drift"]) == ("", "1.50") and "seconds" not in first


# ---- Statistics ----------------------------------------------------------------------------------


def test_difference_over_seeds_uses_only_shared_seeds():
    write_run("a", {0: 10.0, 1: 50.0, 2: 80.0, 7: 0.0})
    write_run("b", {2: 86.0, 1: 52.0, 0: 11.0, 9: 99.0}, lr=1)
    # 1, 2 and 6 have a variance of 7, and t(0.975; 2) · √(7/3) = 4.3027 · 1.5275 = 6.57.
    assert get_difference("a", "b") == "+3.00 (-3.57 to +9.57) over 3 seeds"


def test_difference_over_examples_weights_tasks_equally_in_any_order():
    before = [("a", "x", "y"), ("b", "y", "y"), ("b", "y", "x"), ("b", "y", "y")]
    after = [("b", "y", "x"), ("b", "y", "x"), ("b", "y", "y"), ("a", "x", "x")]
    write_run("a", {0: 100 / 3}, before)
    write_run("b", {0: 200 / 3, 1: 0.0}, after, lr=1)
    write_run("c", {5: 200 / 3}, after, lr=1)
    # Weighted: 200, −66.67, 0 and 0. t(0.975; 3) · 115.47 / √4 = 3.18245 · 57.735 = 183.74.
    assert get_difference("a", "b") == "+33.33 (-150.41 to +217.07) over 4 examples of seed 0"
    assert get_difference("a", "c").endswith("over 4 examples of seeds 5 and 0")


@pytest.mark.parametrize(
    "change, expected",
    [
        ({"dev": True}, "not paired: other data"),
        ({"record": {"data": ["1", "3"]}}, "not paired: other data"),
        ({"record": {"planned": 3}}, "not paired: unfinished"),
        ({"record": CONTINUED | {"scored": ["5", "4"]}}, "not paired: other data"),
        ({"record": CONTINUED | {"accuracy_matrix": [[9], [None, 9]]}}, "not paired: other data"),
        ({"record": CONTINUED}, "+0.00 (+0.00 to +0.00) over 2 seeds"),
    ],
)
def test_difference_requires_the_same_evaluation_examples(change, expected):
    accuracies = {0: 50.0, 1: 60.0}
    write_run("a", accuracies)
    assert get_difference("a", write_run("b", accuracies, **change)) == expected


@pytest.mark.parametrize("data, predictions", [("asc", None), ("rot-mnist", PREDICTIONS)])
def test_difference_of_single_seeds_needs_matching_predictions(data, predictions):
    write_run("a", {0: 50.0}, predictions, data=data)
    write_run("b", {1: 50.0}, predictions, data=data, lr=1)
    assert get_difference("a", "b") == "not paired: needs two shared seeds"


def test_micro_f1_excludes_the_negative_label():
    write_run("a", predictions=PREDICTIONS)
    rows = compute_metric_rows("a", write_run("b", lr=1), negative_label="none")
    # 2 are correct, of 4 predicted and 5 true: 2 · 2 / (4 + 5).
    assert [row["micro-F1 without none"] for row in rows] == ["44.44", ""]
    with pytest.raises(SystemExit, match="no run has stored predictions with the label 'nil'"):
        run_compare("a", "--negative", "nil")


def test_label_table_lists_the_least_accurate_labels_with_confusions():
    groups = load_groups(write_run("a", {0: 1.0, 1: 1.0}, PREDICTIONS))
    assert [list(row.values()) for row in parse_table(compare.format_label_table(groups, 2))] == [
        ["mine, rows", "x", "8", "25.00", "None (4), y (2)"],
        ["", "None", "12", "83.33", "x (2)"],
    ]


def test_label_table_ignores_predictions_of_an_unfinished_run():
    groups = load_groups(write_run("a", predictions=PREDICTIONS, record={"planned": 3}))
    assert compare.format_label_table(groups, 9) == ""


# ---- --table -------------------------------------------------------------------------------------


@pytest.fixture
def named_runs():
    """After task 2, A's seeds have 50 and 70. C was evaluated only then."""
    write_matrices("a", [[90], [40, 60]], [[70], [60, 80]])
    write_matrices("b", [[80], [60, 70]], lr=1)
    write_matrices("c", [[None], [None, 9]], lr=2)
    return "a", "b", "c", "--names", "A", "B", "C"


def test_markdown_table_has_mean_std_and_bold_best_with_ties(named_runs):
    assert write_table("new/table.md", *named_runs).splitlines() == [
        "| Method | T1 | T2 |",
        "| --- | --- | --- |",
        "| A | **80.00 ± 14.14** | 60.00 ± 14.14 |",
        "| B | **80.00** | **65.00** |",
        "| C |  | 9.00 |",
    ]


def test_latex_table_uses_booktabs(named_runs):
    std = r"{\scriptsize\,$\pm$\,14.14}"
    assert write_table("table.tex", *named_runs).splitlines()[1:] == [
        r"\begin{tabular}{lcc}",
        r"\toprule",
        r"Method & T1 & T2 \\",
        r"\midrule",
        rf"A & \textbf{{80.00{std}}} & 60.00{std} \\",
        r"B & \textbf{80.00} & \textbf{65.00} \\",
        r"C &  & 9.00 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_csv_table_has_numeric_columns(named_runs):
    assert write_table("table.csv", *named_runs).splitlines() == [
        "Method,T1 mean,T1 std,T2 mean,T2 std",
        "A,80.00,14.14,60.00,14.14",
        "B,80.00,,65.00,",
        "C,,,9.00,",
    ]


def test_table_omits_a_task_that_a_seed_or_a_run_lacks():
    write_matrices("a", [[90], [40, 60]], [[None], [60, 80]])
    write_matrices("b", [[80]], lr=1)
    rows = write_table("table.md", "a", "b", "--names", "A", "B").splitlines()[2:]
    assert rows == ["| A |  | 60.00 ± 14.14 |", "| B | 80.00 |  |"]


@pytest.mark.parametrize(
    "suffix, name, expected",
    [
        ("tex", "a_b & 5% $#{}", r"a\_b \& 5\% \$\#\{\} & "),
        ("tex", r"\x~^", r"\textbackslash{}x\textasciitilde{}\textasciicircum{} & "),
        ("tex", "[a] --no-fd α<1", r"{[}a{]} -{}-no-fd $\alpha$\textless{}1 & "),
        ("md", "_a_b|*$<b>\n", r"| \_a_b\|\*\$\<b>\\n | "),
    ],
)
def test_table_escapes_markup_in_names(suffix, name, expected):
    assert "\n" + expected in write_table(f"table.{suffix}", write_run("a"), "--names", name)


@pytest.mark.parametrize("name", ["=1+1", "+ replay", "- fd", "@SUM(1)", ' =A1,"b"'])
def test_csv_table_neutralizes_formulas(name):
    content = write_table("table.csv", write_run("a"), "--names", name)
    assert list(csv.reader(content.splitlines()))[1] == ["'" + name, "50.00", "", "50.00", ""]


# ---- The command ---------------------------------------------------------------------------------


def test_output_escapes_markup_and_control_characters(capsys):
    name = "_a|*\x1b[2J\n"
    write_run("a", predictions=[("a", name, "__y__")], script=name)
    Path("\x1b[2J.json").write_text("[]")
    run_compare("a", "\x1b[2J.json", "--no-figure")
    output, errors = capsys.readouterr()
    assert "\x1b" not in output + errors
    assert output.count(r"| \_a\|\*\\x1b\[2J\\n") == 3
    assert r"| \_\_y\_\_ (1) |" in output


def test_names_report_what_they_replace(capsys):
    run_compare(write_run("a", dev=True), "--names", "Ours", "--no-figure")
    output, errors = capsys.readouterr()
    assert "| Ours | 1 | 50.00 |" in output and errors == "note: Ours is mine, rows, dev split\n"


@pytest.mark.parametrize(
    "arguments, expected",
    [
        (["nowhere"], "nowhere does not exist"),
        (["--labels", "-1"], "--labels must be 0 or more"),
        (["--names", "A", "B"], r"one name for each row, not 2: \(1\) mine, rows"),
        (["--table", "a/results.json"], "must end in one of .tex, .csv, .md"),
        (["--table", "table.md"], "no run records an accuracy after each task"),
    ],
)
def test_command_rejects_invalid_arguments(arguments, expected):
    with pytest.raises(SystemExit, match=f"^error: .*{expected}"):
        run_compare(write_matrices("a", []), *arguments)


@pytest.mark.parametrize("content", ["", "[]", '{"format": 3}', "[" * 10_000, "\xff"], ids=len)
def test_command_skips_an_invalid_file_with_one_line(content, capsys):
    Path("invalid.json").write_text(content, encoding="latin-1")
    with pytest.raises(SystemExit, match="1"):
        run_compare("invalid.json")
    assert re.fullmatch("note: skipped invalid.json: .*\n", capsys.readouterr().err)
    assert len(load_groups("invalid.json", write_run("a"))) == 1


@pytest.mark.parametrize(
    "version, expected",
    [(2, "python examples/migrate.py 'old run' --out 'old run-migrated'"), (4, "upgrade plaincl")],
)
def test_command_gives_the_next_step_for_another_format(version, expected, capsys):
    Path("old run").mkdir()
    Path("old run/results.json").write_text(json.dumps({"format": version}))
    assert load_groups("old run") == []
    assert capsys.readouterr().err.endswith(expected + "\n")


def test_tables_need_neither_torch_nor_matplotlib():
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("*.csv", "*.pyc"))
    for library in ("torch", "matplotlib"):
        Path("examples", f"{library}.py").write_text(f"raise ModuleNotFoundError(name={library!r})")
    process = run_python("examples/compare.py", write_run("a"), "--table", "table.md")
    assert process.returncode == 0 and "| 50.00 | 50.00 |" in Path("table.md").read_text()
    assert process.stderr.endswith(
        "no figure without matplotlib; install it, or give --no-figure\n"
    )


# ---- Real runs -----------------------------------------------------------------------------------


def test_recorded_runs_reproduce_their_means_and_get_distinct_names():
    recorded = {path: json.loads(path.read_bytes()) for path in ROOT.glob("docs/results/*.json")}
    recorded = {path: results for path, results in recorded.items() if "mean" in results}
    for path, results in recorded.items():
        rows = compute_metric_rows(path)
        assert sum(int(row["seeds"]) for row in rows) == len(results["runs"])
        for name, mean in results["mean"].items() if len(rows) == 1 else ():
            assert rows[0][name].split()[0] == f"{mean:.2f}", path
    names = [group.name for group in load_groups(*sorted(recorded))]
    assert len(set(names)) == len(names) > 1


def test_image_runs_are_paired_by_example():
    joint, sgd = (
        der.train(der.Config("seq-digits", method=method, epochs=1, out=method))["mean"]["accuracy"]
        for method in ("joint", "sgd")
    )
    expected = rf"{sgd - joint:.2f} \(.*\) over \d+ examples of seed 0"
    assert re.fullmatch(expected, get_difference("joint", "sgd"))


def test_examples_built_in_python_are_counted_separately(tiny_encoder_path):
    def build_task(index):
        splits = [generate_plain_rows(split, index) for split in ("train", "dev", "test")]
        return Task(f"t{index}", *([Example(x["text"], x["label"]) for x in s] for s in splits))

    for out, indices, lr in [("a", (0, 1), 0.0), ("b", (0, 1), 1e-3), ("c", (0, 2), 0.0)]:
        data = [build_task(index) for index in indices]
        der.train(make_test_config(der, tiny_encoder_path, data=data, out=out, lr=lr))
    assert get_difference("a", "b").endswith("over 40 examples of seed 0")
    assert get_difference("a", "c") == "not paired: other data"


def test_increprotonet_base_ablation_is_paired_with_its_base(tiny_encoder_path, monkeypatch):
    monkeypatch.setattr(increprotonet, "VALIDATION_EPISODES", 2)
    for changes in ({}, {"out": "ablation", "base": "out", "triplet": False}):
        config = make_test_config(increprotonet, tiny_encoder_path, 2, seeds=(0, 1), **changes)
        increprotonet.train(config)
    assert get_difference("out", "ablation").endswith("over 2 seeds")
    assert load_groups("out", "ablation")[1].name == "increprotonet, data, triplet=False, base=out"


# ---- docs/tools/tables.py ------------------------------------------------------------------------


def test_fill_tables_writes_task_columns_and_speedups(monkeypatch):
    monkeypatch.setattr(tables, "RESULTS", Path())
    records = [{"accuracy_matrix": matrix} for matrix in ([[90], [40, 60]], [[71], [60, 80]])]
    results = {"runs": records, "mean": {"accuracy": 60}, "std": {"accuracy": 14.142}}
    Path("a.json").write_text(json.dumps(results))
    timings = {"speedup": {"der": {"plain": 2.5}}, "runs": {"der": {"ours": {"seconds": 11.8}}}}
    Path("speed-cuda.json").write_text(json.dumps(timings))
    page = """\
| run | T1 | T2 | T3 | accuracy | paper |
|---|---|---|---|---|---|
| [a](results/a.json) | {} | {} | {} | {} | 7 |
| published | 1 | 2 | 3 | 4 | 5 |

| script | speedup | seconds |
|---|---|---|
| [DER](results/speed-cuda.json#der) | {} | {} |
"""
    expected = page.format("80.50", "60.00", "", "60.00 ± 14.14", "2.5×", "12")
    assert tables.fill_tables(page.format(*"??????")) == expected

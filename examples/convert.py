"""Convert data in other formats into a directory that the scripts read with --data.

    python examples/convert.py TRAIN_FILE.TXT TEST_FILE_FULL.TXT --out data/semeval
    python examples/convert.py news.csv --columns label text text --out data/news

Each file's format is detected:
  tables     CSV, TSV, Excel, Parquet, JSON rows; entities marked, or in columns head and tail
  relations  SemEval-2010 task 8, OpenNRE, FewRel, TACRED; [E1], [E11] and << >> [[ ]] markers
  aspects    SemEval-2014 XML, PyContinual's JSON, three lines a row, $T$ for the aspect
  intents    CLINC150

A row's split is named by its content, or else by its file. With no test rows, some are held out.
If the training files are in several directories, each directory is a task.
"""

import argparse
import io
import json
import os
import random
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from convert_files import SPLIT_ALIASES, add_error_location, find_split, read_file, rename_columns
from convert_rows import convert_record

import common
from common import JsonObject, UserError, log_message, normalize_label

POLARITY_SIGNS = {"+": "positive", "-": "negative"}
IGNORED_FILE = re.compile(r"\.|~\$|__MACOSX|readme|licen[cs]e", re.IGNORECASE)


@dataclass
class Row:
    cells: JsonObject  # as they will be written
    split: str
    location: str  # in its source file
    directory: Path

    @property
    def task(self) -> str:
        return normalize_label(self.cells.get("task", ""))

    @property
    def label(self) -> str:
        return normalize_label(self.cells["label"])


# ---- Sources -------------------------------------------------------------------------------------


def list_files(source: Path) -> list[tuple[Path, str]]:
    """Return each data file and its split. A directory with no file is searched recursively."""
    if not source.is_dir():
        return [(source, find_split(source.name) or "train")]
    paths = sorted(path for path in source.iterdir() if not IGNORED_FILE.match(path.name))
    files = [path for path in paths if not path.is_dir()]
    if not files:
        return [file for path in paths for file in list_files(path)]
    files = [path for path in files if find_split(path.name)] or files  # not rel2id.json
    for path in sorted(set(paths) - set(files)):
        log_message(f"note: skipped {path}; to read it, give it as a source")
    default_split = SPLIT_ALIASES.get(source.name.lower(), "train")
    return [(path, find_split(path.name) or default_split) for path in files]


def read_rows(path: Path, default_split: str, encoding: str, columns: list[str]) -> list[Row]:
    directory = Path(os.path.abspath(path.parent))
    if directory.name.lower() in SPLIT_ALIASES:
        directory = directory.parent
    records, rows = read_file(path, encoding, columns), []
    for location, record in rename_columns(records, columns) if columns else records:
        with add_error_location(location):
            cells = convert_record(record)
            split_name = str(cells.pop("split", default_split))
            if not (split := find_split(split_name)):
                hint = "fix it, or drop the column with --columns split=_"
                raise UserError(f"the split {split_name!r:.40} is not train, dev or test; {hint}")
        rows.append(Row(cells, split, location, directory))
    if not rows:
        raise UserError("there are no rows; give only the other files")
    return rows


def read_sources(sources: list[Path], encoding: str, columns: list[str]) -> list[Row]:
    rows: list[Row] = []
    content_to_path: dict[tuple[Path, str], Path] = {}
    for source in sources:
        with add_error_location(source):
            files = list_files(source)
        for path, split in files:
            with add_error_location(path):
                file_rows = read_rows(path, split, encoding, columns)
            content = file_rows[0].directory, repr([(row.split, row.cells) for row in file_rows])
            if content in content_to_path:
                log_message(f"note: skipped {path}, which repeats {content_to_path[content]}")
            else:
                content_to_path[content] = path
                log_message(f"{path}: read {format_split_counts(file_rows)}")
                rows += file_rows
    return rows


def format_split_counts(rows: list[Row]) -> str:
    counts = Counter(row.split for row in rows)
    return ", ".join(f"{counts[s]} {s}" for s in common.SPLIT_NAMES if counts[s]) + " rows"


# ---- Tasks, labels and splits --------------------------------------------------------------------


def assign_directory_tasks(rows: list[Row]) -> None:
    """If several directories have training rows, name a task after each. A task column wins."""
    directories = list(dict.fromkeys(row.directory for row in rows if row.split == "train"))
    if len(directories) < 2:
        return
    names = {directory: directory.name for directory in directories}
    if len({normalize_label(name) for name in names.values()}) < len(names):
        root = os.path.commonpath(directories)
        names = {directory: directory.relative_to(root).as_posix() for directory in directories}
    unassigned = [row for row in rows if not row.task and row.directory in names]
    for row in unassigned:
        row.cells["task"] = names[row.directory]
    if unassigned:
        log_message(f"note: each directory is a task: {list(names.values())}")


def normalize_polarities(rows: list[Row]) -> None:
    """Some review domains write + and - for the others' positive and negative."""
    polarities = {*POLARITY_SIGNS, *POLARITY_SIGNS.values(), "neutral"}
    is_sentiment = all(row.label in polarities for row in rows)
    for row in rows:
        if is_sentiment or "aspect" in row.cells:
            row.cells["label"] = POLARITY_SIGNS.get(row.label, row.cells["label"])


def merge_disjoint_dev_split(rows: list[Row]) -> None:
    """A dev split with labels of its own, such as FewRel's val_wiki.json, is more training data."""
    dev_rows = [row for row in rows if row.split == "dev"]
    other_labels = {row.label for row in rows if row.split != "dev"}
    has_test_split = any(row.split == "test" for row in rows)
    if dev_rows and not has_test_split and other_labels.isdisjoint(row.label for row in dev_rows):
        log_message("note: no training row has a dev row's label, so the dev rows join train")
        for row in dev_rows:
            row.split = "train"


def hold_out_test_rows(rows: list[Row], test_fraction: float, seed: int) -> None:
    """Move `test_fraction` of each task's and label's rows to test, whole sentences at a time."""
    sentence_to_rows = defaultdict(list)
    for row in rows:
        sentence = re.sub(r"</?e[12]>|\s", "", row.cells["text"]).casefold()
        sentence_to_rows[sentence].append(row)
    sentences = list(sentence_to_rows.values())
    random.Random(seed).shuffle(sentences)
    sizes = Counter((row.task, row.label) for row in rows)
    test_sizes = Counter[tuple[str, str]]()
    for sentence_rows in sentences:
        counts = Counter((row.task, row.label) for row in sentence_rows)
        keeps_train_rows = all(test_sizes[key] + counts[key] < sizes[key] for key in counts)
        is_under_target = all(test_sizes[key] < round(test_fraction * sizes[key]) for key in counts)
        has_untested_label = any(test_sizes[key] == 0 for key in counts)
        if keeps_train_rows and (is_under_target or has_untested_label):
            test_sizes += counts
            for row in sentence_rows:
                row.split = "test"
    if not test_sizes:
        raise UserError("cannot hold out test rows, since no label has two sentences; add rows")
    options = f"--test-share {test_fraction} --seed {seed}"
    log_message(f"note: held out {test_sizes.total()} test rows, by label, with {options}")
    if untested := [label for task, label in sizes if not test_sizes[task, label]]:
        log_message(f"note: labels with too few sentences for a test row: {untested[:20]}")


def complete_splits(rows: list[Row], test_fraction: float, seed: int) -> None:
    train_rows = [row for row in rows if row.split == "train"]
    if not train_rows:
        raise UserError("there are no training rows; add a source with train in its name")
    train_labels = {row.label for row in train_rows}
    for row in rows:
        if row.label not in train_labels:
            cause = f"no training row has the label {row.cells['label']!r:.60}"
            hint = "delete this row; if the file has no true labels, give only the other files"
            raise UserError(f"{row.location}: {cause}; {hint}")
    tested_tasks = {row.task for row in rows if row.split == "test"}
    untested_rows = [row for row in train_rows if row.task not in tested_tasks]
    # A test row that names no task may belong to any.
    if not tested_tasks or ("" not in tested_tasks and any(row.task for row in untested_rows)):
        hold_out_test_rows(untested_rows, test_fraction, seed)


# ---- Output --------------------------------------------------------------------------------------


def validate_output_directory(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory} exists and is not empty; give a new directory as --out")


@contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, and rename it on success: `directory` is complete or absent."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=directory.parent, prefix=".") as parent:
        temporary_directory = Path(parent, "data")
        temporary_directory.mkdir()
        yield temporary_directory
        if directory.exists():
            directory.rmdir()  # fails unless it is empty
        temporary_directory.rename(directory)


def write_and_load_rows(rows: list[Row], directory: Path) -> common.Tasks:
    """Write the splits, and load them as a script will. An error names the row's source."""
    source_locations = {}
    for split in {row.split for row in rows}:
        path = directory / f"{split}.jsonl"
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for number, row in enumerate((row for row in rows if row.split == split), 1):
                print(json.dumps(row.cells, ensure_ascii=False, default=str), file=file)
                source_locations[f"{path}, row {number}:"] = f"{row.location}:"
    try:
        with redirect_stderr(io.StringIO()):  # its notes would name the temporary files
            tasks = common.load_tasks(common.TextConfig(data=str(directory)))
        examples = common.collect_examples(tasks)
        common.validate_kind(examples, Counter(e.kind for e in examples).most_common(1)[0][0])
    except UserError as error:
        message = str(error)
        for output_location, source_location in source_locations.items():
            message = message.replace(output_location, source_location)
        raise UserError(message) from None
    for task in tasks:
        if not task.test:
            labels = list(common.group_by_label(task.train))[:10]
            hint = f"add a sentence for one of its labels, {labels}"
            raise UserError(f"task {task.name!r} would have no test row; {hint}")
    return tasks


def convert_sources(
    sources: list[Path],
    output_directory: Path,
    columns: list[str],
    encoding: str,
    test_fraction: float,
    seed: int,
) -> None:
    if not 0 < test_fraction < 1:
        raise UserError(f"--test-share must be between 0 and 1, not {test_fraction}")
    if len({"=" in column for column in columns}) > 1:
        raise UserError("--columns takes either a name for each column, or OLD=NEW pairs")
    validate_output_directory(output_directory)
    rows = read_sources(sources, encoding, columns)
    normalize_polarities(rows)
    merge_disjoint_dev_split(rows)
    assign_directory_tasks(rows)
    complete_splits(rows, test_fraction, seed)
    with create_directory_atomically(output_directory) as directory:
        tasks = write_and_load_rows(rows, directory)
    examples = common.collect_examples(tasks, "train")
    label_count = len(common.group_by_label(examples))
    summary = f"{len(tasks)} tasks, {label_count} labels, {examples[0].kind} examples"
    print(f"wrote {format_split_counts(rows)} to {output_directory}: {summary}")


def create_parser() -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument(
        "sources", nargs="+", type=Path, metavar="SOURCE", help="a file or a directory to convert"
    )
    parser.add_argument("--out", required=True, type=Path, help="a new or empty output directory")
    parser.add_argument(
        "--columns",
        nargs="+",
        default=[],
        metavar="NAME",
        help="a name for each column in order, or OLD=NEW for some; columns with the same name are "
        "joined, and _ drops a column (default: the names in the file)",
    )
    parser.add_argument(
        "--encoding", default="utf-8", help="the encoding of the text files (default: utf-8)"
    )
    parser.add_argument(
        "--test-share",
        type=float,
        default=0.2,
        metavar="FRACTION",
        help="the fraction of each label to hold out if there are no test rows (default: 0.2)",
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="the seed that samples the held-out rows (default: 0)"
    )
    return parser


def main(arguments: list[str] | None = None) -> None:
    args = create_parser().parse_args(arguments)
    try:
        convert_sources(
            args.sources, args.out, args.columns, args.encoding, args.test_share, args.seed
        )
    except (UserError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))


if __name__ == "__main__":
    main()

"""Build a data set for choosing settings, so that the FewRel benchmark is used only to report.

It has the benchmark's 80 relations and 8 tasks, in the first published order, from FewRel sentences
that are in none of the benchmark's files. Each relation has 40 dev rows and 40 test rows.

    python examples/fewrel_dev.py --out data/fewrel-dev
    python sckd.py --data data/fewrel-dev --dev --min-steps 0
"""

import argparse
import csv
import json
import random
import re
import sys
from collections import defaultdict
from pathlib import Path
from unicodedata import normalize

from convert import create_directory_atomically, validate_output_directory
from convert_rows import insert_markers

import common
from increprotonet import FEWREL_MD5, FEWREL_URL, load_fewrel_file

SHOT_COUNTS = (2, 5, 10)
FIRST_TASK_SHOTS = 100
HELD_OUT_PER_RELATION = 40
# The one relation that the benchmark names differently.
BENCHMARK_NAMES = {"original language of film or TV show": "original language of work"}


def normalize_for_deduplication(text: str) -> str:
    """Remove case, accents, punctuation and spaces, in which copies of a sentence differ."""
    return re.sub("[^a-z0-9]", "", normalize("NFKD", text).lower())


def load_benchmark(shots: int) -> common.Tasks:
    return common.load_tasks(common.TextConfig(data="fewrel", shots=shots))


def load_relation_names() -> dict[str, str]:
    """Return the benchmark's name for each FewRel relation id."""
    name = "pid2name.json"
    url, checksum = f"{FEWREL_URL}/data/{name}", f"md5:{FEWREL_MD5[name]}"
    table = common.download_file(
        f"fewrel/{name}", url, lambda path: json.loads(path.read_bytes()), checksum
    )
    return {key: BENCHMARK_NAMES.get(label, label) for key, (label, _) in table.items()}


def collect_unused_sentences(used: list[common.Example], seed: int) -> dict[str, list[str]]:
    """Return each relation's marked sentences, shuffled. None is in `used`, and none repeats."""
    seen_keys = {normalize_for_deduplication(example.text) for example in used}
    relation_names = load_relation_names()
    examples = load_fewrel_file("train_wiki.json") + load_fewrel_file("val_wiki.json")
    random.Random(seed).shuffle(examples)
    sentences = defaultdict(list)
    for example in examples:
        if (key := normalize_for_deduplication(example.text)) not in seen_keys:
            seen_keys.add(key)
            marked_text = insert_markers(example.text, *example.entities)
            sentences[relation_names[example.label]].append(marked_text)
    return sentences


def build_dataset(output_directory: Path, shots: int, seed: int) -> None:
    validate_output_directory(output_directory)
    benchmarks = {count: load_benchmark(count) for count in SHOT_COUNTS}
    used = [e for tasks in benchmarks.values() for e in common.collect_examples(tasks)]
    sentences = collect_unused_sentences(used, seed)
    tables: dict[str, list[tuple[str, str, str]]] = {split: [] for split in common.SPLIT_NAMES}
    for index, task in enumerate(benchmarks[shots]):
        sizes = {"dev": HELD_OUT_PER_RELATION, "test": HELD_OUT_PER_RELATION}
        sizes["train"] = shots if index else FIRST_TASK_SHOTS
        for label in common.group_by_label(task.train):
            for split, size in sizes.items():
                tables[split] += [(task.name, label, sentences[label].pop()) for _ in range(size)]
    with create_directory_atomically(output_directory) as directory:
        for split, rows in tables.items():
            with (directory / f"{split}.csv").open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([("task", "label", "text"), *rows])
    counts = ", ".join(f"{len(rows)} {split}" for split, rows in tables.items())
    print(f"wrote {counts} rows to {output_directory}")


def main(arguments: list[str] | None = None) -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("--out", required=True, type=Path, help="a new or empty output directory")
    parser.add_argument(
        "--shots",
        type=int,
        choices=SHOT_COUNTS,
        default=5,
        help="training examples per relation after the first task (default: 5)",
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="the seed that samples the sentences (default: 0)"
    )
    args = parser.parse_args(arguments)
    try:
        build_dataset(args.out, args.shots, args.seed)
    except (common.UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

"""Fill the docs' tables from the recorded result files.

    python docs/tools/tables.py

A row names its file with a link, and a column's heading selects the metric. T1 … Tn are the mean
over seeds of the accuracy after each task. Other columns, such as a paper's results, are left as
they are. In a file of timings, the link's #fragment selects the entry.
"""

import json
import re
import sys
from functools import reduce
from operator import getitem
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

from run_groups import JsonObject, collect_accuracies

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "docs/results"
PAGES = [ROOT / "README.md", ROOT / "docs/results.md", ROOT / "docs/distillation.md"]
LINK = re.compile(r"results/([^\s)#]+\.json)#?([^\s)]*)\)")
METRICS = {
    "accuracy": "accuracy",
    "Task-IL": "task_il",
    "BWT": "bwt",
    "macro-F1": "macro_f1",
    "pooled accuracy": "pooled_accuracy",
    "Base": "base",
    "Novel": "novel",
    "Both": "both",
    "harmonic mean": "harmonic",
    "agreement": "agreement",
    "KL": "kl",
    "CAM closer": "cam_closer",
    "shift": "shift_invariance_gain",
    "jitter": "jitter_invariance_gain",
    "noise": "noisy_agreement_gain",
}
TIMINGS = {  # heading -> the value's keys in a file of timings; {} is the entry
    "speedup": "speedup/{}/plain",
    "seconds": "runs/{}/ours/seconds",
    "plain seconds": "runs/{}/plain/seconds",
}


def format_timing(timings: JsonObject, heading: str, entry: str) -> str:
    value = reduce(getitem, TIMINGS[heading].format(entry).split("/"), timings)
    return f"{value}×" if heading == "speedup" else f"{value:.0f}"


def format_metric(results: JsonObject, heading: str) -> str | None:
    """Return the cell under `heading`, or None if the heading names no metric."""
    records, means = results["runs"], results["mean"]
    main_metric = "accuracy" if "accuracy" in means else "both"
    if name := (METRICS | {"ours": main_metric}).get(heading):
        if name not in means:
            return ""
        std = f" ± {results['std'][name]:.2f}" if len(records) > 1 else ""
        return f"{means[name]:.2f}{std}"
    if match := re.fullmatch(r"T(\d+)", heading):
        values = dict(enumerate(collect_accuracies(records), 1)).get(int(match[1]))
        return f"{fmean(values):.2f}" if values else ""
    if heading == "macro-F1 by order":
        return " / ".join(f"{record['macro_f1']:.1f}" for record in records if "macro_f1" in record)
    return None


def fill_row(headings: list[str], cells: list[str], file_name: str, entry: str) -> str:
    stored, cells = json.loads((RESULTS / file_name).read_bytes()), list(cells)
    for index, heading in enumerate(headings):
        if heading == "lines":
            [script_name, *_] = re.findall(r"[\w/]+\.py", cells[0])
            cells[index] = str(len((ROOT / script_name).read_bytes().splitlines()))
        elif heading in TIMINGS and entry:
            cells[index] = format_timing(stored, heading, entry)
        elif "mean" in stored and (cell := format_metric(stored, heading)) is not None:
            cells[index] = cell
    return f"| {' | '.join(cells)} |"


def fill_tables(page: str) -> str:
    """Return the Markdown text with each table row that links to a result file filled from it."""
    lines, headings = [], list[str]()
    for line in page.splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if not line.startswith("|"):
            headings = []
        elif not headings:
            headings = cells
        elif link := LINK.search(line):
            line = fill_row(headings, cells, *link.groups())
        lines.append(line)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(fill_tables(path.read_text(encoding="utf-8")), encoding="utf-8")

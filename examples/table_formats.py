"""Write the accuracy after each task as LaTeX, CSV or Markdown. Names stay text in each format."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean, stdev

from run_groups import Curve, escape_control_characters, log_note

GREEK_NAMES = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho"
GREEK_NAMES += " sigma tau upsilon phi chi psi omega"
GREEK_LETTERS = dict(zip("αβγδεζηθικλμνξπρστυφχψω", GREEK_NAMES.split(), strict=True))
LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: "{" + character + "}" for character in "[]*"},  # \\ would read [ and * as options
    **{letter: f"$\\{name}$" for letter, name in GREEK_LETTERS.items()},  # pdflatex has no α
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def escape_latex(text: str) -> str:
    escaped = escape_control_characters(text).translate(str.maketrans(LATEX_ESCAPES))
    return re.sub("-(?=-)", "-{}", escaped)  # -- would become a dash


def escape_markdown(text: str) -> str:
    escaped = re.sub(r"[\\|*<`\[$~&]", r"\\\g<0>", escape_control_characters(text))
    return re.sub(r"\b_+|_+\b", lambda match: r"\_" * len(match[0]), escaped)  # not inside a word


def escape_csv(text: str) -> str:
    """A spreadsheet evaluates a cell that starts with = + - or @, unless an apostrophe leads."""
    text = escape_control_characters(text)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def format_mean_std(values: Sequence[float], template: str = "{} ± {}") -> str:
    """Return the mean and the sample standard deviation; the mean alone for one value."""
    if len(values) < 2:
        return f"{values[0]:.2f}" if values else ""
    return template.format(f"{fmean(values):.2f}", f"{stdev(values):.2f}")


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Join cells that are already escaped."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def format_accuracy_cells(curves: list[Curve], template: str, bold: str) -> list[list[str]]:
    """Return [run, task] cells. In a column that compares runs, the highest means are bold."""
    rows: list[list[str]] = [[] for _ in curves]
    for column in zip(*(curve.accuracies for curve in curves), strict=True):
        means = [round(fmean(values), 2) for values in column if values]  # equal as printed: a tie
        for row, values in zip(rows, column, strict=True):
            cell = format_mean_std(values, template)
            is_best = values and len(means) > 1 and round(fmean(values), 2) == max(means)
            row.append(bold.format(cell) if is_best else cell)
    return rows


def format_as_markdown(headings: list[str], curves: list[Curve]) -> str:
    cells = format_accuracy_cells(curves, "{} ± {}", "**{}**")
    rows = [[escape_markdown(curve.name), *row] for curve, row in zip(curves, cells, strict=True)]
    return format_markdown_table(["Method", *headings], rows) + "\n"


def format_as_latex(headings: list[str], curves: list[Curve]) -> str:
    cells = format_accuracy_cells(curves, r"{}{{\scriptsize\,$\pm$\,{}}}", r"\textbf{{{}}}")
    names = [escape_latex(curve.name) for curve in curves]
    if characters := sorted({c for name in names for c in name if ord(c) > 0xFF}):
        log_note(f"pdflatex may lack {''.join(characters)}; use xelatex, or give other --names")
    lines = [
        r"% Accuracy after each task, in percent. It needs \usepackage{booktabs}.",
        r"\begin{tabular}{l" + "c" * len(headings) + "}",
        r"\toprule",
        " & ".join(["Method", *headings]) + r" \\",
        r"\midrule",
        *(" & ".join([name, *row]) + r" \\" for name, row in zip(names, cells, strict=True)),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def format_as_csv(headings: list[str], curves: list[Curve]) -> str:
    """CSV has no bold. The mean and the std have a column each, so that both are numbers."""
    writer = csv.writer(output := io.StringIO())
    writer.writerow(["Method", *(f"{task} {x}" for task in headings for x in ("mean", "std"))])
    for curve in curves:
        row = [escape_csv(curve.name)]
        for values in curve.accuracies:
            mean, _, std = format_mean_std(values).partition(" ± ")
            row += [mean, std]
        writer.writerow(row)
    return "\ufeff" + output.getvalue()  # without a byte-order mark, Excel misreads UTF-8


FORMATTERS: dict[str, Callable[[list[str], list[Curve]], str]] = {
    ".tex": format_as_latex,
    ".csv": format_as_csv,
    ".md": format_as_markdown,
}


def write_accuracy_table(curves: list[Curve], path: Path) -> None:
    """Write a row for each curve and the columns T1 … Tn, in the format of the path's suffix."""
    task_count = max(len(curve.accuracies) for curve in curves)
    if not task_count:
        raise ValueError("no run records an accuracy after each task; omit --table")
    for name in (curve.name for curve in curves if not any(curve.accuracies)):
        log_note(f"the row of {name} is empty, since its run has no accuracy matrix")
    headings = [f"T{number}" for number in range(1, task_count + 1)]
    padded = [Curve(name, rows + [[]] * (task_count - len(rows))) for name, rows in curves]
    content = FORMATTERS[path.suffix.lower()](headings, padded)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode())

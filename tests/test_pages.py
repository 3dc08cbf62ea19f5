"""The commands, diffs, links, plots and names on the docs' pages match the project."""

import argparse
import re
import runpy
import shutil
import sys
import tomllib
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import draw_plots
import pytest
from doc_pages import apply_diff, find_code_blocks, iterate_commands, requires_bash
from support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")])
SOURCES = [*ROOT.glob("*.py"), *ROOT.glob("examples/*.py"), *ROOT.glob("docs/tools/*.py")]
METHODS = ["sckd", "der", "classic", "increprotonet"]
GUIDE_TO_MODULE = {name: name for name in METHODS} | {"distillation": "objectives"}
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda p: str(p.relative_to(ROOT)))


def read_text(path):
    return path.read_text(encoding="utf-8")


class ArgumentsParsed(BaseException):
    """Stops a command after it has accepted its flags."""


def stop_after_parsing(parser, arguments=None, parse=argparse.ArgumentParser.parse_args):
    raise ArgumentsParsed(parse(parser, arguments))


@parametrize_pages
@requires_bash
def test_page_commands_parse_and_diffs_apply(page, monkeypatch):
    for file in ROOT.glob("*.py"):
        shutil.copy(file, ".")
    for directory in ("examples", "docs/tools"):
        shutil.copytree(ROOT / directory, directory, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", stop_after_parsing)
    monkeypatch.setattr(sys, "path", list(sys.path))  # the tools extend it
    blocks, assignments = find_code_blocks(read_text(page)), []
    blocks += [("sh", line) for line in re.findall(r"`(python [^-`][^`]*)`", read_text(page))]
    for language, block in blocks:
        if language == "diff":
            apply_diff(Path("mine.py"), block)
        for arguments in iterate_commands(block, assignments) if language == "sh" else []:
            assert all(Path(path).exists() for path in arguments if path.startswith("examples/"))
            if arguments != ["docs/tools/tables.py"]:  # it has no flags
                monkeypatch.setattr(sys, "argv", arguments)
                with pytest.raises(ArgumentsParsed):
                    runpy.run_path(str(Path(arguments[0]).resolve()), run_name="__main__")


@parametrize_pages
def test_page_flags_and_extras_exist(page):
    source = "".join(map(read_text, SOURCES))
    inline_code = " ".join(re.findall("`(.+?)`", read_text(page)))
    for flag in re.findall(r"(?<![\w-])--(?:no-)?(\w[\w-]*)", inline_code):
        definitions = f'"--{flag}"', f'"--no-{flag}"', f"    {flag.replace('-', '_')}: "
        assert flag in ("help", "weight") or any(text in source for text in definitions), flag
    extras = tomllib.loads(read_text(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
    for names in re.findall(r'pip install -e "\.\[(.*?)\]"', read_text(page)):
        assert set(names.split(",")) <= set(extras)


@parametrize_pages
def test_page_links_resolve(page):
    for target in re.findall(r"\]\(([^)\s]+)\)", read_text(page)):
        if target.startswith("https://"):  # offline, check only that a script cites this paper
            assert any(target.split("/")[-1] in read_text(path) for path in SOURCES), target
            continue
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor and path.suffix == ".md":
            headings = re.findall(r"^#+ (.*)", read_text(path).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], target


@pytest.mark.parametrize("guide, module", GUIDE_TO_MODULE.items())
def test_guide_table_names_existing_functions(guide, module):
    table = read_text(ROOT / f"docs/{guide}.md").split("\n## From the paper")[1].split("\n## ")[0]
    names = re.findall(r"`([A-Za-z_][\w.]*)(?<!\.py)`", table)
    assert len(names) > 5
    for name in names:
        attrgetter(name)(import_module(module))


@pytest.mark.parametrize("module", ["common", *METHODS])
def test_changelog_renames_lead_to_existing_names(module):
    [row] = re.findall(rf"(?m)^\| `{module}` \|.*", read_text(ROOT / "CHANGELOG.md"))
    names = re.findall(r"→ `([\w.]+)`", row)
    assert names
    for name in names:
        attrgetter(name)(import_module(module))


def test_readme_equation_is_quoted_from_the_script():
    blocks = find_code_blocks(read_text(ROOT / "README.md"))
    [code] = [block for language, block in blocks if language == "python"]
    assert code in read_text(ROOT / "sckd.py")


@pytest.mark.parametrize("plot", sorted(ROOT.glob("docs/*.png")), ids=lambda path: path.name)
def test_plot_is_shown_with_the_command_that_draws_it(plot):
    [text] = [read_text(page) for page in PAGES if f"{plot.name})" in read_text(page)]
    is_drawn_by_tool = plot.stem in draw_plots.PLOTS and f"draw_plots.py {plot.stem}`" in text
    assert is_drawn_by_tool or f"--figure docs/{plot.name}" in text


def test_examples_readme_lists_every_file():
    linked_names = re.findall(r"\]\((.*?)\)", read_text(ROOT / "examples/README.md"))
    assert set(linked_names) == {path.name for path in ROOT.glob("examples/[a-z]*")}


def test_results_page_has_at_most_2000_words():
    assert len(read_text(ROOT / "docs/results.md").split()) <= 2000

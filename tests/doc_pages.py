"""Read the code blocks of a Markdown page, expand its commands, and apply its diffs."""

import re
import shutil
import subprocess

import pytest

DOCUMENTED_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SHELL_STUBS = """
python() { echo "$@"; }
sbatch() { SLURM_ARRAY_TASK_ID=0; eval "${@: -1}"; }
pip() { :; }
pytest() { :; }
"""
requires_bash = pytest.mark.skipif(not shutil.which("bash"), reason="the commands need bash")


def find_code_blocks(text):
    """Return each block's language and content."""
    return re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)


def get_section(text, heading):
    """Return the text between this heading and the next heading of level 2 or 3."""
    [section] = re.findall(rf"(?ms)^###? {re.escape(heading)}\n(.*?)(?=^###? |\Z)", text)
    return section


def iterate_commands(block, assignments):
    """Yield the arguments of each `python` command. `assignments` keeps the page's variables.

    Each top-level command is expanded only when it is reached, so a glob sees earlier outputs.
    """
    for command in re.findall(r"(?ms)^for .*?^done$|^[^\n]+", block.replace("\\\n", "")):
        script = "\n".join([SHELL_STUBS, *assignments, command])
        assignments += re.findall(r"^\w+=\S*$|^\w+=\".*\"$", command)
        process = subprocess.run(["bash", "-euc", script], check=True, stdout=subprocess.PIPE)
        yield from (line.split() for line in process.stdout.decode().splitlines())


def apply_diff(path, diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    source = path.read_text(encoding="utf-8")
    assert source.count(old) == 1, f"expected exactly one match in {path} for: {old}"
    path.write_text(source.replace(old, new), encoding="utf-8")

"""Config objects and the command line."""

import io
import json
import os
import shutil
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from support import (
    ROOT,
    TEST_SETTINGS,
    format_flags,
    make_test_config,
    parametrize_scripts,
    read_run_metrics,
    run_python,
)

import classic
import common
import der
import sckd


@dataclass
class CustomConfig(common.Config):
    weight: float = 1.0
    shift: float = common.flag(0.0, "shift, in % of the width")
    sizes: tuple[int, ...] = (1,)
    extra: bool = False


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch):
    """`run_cli` sets environment variables."""
    monkeypatch.setattr(os, "environ", os.environ.copy())


@pytest.fixture
def run_main(monkeypatch):
    def run_script(script, *flags):
        monkeypatch.setattr(sys, "argv", ["script", *flags])
        script.main()

    return run_script


def test_cli_parses_bare_fields_and_negative_values(monkeypatch):
    flags = "--weight -2 --shift -0.5 --sizes 2 3 --extra --no-matrix"
    monkeypatch.setattr(sys, "argv", ["custom.py", *flags.split()])
    configs = []
    with redirect_stdout(io.StringIO()):  # as in a notebook
        common.run_cli(CustomConfig, None, configs.append)
    assert configs == [CustomConfig(weight=-2, shift=-0.5, sizes=[2, 3], extra=True, matrix=False)]


def test_resolve_config_prefers_given_values_then_the_preset_then_defaults():
    config = common.resolve_config(CustomConfig(weight=0.0), {"weight": 5.0, "shift": 2.0})
    assert (config.weight, config.shift, config.sizes) == (0.0, 2.0, (1,))


def test_config_hides_a_flag_declared_as_a_class_variable():
    @dataclass
    class ImageConfig(common.TextConfig):
        encoder: ClassVar[None] = None

    assert "encoder" not in common.resolve_config(ImageConfig()).to_json()


@pytest.mark.parametrize("seeds", [1, np.int64(1), [1], np.array([1]), range(1, 2)], ids=repr)
def test_config_converts_seeds_to_a_tuple_of_ints(seeds):
    assert json.dumps(der.Config(seeds=seeds).seeds) == "[1]"


def test_config_rejects_empty_seeds():
    with pytest.raises(common.UserError, match="--seeds needs at least one value"):
        der.Config(seeds=())


def test_config_converts_paths_devices_and_numpy_scalars():
    config = der.Config(
        data=Path("data"), device=torch.device("cpu"), alpha=np.float32(0.25), epochs=np.int64(1)
    )
    expected = der.Config(data="data", device="cpu", alpha=0.25, epochs=1)
    assert json.dumps(vars(config)) == json.dumps(vars(expected))


def test_default_directory_names_the_changed_flags():
    config = sckd.Config(data="a/b", dev=True, memory_size=2, encoder="c/d", seeds=3)
    assert Path(sckd.resolve_config(config).out) == Path(
        "runs/sckd-b-dev=True-encoder=d-memory_size=2"
    )


def test_explicit_default_resolves_like_an_omitted_flag():
    config = sckd.resolve_config(sckd.Config(shots=5))
    assert config == sckd.resolve_config(sckd.Config())
    assert Path(config.out) == Path("runs/sckd-fewrel")


@parametrize_scripts
def test_help_lists_every_flag(script, run_main, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_main(script, "--help")
    output = capsys.readouterr().out
    assert all(common.format_flag(spec.name) in output for spec in fields(script.Config))


@parametrize_scripts
def test_cli_predicts_with_the_default_directory(script, tiny_encoder_path, run_main, capsys):
    flags = format_flags(make_test_config(script, tiny_encoder_path, task_count=1, out=None))
    run_main(script, *flags)
    capsys.readouterr()
    run_main(script, *flags, "--predict", "data/test.csv")
    predictions = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [p["text"] for p in predictions] == [
        example.text for example in common.read_examples("data/test.csv")
    ]
    target_keys = ["aspect"] if script is classic else ["head", "tail"]
    assert list(predictions[0]) == ["label", "confidence", "text", *target_keys]


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--data nowhere", "--data nowhere is neither"),
        ("--encoder ./missing", "--encoder ./missing: there is no such directory"),
        ("--batch-size 0", "--batch-size must be"),
        ("--lr nan", "--lr must be"),
        ("--seeds -1", "--seeds must be"),
        ("--shots five", "invalid int value"),
        ("--method DER", "invalid choice"),
        ("--data fewrel --shots 3", "--shots must be 2, 5 or 10"),
        ("--device cuda:99", "--device cuda:99"),
        ("--resume --overwrite", "not both"),
        ("--predict data/test.csv", "out has no checkpoint"),
        ("--buffer-size 1000000000000000", "1000000000000000 does not fit in memory"),
        ("--data seq-digits --buffer-size 1000000000000000", "does not fit in memory"),
    ],
)
def test_cli_reports_invalid_input_in_one_line(flags, message, tiny_encoder_path, run_main):
    with pytest.raises(SystemExit, match=message) as exit_info:
        run_main(der, *format_flags(make_test_config(der, tiny_encoder_path)), *flags.split())
    assert "\n" not in exit_info.value.code and not Path("out/results.json").exists()


def test_config_rejects_a_value_outside_its_literal_type():
    with pytest.raises(common.UserError, match="--method must be one of"):
        der.Config(method="DER")


IMPORT_PROGRAM = """
import os, sys
names = os.listdir()
import sckd, der, classic, increprotonet
assert os.listdir() == names
der.train(der.Config(data="seq-digits", epochs=1, batch_size=256, seeds=1))
assert "transformers" not in sys.modules or sys.version_info < (3, 15)  # __lazy_modules__
"""


def test_copied_scripts_resume_in_a_new_process_with_clean_output(tiny_encoder_path):
    """The scripts need only common.py, and a command's numbers equal those of `train`."""
    shutil.copy(ROOT / "common.py", ".")
    program = IMPORT_PROGRAM
    for script in TEST_SETTINGS:
        name = script.__name__
        shutil.copy(ROOT / f"{name}.py", ".")
        script.train(make_test_config(script, tiny_encoder_path, task_count=1, out=name))
        config = make_test_config(script, tiny_encoder_path, task_count=2)
        script.train(replace(config, out=f"{name}-expected"))
        flags = ["--resume", "--out", name, "--data", str(Path("data").rename(f"{name}-data"))]
        program += f"sys.argv[1:] = {flags}; {name}.main()\n"
    process = run_python("-E", "-B", "-c", program + "print(sckd.common.__file__)")

    assert process.returncode == 0, process.stderr
    assert Path(process.stdout.splitlines()[-1]).samefile("common.py")
    assert process.stdout.count("seed 0") == 4 and "seed 0" not in process.stderr
    unexpected_lines = [
        line
        for line in process.stderr.splitlines()
        if not line.startswith(("read ", "note: ", "writing "))
    ]
    assert unexpected_lines == [] and process.stderr.endswith("\n")
    for name in (script.__name__ for script in TEST_SETTINGS):
        assert read_run_metrics(name) == read_run_metrics(f"{name}-expected")

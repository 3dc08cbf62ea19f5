"""compare.py's figure, and the tool that draws the docs' plots."""

import json
import shutil
import sys
from importlib import import_module
from pathlib import Path

import draw_plots
import numpy as np
import plots
import pytest
from matplotlib.figure import Figure
from stored_runs import load_groups, run_compare, write_matrices, write_run
from support import ROOT, TEST_SETTINGS, generate_relation_rows, make_test_config

import increprotonet

LOSS_HEADER = "task,stage,step,term,value"


def save_diagnostics(*paths):
    return plots.save_comparison(load_groups(*paths), Path("figure.svg"), diagnostics=True)


def assert_line_values(lines, expected):
    np.testing.assert_array_equal([line.get_ydata() for line in lines], expected)


def test_figure_has_only_the_mean_curves_with_a_std_band():
    write_matrices("a", [[90], [40, 60]], [[70], [60, 80]])
    write_matrices("last", [[None], [None, 30]], lr=1)
    [axes] = plots.save_comparison(load_groups("a", "last"), Path("figure.svg")).axes
    assert_line_values(axes.lines, [[80, 60], [np.nan, 30]])
    band = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx((60 - 200**0.5, 80 + 200**0.5))


@pytest.mark.parametrize(
    "suffix, signature", [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<svg")]
)
def test_figure_format_follows_the_suffix(suffix, signature):
    run_compare(write_run("a"), "--figure", f"new/figure.{suffix}")
    assert signature in Path(f"new/figure.{suffix}").read_bytes()[:300]


def test_figure_is_omitted_with_no_figure_or_without_accuracies(capsys):
    run_compare(write_run("a"), "--no-figure")
    run_compare(write_matrices("b", []))
    assert not Path("compare.png").exists() and "note: no figure" in capsys.readouterr().err
    run_compare("a")
    assert Path("compare.png").exists()


def test_diagnostics_show_the_stored_matrix_and_losses():
    write_matrices("a", [[90], [40, 60]], [[70], [60, 80]])
    rows = "1,adapt,1,ce,3", "1,task,1,ce,2", "2,task,1,ce,4", "2,task,1,kd,0.5"
    Path("a/losses-0.csv").write_text("\n".join([LOSS_HEADER, *rows]))
    _, matrix, losses = save_diagnostics("a").axes
    assert matrix.images[0].get_array().tolist() == [[80, None], [50, 70]]
    numbers = {text.get_position(): text.get_text() for text in matrix.texts}
    assert numbers == {(1, 1): "80", (1, 2): "50", (2, 2): "70"}
    assert_line_values(losses.lines[:2], [[3, 2, 4], [np.nan, np.nan, 0.5]])


def test_figure_draws_names_as_text():
    write_run("a", script="_$^$\n")  # as mathtext, $^$ raises an error
    Path("a/losses-0.csv").write_text(f"{LOSS_HEADER}\n1,learn,1,_$^$,2\n")
    curves, _, losses = save_diagnostics("a").axes
    assert curves.get_legend().texts[0].get_text() == r"_$^$\n, rows"
    assert losses.get_legend().texts[0].get_text() == "_$^$"


def test_diagnostics_do_not_run_an_unrelated_script():
    Path("unrelated.py").write_text("open('executed', 'w').close()")
    save_diagnostics(write_run("a", script="unrelated"))
    assert not Path("executed").exists()


def test_tsne_uses_an_edited_copy_of_sckd(tiny_encoder_path, monkeypatch, capsys):
    source = (ROOT / "sckd.py").read_text(encoding="utf-8")
    edited = source.replace("nn.Dropout(0.5), linear", "nn.Dropout(0.5), nn.PReLU(), linear")
    assert edited != source  # sckd.Model cannot load this model's weights
    Path("edited_sckd.py").write_text(edited, encoding="utf-8")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        script = import_module("edited_sckd")
        settings = {"adapt_epochs": 1, "task_epochs": 0, "first_task_epochs": 0, "memory_epochs": 0}
        patch.setitem(TEST_SETTINGS, script, (generate_relation_rows, settings))
        script.train(make_test_config(script, tiny_encoder_path, 2))
    del sys.modules["edited_sckd"]
    monkeypatch.setattr(sys, "path", list(sys.path))

    tsne = save_diagnostics("out").axes[-1]
    assert [len(points.get_offsets()) for points in tsne.collections] == [5] * 4
    assert [text.get_text() for text in tsne.get_legend().texts] == "owns likes built sold".split()

    shutil.rmtree("data")
    assert len(save_diagnostics("out").axes) == 3
    assert "note: no t-SNE of out: --data" in capsys.readouterr().err
    del sys.modules["edited_sckd"]


def test_draw_banking77_averages_all_seeds_and_requires_full_matrices(monkeypatch):
    monkeypatch.setattr(draw_plots, "RESULTS", Path())
    for index, file_name in enumerate(draw_plots.BANKING77_FILES.values()):
        matrices = [[90], [40, 60]], [[70], [60, 80 - 40 * index]]
        Path(file_name).write_text(json.dumps({"runs": [{"accuracy_matrix": x} for x in matrices]}))
    draw_plots.draw_banking77(figure := Figure())
    assert_line_values(figure.axes[0].lines, [[80, 60], [80, 50], [80, 40]])
    Path(file_name).write_text(json.dumps({"runs": [{"accuracy_matrix": [[None], [1, 2]]}]}))
    with pytest.raises(SystemExit, match=f"{file_name} lacks"):
        draw_plots.draw_banking77(Figure())


@pytest.mark.parametrize("name", [name for name in draw_plots.PLOTS if name != "banking77"])
def test_draw_plots_fills_every_panel(name, tiny_encoder_path, monkeypatch):
    train_on_sample = draw_plots.train_on_sample

    def train_with_test_settings(script, sample, name, **settings):
        return train_on_sample(script, sample, name, **settings | TEST_SETTINGS[script][1])

    monkeypatch.setattr(draw_plots, "ENCODER", tiny_encoder_path)
    monkeypatch.setattr(draw_plots, "train_on_sample", train_with_test_settings)
    monkeypatch.setattr(increprotonet, "VALIDATION_EPISODES", 2)
    draw_plots.PLOTS[name](figure := Figure())
    assert figure.axes and all(np.isfinite(axes.dataLim).all() for axes in figure.axes)

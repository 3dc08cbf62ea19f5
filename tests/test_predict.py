"""predict and load: which stored model is used, which inputs it takes, and what it returns."""

import shutil
from dataclasses import replace
from itertools import islice, repeat
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from support import (
    TEST_SETTINGS,
    are_weights_equal,
    generate_plain_rows,
    generate_relation_rows,
    make_test_config,
    parametrize_scripts,
    read_checkpoint,
    write_csv,
    write_dataset,
)

import common
import der
import sckd
from common import UserError


@pytest.fixture
def constant_model(tiny_encoder_path):
    """A relation model that gives label y a probability of 0.75."""
    config = common.resolve_config(common.TextConfig(encoder=tiny_encoder_path, device="cpu"))
    return SimpleNamespace(
        encoder=common.Encoder(config, "relation"),
        labels=["x", "y"],
        predict_logits=lambda batch: torch.tensor([[1.0, 3.0]] * len(batch)).log(),
    )


@parametrize_scripts
def test_predict_keeps_the_order_and_uses_the_stored_settings(script, tiny_encoder_path):
    script.train(make_test_config(script, tiny_encoder_path, task_count=1))
    config = script.Config(out="out", device="cpu", precision="fp32")
    rows = list(TEST_SETTINGS[script][0]("test", 1))
    predictions = list(script.predict(config, write_csv("new.csv", rows)))
    assert [p["text"] for p in predictions] == [e.text for e in common.read_examples(rows)]
    assert list(script.predict(config, pd.DataFrame(rows).assign(label=pd.NA))) == predictions
    confidence = pytest.approx(predictions[3]["confidence"], abs=1e-3)
    assert list(script.predict(config, rows[3])) == [predictions[3] | {"confidence": confidence}]


@parametrize_scripts
def test_predict_accepts_a_string_a_list_a_series_and_a_text_file(script, tiny_encoder_path):
    config = make_test_config(script, tiny_encoder_path)
    write_dataset("data", generate_plain_rows, task_count=1)
    script.train(config)
    texts = ["text", 'ada owns "bo", often', "cy likes di"]
    expected = list(script.predict(config, [{"text": text} for text in texts]))
    assert [prediction["text"] for prediction in expected] == texts
    assert expected[0].keys() == {"label", "confidence", "text"}
    Path("new.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(texts)).encode())
    for rows in (texts, pd.Series(texts, index=[7, 8, 9]), "new.txt"):
        assert list(script.predict(config, rows)) == expected
    assert [prediction["text"] for prediction in script.predict(config, texts[1])] == [texts[1]]


def test_prediction_has_its_id_its_entities_and_the_requested_scores(constant_model):
    text = "<e2>ada</e2> owns <e1>bo cy</e1>"
    rows = [{"ID": row_id, "text": text} for row_id in (0, None, pd.NA)]
    expected = {"label": "y", "confidence": 0.75, "text": "ada owns bo cy"}
    expected |= {"head": "bo cy", "tail": "ada", "scores": {"x": 0.25, "y": 0.75}}
    predictions = list(common.predict_rows(constant_model, rows, scores=True))
    assert predictions == [expected | {"id": 0}, expected, expected]


def test_predict_streams_an_endless_input(constant_model):
    predictions = common.predict_rows(constant_model, repeat("<e1>ada</e1> <e2>bo</e2>"))
    assert [prediction["head"] for prediction in islice(predictions, 2)] == ["ada", "ada"]


def test_predict_validates_a_whole_file_before_any_output(constant_model):
    Path("new.txt").write_text("<e1>ada</e1> <e2>bo</e2>\n" * 3000 + "plain\n")
    with pytest.raises(UserError, match="new.txt, row 3001: expected <e1>"):
        next(common.predict_rows(constant_model, "new.txt"))


def test_load_rejects_other_data_or_another_script(tiny_encoder_path):
    der.train(config := make_test_config(der, tiny_encoder_path, task_count=1))
    with pytest.raises(UserError, match="trained on .*data; to use it, omit --data"):
        der.load(replace(config, data=shutil.copytree("data", "other/data")))
    assert len(der.load(replace(config, data=None)).labels) == 4
    with pytest.raises(UserError, match=r"it has der.py's seeds \[0\]"):
        sckd.load(sckd.Config(out="out"))


def test_load_takes_the_given_seed_or_the_one_with_most_tasks(tiny_encoder_path):
    der.train(make_test_config(der, tiny_encoder_path, task_count=1))
    der.train(make_test_config(der, tiny_encoder_path, task_count=2, seeds=1))
    assert len(der.load(der.Config(out="out")).labels) == 8
    assert len(der.load(der.Config(out="out", seeds=0)).labels) == 4
    with pytest.raises(UserError, match=r"seeds \[0, 1\]"):
        der.load(der.Config(out="out", seeds=2))


def test_load_reports_an_incomplete_run(relations_directory, capsys):
    config = common.resolve_config(common.TextConfig(data=relations_directory, out="out"))
    for run in common.iterate_runs(config):
        run.save_task({}, {})
    common.load_trained(config)
    assert "out completed 1 of 3 tasks" in capsys.readouterr().err


def test_load_restores_the_weights_and_the_memory_without_the_data(tiny_encoder_path):
    sckd.train(make_test_config(sckd, tiny_encoder_path, task_count=1))
    shutil.rmtree("data")
    model = sckd.load(sckd.Config(out="out", device="cpu"))
    assert are_weights_equal(model.state_dict(), read_checkpoint("out")["state"]["model"])
    assert [example.label for example in model.memory] == ["owns", "likes", "built", "sold"]
    assert set(model.memory) <= set(common.read_examples(generate_relation_rows("train", 0)))
    assert not model.training

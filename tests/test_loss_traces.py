"""With dropout off, every loss term at every step equals its recorded value."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch.nn.functional as F
from support import read_losses

FIXTURES = Path(__file__).parent / "fixtures"
TRACES = json.loads((FIXTURES / "loss-traces.json").read_text())


@pytest.fixture
def encoder_without_dropout(monkeypatch):
    monkeypatch.setattr(F, "dropout", lambda x, *args, **kwargs: x)
    path = Path(shutil.copytree(FIXTURES / "format1/encoder", "encoder"), "config.json")
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"attention_probs_dropout_prob": 0.0}))
    return "encoder"


@pytest.mark.parametrize("case", TRACES)
def test_train_reproduces_recorded_losses(case, encoder_without_dropout):
    trace = TRACES[case]
    script = importlib.import_module(trace["script"])
    settings = trace["settings"] | {"out": "out", "device": "cpu", "precision": "fp32"}
    if (directory := FIXTURES / "format1" / settings["data"]).is_dir():
        settings |= {"data": directory, "encoder": encoder_without_dropout}
    script.train(script.Config(**settings))
    losses = read_losses("out")
    assert losses.keys() == trace["losses"].keys()
    for term, expected in trace["losses"].items():
        assert losses[term] == pytest.approx(expected, rel=5e-4, abs=2e-4), term

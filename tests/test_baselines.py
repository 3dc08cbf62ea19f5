"""The benchmark's plain loops take the same steps as the scripts that they are timed against."""

from dataclasses import replace

import baselines
import pytest
import torch
from support import build_encoder, make_test_config, read_checkpoint

import classic
import common
import der
import increprotonet
import sckd


@pytest.mark.parametrize("script", [sckd, classic, increprotonet], ids=lambda s: s.__name__)
def test_plain_loop_reaches_the_scripts_weights(script, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, *_, **__: x)
    monkeypatch.setattr(increprotonet, "VALIDATION_EPISODES", 5)
    encoder = build_encoder("bert", tmp_path / "encoder", attention_probs_dropout_prob=0.0)
    config = script.resolve_config(make_test_config(script, encoder, task_count=2, lr=1e-3))
    script.train(config)
    common.seed_generators(0)
    getattr(baselines, f"train_{script.__name__}")(replace(config, out="plain"))
    expected = read_checkpoint("out")["state"]["model"]
    for name, weight in torch.load("plain/weights.pt").items():
        if not name.endswith("key.bias"):  # its gradient is rounding noise, which Adam amplifies
            torch.testing.assert_close(weight, expected[name], atol=5e-4, rtol=0, msg=name)


def test_plain_der_retains_earlier_tasks():
    torch.manual_seed(0)
    config = der.resolve_config(der.Config(data="seq-digits", device="cpu", out="plain"))
    splits = der.load_images("seq-digits", dev=False)
    tasks = [[(x[y // 2 == i], y[y // 2 == i]) for x, y in splits] for i in range(5)]
    assert baselines.train_der_network(der.ImageNetwork(64), tasks, config) > 70

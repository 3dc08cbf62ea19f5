"""What holds for all four scripts: use from Python, added modules, and causal encoders."""

from pathlib import Path

import pytest
import torch
from support import (
    TEST_SETTINGS,
    generate_plain_rows,
    make_test_config,
    parametrize_scripts,
    read_checkpoint,
    write_dataset,
)
from torch import nn

import classic
import common
import der
import increprotonet
import sckd


@pytest.fixture(autouse=True)
def reduce_validation_episodes(monkeypatch):
    monkeypatch.setattr(increprotonet, "VALIDATION_EPISODES", 10)


def create_model_inputs(script, encoder_path, **changes):
    """Return a resolved config, an encoder and a tokenized task, as a notebook would."""
    generate_rows, settings = TEST_SETTINGS[script]
    settings = settings | {"encoder": encoder_path, "data": "notebook", "precision": "fp32"}
    config = script.resolve_config(script.Config(device="cpu", **settings | changes))
    splits = [list(common.read_examples(generate_rows(split, 0))) for split in common.SPLIT_NAMES]
    torch.manual_seed(0)
    encoder = common.Encoder(config, splits[0][0].kind)
    return config, encoder, common.Task("first", *map(encoder.tokenizer, splits))


def train_sckd(encoder_path):
    config, encoder, task = create_model_inputs(sckd, encoder_path, lr=3e-3, adapt_epochs=15)
    model = sckd.Model(config, encoder)
    sckd.learn_task(model, task.train, config)
    return model, task


def train_der(encoder_path):
    config, encoder, task = create_model_inputs(der, encoder_path, epochs=15, classes=4)
    network = der.TextNetwork(config, encoder)
    learner = der.Learner(config, network, torch.optim.Adam(network.parameters(), 3e-3))
    der.learn_text_task(learner, task.train, config, common.LossLogger())
    return network, task


def train_classic(encoder_path):
    changes = {"lr": 1e-2, "epochs": 20, "batch_size": 12, "adapter_size": 256, "inherit": False}
    config, encoder, task = create_model_inputs(classic, encoder_path, **changes)
    model = classic.Model(config, encoder)
    classic.learn_task(model, task, config)
    return model, task


def train_increprotonet(encoder_path):
    config, encoder, task = create_model_inputs(increprotonet, encoder_path, lr=1e-3, base_steps=20)
    model = increprotonet.Model(config, encoder, list(common.group_by_label(task.train)))
    increprotonet.train_phase_1(model, task, config, common.LossLogger())
    return model, task


@pytest.mark.parametrize("train_model", [train_sckd, train_der, train_classic, train_increprotonet])
def test_model_learns_a_task_without_a_run(train_model, tiny_encoder_path):
    model, task = train_model(tiny_encoder_path)
    predictions = [model.labels[index] for index in model.predict_logits(task.test).argmax(1)]
    accuracy = common.compute_accuracy([example.label for example in task.test], predictions)
    assert accuracy >= 75  # chance is 33 or less
    assert not list(Path().iterdir())


@parametrize_scripts
def test_module_added_to_the_model_is_trained_and_saved(script, tiny_encoder_path, monkeypatch):
    model_class = der.TextNetwork if script is der else script.Model
    output_name = {sckd: "projection", increprotonet: "f"}.get(script, "encoder")
    initialize = model_class.__init__

    def add_module(model, *args):
        initialize(model, *args)
        model.activation = nn.PReLU(init=0.5)
        module = model.get_submodule(output_name)
        module.register_forward_hook(lambda _, __, output: model.activation(output - 1))

    monkeypatch.setattr(model_class, "__init__", add_module)
    script.train(make_test_config(script, tiny_encoder_path, 1, lr=1e-2))
    slope = read_checkpoint("out")["state"]["model"]["activation.weight"].item()
    assert abs(slope - 0.5) > 1e-3  # more than weight decay gives


@parametrize_scripts
@pytest.mark.parametrize("family, is_plain", [("gpt2", False), ("llama", False), ("bert", True)])
def test_script_supports_causal_encoders_and_plain_text(script, family, is_plain, encoder_paths):
    config = make_test_config(script, encoder_paths[family], 2)
    if is_plain:
        write_dataset("data", generate_plain_rows, 2)
    [run] = script.train(config)["runs"]
    task = common.load_tasks(config)[0]
    predictions = list(script.predict(script.Config(out="out", scores=True), task.test))
    assert len({tuple(row["scores"].values()) for row in predictions}) > len(task.test) / 2
    if script is not increprotonet:  # its metrics are means over episodes
        labels = [example.label for example in task.test], [row["label"] for row in predictions]
        assert common.compute_accuracy(*labels) == run["accuracy_matrix"][-1][0]

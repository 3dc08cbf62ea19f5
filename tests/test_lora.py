"""--lora-rank trains low-rank updates and the markers, and stores nothing else of the encoder."""

import copy
from dataclasses import replace

import pytest
import torch
from support import are_models_equal, make_test_config, read_checkpoint

import common
import der
import increprotonet
import sckd


def create_model(encoder_path, **changes):
    config = sckd.resolve_config(make_test_config(sckd, encoder_path, 2, lora_rank=2, **changes))
    model = sckd.Model(config, common.Encoder(config, "relation"))
    return config, model, [model.encoder.tokenizer(t.train) for t in common.load_tasks(config)]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert", "gpt2", "llama"])
def test_lora_trains_and_stores_only_updates_and_markers(encoder_paths, family, precision):
    config, model, [batch, _] = create_model(encoder_paths[family], precision=precision)
    encoder, initial_encoder = model.encoder, copy.deepcopy(model.encoder)
    sckd.learn_task(model, batch[torch.arange(0, 32, 4)], config)

    token_ids = torch.arange(encoder.tokenizer.marker_ids[-1] + 1)
    old_rows, rows = (e.model.get_input_embeddings()(token_ids) for e in (initial_encoder, encoder))
    assert token_ids[(old_rows != rows).any(1)].tolist() == encoder.tokenizer.marker_ids
    changed_names = {
        name
        for name, parameter in encoder.named_parameters()
        if not torch.equal(parameter, initial_encoder.get_parameter(name))
    }
    stored_names = encoder.state_dict().keys()
    assert changed_names == {name for name in stored_names if "pooler" not in name}
    assert sum("lora_" not in name for name in stored_names) == 1  # the markers

    _, restored, _ = create_model(encoder_paths[family], precision=precision)
    restored.load_state(model.get_state())
    assert torch.equal(restored.predict_logits(batch), model.predict_logits(batch))


def test_sckd_teacher_shares_exactly_the_frozen_weights(encoder_paths, monkeypatch):
    config, model, batches = create_model(encoder_paths["llama"])
    teachers, loss_terms = [], sckd.loss_terms

    def spy_loss_terms(model, teacher, *args):
        teachers.append(teacher)
        return loss_terms(model, teacher, *args)

    monkeypatch.setattr(sckd, "loss_terms", spy_loss_terms)
    for batch in batches:
        sckd.learn_task(model, batch[torch.arange(0, 32, 8)], config)
    for name, parameter in model.named_parameters():
        is_shared = teachers[-1].get_parameter(name).data_ptr() == parameter.data_ptr()
        assert is_shared == (not parameter.requires_grad), name


@pytest.mark.parametrize("script", [sckd, der, increprotonet], ids=lambda script: script.__name__)
def test_lora_checkpoint_omits_the_backbone_and_predicts_identically(
    script, tiny_encoder_path, monkeypatch
):
    models, model_class = [], der.TextNetwork if script is der else script.Model
    initialize = model_class.__init__

    def spy_initialize(model, *args):
        initialize(model, *args)
        models.append(model)

    monkeypatch.setattr(model_class, "__init__", spy_initialize)
    script.train(config := make_test_config(script, tiny_encoder_path, 1, lora_rank=2, lr=1e-2))
    weights = read_checkpoint("out")["state"]["model"]
    encoder_size = sum(x.numel() for name, x in weights.items() if name.startswith("encoder."))
    assert encoder_size == 2 * (9 * (32 + 32) + 4 * (32 + 64)) + 5 * 32  # rank × layers, markers
    trained, loaded = models[0], script.load(script.Config(out="out", device="cpu"))
    batch = trained.encoder.tokenizer(common.load_tasks(config)[0].test)
    assert torch.equal(loaded.predict_logits(batch), trained.predict_logits(batch))


def test_der_with_lora_continued_with_after_equals_uninterrupted_run(tiny_encoder_path):
    der.train(make_test_config(der, tiny_encoder_path, 1, lora_rank=2, out="first"))
    der.train(config := make_test_config(der, tiny_encoder_path, 2, lora_rank=2))
    der.train(replace(config, after="first", out="second", lora_rank=None))
    assert are_models_equal("out", "second")

"""common.Encoder equals the stock model, or rejects it with the cause."""

import logging
import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import CAUSAL_FAMILIES, FAMILIES, build_encoder, build_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode

import common
from common import Example

RELATION_TEXTS = [
    "<e1>ada</e1> owns <e2>bo</e2>",
    "today the <e2>cy di</e2> often sees <e1>ed</e1> , then flo hides a zebra",
]
RELATIONS = list(common.read_examples(RELATION_TEXTS, labelled=False))
ASPECTS = [Example("ada is good", aspect="ada"), Example("bad", aspect="bo cy")]


def create_encoder(path, kind="relation", **changes):
    settings = {"encoder": path, "device": "cpu", "precision": "fp32", "aspect_window": 0}
    config = common.resolve_config(common.TextConfig(**settings | changes))
    return common.Encoder(config, kind).eval()


def load_stock_model(path, encoder):
    """Load the model with transformers' eager attention, and append the markers' embeddings."""
    model = transformers.AutoModel.from_pretrained(path, attn_implementation="eager")
    table = encoder.model.get_input_embeddings().weight.data
    model.resize_token_embeddings(len(table), mean_resizing=False).weight.data[-4:] = table[-4:]
    return model.eval()


def compute_gradients(features, model):
    model.zero_grad()
    features[:, ::3].sum().backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


# ---- The comparison with the stock model ---------------------------------------------------------


@pytest.mark.parametrize("family", FAMILIES + CAUSAL_FAMILIES)
def test_features_and_gradients_equal_stock_model_on_single_examples(encoder_paths, family):
    encoder = create_encoder(encoder_paths[family])
    stock_model, rows = load_stock_model(encoder_paths[family], encoder), []
    for example in RELATIONS:
        [ids] = encoder.tokenizer([example]).input_ids.tolist()
        start_markers = [*map(ids.index, encoder.tokenizer.marker_ids[::2])]
        indices = [-1] if family in CAUSAL_FAMILIES else start_markers
        rows.append(stock_model(torch.tensor([ids])).last_hidden_state[0, indices].flatten())
    expected = torch.stack(rows)
    expected_gradients = compute_gradients(expected, stock_model)
    reversed_batch = encoder.tokenizer(RELATIONS[::-1])
    torch.testing.assert_close(encoder.extract_features(reversed_batch), expected.flip(0))
    for is_packed in {encoder.is_packed, False}:  # a GPU pads
        encoder.is_packed = is_packed
        torch.testing.assert_close(features := encoder(encoder.tokenizer(RELATIONS)), expected)
        gradients = compute_gradients(features, encoder.model)
        torch.testing.assert_close(gradients, expected_gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ["aspect", "plain"])
def test_pairs_and_plain_text_equal_stock_tokenizer_and_model(encoder_paths, family, kind):
    encoder = create_encoder(encoder_paths[family], kind)
    stock_model = load_stock_model(encoder_paths[family], encoder)
    stock_tokenizer = transformers.AutoTokenizer.from_pretrained(encoder_paths[family])

    def compute_states(*texts):
        return stock_model(**stock_tokenizer(*texts, return_tensors="pt")).last_hidden_state[0]

    if kind == "aspect":
        examples, expected = ASPECTS, [compute_states(e.aspect, e.text)[0] for e in ASPECTS]
    else:
        examples = [Example(e.text) for e in ASPECTS]
        expected = [compute_states(e.text).mean(0) for e in examples]
    torch.testing.assert_close(encoder(encoder.tokenizer(examples)), torch.stack(expected))


OTHER_ARCHITECTURES = {
    "eurobert": dict(pad_token_id=0, bos_token_id=2, eos_token_id=3, mask_token_id=4),
    "deberta": {},
    "xlm": {},
    "bert": {"is_decoder": True},
}


@pytest.mark.parametrize("family", OTHER_ARCHITECTURES)
def test_encode_tokens_equals_stock_model_of_other_architectures(family):
    encoder = create_encoder(build_encoder(family, "encoder", **OTHER_ARCHITECTURES[family]))
    input_ids = encoder.tokenizer(RELATIONS[:1]).input_ids
    stock_model = load_stock_model("encoder", encoder)
    expected = stock_model(input_ids, torch.ones_like(input_ids)).last_hidden_state[0]
    padded_states = encoder.encode_tokens(encoder.tokenizer(RELATIONS))[0]
    torch.testing.assert_close(padded_states[: len(expected)], expected)


@pytest.mark.parametrize("family", CAUSAL_FAMILIES)
@pytest.mark.parametrize(
    "example",
    [RELATIONS[1], Example("ada is good then now", aspect="ada"), Example("ada is good")],
    ids=lambda example: example.kind,
)
def test_causal_features_depend_on_every_token(encoder_paths, family, example):
    encoder = create_encoder(encoder_paths[family], example.kind, aspect_window=2)
    length = encoder.tokenizer([example]).input_ids.shape[1]
    batch = encoder.tokenizer([example] * length)
    changed_ids = batch.input_ids.clone().fill_diagonal_(10)  # row i has "&" as its token i
    changes = encoder(replace(batch, input_ids=changed_ids)) - encoder(batch)
    assert changes.view(length, -1, 32).norm(dim=2).min() > 1e-3


@pytest.mark.parametrize("family", ["bert", "deberta-v2", "llama"])
def test_bf16_features_are_close_to_fp32(encoder_paths, family):
    encoders = [create_encoder(encoder_paths[family], precision=p) for p in ("bf16", "fp32")]
    rounded, exact = (encoder(encoder.tokenizer(RELATIONS)) for encoder in encoders)
    torch.testing.assert_close(rounded, exact, atol=0.1, rtol=0)
    assert not torch.equal(rounded, exact)


# ---- Training modes, hooks and packing -----------------------------------------------------------


@pytest.mark.parametrize("is_training", [True, False])
def test_extract_features_has_no_dropout_and_restores_the_mode(tiny_encoder_path, is_training):
    encoder = create_encoder(tiny_encoder_path)
    batch = encoder.tokenizer(RELATIONS * 40)  # more than one chunk
    expected = encoder(batch)
    features = encoder.train(is_training).extract_features(batch)
    torch.testing.assert_close(features, expected)
    assert not features.requires_grad
    assert {module.training for module in encoder.modules()} == {is_training}


@pytest.mark.parametrize("active", [None, "hidden_dropout_prob", "attention_probs_dropout_prob"])
def test_encoder_applies_each_dropout_of_the_models_config(active):
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    rates = {name: 0.5 * (name == active) for name in rates}
    encoder = create_encoder(build_encoder("bert", "encoder", **rates))
    batch = encoder.tokenizer(RELATIONS)
    is_deterministic = torch.allclose(encoder.train()(batch), encoder.eval()(batch), atol=1e-5)
    assert is_deterministic == (active is None)


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize(
    "family, module_name",
    [("bert", "encoder.layer.0.intermediate"), ("llama", "layers.0.self_attn")],
)
def test_activation_checkpointing_fires_hooks_again_and_keeps_gradients(
    encoder_paths, family, module_name, lora_rank
):
    encoder = create_encoder(encoder_paths[family], lora_rank=lora_rank).train()
    model, batch, calls = encoder.model, encoder.tokenizer(RELATIONS), []
    model.register_forward_hook(lambda *_: calls.append("model"))
    model.get_submodule(module_name).register_forward_hook(lambda *_: calls.append("layer"))
    torch.manual_seed(0)
    expected = compute_gradients(encoder(batch), model)
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable()
    torch.manual_seed(0)
    torch.testing.assert_close(compute_gradients(encoder(batch), model), expected)
    assert calls == ["layer", "model", "layer", "model", "layer"]


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "xlm-roberta", "distilbert", "electra", *CAUSAL_FAMILIES]
)
def test_packed_forward_skips_padding_and_builds_no_quadratic_mask(encoder_paths, family):
    class ShapeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            output = function(*args, **kwargs or {})
            shapes.append(getattr(output, "shape", ()))
            return output

    encoder, shapes = create_encoder(encoder_paths[family]), []
    batch = encoder.tokenizer(RELATIONS * 5)
    with ShapeRecorder():
        encoder(batch)
    token_count = int(batch.attention_mask.sum())
    assert (1, token_count, encoder.hidden_size) in shapes
    assert max(shape.count(token_count) for shape in shapes) == 1


# ---- Loading -------------------------------------------------------------------------------------


def test_marker_embeddings_start_as_brackets(tiny_encoder_path):
    encoder = create_encoder(tiny_encoder_path)
    table = encoder.model.get_input_embeddings().weight
    bracket_ids = encoder.tokenizer.pretrained.convert_tokens_to_ids(list("[]()"))
    assert torch.equal(table[encoder.tokenizer.marker_ids], table[bracket_ids])


def test_added_tokens_are_not_markers_and_load_deterministically(tiny_encoder_path):
    tokenizer = build_tokenizer("bert")
    tokenizer.add_tokens(["zebra"])
    tokenizer.save_pretrained(shutil.copytree(tiny_encoder_path, "encoder"))
    features = []
    for seed in range(2):
        torch.manual_seed(seed)
        encoder = create_encoder("encoder")
        features.append(encoder(batch := encoder.tokenizer(RELATIONS)))
    assert batch.input_ids[1, -2] == len(tokenizer) - 1 < min(encoder.tokenizer.marker_ids)
    assert torch.equal(*features)


@pytest.mark.parametrize(
    "family, expected_length", [("bert", 80), ("roberta", 78), ("mpnet", 78), ("gpt2", 80)]
)
def test_long_examples_fill_exactly_the_models_positions(family, expected_length):
    path, noise = build_encoder(family, "encoder", max_position_embeddings=80), "the " * 99
    [relation] = common.read_examples([f"{noise}<e1>a</e1> {noise}<e2>b</e2>"], labelled=False)
    for example in (relation, Example(noise + "bo", aspect="bo"), Example(noise)):
        encoder = create_encoder(path, example.kind)
        assert encoder.encode_tokens(encoder.tokenizer([example])).shape[1] == expected_length


def test_encoder_changes_no_process_state(tiny_encoder_path):
    def get_process_state():
        levels = transformers.logging.get_verbosity(), logging.root.manager.disable
        generators = random.getstate(), np.random.get_state()[1].tolist()
        return levels, generators, torch.get_rng_state().tolist(), dict(os.environ)

    expected = get_process_state()
    create_encoder(tiny_encoder_path)
    assert get_process_state() == expected


@pytest.mark.parametrize(
    "family, changes, precision, cause",
    [
        ("deberta", {}, "bf16", "overflows in bf16; give --precision fp32"),
        ("convbert", {"embedding_size": 32}, "fp32", "depend on the padding"),
        ("fnet", {}, "fp32", "depend on the padding"),
    ],
)
def test_encoder_rejects_an_architecture_with_the_cause(family, changes, precision, cause):
    with pytest.raises(common.UserError, match=f"--encoder {family}: .*{cause}"):
        create_encoder(build_encoder(family, family, **changes), precision=precision)


@pytest.mark.parametrize("family", ["t5", "vit"])
def test_encoder_rejects_other_kinds_of_model(family):
    transformers.AutoConfig.for_model(family).save_pretrained("encoder")
    with pytest.raises(common.UserError, match=f"{family} is not a masked or a causal"):
        create_encoder("encoder")


def test_encoder_rejects_a_missing_directory():
    with pytest.raises(common.UserError, match=r"--encoder \./missing: .*no such directory$"):
        create_encoder("./missing")


def test_encoder_rejects_a_missing_or_python_backend_tokenizer(tiny_encoder_path):
    shutil.copytree(tiny_encoder_path, "encoder", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(common.UserError, match="no tokenizer files"):
        create_encoder("encoder")
    Path("vocab.txt").write_text("\n".join(build_tokenizer("bert").get_vocab()))
    transformers.BertJapaneseTokenizer("vocab.txt").save_pretrained("encoder")
    with pytest.raises(common.UserError, match="Python backend"):
        create_encoder("encoder")


def test_encoder_rejects_renamed_or_truncated_weights(tiny_encoder_path):
    path = Path(shutil.copytree(tiny_encoder_path, "encoder"), "model.safetensors")
    weights = load_file(Path(tiny_encoder_path, path.name))
    save_file({f"module.{name}": weight for name, weight in weights.items()}, path)
    with pytest.raises(common.UserError, match=r"--encoder encoder: it lacks \d+ weights"):
        create_encoder("encoder")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(common.UserError, match="cannot use --encoder encoder"):
        create_encoder("encoder")

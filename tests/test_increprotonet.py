import math
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from pytest import approx
from support import (
    RELATION_KEYWORDS,
    WORDS,
    are_models_equal,
    generate_plain_rows,
    generate_relation_rows,
    make_test_config,
    read_checkpoint,
    read_run_metrics,
    write_csv,
    write_dataset,
)
from torch import tensor

import common
import increprotonet as ipn

# A base query and a novel one. The only triplet has these as its negative and its positive.
TWO_QUERY_EPISODE = ipn.Episode(["base"], [tensor([2])], tensor([0, 1]), tensor([0, 1]))


@pytest.fixture(autouse=True)
def reduce_validation_episodes(monkeypatch):
    monkeypatch.setattr(ipn, "VALIDATION_EPISODES", 10)


@pytest.fixture
def vectors_path():
    generator = random.Random(0)
    lines = [" ".join([word, *(f"{generator.gauss():.3f}" for _ in range(20))]) for word in WORDS]
    Path("vectors.txt").write_text("\n".join(lines))
    return "vectors.txt"


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def write_split(split, *seeds):
    """Replace a split's file. Task k's rows are generated from `seeds[k]`."""
    rows = [row for task, seed in enumerate(seeds) for row in generate_relation_rows(seed, task)]
    write_csv(f"data/{split}.csv", rows)


# ---- The formulas --------------------------------------------------------------------------------


def test_deep_prototype_loss_matches_a_worked_case():
    arguments = tensor([[1.0, 0]]), tensor([[0.0, 0], [1, 2]]), tensor([1])
    cross_entropy = -math.log(sigmoid(1 - 4))
    assert ipn.deep_prototype_loss(*arguments) == approx(cross_entropy + 0.1 * 4 / 2)
    assert ipn.deep_prototype_loss(*arguments, weight=2) == approx(cross_entropy + 2 * 4 / 2)


@pytest.mark.parametrize(
    "settings, expected",
    [({}, 0.1), ({"shots": 10}, 0.1), ({"shots": 1}, 0.02), ({"meta_episodes": 1}, 0.025)],
)
def test_glove_meta_lr_falls_with_fewer_shots_or_episodes(settings, expected):
    config = ipn.resolve_config(ipn.Config(vectors="vectors.txt", **settings))
    assert config.meta_lr == approx(expected)


def test_protonet_loss_matches_a_worked_case():
    identity = torch.nn.Identity()
    model = SimpleNamespace(f=identity, encode_tokens=identity, device="cpu")
    episode = ipn.Episode([], [tensor([0, 1]), tensor([2])], tensor([3]), tensor([0]))
    loss = ipn.compute_phase_1_loss(model, tensor([[0.0], [2], [4], [2]]), episode)
    assert loss == approx(-math.log(sigmoid(4 - 1)))


def test_compute_prototypes_averages_each_group():
    prototypes = ipn.compute_prototypes(lambda i: 2.0 * i[:, None], [tensor([1, 3]), tensor([5])])
    assert prototypes.tolist() == [[4], [10]]


def test_attention_alignment_and_logits_match_a_worked_case():
    f, g, base, novel = tensor([[1.0]]), tensor([[4.0]]), tensor([[0.0], [3]]), tensor([[5.0]])
    v_base = 3 * sigmoid(1 - 4)
    assert ipn.attention(f, base).item() == approx(v_base)
    w_base = sigmoid((4 - 5) ** 2 - (1 - v_base) ** 2)
    for alignment, z in ((True, w_base * 1 + (1 - w_base) * 4), (False, 2.5)):
        logits = ipn.classify(f, g, base, novel, alignment)
        assert logits[0].tolist() == approx([-((z - p) ** 2) for p in (0, 3, 5)], abs=1e-5)


def test_triplet_loss_matches_a_worked_case():
    assert ipn.triplet_loss(tensor([4.0, 1]), tensor([5.0, 9]), 3) == (2 + 0) / 2


@pytest.mark.parametrize("triplet, expected", [(True, {"triplet": 5 + 2 - 3}), (False, {})])
def test_loss_terms_apply_the_triplet_loss_to_distances(triplet, expected, monkeypatch):
    monkeypatch.setattr(ipn, "sample_triplets", lambda *_: tensor([[1], [1], [0]]))
    distances, config = tensor([[0.0, 3], [4, 2]]), ipn.Config(margin=5, triplet=triplet)
    cross_entropy = -(math.log(sigmoid(3)) + math.log(sigmoid(2))) / 2
    terms = ipn.loss_terms(-distances, TWO_QUERY_EPISODE, 1, config)
    assert terms == approx({"ce": cross_entropy} | expected)


def test_gradients_of_both_phases_match_finite_differences(monkeypatch):
    monkeypatch.setattr(ipn, "sample_triplets", lambda *_: tensor([[1], [1], [0]]))
    torch.manual_seed(0)

    def compute_losses(f, g, base, novel):
        logits = ipn.classify(f, g, base[:1], novel, alignment=True)
        terms = ipn.loss_terms(logits, TWO_QUERY_EPISODE, 1, ipn.Config(margin=50, triplet=True))
        return ipn.deep_prototype_loss(f, base, tensor([1, 0])), terms["ce"], terms["triplet"]

    inputs = [x.requires_grad_() for x in torch.randn(4, 2, 3).double()]
    assert torch.autograd.gradcheck(compute_losses, inputs)


def test_cnn_on_selected_sentences_equals_one_sentence_at_a_time():
    cnn, lengths, indices = ipn.CNN(4), [1, 9, 3, 250], tensor([2, 3, 0, 2, 1])
    sentences = [torch.randn(length, 4) for length in lengths]
    expected = torch.stack([cnn.convolution(sentences[i].T).relu().amax(1) for i in indices])
    features = ipn.TokenFeatures(torch.cat(sentences), tensor(lengths))
    torch.testing.assert_close(cnn(features[indices]), expected)


# ---- Episodes ------------------------------------------------------------------------------------


def test_episodes_and_triplets_give_each_relation_and_example_one_role():
    torch.manual_seed(0)
    labels = "a" * 2 + "b" * 3 + "c" * 9 + "d" * 20 + "e" * 4
    groups = ipn.group_indices(common.Example("", label) for label in labels)
    for _ in range(30):
        episode = ipn.sample_episode(groups, groups, groups, 30, 2, 5)
        names = episode.base + [labels[indices[0]] for indices in episode.support]
        assert sorted(names) == list("abcde") and set(episode.targets.tolist()) == set(range(5))
        assert [names[t] for t in episode.targets] == [labels[i] for i in episode.queries]
        assert not torch.isin(episode.queries, torch.cat(episode.support)).any()
        relations, positives, negatives = ipn.sample_triplets(episode, 10)
        assert torch.equal(episode.targets[positives], relations) and len(relations) == 20
        assert (episode.targets[negatives] != relations).all()
        assert (episode.targets[negatives] < 3).sum() == 10


def test_episode_metrics_match_a_worked_case():
    episode = ipn.Episode(["base"], [], tensor([]), tensor([0, 0, 0, 0, 1, 2]))
    metrics = ipn.compute_episode_metrics([episode], [torch.eye(3)[[0, 0, 0, 1, 1, 0]]])
    assert metrics == approx({"base": 75, "novel": 50, "both": 400 / 6, "harmonic": 60})


# ---- The two phases ------------------------------------------------------------------------------


@pytest.mark.parametrize("method", ["increprotonet", "protonet"])
def test_model_retains_base_relations_and_adds_novel_ones_from_support(vectors_path, method):
    settings = dict(base_steps=100, meta_steps=20, lr=0.01, meta_lr=1e-3, method=method)
    config = make_test_config(ipn, "unused", vectors=vectors_path, **settings)
    mean = ipn.train(config)["mean"]
    assert mean["base"] > 60 and mean["novel"] > 50  # chance is 11

    Path(vectors_path).unlink()
    content, rows = Path("out/seed-0.pt").read_bytes(), list(generate_relation_rows("test", 2))
    predictions = ipn.predict(config, rows, generate_relation_rows("train", 2))
    labels = [row["label"] for row in rows], [prediction["label"] for prediction in predictions]
    assert common.compute_accuracy(*labels) > 50
    assert Path("out/seed-0.pt").read_bytes() == content
    with pytest.raises(common.UserError, match="'owns' is already a base relation"):
        ipn.predict(config, rows, generate_relation_rows("train", 0))


def test_base_reuses_phase_1_and_phase_2_changes_only_g(tiny_encoder_path, monkeypatch):
    ipn.train(config := make_test_config(ipn, tiny_encoder_path, 2))
    monkeypatch.delattr(ipn, "train_phase_1")
    ipn.train(replace(config, base="out", out="repeated", base_steps=None))
    assert read_run_metrics("repeated") == read_run_metrics("out")
    expected = read_checkpoint("out")["state"]["model"]
    for name in ("triplet", "alignment"):
        ipn.train(replace(config, base="out", out=name, **{name: False}))
        weights = read_checkpoint(name)["state"]["model"]
        changed = [key for key in weights if not torch.equal(weights[key], expected[key])]
        assert changed == ["g.convolution.weight", "g.convolution.bias"]


def test_base_rejects_another_phase_1(tiny_encoder_path, encoder_paths):
    ipn.train(config := make_test_config(ipn, tiny_encoder_path, 1))
    config = replace(config, base="out", out="second")
    for changes, message in [
        ({"lr": 1.0}, "has another --lr"),
        ({"method": "protonet"}, "phase 1 of its own"),
        ({"base": "missing"}, "missing has no checkpoint"),
        ({"encoder": encoder_paths["roberta"]}, "has other weights"),
    ]:
        with pytest.raises(common.UserError, match=message):
            ipn.train(replace(config, **changes))
    write_split("train", "other")
    with pytest.raises(common.UserError, match="not trained on this base data"):
        ipn.train(config)


def test_base_supplies_the_same_seed_or_else_the_first(vectors_path):
    ipn.train(config := make_test_config(ipn, "unused", 1, vectors=vectors_path, seeds=(0, 1)))
    Path(vectors_path).unlink()
    ipn.train(replace(config, base="out", out="second", seeds=(2, 1), vectors=None))

    def is_equal(cnn, base_seed, seed):
        checkpoints = read_checkpoint("out", base_seed), read_checkpoint("second", seed)
        return torch.equal(*(x["state"]["model"][f"{cnn}.convolution.weight"] for x in checkpoints))

    assert is_equal("f", 1, 1) and not is_equal("f", 0, 1)
    assert is_equal("f", 0, 2) and not is_equal("g", 0, 2)


@pytest.mark.parametrize("method", ["protonet", "deepprotonet"])
def test_baseline_uses_f_in_place_of_g(tiny_encoder_path, method):
    ipn.train(config := make_test_config(ipn, tiny_encoder_path, 1, method=method))
    model = ipn.load(config)
    assert torch.equal(*model.embed(model.encoder.tokenizer(common.load_tasks(config)[0].test)))
    assert model.centres.any() == (method == "deepprotonet") and model.prototypes.any()
    assert "phase 2" not in Path("out/losses-0.csv").read_text()


def test_weights_depend_on_no_test_or_novel_example(tiny_encoder_path):
    ipn.train(config := make_test_config(ipn, tiny_encoder_path, 2))
    write_split("test", "other", "other")
    write_split("train", "train", "other")
    ipn.train(replace(config, out="other"))
    assert are_models_equal("out", "other")


def test_support_replaces_the_novel_relations_of_later_tasks(tiny_encoder_path):
    ipn.train(config := make_test_config(ipn, tiny_encoder_path, 2, scores=True))
    text = "<e1>ada</e1> owns <e2>bo</e2>"
    [prediction] = ipn.predict(config, [text])
    assert list(prediction["scores"]) == RELATION_KEYWORDS[:8]
    [prediction] = ipn.predict(config, [text], generate_relation_rows("train", 2))
    assert list(prediction["scores"]) == RELATION_KEYWORDS[:4] + RELATION_KEYWORDS[8:]


def test_predict_rejects_a_run_interrupted_before_phase_2(tiny_encoder_path, monkeypatch):
    config = make_test_config(ipn, tiny_encoder_path, 1)
    monkeypatch.delattr(ipn, "train_phase_2")
    with pytest.raises(NameError):
        ipn.train(config)
    with pytest.raises(common.UserError, match="stopped before phase 2"):
        ipn.predict(config, "data/test.csv")


@pytest.mark.parametrize("row_count, message", [(24, "4 relations"), (26, "3 examples.*'sold'")])
def test_train_rejects_too_little_base_data(row_count, message):
    Path("data").mkdir()
    for split in ("train", "test"):
        write_csv(f"data/{split}.csv", list(generate_relation_rows("train", 0))[:row_count])
    with pytest.raises(common.UserError, match=message):
        ipn.train(ipn.Config(data="data", encoder="never loaded"))


# ---- Word vectors --------------------------------------------------------------------------------


def test_glove_concatenates_word_vectors_and_entity_offsets():
    Path("vectors.txt").write_text("3 2\nAda 1 2\n. . . 3 4\r\n\nbo 5 6\n")
    words, table = ipn.read_vectors("vectors.txt")
    assert (words, table.tolist()) == (["ada", ". . .", "bo"], [[1, 2], [3, 4], [5, 6]])
    glove = ipn.GloVe(words, table)
    batch = glove.tokenizer(common.read_examples(["<e2>Bo</e2>, <e1>ada bo</e1>"], labelled=False))
    head, tail = glove.head.weight[38:42], glove.tail.weight[40:44]
    expected = torch.cat([tensor([[5.0, 6], [0, 0], [1, 2], [5, 6]]), head, tail], 1)
    assert torch.equal(glove.encode_tokens(batch)[0], expected)


@pytest.mark.parametrize(
    "word", ["\xa0", "\x85", ".\xa0.", "at name@example.com", "\u2028", "\x1c"]
)
@pytest.mark.parametrize("newline", ["\n", " \r\n"])
def test_read_vectors_accepts_white_space_in_words(word, newline):
    content = newline.join(["\ufeffada 1 2", f"{word} 3 4", "bo 5 6", ""])
    Path("vectors.txt").write_bytes(content.encode())
    words, table = ipn.read_vectors("vectors.txt")
    assert (words, table.tolist()) == (["ada", word, "bo"], [[1, 2], [3, 4], [5, 6]])


@pytest.mark.parametrize("row", [b"bo 3", b"bo 3 x", b"bo 3 nan", b"bo 3,5 4", b"\xe9 3 4", b"3"])
def test_read_vectors_names_an_invalid_row(row):
    Path("vectors.txt").write_bytes(b"ada 1 2\n" + row)
    with pytest.raises(common.UserError, match="vectors.txt, row 2: "):
        ipn.read_vectors("vectors.txt")


def test_vectors_reject_examples_without_entities(vectors_path):
    data = write_dataset("plain", generate_plain_rows, 2)
    with pytest.raises(common.UserError, match="train.csv, row .*expected <e1>"):
        ipn.train(make_test_config(ipn, "unused", data=data, vectors=vectors_path))

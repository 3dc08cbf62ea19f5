import math
from dataclasses import replace

import class_means
import class_means_episodes
import numpy as np
import pytest
import torch
from class_means import Classifier, Config, accumulate_statistics
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from support import (
    are_models_equal,
    are_weights_equal,
    generate_aspect_rows,
    generate_plain_rows,
    generate_relation_rows,
    make_test_config,
    read_checkpoint,
    read_run_metrics,
    write_dataset,
)
from torch import tensor

import common
import increprotonet
from common import Example


def make_config(encoder, **changes):
    return make_test_config(class_means, encoder, **{"skip_layers": 0} | changes)


def build_model(encoder, kind, **changes):
    config = class_means.resolve_config(make_config(encoder, **changes))
    return class_means.Model(config, common.Encoder(config, kind))


class FeatureBatch(list):
    """Examples whose features are given."""

    def __init__(self, x, targets):
        super().__init__(Example("", str(int(target))) for target in targets)
        self.x, self.targets = x, targets


class IdentityEncoder(torch.nn.Module):
    tokenizer = type("PlainTokenizer", (), {"kind": "plain"})

    def extract_features(self, batch):
        return batch.x


def fit_features(tasks, **flags):
    config = class_means.resolve_config(Config(epochs=0, **flags))
    model = class_means.Model(config, IdentityEncoder())
    for task in tasks:
        class_means.learn_task(model, task, config, common.LossLogger())
    return model


def sample_gaussians(means, labels, count, std=1.0):
    targets = tensor(list(labels)).repeat_interleave(count)
    return FeatureBatch(means[targets] + std * torch.randn(len(targets), means.shape[1]), targets)


def predict_targets(model, batch):
    return tensor([int(model.labels[i]) for i in model.predict_logits(batch).argmax(1)])


def compute_accuracy(model, batch):
    return 100 * (predict_targets(model, batch) == batch.targets).double().mean().item()


# ---- The formulas --------------------------------------------------------------------------------


@given(st.lists(st.integers(2, 9), min_size=2, max_size=6), st.randoms(use_true_random=False))
def test_classifier_from_sums_in_any_order_equals_batch_fit(sizes, generator):
    torch.manual_seed(0)
    groups = [torch.randn(size, 5).double() + label for label, size in enumerate(sizes)]
    sums = {}
    for label in generator.sample(range(len(sizes)), len(sizes)):
        targets = torch.full([sizes[label]], label)
        sums = accumulate_statistics(sums, groups[label], targets, len(sizes))

    covariance = np.mean([np.cov(group.T.numpy(), bias=True) for group in groups], 0)
    precision = np.linalg.inv(covariance + 2 * np.trace(covariance) / 5 * np.eye(5))
    x, expected = torch.randn(3, 5).double(), []
    for group in groups:
        offsets = (x - group.mean(0)).numpy()
        distances = np.einsum("ni,ij,nj->n", offsets, precision, offsets)
        expected.append(-0.5 * (distances - 1.5 * np.trace(precision @ covariance) / len(group)))
    logits = Classifier(sums, Config(shrinkage=2, noise=1.5))(x)
    torch.testing.assert_close(logits, tensor(np.array(expected).T))


def test_classifier_without_shrinkage_matches_scikit_learn():
    y = torch.arange(60) % 3
    x = torch.randn(60, 4, generator=torch.manual_seed(0)).double() + y[:, None]
    logits = Classifier(accumulate_statistics({}, x, y, 3), Config(shrinkage=1e-3))(x)
    reference = LinearDiscriminantAnalysis(solver="lsqr").fit(x.numpy(), y.numpy())
    assert logits.softmax(1).numpy() == approx(reference.predict_proba(x.numpy()), abs=2e-3)


def test_recurring_class_weights_tasks_equally_and_gains_prior():
    sums = accumulate_statistics({}, tensor([[0.0], [2], [4]]), tensor([0, 0, 0]), 1)
    sums = accumulate_statistics(sums, tensor([[6.0], [4]]), tensor([0, 1]), 2)
    means_and_counts = torch.column_stack(class_means.compute_class_means(sums))
    assert means_and_counts.tolist() == [approx([4, 3]), [4, 1]]
    [logits] = Classifier(sums, Config(noise=0, prior=3))(tensor([[1.0]]).double())
    assert logits[0] - logits[1] == approx(3 * math.log(2))


def test_calibration_losses_match_smoothed_cross_entropy():
    logits, targets = tensor([[0.1, 0.0], [0.3, 0.2]]).double(), tensor([0, 1])
    # Two examples give a smoothing of 1/4, so the targets' probabilities are 7/8 and 1/8.
    expected = (math.log(1 + math.exp(-1)) + math.log(1 + math.exp(1))) / 2
    assert class_means.compute_calibration_losses(logits, targets)[10] == approx(expected)
    expected = 7 / 8 * math.log(1 + math.exp(-1)) + 1 / 8 * math.log(1 + math.exp(1))
    assert class_means.compute_calibration_losses(logits, tensor([0, 0]))[10] == approx(expected)


@pytest.mark.parametrize("copy_count", [1, 2, 3])
def test_classifier_separates_classes_without_variance(copy_count):
    tasks = [sample_gaussians(torch.eye(6), range(i, i + 3), copy_count, std=0) for i in (0, 3)]
    model = fit_features(tasks)
    assert [compute_accuracy(model, task) for task in tasks] == [100, 100]


@pytest.mark.parametrize("size, gap", [(16, 0.4), (64, 0.3), (64, 0.45)])
def test_confidence_matches_accuracy_and_falls_far_from_means(size, gap):
    torch.manual_seed(0)
    means = gap * torch.randn(8, size)
    model = fit_features([sample_gaussians(means, range(i, i + 4), 30) for i in (0, 4)])
    test, outliers = sample_gaussians(means, range(8), 100), sample_gaussians(means, [0], 99, 10)
    confidence = model.predict_logits(test).softmax(1).amax(1)
    is_correct = predict_targets(model, test) == test.targets
    assert confidence.mean().item() == approx(is_correct.double().mean().item(), abs=0.1)
    assert confidence[~is_correct].mean() < confidence[is_correct].mean() - 0.1
    assert model.predict_logits(outliers).softmax(1).amax(1).mean() < confidence.mean() - 0.2


def test_fourier_features_approximate_gaussian_kernel_and_solve_xor():
    x = torch.randn(400, 2, generator=torch.manual_seed(0))
    train, test = (FeatureBatch(half, (half.prod(1) > 0).long()) for half in x.split(200))
    model = fit_features([train], fourier=200)
    assert compute_accuracy(fit_features([train]), test) < 65 < 90 < compute_accuracy(model, test)
    features, unit = model.extract_features(test), test.x / test.x.norm(dim=1, keepdim=True)
    kernel = torch.exp(-torch.cdist(unit, unit).square() / 2).double()
    torch.testing.assert_close(features @ features.T / 200, kernel, atol=0.12, rtol=0)


# ---- Selecting λ, κ and π ------------------------------------------------------------------------


@pytest.mark.parametrize(
    "count, std, poor_shrinkage",
    [(60, torch.logspace(-1.5, 1, 48), 3), (5, torch.ones(48), 0.01)],
    ids=["many anisotropic examples", "few isotropic examples"],
)
def test_selected_shrinkage_is_near_best(count, std, poor_shrinkage):
    torch.manual_seed(0)
    means = 0.5 * std * torch.randn(16, 48)
    tasks = [sample_gaussians(means, range(i, i + 4), count, std) for i in range(0, 16, 4)]
    test = sample_gaussians(means, range(16), 100, std)
    accuracies = {
        shrinkage: compute_accuracy(fit_features(tasks, shrinkage=shrinkage), test)
        for shrinkage in (None, 0.001, 0.01, 0.1, 3, 10)
    }
    assert accuracies[None] > max(accuracies.values()) - 1
    assert accuracies[None] > accuracies[poor_shrinkage] + 10


@pytest.mark.parametrize("shots", [2, 5])
def test_selected_noise_balances_few_shot_and_base_classes(shots):
    torch.manual_seed(0)
    means = 0.35 * torch.randn(20, 96)
    tasks = [sample_gaussians(means, range(5), 60)]
    tasks += [sample_gaussians(means, range(i, i + 5), shots) for i in (5, 10, 15)]
    test = sample_gaussians(means, range(20), 100)
    accuracies = [compute_accuracy(fit_features(tasks, noise=x), test) for x in (None, 0, 1, 3)]
    assert accuracies[0] > max(accuracies) - 2
    assert accuracies[0] > max(accuracies[1], accuracies[3]) + 5


def test_selected_prior_maximizes_macro_f1_when_most_tasks_lack_a_class():
    torch.manual_seed(0)
    means = tensor([[-2.0, 0], [2, 0], [0, 1.5]])
    label_sets = [[0, 1], [0, 1, 2], *[[0, 1]] * 6]
    tasks = [sample_gaussians(means, labels, 60) for labels in label_sets]
    tests = [sample_gaussians(means, labels, 60) for labels in label_sets]
    scores = {}
    for prior in (None, 0, 1, 3, 10):
        model = fit_features(tasks, shrinkage=0.1, prior=prior)
        pairs = [(test.targets.tolist(), predict_targets(model, test).tolist()) for test in tests]
        scores[prior] = np.mean([common.compute_macro_f1(*pair) for pair in pairs])
    assert scores[None] > max(scores.values()) - 1
    assert scores[None] > scores[1] + 10


def test_given_flags_override_selection_even_when_zero():
    torch.manual_seed(0)
    tasks = [sample_gaussians(torch.eye(3), labels, 9) for labels in ([0, 1, 2], [0, 1])]
    for flags in ({"shrinkage": 0.5}, {"noise": 0}, {"prior": 0}):
        model = fit_features(tasks, **flags)
        assert flags.items() <= vars(Classifier(model.sums, model.config).settings).items()


def test_selection_ignores_base_task_when_most_classes_are_one_shot():
    torch.manual_seed(0)
    means, std = torch.randn(9, 8), torch.logspace(-2, 1, 8)
    tasks = [sample_gaussians(means, [0, 1], 60, std), sample_gaussians(means, range(2, 9), 1, std)]
    models = fit_features(tasks[:1]), fit_features(tasks)
    base, final = (Classifier(model.sums, model.config).settings for model in models)
    assert base.shrinkage < 1
    assert final.shrinkage == 3


def test_one_shot_noise_suits_new_classes_that_vary_more_than_the_base():
    torch.manual_seed(0)
    means, std = 0.8 * torch.randn(25, 96), torch.ones(96)
    tasks = [sample_gaussians(means, range(5), 60, std / 2)]
    tasks += [sample_gaussians(means, range(5, 25), 1, 1.5 * std)]
    test = sample_gaussians(means, range(5, 25), 50, 1.5 * std)
    accuracies = [compute_accuracy(fit_features(tasks, noise=x), test) for x in (None, 2, 8, 16)]
    assert accuracies[0] > max(max(accuracies) - 2, accuracies[1] + 10)


def test_migrated_sums_keep_their_calibration():
    x, targets = tensor([[0.0], [2], [4], [6]]).double(), tensor([0, 0, 1, 1])
    sums = accumulate_statistics({}, x, targets, 2)
    sums["surprise"] = (class_means.LOGIT_SCALES - 10).abs()
    [logits] = Classifier(sums, Config(shrinkage=3, noise=2, prior=1))(x[:1])
    # P = 1/4, so the distances are 1/4 and 25/4, and tr(PS) = 1/4.
    assert logits[0] - logits[1] == approx(10 * 3 / (1 / 4 + 1 / 4))


# ---- The prompt, and runs ------------------------------------------------------------------------


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_prompt_tokenizer_pools_markers_and_its_own_masks(encoder_paths, family):
    long = "a " * 50
    texts = ["<e2>bo</e2> [MASK] <mask> <e1>ada</e1>", f"<e1>{long}</e1><e2>{long}</e2>{long * 9}"]
    rows = [{"text": text} for text in texts] + [{"text": "[MASK] good", "aspect": "[MASK]"}]
    for example in common.read_examples(rows, labelled=False):
        encoder = build_model(encoder_paths[family], example.kind, aspect_window=0).encoder
        batch, (head, _, tail, _) = encoder.tokenizer([example]), encoder.tokenizer.marker_ids
        mask = encoder.tokenizer.pretrained.mask_token_id
        expected = [mask] if example.aspect else [head, tail, mask, mask]
        assert batch.input_ids[0, batch.pooling_weights[0].argmax(1)].tolist() == expected
        assert (batch.input_ids == mask).sum() == expected.count(mask)
        assert encoder.extract_features(batch).shape == (1, 32 * len(expected))


def test_train_resumes_exactly_and_adapts_only_in_first_task(tiny_encoder_path):
    config = make_config(tiny_encoder_path, task_count=1, epochs=None, lr=1e-3)
    class_means.train(config)
    adapted = read_checkpoint("out")["state"]["model"]
    write_dataset("data", generate_relation_rows)
    [run] = class_means.train(replace(config, resume=True))["runs"]
    assert are_weights_equal(adapted, read_checkpoint("out")["state"]["model"])
    assert run["accuracy"] > 90 and run["forgetting"] < 5  # chance is 8

    class_means.train(replace(config, out="uninterrupted"))
    assert read_run_metrics("out") == read_run_metrics("uninterrupted")
    sums = (read_checkpoint(out)["state"]["sums"] for out in ("out", "uninterrupted"))
    assert are_weights_equal(*sums)
    class_means.train(replace(config, out="frozen", epochs=0))
    assert not are_models_equal("out", "frozen")

    rows = [row for task in range(3) for row in generate_relation_rows("test", task)]
    predictions = [p["label"] for p in class_means.predict(Config(out="out"), rows)]
    targets = [row["label"] for row in rows]
    assert common.compute_accuracy(targets, predictions) == approx(run["accuracy"], abs=2)


def test_train_encodes_each_split_once(tiny_encoder_path, monkeypatch):
    sizes, extract_features = [], common.Encoder.extract_features

    def record_size(encoder, batch):
        sizes.append(len(batch))
        return extract_features(encoder, batch)

    monkeypatch.setattr(common.Encoder, "extract_features", record_size)
    data = write_dataset("plain", generate_plain_rows)
    results = class_means.train(make_config(tiny_encoder_path, data=data, epochs=0))
    assert results["mean"]["accuracy"] > 50  # chance is 8
    assert sizes == [32, 20] * 3


def test_after_accepts_a_flag_that_was_selected_before(tiny_encoder_path, capsys):
    data = write_dataset("aspects", generate_aspect_rows, 2)
    class_means.train(make_config(tiny_encoder_path, data=data, epochs=0))
    write_dataset(data, generate_aspect_rows, 3)
    results = class_means.train(Config(after="out", out="next", shrinkage=0.002))
    assert results["mean"]["macro_f1"] > 50
    assert "--shrinkage 0.002 " in capsys.readouterr().err


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
def test_lora_adapts_and_stores_only_its_updates(encoder_paths, family):
    pytest.importorskip("peft")
    config = make_config(encoder_paths[family], task_count=1, lora_rank=2, skip_layers=1)
    class_means.train(config)
    weights = read_checkpoint("out")["state"]["model"]
    assert all("lora" in name or "offsets" in name for name in weights)
    updates = [weight for name, weight in weights.items() if "lora_B" in name]
    assert updates[0].any()  # it starts at 0
    assert are_weights_equal(weights, class_means.load(config).get_state()["model"])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_causal_features_depend_on_text_after_entities(encoder_paths, family):
    model = build_model(encoder_paths[family], "relation", skip_layers=1)
    rows = [{"text": f"<e1>ada</e1> <e2>bo</e2> {word}"} for word in ("owns", "sees")]
    x = model.extract_features(model.encoder.tokenizer(common.read_examples(rows, labelled=False)))
    assert (x[0] - x[1]).abs().max() > 1e-3


def test_episodes_add_novel_relations_to_phase_1(tiny_encoder_path, monkeypatch):
    monkeypatch.setattr(increprotonet, "VALIDATION_EPISODES", 2)
    base = make_test_config(increprotonet, tiny_encoder_path, out="base", dev=True)
    increprotonet.train(replace(base, base_steps=60, lr=2e-3))
    settings = {"phase_1": "base", "data": "data", "test_episodes": 20, "precision": "fp32"}
    config = class_means_episodes.Config(**settings, shrinkage=0.1, noise=1, out="episodes")
    mean = class_means_episodes.train(config)["mean"]
    assert mean["base"] > 60 and mean["novel"] > 25  # chance is 11
    with pytest.raises(common.UserError, match="no novel relation"):
        class_means_episodes.train(replace(config, dev=True, out="dev"))
    with pytest.raises(common.UserError, match="no such run"):
        class_means_episodes.train(replace(config, seeds=(3,)))
    increprotonet.train(replace(base, overwrite=True))
    with pytest.raises(common.UserError, match="other data"):
        class_means_episodes.train(replace(config, resume=True))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_cuda_run_resumes_and_predicts(tiny_encoder_path):
    for task_count in (2, 3):
        changes = {"device": "cuda", "precision": "auto", "epochs": None, "lr": 1e-3}
        config = make_config(tiny_encoder_path, task_count=task_count, resume=True, **changes)
        accuracy = class_means.train(config)["mean"]["accuracy"]
    assert accuracy > 50 and len(list(class_means.predict(config, "data/test.csv"))) == 60

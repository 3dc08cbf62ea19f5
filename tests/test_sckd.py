import copy
import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from pytest import approx
from support import are_weights_equal, make_test_config, read_losses
from torch import tensor

import common
import sckd

LN3 = math.log(3)  # softmax([ln 3, 0]) = [¾, ¼]


def create_config(encoder_path, **changes):
    return sckd.resolve_config(make_test_config(sckd, encoder_path, **changes))


def create_model(config):
    return sckd.Model(config, common.Encoder(config, "relation"))


def load_training_batches(model, config):
    return [model.encoder.tokenizer(task.train) for task in common.load_tasks(config)]


def parse_examples(*texts):
    return list(common.read_examples(texts, labelled=False))


def create_examples(label_to_count):
    rows = [
        {"label": label, "text": f"<e1>{label}</e1> <e2>{number}</e2>"}
        for label, count in label_to_count.items()
        for number in range(count)
    ]
    return list(common.read_examples(rows))


# ---- The equations -------------------------------------------------------------------------------


def test_classification_loss_is_the_mean_over_examples_and_passes():
    logits, targets = tensor([[[LN3, 0], [0, 0]], [[0, LN3], [0, LN3]]]), tensor([0, 1])
    first_pass, second_pass = -math.log(3 / 4 * 1 / 2) / 2, -math.log(1 / 4 * 3 / 4) / 2
    assert sckd.classification_loss(logits[0], targets) == approx(first_pass)  # [B, R]
    assert sckd.classification_loss(logits, targets) == approx((first_pass + second_pass) / 2)


def test_pseudo_samples_surround_the_prototype_with_one_scalar_each():
    mean = sckd.prototype(tensor([[0.0, 2], [2, 4]]))
    assert mean.tolist() == [1, 3]
    torch.manual_seed(0)
    offsets = sckd.pseudo_samples(mean, tensor([1.0, 2]), 5000) - mean
    assert offsets.mean(0).tolist() == approx([0, 0], abs=0.1)
    assert offsets.std(0).tolist() == approx([1, 2], abs=0.1)
    torch.testing.assert_close(offsets[:, 1], 2 * offsets[:, 0])


@pytest.mark.parametrize("loss", [sckd.feature_distillation, sckd.representation_distillation])
def test_distillation_is_one_minus_the_cosine(loss):
    assert loss(tensor([[3.0, 4], [0, 2]]), tensor([[5.0, 0], [0, 7]])) == approx((0.4 + 0) / 2)


def test_triplet_mining_uses_teacher_hidden_states():
    samples, same_label = tensor([[1.0], [4], [-2], [6]]), tensor([[True, True, False, False]])
    # From the teacher's 0: z⁺ = 4 and z⁻ = −2. From the student's 3 they would be 1 and 6.
    inputs = tensor([[3.0]]), tensor([[0.0]]), samples
    assert sckd.distillation_triplet(*inputs, same_label, margin=5) == 1 - 5 + 5
    assert sckd.distillation_triplet(*inputs, same_label, margin=1) == 0
    assert sckd.distillation_triplet(*inputs, same_label | True, margin=5) == 0


@pytest.mark.parametrize("shape", [(2, -1), (3, 2, -1)], ids=["B, R", "P, B, R"])
def test_prediction_distillation_ignores_new_relations(shape):
    logits = tensor([[0, 2 * LN3, 99], [0, 0, -99]]).expand(shape)
    old_logits = tensor([[2 * LN3, 0], [2 * LN3, 0]]).expand(shape)
    expected = (-(3 / 4 * math.log(1 / 4) + 1 / 4 * math.log(3 / 4)) + math.log(2)) / 2
    assert sckd.prediction_distillation(logits, old_logits, temperature=2) == approx(expected)


def test_consistency_loss_sums_over_the_batch_and_is_zero_for_one_pass():
    logits = tensor([[[LN3, 0]] * 3, [[0, LN3]] * 3])
    divergence = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert sckd.consistency_loss(logits) == approx(3 * divergence)
    assert sckd.consistency_loss(tensor([[LN3, 0], [0, LN3]])) == 0  # [B, R]


# ---- The loss ------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "flags, expected",
    [
        ({}, 111111),
        ({"alpha": 2, "beta": 3, "gamma": 4}, 433211),
        ({"distillation": False}, 11),
        ({"fd": False}, 111011),
        ({"rd": False}, 110111),
        ({"dtr": False}, 101111),
        ({"pd": False}, 11111),
        ({"method": "lwf"}, 100011),
    ],
)
def test_total_loss_weights_each_term_by_its_flag(flags, expected, tiny_encoder_path):
    config = create_config(tiny_encoder_path, **{"alpha": 1, "gamma": 1} | flags)
    model = create_model(config)
    model.add_labels(["a"])
    batch = model.encoder.tokenizer(create_examples({"a": 1}))
    samples = torch.ones(2, 32), torch.arange(2)
    terms = sckd.loss_terms(model, model, batch, torch.ones(1, 64), samples, config)
    digits = {name: 10**i for i, name in enumerate(["csf", "con", "fd", "rd", "dtr", "pd"])}
    assert sckd.total_loss(config, **{name: digits[name] for name in terms}) == expected


def test_loss_terms_feed_each_teacher_stage_from_the_student(tiny_encoder_path):
    config = create_config(tiny_encoder_path, dropout_passes=1)
    model, teacher = create_model(config).eval(), create_model(config).eval()
    for network in (model, teacher):
        network.add_labels("abcd")
    batch = model.encoder.tokenizer(create_examples(dict.fromkeys("abcd", 1)))
    old_features, samples = torch.randn(4, 64), (torch.randn(4, 32), torch.arange(4))
    terms = sckd.loss_terms(model, teacher, batch, old_features, samples, config)

    features = model.encoder(batch)
    hidden = model.projection(features)
    old_logits = teacher.classifier(hidden).detach()
    expected = {
        "fd": sckd.feature_distillation(features, old_features),
        "rd": sckd.representation_distillation(hidden, teacher.projection(features).detach()),
        "pd": sckd.prediction_distillation(model.classifier(hidden), old_logits, 2),
    }
    weight = model.encoder.model.encoder.layer[0].output.dense.weight
    for name, term in expected.items():
        gradients = [torch.autograd.grad(x, weight, retain_graph=True) for x in (terms[name], term)]
        torch.testing.assert_close((terms[name], gradients[0]), (term, gradients[1]))


def test_added_loss_term_is_trained_on_and_logged(tiny_encoder_path, monkeypatch):
    loss_terms = sckd.loss_terms

    def add_decay(model, *args):
        return loss_terms(model, *args) | {"decay": 100 * model.classifier.weight.square().sum()}

    config = make_test_config(sckd, tiny_encoder_path, 2, task_epochs=3, classifier_lr=1e-2)
    sckd.train(baseline := replace(config, out="baseline"))
    monkeypatch.setattr(sckd, "loss_terms", add_decay)
    sckd.train(config)
    norm, baseline_norm = (sckd.load(c).classifier.weight.norm() for c in (config, baseline))
    assert norm < baseline_norm / 1.5
    last = {term: values[-1] for term, values in read_losses("out").items()}
    unweighted = sum(last[term] for term in ("csf", "con", "rd", "dtr", "decay"))
    assert last["loss"] == approx(unweighted + 10 * (last["fd"] + last["pd"]), rel=1e-5)


# ---- Algorithm 1 ---------------------------------------------------------------------------------


def test_sckd_retains_what_fine_tuning_forgets(tiny_encoder_path):
    settings = dict(lr=3e-3, classifier_lr=1e-2, adapt_epochs=25, task_epochs=5, memory_epochs=30)
    config = make_test_config(sckd, tiny_encoder_path, 2, augmentation=False, **settings)
    accuracies = {}
    for method in ("sckd", "finetune", "joint"):
        [run] = sckd.train(replace(config, method=method, out=method))["runs"]
        accuracies[method] = run["accuracy_matrix"][-1]
    assert min(accuracies["sckd"]) >= 70 and min(accuracies["joint"]) >= 70
    assert accuracies["finetune"][0] <= 30 and accuracies["finetune"][1] >= 70


def test_learn_task_keeps_memory_and_deviations_of_old_relations(tiny_encoder_path):
    config = create_config(tiny_encoder_path, memory_size=2)
    model = create_model(config)
    first, *others = load_training_batches(model, config)
    sckd.learn_task(model, first, config)
    memory, deviations = list(model.memory), copy.deepcopy(model.deviations)
    for batch in others:
        sckd.learn_task(model, batch, config)
    assert model.memory[:8] == memory
    assert list(Counter(example.label for example in set(model.memory)).values()) == [2] * 12
    assert len(deviations) == 4
    assert are_weights_equal(deviations, {r: model.deviations[r] for r in deviations})


def test_learn_task_trains_with_no_memory(tiny_encoder_path):
    config = create_config(tiny_encoder_path, task_count=2, memory_size=0)
    model, logger = create_model(config), common.LossLogger()
    for batch in load_training_batches(model, config):
        sckd.learn_task(model, batch, config, logger)
    assert model.memory == [] and set(logger.step_counts) == {"adapt", "task"}


@pytest.mark.parametrize("keep_classifier", [True, False])
def test_learn_task_keeps_the_classifier_if_configured(keep_classifier, tiny_encoder_path):
    changes = {"task_count": 2, "classifier_lr": 0, "keep_classifier": keep_classifier}
    config = create_config(tiny_encoder_path, **changes)
    model, weights = create_model(config), []
    for batch in load_training_batches(model, config):
        sckd.learn_task(model, batch, config)
        weights.append(model.classifier.weight[:4].clone())
    assert torch.equal(*weights) == keep_classifier


@pytest.mark.parametrize("changes", [{}, {"augmentation": False}, {"similarity": 1.0}], ids=str)
def test_learn_task_distils_on_variants_from_a_frozen_teacher(
    changes, tiny_encoder_path, monkeypatch
):
    trained_examples, loss_terms = set(), sckd.loss_terms
    config = create_config(tiny_encoder_path, task_count=2, memory_epochs=5, **changes)
    model = create_model(config)
    first, second = load_training_batches(model, config)
    sckd.learn_task(model, first, config)
    previous_model = copy.deepcopy(model)

    def spy_loss_terms(model, teacher, batch, old_features, *args):
        trained_examples.update(batch)
        assert model.training and not teacher.training
        assert are_weights_equal(teacher.state_dict(), previous_model.state_dict())
        torch.testing.assert_close(old_features, previous_model.encoder.extract_features(batch))
        terms = loss_terms(model, teacher, batch, old_features, *args)
        assert len(terms) == 6 and all(term.requires_grad for term in terms.values())
        return terms

    monkeypatch.setattr(sckd, "loss_terms", spy_loss_terms)
    sckd.learn_task(model, second, config)
    variant_labels = {example.label for example in trained_examples - {*first, *second}}
    for batch in (first, second):
        assert bool(variant_labels & common.group_by_label(batch).keys()) == (not changes)


def test_select_exemplars_takes_the_example_nearest_the_mean(tiny_encoder_path):
    model = create_model(create_config(tiny_encoder_path))
    examples = create_examples({"other": 3, "a": 8})
    hidden = model.hidden(examples[3:])
    expected = 3 + int((hidden - hidden.mean(0)).norm(dim=1).argmin())
    assert sckd.select_exemplars(model, model.encoder.tokenizer(examples), ["a"], 1) == [expected]


def test_swap_entity_shifts_the_other_entity():
    example, expected, nested = parse_examples(
        "<e2>bo</e2><e1>ada</e1> wins",
        "<e2>gus hal</e2><e1>ada</e1> wins",
        "<e1>ada <e2>bo</e2></e1> wins",
    )
    assert sckd.swap_entity(example, 1, "gus hal") == expected
    assert sckd.swap_entity(nested, 1, "gus hal") == nested


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_augment_swaps_each_entity_for_its_most_similar(family, encoder_paths):
    config = create_config(encoder_paths[family], similarity=0.0)
    model, examples = create_model(config), create_examples({"a": 3, "b": 3})
    source = parse_examples("<e1>cy</e1> <e2>cy</e2>")
    pool = model.encoder.tokenizer(examples + source + examples)
    data_indices = torch.arange(6)
    augmented, _ = sckd.augment(model, pool, data_indices, 7 + data_indices, config)
    assert len(augmented) == len(pool)  # each entity's most similar is its own copy
    augmented, variants = sckd.augment(model, pool, data_indices, tensor([6]), config)
    texts = [augmented.examples[index].text for index in variants[5]]
    assert texts == ["b 2", "cy 2", "b cy"]


@pytest.mark.parametrize("batch_count", [4, 5])
def test_train_stage_accumulation_equals_larger_batches(batch_count, tiny_encoder_path):
    config = create_config(tiny_encoder_path)
    initial_model = create_model(config)
    initial_model.add_labels(["a", "b"])
    inputs = torch.randn(batch_count, 3, 32, generator=torch.manual_seed(0))

    def train_classifier(batches, accumulation):
        model = copy.deepcopy(initial_model)

        def compute_terms(x):
            return {"csf": model.classifier(x).square().sum() * accumulation}

        changed = replace(config, accumulation=accumulation)
        sckd.train_stage(model, "test", batches, compute_terms, changed, common.LossLogger())
        return model.classifier.weight

    accumulated = train_classifier(inputs, 2)
    torch.testing.assert_close(accumulated, train_classifier(inputs.split(2), 1))
    assert not torch.allclose(accumulated, train_classifier(inputs, 1))


@pytest.mark.parametrize("is_training", [True, False])
def test_hidden_has_no_dropout_and_restores_the_mode(is_training, tiny_encoder_path):
    model = create_model(create_config(tiny_encoder_path)).train(is_training)
    examples = create_examples({"a": 3})
    hidden = model.hidden(examples)
    assert torch.equal(hidden, model.hidden(model.encoder.tokenizer(examples)))
    assert not hidden.requires_grad
    assert {module.training for module in model.modules()} == {is_training}


# ---- The joint baseline and the settings ---------------------------------------------------------


def test_learn_jointly_resamples_the_median_class_size_each_epoch(tiny_encoder_path, monkeypatch):
    trained_examples = []
    monkeypatch.setattr(sckd, "adapt", lambda model, data, *_: trained_examples.extend(data))
    config = create_config(tiny_encoder_path, adapt_epochs=3)
    examples = create_examples({"large": 50, "median": 4, "small": 2})
    sckd.learn_jointly(create_model(config), examples, config, common.LossLogger())
    assert Counter(e.label for e in trained_examples) == {"large": 12, "median": 12, "small": 6}
    assert len({e for e in trained_examples if e.label == "large"}) > 4


def test_learn_jointly_classifies_by_cosine_to_prototypes(tiny_encoder_path):
    config, examples = create_config(tiny_encoder_path), create_examples({"a": 9, "b": 2, "c": 1})
    model = create_model(config)
    model.add_labels(["c"])  # so that the classifier's order is not the examples'
    sckd.learn_jointly(model, examples, config, common.LossLogger())
    hidden = model.hidden(examples)
    means = torch.stack([hidden[11], hidden[:9].mean(0), hidden[9:11].mean(0)])
    logits = model.predict_logits(model.encoder.tokenizer(examples))
    expected = torch.cosine_similarity(hidden[:, None], means, dim=-1)
    torch.testing.assert_close(logits / hidden.norm(dim=1, keepdim=True), expected)


@pytest.mark.parametrize("flags", [{}, {"alpha": 0, "accumulation": 1, "temperature": 2}])
def test_paper_recipe_has_the_papers_values_unless_overridden(flags):
    paper = dict(alpha=0.5, beta=1, gamma=0.5, temperature=0.08, margin=0, similarity=0.95)
    paper |= dict(batch_size=16, accumulation=4, lr=1e-5, classifier_lr=1e-3, dropout_passes=1)
    paper |= dict(memory_size=1, pseudo_samples=10, min_steps=0)
    config = sckd.resolve_config(sckd.Config(data="directory", recipe="paper", **flags))
    assert {name: getattr(config, name) for name in paper} == paper | flags


def test_min_steps_applies_to_a_directory_unless_epochs_are_given(tiny_encoder_path):
    assert sckd.resolve_config(sckd.Config(data="directory")).min_steps == 40
    assert sckd.resolve_config(sckd.Config(data="directory", memory_epochs=3)).min_steps == 0
    assert sckd.resolve_config(sckd.Config(data="fewrel")).min_steps == 0
    config = create_config(tiny_encoder_path, min_steps=6)
    model, logger = create_model(config), common.LossLogger()
    sckd.learn_task(model, load_training_batches(model, config)[0], config, logger)
    assert logger.step_counts == {"adapt": 6, "task": 2, "memory": 6}

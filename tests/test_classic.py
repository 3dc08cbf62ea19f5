import copy
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from support import (
    CAUSAL_FAMILIES,
    FAMILIES,
    are_weights_equal,
    build_encoder,
    generate_aspect_rows,
    generate_plain_rows,
    make_test_config,
    read_checkpoint,
    write_csv,
    write_dataset,
)
from torch import tensor

import classic
import common


def compute_equation_1(views, groups, temperature):
    """The reference implementation: loops over lists of floats."""

    def compute_score(i, k):
        return math.exp(sum(a * b for a, b in zip(views[i], views[k], strict=True)) / temperature)

    anchor_losses = []
    for i in range(len(views)):
        others = [k for k in range(len(views)) if k != i]
        total = sum(compute_score(i, k) for k in others)
        positives = [j for j in others if groups[j] == groups[i]]
        if losses := [-math.log(compute_score(i, j) / total) for j in positives]:
            anchor_losses.append(sum(losses) / len(losses))
    return sum(anchor_losses) / max(len(anchor_losses), 1)


def train_initial_tasks(encoder_path, task_count, **changes):
    """Return the config, a model trained on `task_count` tasks, and the remaining tasks."""
    config = classic.resolve_config(make_test_config(classic, encoder_path, **changes))
    torch.manual_seed(0)
    model, tasks = classic.Model(config, common.Encoder(config, "aspect")), []
    for task in common.load_tasks(config):
        tasks.append(common.Task(task.name, *map(model.encoder.tokenizer, (task.train, task.dev))))
    for task in tasks[:task_count]:
        classic.learn_task(model, task, config)
    return config, model, tasks[task_count:]


def extract_masked_features(model, batch, embedding):
    model = copy.deepcopy(model)
    model.embedding.data.copy_(embedding)
    return model.encoder.extract_features(batch)


# ---- The formulas --------------------------------------------------------------------------------


@given(st.lists(st.integers(0, 2), min_size=1, max_size=7), st.integers(0, 99))
def test_contrastive_loss_matches_equation_1_for_any_groups(groups, seed):
    views = torch.randn(len(groups), 3, generator=torch.manual_seed(seed), requires_grad=True)
    loss = classic.contrastive_loss(views, tensor(groups), 0.5)
    assert loss.item() == approx(compute_equation_1(views.tolist(), groups, 0.5), abs=1e-4)
    assert torch.autograd.grad(loss, views)[0].isfinite().all()


def test_contrastive_gradients_match_finite_differences():
    torch.manual_seed(0)
    current = [torch.randn(3, size).double().requires_grad_() for size in (4, 2)]
    old_hidden, old_logits = (torch.randn(2, 3, size).double() for size in (4, 2))
    targets, attention = tensor([0, 1, 0]), classic.TaskAttention(4).double()

    def compute_terms(hidden, logits):
        shared = attention(torch.cat([old_hidden, hidden[None]]).transpose(0, 1))
        return (
            classic.supervised_contrast(hidden, targets, 1),
            classic.ensemble_distillation(logits, old_logits, 1),
            classic.knowledge_sharing(shared, hidden, targets, 1),
        )

    assert all(term.requires_grad for term in compute_terms(*current))
    assert torch.autograd.gradcheck(compute_terms, current)


@torch.no_grad()
def test_task_attention_matches_loops():
    attention, views = classic.TaskAttention(4), torch.randn(3, 4)
    attention.gamma.fill_(0.5)
    expected = views.sum(0)
    for j in views:
        alpha = tensor([attention.f(i) @ attention.g(j) for i in views]).softmax(0)
        attended = sum(a * attention.q(i) for a, i in zip(alpha, views, strict=True))
        expected += 0.5 * attention.v(attended)
    torch.testing.assert_close(attention(views[None])[0], expected)


def test_mask_formulas_match_worked_cases():
    assert classic.task_mask(tensor(math.log(3) / 2), 2) == approx(0.75)
    assert [classic.anneal_sharpness(b, 3) for b in (1, 2, 3)] == approx([1 / 400, 200.00125, 400])
    assert classic.anneal_sharpness(1, 1) == 400
    claimed = classic.compute_accumulated_mask(tensor([[[0.9, 0.2, 0.4]], [[0.1, 0.3, 0.4]]]))
    assert claimed.tolist() == [[1, 0, 0]]
    assert classic.sparsity_loss(tensor([[1, 0.5, 0.1]]), claimed) == approx(0.3)
    assert classic.sparsity_loss(torch.ones(1, 3), torch.ones(1, 3)) == 0
    scale = classic.compute_gradient_scale(tensor(math.log(2)), 2)
    assert scale == approx(200 * (17 / 8 + 1) / (5 / 4 + 1))


def test_gradient_masks_leave_weights_between_claimed_and_free_units_trainable():
    w1, b1, w2, b2 = classic.compute_gradient_masks(tensor([1.0, 0]), tensor([0.0, 1]))
    assert (w1.tolist(), b1.tolist()) == ([[0], [1]], [0, 1])
    assert (w2.tolist(), b2.tolist()) == ([[1, 1], [0, 1]], [1, 0])


@pytest.mark.parametrize("inherit, expected", [(True, [1, 0.05]), (False, [0.5, 0.5])])
def test_sample_embedding_opens_the_documented_fractions(inherit, expected):
    torch.manual_seed(0)
    is_open = classic.sample_embedding(tensor([[1.0], [0.0]]).expand(2, 20_000), inherit) > 0
    assert is_open.float().mean(1).tolist() == approx(expected, abs=0.01)


def test_loss_terms_match_loops_and_each_flag_removes_its_term(tiny_encoder_path):
    weights = dict(csc_weight=2, ced_weight=3, cks_weight=4, sparsity=5)
    config, model, [task] = train_initial_tasks(tiny_encoder_path, 2, **weights)
    model.eval().sharpness.fill_(2)
    batch, targets = task.train[tensor([0, 8, 1])], [0, 1, 0]
    old_hidden, old_logits = torch.randn(2, 3, 32), torch.randn(2, 3, 3)
    claimed = torch.randint_like(model.embedding, 2)
    inputs = model, classic.TaskAttention(32), batch, old_hidden, old_logits, claimed

    def normalize_rows(rows):
        return [(row / row.norm()).tolist() for row in rows]

    hidden = model.encoder.extract_features(batch)
    logits, shared = model.head(hidden), hidden + sum(old_hidden)  # γ starts at 0
    teacher_views = [view.tolist() + logits.tolist() for view in old_logits]
    expected = {
        "ce": -logits.log_softmax(1)[range(3), targets].mean().item(),
        "csc": 2 * compute_equation_1(normalize_rows(hidden), targets, 1),
        "ced": 3 * sum(compute_equation_1(views, [0, 1, 2] * 2, 1) for views in teacher_views),
        "cks": 4 * compute_equation_1(normalize_rows([*shared, *hidden]), targets * 2, 1),
        "sparsity": 5 * (2 * model.embedding[claimed == 0]).sigmoid().mean().item(),
    }
    terms = classic.loss_terms(*inputs, config)
    assert {name: term.item() for name, term in terms.items()} == approx(expected, abs=1e-4)
    assert all(term.requires_grad for term in terms.values())
    for name in ("csc", "ced", "cks"):
        remaining_terms = classic.loss_terms(*inputs, replace(config, **{name: False}))
        assert remaining_terms.keys() == expected.keys() - {name}


# ---- The model -----------------------------------------------------------------------------------


@torch.no_grad()
def test_adapter_matches_a_worked_case(tiny_encoder_path):
    _, model, _ = train_initial_tasks(tiny_encoder_path, 0, adapter_size=2)
    adapter, x = model.adapters[1], torch.zeros(32)
    x[:2] = tensor([1.0, 2])
    adapter.input_projection.weight[:, :2] = tensor([[1.0, 1], [1, -1]])
    adapter.output_projection.weight[:2] = tensor([[2.0, 5], [-1, 0]])
    model.embedding[1, :4] = tensor([0.5, 0.9, 0.1, 0.9]).logit() / 400
    # ReLU([3, −1]) ⊙ [½, 0.9] = [1.5, 0];  ReLU([3, −1.5]) ⊙ [0.1, 0.9] = [0.3, 0]
    assert adapter(x)[:2].tolist() == approx([1.3, 2])


@pytest.mark.parametrize("family", FAMILIES + CAUSAL_FAMILIES)
def test_model_runs_two_adapters_in_each_layer_once(encoder_paths, family):
    config, model, [task, *_] = train_initial_tasks(encoder_paths[family], 0)
    expected = common.Encoder(config, "aspect").extract_features(task.train)
    torch.testing.assert_close(extract_masked_features(model, task.train, -1), expected)
    calls = []
    for adapter in model.adapters:
        adapter.register_forward_hook(lambda module, *_: calls.append(module.index))
    model.encoder(task.train)[:, 0].sum().backward()
    assert calls == [0, 1, 2, 3]
    assert all(adapter.input_projection.weight.grad.any() for adapter in model.adapters)


def test_model_rejects_xlm_with_the_cause():
    with pytest.raises(common.UserError, match="found 2 blocks to adapt, not two in each layer"):
        train_initial_tasks(build_encoder("xlm", "xlm"), 0)


# ---- Training ------------------------------------------------------------------------------------


@pytest.mark.parametrize("method", ["classic", "sequential"])
def test_masks_retain_a_task_that_the_baseline_overwrites(tiny_encoder_path, method):
    """The second task rotates the first one's labels. The head and the norms have no mask, so
    they are restored, and any remaining loss of accuracy is the adapters'."""
    changes = dict(method=method, adapter_size=256, epochs=20, batch_size=12)
    changes |= dict(inherit=False, sparsity=0.0)  # so that the two masks overlap
    config, model, [first, *_] = train_initial_tasks(tiny_encoder_path, 0, lr=1e-2, **changes)
    rotation = {"positive": "negative", "negative": "neutral", "neutral": "positive"}
    second = model.encoder.tokenizer(replace(e, label=rotation[e.label]) for e in first.train)

    def compute_accuracy():
        predictions = [model.labels[i] for i in model.predict_logits(first.train).argmax(1)]
        return common.compute_accuracy([example.label for example in first.train], predictions)

    classic.learn_task(model, common.Task("first", first.train), config)
    state, initial_accuracy = copy.deepcopy(model.state_dict()), compute_accuracy()
    classic.learn_task(model, common.Task("second", second), config)
    unprotected = {name: x for name, x in state.items() if "_projection" not in name}
    model.load_state_dict(unprotected, strict=False)  # this includes the first task's embedding
    assert initial_accuracy >= 75  # chance is 33
    forgetting = initial_accuracy - compute_accuracy()
    assert forgetting <= 5 if method == "classic" else forgetting >= 40


@pytest.mark.parametrize("method", ["classic", "sequential"])
def test_classic_preserves_claimed_weights_and_the_baseline_does_not(tiny_encoder_path, method):
    changes = {"adapter_size": 200, "method": method}
    config, model, tasks = train_initial_tasks(tiny_encoder_path, 1, **changes)
    old_model = copy.deepcopy(model)
    for task in tasks:
        classic.learn_task(model, task, config)

    comparisons = []
    for old, new, mask in zip(old_model.adapters, model.adapters, old_model.masks[0], strict=True):
        inner, outer = (mask > 0.5).split([200, 32])
        protected = [inner, inner, outer[:, None] & inner, outer]
        names = [name for name, _ in old.named_parameters() if name != "embedding"]
        for name, is_protected in zip(names, protected, strict=True):
            comparisons.append((old.get_parameter(name) == new.get_parameter(name))[is_protected])
        assert not torch.equal(old.input_projection.weight, new.input_projection.weight)
    is_unchanged = torch.cat([comparison.flatten() for comparison in comparisons])
    assert len(is_unchanged) > 1000 and is_unchanged.all() == (method == "classic")
    assert torch.equal(model.task_embeddings[0], old_model.task_embeddings[0])


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_only_norms_and_adapters_are_trained_and_stored(encoder_paths, family):
    config, model, tasks = train_initial_tasks(encoder_paths[family], 0, inherit=False)
    old_encoder = copy.deepcopy(model.encoder)
    classic.learn_task(model, tasks[0], config)
    for name, parameter in model.encoder.named_parameters():
        is_trainable = "norm" in name.lower() or name.endswith("embedding") or "projection" in name
        assert torch.equal(parameter, old_encoder.get_parameter(name)) != is_trainable, name
        assert (f"encoder.{name}" in model.get_state()["model"]) == is_trainable, name


def test_old_views_come_from_the_model_at_the_start_of_the_task(tiny_encoder_path, monkeypatch):
    config, model, [task] = train_initial_tasks(tiny_encoder_path, 2, lr=1e-2)
    initial_model, loss_terms, sharpnesses = copy.deepcopy(model), classic.loss_terms, []

    def spy_loss_terms(model, attention, batch, old_hidden, old_logits, *args):
        embeddings = initial_model.task_embeddings
        views = torch.stack([extract_masked_features(initial_model, batch, e) for e in embeddings])
        torch.testing.assert_close((old_hidden, old_logits), (views, initial_model.head(views)))
        assert model.training and not old_logits.requires_grad
        sharpnesses.append(model.sharpness.item())
        return loss_terms(model, attention, batch, old_hidden, old_logits, *args)

    monkeypatch.setattr(classic, "loss_terms", spy_loss_terms)
    classic.learn_task(model, task, config)
    assert sharpnesses == approx([1 / 400, 200.00125, 400] * 2)


def test_protected_step_scales_and_clamps_the_embedding(tiny_encoder_path):
    _, model, _ = train_initial_tasks(tiny_encoder_path, 0)
    model.embedding.grad = torch.zeros_like(model.embedding)
    model.embedding.grad[0, :3] = tensor([0.01, 1, -1])
    classic.take_protected_step(model, torch.optim.SGD([model.embedding], 1), {}, sharpness=4)
    assert model.embedding[0, :3].tolist() == approx([-1, -6, 6])  # at e = 0 the scale is s_max/s


def test_sparsity_loss_closes_units(tiny_encoder_path):
    settings = {"inherit": False, "lr": 0.02}
    _, dense_model, _ = train_initial_tasks(tiny_encoder_path, 1, sparsity=0.0, **settings)
    _, sparse_model, _ = train_initial_tasks(tiny_encoder_path, 1, sparsity=100.0, **settings)
    assert sparse_model.masks.mean() < 0.1 < 0.3 < dense_model.masks.mean()


def test_learn_task_keeps_the_epoch_with_the_lowest_dev_loss(tiny_encoder_path, monkeypatch):
    states = []

    def stub_dev_loss(model, dev):
        states.append(copy.deepcopy(model.state_dict()))
        return [2, 1, 3][len(states) - 1]

    monkeypatch.setattr(classic, "compute_dev_loss", stub_dev_loss)
    _, model, _ = train_initial_tasks(tiny_encoder_path, 1, epochs=3)
    assert [are_weights_equal(model.state_dict(), state) for state in states] == [
        False,
        True,
        False,
    ]
    assert torch.equal(model.task_embeddings[0], states[1]["embedding"])


ASPECT_ROWS = list(generate_aspect_rows("train", 0))


@pytest.mark.parametrize(
    "rows",
    [ASPECT_ROWS[:5], ASPECT_ROWS[::8], ASPECT_ROWS[:1], [ASPECT_ROWS[0] | {"aspect": "absent"}]],
    ids=["one class", "no positive pair", "one example", "aspect not in the text"],
)
def test_learn_task_stays_finite_on_degenerate_tasks(tiny_encoder_path, rows):
    config, model, _ = train_initial_tasks(tiny_encoder_path, 0)
    task = common.Task("degenerate", model.encoder.tokenizer(common.read_examples(rows)))
    for _ in range(2):
        classic.learn_task(model, task, config)
    assert model.predict_logits(task.train).isfinite().all()


# ---- A run ---------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({"recipe": "authors"}, (2000, 30, 10, 5e-5)),
        ({"recipe": "authors", "epochs": 3}, (2000, 3, 10, 5e-5)),
        ({"data": "reviews"}, (256, 30, 10, 1e-3)),
    ],
)
def test_resolve_config_applies_the_recipe(settings, expected):
    config = classic.resolve_config(classic.Config(**settings))
    assert (config.adapter_size, config.epochs, config.large_epochs, config.lr) == expected


def test_predict_ignores_the_task_column(tiny_encoder_path):
    classic.train(config := make_test_config(classic, tiny_encoder_path, 2, scores=True))
    row = {"aspect": "ada", "text": "ada is good"}
    first, *others = classic.predict(config, [row, row | {"task": "t0"}, row | {"task": "new"}])
    assert others == [first, first]


def test_macro_f1_counts_a_predicted_label_that_the_task_lacks(tiny_encoder_path, monkeypatch):
    def stub_logits(model, batch):  # neutral, positive, negative; or neutral
        return torch.eye(3)[[2, 0, 1][: len(batch)]]

    config = make_test_config(classic, tiny_encoder_path, 2)
    first, second = (list(generate_aspect_rows("test", task)) for task in range(2))
    write_csv("data/test.csv", first[3:6] + second[-1:])  # positive, positive, negative; neutral
    monkeypatch.setattr(classic.Model, "predict_logits", stub_logits)
    [run] = classic.train(config)["runs"]
    assert run["macro_f1_matrix"][-1] == approx([100 * (2 / 3 + 1 + 0) / 3, 100])
    assert run["pooled_accuracy"] == approx(75)


def test_add_labels_keeps_the_logits_of_old_labels(tiny_encoder_path):
    _, model, [task, _] = train_initial_tasks(tiny_encoder_path, 1)
    expected = model.predict_logits(task.train)
    model.add_labels(["neutral", "mixed"])
    assert model.labels == ["positive", "negative", "neutral", "mixed"]
    torch.testing.assert_close(model.predict_logits(task.train)[:, :3], expected)


def test_head_grows_with_new_labels_under_after(tiny_encoder_path):
    data = write_dataset("plain", generate_plain_rows, 1)
    classic.train(config := make_test_config(classic, tiny_encoder_path, data=data, out="first"))
    write_dataset("plain", generate_plain_rows, 2)
    classic.train(replace(config, out="uninterrupted"))
    classic.train(continued := classic.Config(after="first", out="second", device="cpu"))
    model = classic.load(continued)
    assert len(model.labels) == model.head.out_features == 8
    assert are_weights_equal(model.state_dict(), read_checkpoint("uninterrupted")["state"]["model"])

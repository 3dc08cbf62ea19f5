"""`Reservoir` and `replay_loss` in a user's own loop, pasted beside `import torch` alone."""

import inspect
import io
import math
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from support import NAMES, build_tokenizer
from torch import nn, tensor

import der

LN3 = math.log(3)  # softmax([ln 3, 0]) = [¾, ¼]
parametrize_methods = pytest.mark.parametrize("method", ["er", "der", "der++"])


def paste_definition(definition):
    namespace = {"torch": torch}
    exec(inspect.getsource(definition), namespace)
    return namespace[definition.__name__]


Reservoir, replay_loss = paste_definition(der.Reservoir), paste_definition(der.replay_loss)


def train_steps(network, buffer, x, y, step_count, method="der++"):
    optimizer = torch.optim.Adam(network.parameters(), 5e-3)
    for _ in range(step_count):
        loss, z = replay_loss(network, x, y, buffer, 8, method=method)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        buffer.add(x, y, z)


# ---- replay_loss ---------------------------------------------------------------------------------


def test_replay_loss_matches_equations_5_and_6_with_a_sample_for_each_term():
    class BufferStub(list):
        def sample(self, count):
            return self.pop(0)

    first = tensor([[1.0, 2], [0, 0]]), tensor([0, 0]), tensor([[0.0, 0], [3, 0]])
    second = tensor([[LN3, 0]]), tensor([1]), tensor([[9.0, 9]])
    stream = tensor([[LN3, 0]]), tensor([0])
    equation_5 = -math.log(3 / 4) + 0.5 * (1 + 4 + 9) / 4
    for method, expected in (("der", equation_5), ("der++", equation_5 + 2 * math.log(4))):
        buffer = BufferStub([first, second])
        assert replay_loss(nn.Identity(), *stream, buffer, 2, 0.5, 2, method)[0] == approx(expected)


def test_replay_loss_of_each_method_matches_a_worked_case():
    x, y, buffer = torch.zeros(3, 2), tensor([0, 0, 0]), Reservoir(4)
    new, old = math.log(2), math.log(4)
    assert replay_loss(nn.Identity(), x, y, buffer, 8)[0] == approx(new)
    buffer.add(tensor([[LN3, 0]]), tensor([1]), tensor([[LN3, 2]]))
    expected = {"er": (3 * new + old) / 4, "der": new + 0.1 * 2, "der++": new + 0.1 * 2 + 0.3 * old}
    for method, value in expected.items():
        loss, logits = replay_loss(nn.Identity(), x, y, buffer, 8, 0.1, 0.3, method)
        assert loss == approx(value) and torch.equal(logits, x)


@parametrize_methods
def test_replay_loss_gradient_matches_finite_differences(method):
    torch.manual_seed(0)
    x, y, buffer = torch.randn(2, 3).double(), tensor([0, 1]), Reservoir(2)
    buffer.add(-x, y, x)

    def compute_loss(weight):
        network = nn.Linear(3, 3, bias=False)
        del network.weight
        network.weight = weight
        return replay_loss(network, x, y, buffer, 2, method=method)[0]

    assert torch.autograd.gradcheck(compute_loss, torch.randn(3, 3).double().requires_grad_())


@pytest.mark.parametrize("method", ["DER", "derpp", "sgd", ""])
def test_replay_loss_rejects_an_unknown_method(method):
    with pytest.raises(ValueError, match=f"'der\\+\\+', not '{method}'"):
        replay_loss(nn.Identity(), torch.eye(2), tensor([0, 1]), Reservoir(2), 2, method=method)


def test_replay_loss_ignores_classes_added_after_logits_were_stored():
    network, buffer, terms = nn.Linear(1, 3), Reservoir(4), {}
    nn.init.zeros_(network.weight)
    network.bias.data = tensor([1.0, 2, 3])
    x, y = torch.zeros(1, 1), tensor([0])

    def compute_logit_term():
        replay_loss(network, x, y, buffer, 4, 1, method="der", log=terms.update)
        return terms["logits"].item(), torch.autograd.grad(terms["logits"], network.bias)[
            0
        ].tolist()

    buffer.add(x, y, tensor([[0.0, 0]]))
    assert compute_logit_term() == ((1 + 4) / 2, [1, 2, 0])
    buffer.add(x, y, tensor([[1.0, 2, 0]]))
    assert compute_logit_term() == (approx((1 + 4 + 9) / 5), approx([2 / 5, 4 / 5, 6 / 5]))


def test_replay_loss_keeps_replayed_examples_out_of_the_streams_batch_norm():
    network, buffer = nn.BatchNorm1d(2), Reservoir(2)
    x, y = torch.eye(2), tensor([0, 1])
    buffer.add(x + 100, y, x)
    torch.testing.assert_close(replay_loss(network, x, y, buffer, 2)[1], network(x))


@parametrize_methods
def test_replay_loss_retains_classes_of_a_hugging_face_classifier(method):
    torch.manual_seed(0)
    tokenizer, buffer = build_tokenizer("bert"), Reservoir(16)
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=16)
    config = transformers.BertConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes)
    network = transformers.BertForSequenceClassification(config).eval()
    texts = ["ada wins", "bo", "cy often sees the flo", "di is good today"]
    first, second, both = (
        tokenizer(batch, padding=True, return_tensors="pt")
        for batch in (texts[:2], texts[2:], texts)
    )
    train_steps(network, buffer, first, tensor([0, 1]), 20, method)
    head = nn.Linear(16, 4)
    head.weight.data[:2], head.bias.data[:2] = network.classifier.parameters()
    network.classifier = head
    train_steps(network, buffer, second, tensor([2, 3]), 25, method)
    logits = network(**both).logits
    assert logits[:2, :2].argmax(1).tolist() == [0, 1]
    assert logits[2:].argmax(1).tolist() == [2, 3]
    if method != "der":  # stored logits say nothing about newer classes, but stored labels do
        assert logits[:2].argmax(1).tolist() == [0, 1]


def test_replay_loss_accepts_strings():
    class NameClassifier(nn.Embedding):
        def forward(self, names):
            return SimpleNamespace(logits=super().forward(tensor([*map(NAMES.index, names)])))

    network, buffer = NameClassifier(8, 2, _weight=torch.zeros(8, 2)), Reservoir(4)
    buffer.add(["cy", "di"], tensor([1, 0]), torch.zeros(2, 2))
    train_steps(network, buffer, ["ada", "bo"], tensor([0, 1]), 1)
    assert network(["ada", "bo", "cy", "di"]).logits.argmax(1).tolist() == [0, 1, 1, 0]


# ---- Reservoir -----------------------------------------------------------------------------------


def test_reservoir_keeps_every_example_with_equal_probability():
    torch.manual_seed(0)
    counts = Counter()
    for _ in range(1500):
        buffer = Reservoir(3)
        for batch in torch.arange(12).split(5):
            buffer.add(batch, batch, batch)
        counts.update(buffer.sample(3)[0].tolist())
    assert [counts[item] / 1500 for item in range(12)] == approx([1 / 4] * 12, abs=0.035)


@given(st.integers(1, 30), st.integers(1, 40), st.integers(1, 40), st.integers(0, 999))
def test_reservoir_batched_add_equals_single_adds(size, count, batch_size, seed):
    samples = []
    for step in (batch_size, 1):
        torch.manual_seed(seed)
        buffer = Reservoir(size)
        for items in torch.arange(1, count + 1).split(step):
            buffer.add(items, -items, 2 * items)
        samples.append(buffer.sample(1000))
    torch.testing.assert_close(*samples)
    x, y, z = samples[0]
    assert len(set(x.tolist())) == len(x) == len(buffer) == min(size, count)
    assert torch.equal(y, -x) and torch.equal(z, 2 * x)


@pytest.mark.parametrize("texts", [["bo", "ada sees cy"], ["ada sees cy", "bo"]])
def test_reservoir_pads_token_ids_as_the_tokenizer_does(texts):
    tokenizer = build_tokenizer("roberta")
    buffer = Reservoir(2, tokenizer.pad_token_id)
    for index, text in enumerate(texts):
        buffer.add(tokenizer([text], return_tensors="pt"), tensor([index]), torch.zeros(1, 2))
    x, y, _ = buffer.sample(2)
    expected = tokenizer([texts[index] for index in y], padding=True, return_tensors="pt")
    torch.testing.assert_close(x, dict(expected))


@pytest.mark.parametrize("saved_step", [0, 1, 4], ids=["empty", "partly filled", "full"])
@pytest.mark.parametrize(
    "create_input",
    [
        lambda step: torch.full((2, 3), step),
        lambda step: {"input_ids": torch.full((2, step + 1), step)},
        lambda step: [f"first {step}", f"second {step}"],
    ],
    ids=["tensor", "dict", "strings"],
)
def test_reservoir_state_dict_continues_identically(create_input, saved_step):
    def add_batches(buffer, steps):
        torch.manual_seed(0)
        for step in steps:
            buffer.add(create_input(step), tensor([step, -step]), torch.randn(2, step + 2))

    original, restored = Reservoir(5), Reservoir(5)
    add_batches(original, range(saved_step))
    torch.save(original.state_dict(), file := io.BytesIO())
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    samples = []
    for buffer in (original, restored):
        add_batches(buffer, range(saved_step, 6))
        samples.append(repr(buffer.sample(5)))
    assert samples[0] == samples[1]


def test_reservoir_reports_a_size_that_exceeds_memory():
    with pytest.raises(MemoryError, match=f"buffer size of {10**15}"):
        Reservoir(10**15).add(torch.zeros(1, 784), tensor([0]), torch.zeros(1, 10))


def test_reservoir_rejects_the_state_of_another_size():
    buffer = Reservoir(4)
    buffer.add(torch.zeros(6, 3), torch.zeros(6), torch.zeros(6, 2))
    for size in (2, 8):
        with pytest.raises(ValueError, match="another size"):
            Reservoir(size).load_state_dict(buffer.state_dict())


def test_replay_loss_pads_with_the_token_that_a_causal_classifier_searches_for():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1, pad_token_id=8)
    network, buffer = transformers.GPT2ForSequenceClassification(config).eval(), Reservoir(4)
    for ids in ([1, 2], [3, 4, 5, 6], [7]):
        x = {"input_ids": tensor([ids]), "attention_mask": torch.ones(1, len(ids)).long()}
        terms = {}
        _, logits = replay_loss(network, x, tensor([0]), buffer, 4, log=terms.update)
        buffer.add(x, tensor([0]), logits)
    assert terms["logits"] < 1e-10  # the weights have not changed, so neither have the logits


def test_replay_loss_does_not_overflow_in_half_precision():
    buffer, x, y = Reservoir(4), torch.zeros(4, 2).half(), torch.zeros(4).long()
    buffer.add(x, y, x + 300)  # 300² exceeds the largest fp16 value
    loss, _ = replay_loss(nn.Identity(), x, y, buffer, 4, alpha=1, method="der")
    assert loss.item() == approx(300**2 + math.log(2))

"""der.py's streams and training. test_reservoir.py has its loss and its buffer."""

from dataclasses import replace

import pytest
import torch
from pytest import approx
from sklearn.metrics import f1_score
from support import RELATION_KEYWORDS, make_test_config, read_checkpoint, requires_benchmark
from torch import tensor

import common
import der

# The paper's lr, batch size, replay size, α and β, for each of its three buffer sizes. The replay
# sizes on Sequential MNIST are those of the authors' code.
PAPER_TABLE = """
seq-mnist  sgd   | .03 10          | .03 10          | .03 10
seq-mnist  er    | .01 10 10       | .1 10 10        | .1 10 10
seq-mnist  der   | .03 10 10 .2    | .03 10 128 1    | .1 10 128 .5
seq-mnist  der++ | .03 10 128 .2 1 | .03 10 10 1 .5  | .1 10 64 .2 .5
perm-mnist sgd   | .2 128          | .2 128          | .2 128
perm-mnist er    | .2 128 128      | .2 128 128      | .2 128 128
perm-mnist der   | .2 128 128 1    | .2 128 128 1    | .2 128 128 .5
perm-mnist der++ | .1 128 128 1 1  | .2 128 128 1 .5 | .2 128 128 .5 1
rot-mnist  sgd   | .2 128          | .2 128          | .2 128
rot-mnist  er    | .2 128 128      | .2 128 128      | .2 128 128
rot-mnist  der   | .2 128 128 1    | .2 128 128 .5   | .2 128 128 .5
rot-mnist  der++ | .1 128 128 1 .5 | .2 128 128 .5 1 | .2 128 128 .5 .5
mnist-360  sgd   | .1 4            | .1 4            | .1 4
mnist-360  er    | .2 1 16         | .2 1 16         | .2 4 16
mnist-360  der   | .1 16 64 .5     | .2 16 16 .5     | .1 8 16 .5
mnist-360  der++ | .2 16 16 .5 1   | .2 16 16 .5 1   | .2 16 128 .2 1
"""


def resolve_hyperparameters(**flags):
    config = der.resolve_config(der.Config(**flags))
    return [config.lr, config.batch_size, config.replay_size, config.alpha, config.beta]


@pytest.mark.parametrize("line", PAPER_TABLE.strip().splitlines(), ids=lambda line: line[:16])
def test_resolve_config_applies_the_papers_table(line):
    (data, method), *cells = map(str.split, line.split("|"))
    for size, cell in zip((200, 500, 1000 if "360" in data else 5120), cells, strict=True):
        for name in ("sgd", "joint") if method == "sgd" else (method,):
            values = resolve_hyperparameters(data=data, method=name, buffer_size=size)
            assert values[: len(cell)] == [*map(float, cell)], (name, size)


def test_resolve_config_takes_the_nearest_buffer_size_and_keeps_explicit_flags():
    assert resolve_hyperparameters() == [0.03, 10, 10, 1, 0.5]
    assert resolve_hyperparameters(data="mnist-360", buffer_size=1000, beta=0)[3:] == [0.2, 0]
    assert resolve_hyperparameters(data="perm-mnist", buffer_size=250) == [0.1, 128, 128, 0.5, 0.5]


def test_train_on_stream_stores_logits_from_before_the_step():
    network, buffer = der.ImageNetwork(4), der.Reservoir(100)
    stream = [(torch.randint(256, (5, 4)).byte(), torch.randint(10, (5,))) for _ in range(6)]
    expected = network(stream[0][0]).detach()
    config, optimizer = der.resolve_config(der.Config()), torch.optim.SGD(network.parameters(), 0.1)
    der.train_on_stream(network, optimizer, buffer, stream, config, common.LossLogger())
    assert torch.equal(buffer.columns["z"][:5], expected) and not buffer.columns["z"].requires_grad
    assert not torch.allclose(network(stream[0][0]), expected)
    assert len(buffer) == 30


# ---- Images --------------------------------------------------------------------------------------


def test_rotate_matches_rot90_at_right_angles():
    images = torch.randint(256, (3, 784)).byte()
    rotated = der.rotate(images, tensor([0.0, 90, 180])).view(3, 28, 28)
    assert all(torch.equal(rotated[k], images[k].view(28, 28).rot90(k)) for k in range(3))


@pytest.mark.parametrize("data", ["perm-mnist", "rot-mnist"])
def test_image_tasks_share_a_seeded_transform_between_train_and_test(data, monkeypatch):
    image = torch.randint(256, (1, 784)).byte(), tensor([0])
    monkeypatch.setattr(der, "load_images", lambda *_: (image, image))
    config, streams = der.resolve_config(der.Config(data=data, device="cpu")), []
    for _ in range(2):
        torch.manual_seed(0)
        streams.append(der.create_image_tasks(config))
    for task, repeated_task in zip(*streams, strict=True):
        assert torch.equal(task.make_batches()[0][0], task.eval_data[0])
        assert torch.equal(task.eval_data[0], repeated_task.eval_data[0])
    distinct_images = {task.eval_data[0].numpy().tobytes() for task in streams[0]}
    assert len(distinct_images) >= 17  # of 20, since two angles may be close


def test_mnist_360_yields_each_image_once_in_pairs_at_its_angle(monkeypatch):
    labels = torch.arange(10).repeat_interleave(tensor([36, 12] * 5))
    data = torch.zeros(len(labels), 1), labels
    monkeypatch.setattr(der, "rotate", lambda images, degrees: degrees)
    stream, (test_angles, test_labels) = der.create_mnist_360(data, data, 4)
    assert [y.tolist() for _, y in stream[:4]] == [[0, 0, 0, 1]] * 2 + [[1, 2, 2, 2]] * 2
    angles, digits = der.concatenate_batches(stream)
    assert torch.equal(digits.sort().values, labels[labels < 9])
    assert angles[digits == 3].tolist() == [60 + 30 * c for c in range(12)]
    assert test_angles[test_labels == 3].tolist() == [30 * c for c in range(12)]


@pytest.mark.parametrize("method", ["sgd", "joint", "er", "der", "der++"])
def test_replay_retains_digits_that_sgd_forgets(method):
    config = der.Config(data="seq-digits", method=method, device="cpu", precision="fp32")
    [run] = der.train(config)["runs"]
    assert run["task_il"] > run["accuracy"]
    assert ("forgetting" in run) == (method != "joint")
    if method == "sgd":
        assert run["accuracy"] < 30 and run["forgetting"] > 80
    else:
        assert run["accuracy"] > 50


@requires_benchmark("mnist")
def test_der_plus_plus_exceeds_87_percent_on_sequential_mnist():
    assert der.train(der.Config(matrix=False))["mean"]["accuracy"] > 87


# ---- Text ----------------------------------------------------------------------------------------


def test_replay_retains_relations_that_sgd_forgets(tiny_encoder_path):
    settings = dict(lr=3e-3, epochs=25, batch_size=32, buffer_size=40, classes=8)
    config = make_test_config(der, tiny_encoder_path, 2, **settings)
    assert der.train(config)["mean"]["accuracy"] >= 75
    assert der.train(replace(config, method="sgd", out="sgd"))["mean"]["forgetting"] >= 50


def test_text_memory_stays_aligned_with_the_buffers_labels(tiny_encoder_path):
    der.train(config := make_test_config(der, tiny_encoder_path, buffer_size=40))
    network = der.load(config)
    targets = read_checkpoint("out")["state"]["buffer"]["columns"]["y"]
    assert [example.label for example in network.memory] == [network.labels[y] for y in targets]
    assert len(targets) == 40 and targets.min() < 4 and targets.max() >= 8


def test_grow_head_keeps_old_rows_and_trains_new_ones():
    head = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(head.parameters())
    for class_count in (2, 4):
        old_logits = head(torch.ones(3)).detach()
        der.grow_head(head, class_count, optimizer)
        logits = head(torch.ones(3)).detach()
        torch.testing.assert_close(logits[:2], old_logits)
        loss = head(torch.ones(3)).sum()  # its graph is still alive when the head grows
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert (head(torch.ones(3)) < logits).tolist() == [True] * class_count


def test_head_grows_with_new_labels_under_after(tiny_encoder_path):
    der.train(make_test_config(der, tiny_encoder_path, 1, classes=2, out="first"))
    der.train(uninterrupted := make_test_config(der, tiny_encoder_path, 3, classes=2))
    der.train(continued := der.Config(after="first", out="second", device="cpu"))
    network = der.load(continued)
    assert network.labels == RELATION_KEYWORDS and network.head.out_features == 12
    assert torch.equal(network.head.weight, der.load(uninterrupted).head.weight)


def test_macro_f1_on_aspects_matches_scikit_learn(tiny_encoder_path, aspects_directory):
    config = make_test_config(der, tiny_encoder_path, data=aspects_directory)
    macro_f1 = der.train(config)["mean"]["macro_f1"]
    scores = []
    for task in common.load_tasks(config):
        predictions = [row["label"] for row in der.predict(config, task.test)]
        scores.append(f1_score([e.label for e in task.test], predictions, average="macro"))
    assert macro_f1 == approx(100 * sum(scores) / 3)

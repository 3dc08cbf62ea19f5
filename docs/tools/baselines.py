"""The plain baseline of benchmark.py: each method as a competent PyTorch user would write it.

It takes the script's steps, with the script's model and equations, in a loop of its own: stock
transformers in fp32, padding to a batch's longest example, a teacher pass in every step, default
optimizers, and evaluation in batches of 64 in file order. DER has a DataLoader, a per-item
reservoir, and one forward pass for each batch from the buffer. Each function saves the weights
after every task, and returns the final accuracy.
"""

import copy
import random
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import der_images
import image_files
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import classic
import common
import der
import increprotonet
import sckd
from common import Batch, Task, sample_batch_indices


class PlainEncoder(common.Encoder):
    def __init__(self, config: common.TextConfig, kind: str) -> None:
        super().__init__(config, kind)
        self.model.set_attn_implementation("sdpa")

    def encode_tokens(self, batch: Batch) -> Tensor:
        input_ids, type_ids, mask, _ = (tensor.to(self.device) for tensor in batch.get_tensors())
        return self.model(input_ids, mask.long(), type_ids).last_hidden_state

    def extract_features(self, batch: Batch) -> Tensor:
        with common.evaluation_mode(self):
            return torch.cat([self(batch[chunk]) for chunk in torch.arange(len(batch)).split(64)])


def tokenize_tasks(tasks: common.Tasks, tokenizer: common.Tokenizer) -> list[Task[Batch]]:
    return [Task(task.name, *map(tokenizer, (task.train, task.dev, task.test))) for task in tasks]


def take_step(loss: Tensor, optimizer: torch.optim.Optimizer) -> None:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def save_weights(model: nn.Module, config: common.Config) -> None:
    Path(config.out).mkdir(exist_ok=True)
    torch.save(model.state_dict(), Path(config.out, "weights.pt"))


def evaluate_tasks(model: Any, tasks: list[Task[Batch]]) -> float:
    accuracies = []
    for task in tasks:
        targets = common.encode_labels(task.test, model.labels, model.device)
        accuracies.append((model.predict_logits(task.test).argmax(1) == targets).float().mean())
    return 100 * fmean(map(float, accuracies))


# ---- SCKD ----------------------------------------------------------------------------------------


def train_sckd(config: sckd.Config) -> float:
    model = sckd.Model(config, PlainEncoder(config, "relation"))
    tasks = tokenize_tasks(common.load_tasks(config), model.encoder.tokenizer)
    for index, task in enumerate(tasks):
        common.seed_generators(0, index)
        learn_sckd_task(model, task.train, config)
        accuracy = evaluate_tasks(model, tasks[: index + 1])
        save_weights(model, config)
    return accuracy


def learn_sckd_task(model: sckd.Model, data: Batch, config: sckd.Config) -> None:
    def minimize(compute_loss: Callable[[Tensor], Tensor], indices: Tensor, epochs: int) -> None:
        body = [*model.encoder.parameters(), *model.projection.parameters()]
        head = {"params": model.classifier.parameters(), "lr": config.classifier_lr}
        optimizer = torch.optim.Adam([{"params": body}, head], config.lr)
        model.train()
        for batch in sample_batch_indices(len(indices), config.batch_size, epochs):
            take_step(compute_loss(indices[batch]), optimizer)

    def compute_adaptation_loss(indices: Tensor) -> Tensor:
        logits = model.classifier(model.projection(model.encoder(data[indices])))
        return F.cross_entropy(logits, model.encode_labels(data[indices]))

    def compute_total_loss(indices: Tensor) -> Tensor:
        batch = pool[sckd.sample_variants(variants, indices)]
        with torch.no_grad():
            old_features = teacher.encoder(batch) if teacher else None
        terms = sckd.loss_terms(model, teacher, batch, old_features, samples, config)
        return sckd.total_loss(config, **terms)

    teacher = sckd.create_teacher(model) if model.labels else None
    model.add_labels(labels := list(common.group_by_label(data)))
    minimize(compute_adaptation_loss, torch.arange(len(data)), config.adapt_epochs)
    pool = data + model.encoder.tokenizer(model.memory)
    data_indices, memory_indices = torch.arange(len(pool)).tensor_split([len(data)])
    samples = sckd.create_triplet_samples(model, pool, config.pseudo_samples)
    pool, variants = sckd.augment(model, pool, data_indices, memory_indices, config)
    epochs = config.task_epochs if teacher else config.first_task_epochs
    minimize(compute_total_loss, data_indices, epochs)
    exemplars = sckd.select_exemplars(model, data, labels, config.memory_size)
    memory_indices = torch.cat([memory_indices, data_indices[exemplars]])
    model.memory = pool[memory_indices].examples
    minimize(compute_total_loss, memory_indices, config.memory_epochs)


# ---- CLASSIC -------------------------------------------------------------------------------------


def train_classic(config: classic.Config) -> float:
    model = classic.Model(config, PlainEncoder(config, "aspect"))
    tasks = tokenize_tasks(common.load_tasks(config), model.encoder.tokenizer)
    for index, task in enumerate(tasks):
        common.seed_generators(0, index)
        learn_classic_task(model, task, config)
        accuracy = evaluate_tasks(model, tasks[: index + 1])
        save_weights(model, config)
    return accuracy


def learn_classic_task(model: classic.Model, task: Task[Batch], config: classic.Config) -> None:
    model.add_labels(common.group_by_label(task.train))
    teacher = copy.deepcopy(model).eval()
    claimed, gradient_masks = classic.start_task(model, config)
    attention = classic.TaskAttention(model.encoder.feature_size).to(model.device)
    epoch_count = config.large_epochs if len(task.train) > 1000 else config.epochs
    epochs = [sample_batch_indices(len(task.train), config.batch_size) for _ in range(epoch_count)]
    optimizer = torch.optim.Adam([*model.parameters(), *attention.parameters()], config.lr)
    schedule = common.create_linear_schedule(optimizer, epoch_count * len(epochs[0]), 0.1)
    best_loss = torch.inf
    for batches in epochs:
        model.train()
        for number, indices in enumerate(batches, 1):
            batch, sharpness = task.train[indices], classic.anneal_sharpness(number, len(batches))
            model.sharpness.fill_(sharpness)
            old_hidden = classic.extract_old_views(teacher, batch, config)
            views = old_hidden, teacher.head(old_hidden).detach()
            terms = classic.loss_terms(model, attention, batch, *views, claimed, config)
            torch.stack(list(terms.values())).sum().backward()
            classic.take_protected_step(model, optimizer, gradient_masks, sharpness)
            schedule.step()
        if (dev_loss := classic.compute_dev_loss(model, task.dev)) <= best_loss:
            best_loss, best_weights = dev_loss, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_weights)
    model.task_embeddings = torch.cat([model.task_embeddings, model.embedding.detach()[None]])


# ---- IncreProtoNet -------------------------------------------------------------------------------


def train_increprotonet(config: increprotonet.Config) -> float:
    """Phase 2 and the test are the script's: a plain version also caches the frozen encoder."""
    tasks, novel_dev = increprotonet.split_base_and_novel(config)
    encoder, labels = PlainEncoder(config, "relation"), list(common.group_by_label(tasks[0].train))
    model = increprotonet.Model(config, encoder, labels)
    base, *novel = tokenize_tasks(tasks, encoder.tokenizer)
    groups = [{"params": encoder.parameters()}, {"params": model.centres, "lr": 60 * config.lr}]
    groups.append({"params": model.f.parameters(), "lr": 4 * config.lr})
    optimizer = torch.optim.AdamW(groups, config.lr)
    schedule = common.create_linear_schedule(optimizer, config.base_steps, 300 / 8000)
    common.seed_generators(0, 0)
    batches = sample_batch_indices(len(base.train), config.batch_size, 1, config.base_steps)
    for indices in batches[: config.base_steps]:
        increprotonet.compute_phase_1_loss(model, base.train, indices).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    save_weights(model, config)
    common.seed_generators(0, 1)
    novel_batch = encoder.tokenizer(novel_dev)
    increprotonet.train_phase_2(model, base, novel_batch, config, common.LossLogger())
    save_weights(model, config)
    return increprotonet.evaluate_test_episodes(model, base, novel, config)["both"]


# ---- DER++ ---------------------------------------------------------------------------------------


class ItemReservoir:
    def __init__(self, size: int) -> None:
        self.size, self.seen, self.columns = size, 0, list[Tensor]()

    def add(self, *batch: Tensor) -> None:
        self.columns = self.columns or [x.new_zeros(self.size, *x.shape[1:]) for x in batch]
        for row in range(len(batch[0])):
            slot = self.seen if self.seen < self.size else random.randint(0, self.seen)
            if slot < self.size:
                for column, values in zip(self.columns, batch, strict=True):
                    column[slot] = values[row]
            self.seen += 1

    def sample(self, count: int) -> list[Tensor]:
        slots = torch.randperm(min(self.seen, self.size))[:count]
        return [column[slots] for column in self.columns]


def train_der_network(
    network: nn.Module,
    tasks: Iterable[tuple[der.Pair, der.Pair]],
    config: der.Config,
    augment: Callable[[Tensor], Tensor] = lambda x: x,
) -> float:
    device, buffer, tests = common.select_device(config), ItemReservoir(config.buffer_size), []
    optimizer = torch.optim.SGD(network.to(device).parameters(), config.lr)
    for train, test in tasks:
        network.train()
        for _ in range(config.epochs):
            for x, y in DataLoader(TensorDataset(*train), config.batch_size, shuffle=True):
                x, y = x.to(device), y.to(device)
                z = network(augment(x))
                loss = F.cross_entropy(z, y)
                if buffer.seen:
                    x1, _, z1 = buffer.sample(config.replay_size)
                    x2, y2, _ = buffer.sample(config.replay_size)
                    loss = loss + config.alpha * F.mse_loss(network(augment(x1)), z1)
                    loss = loss + config.beta * F.cross_entropy(network(augment(x2)), y2)
                take_step(loss, optimizer)
                buffer.add(x, y, z.detach())
        tests.append(test)
        with common.evaluation_mode(network):
            accuracies = []
            for x, y in tests:
                logits = torch.cat([network(part.to(device)) for part in x.split(1000)])
                accuracies.append(float((logits.argmax(1).cpu() == y).float().mean()))
        save_weights(network, config)
    return 100 * fmean(accuracies)


def train_der(config: der.Config) -> float:
    """Permuted MNIST."""
    splits, permutations = der.load_images(config.data, dev=False), map(torch.randperm, [784] * 20)
    tasks = (tuple((x[:, order], y) for x, y in splits) for order in permutations)
    return train_der_network(der.ImageNetwork(784), tasks, config)


def train_der_images(config: der_images.Config) -> float:
    """CIFAR-10."""
    dataset = image_files.load_dataset(config.data, config.size)
    labels = sorted(set(dataset.train[1]))
    tasks = []
    for classes in (range(first, first + 2) for first in range(0, 10, 2)):
        train, test = (
            der_images.select_classes(x, labels, classes) for x in (dataset.train, dataset.test)
        )
        tasks.append((train, test))
    network = der_images.ResNet18(config, labels, len(labels))
    network.to(memory_format=torch.contiguous_format)
    return train_der_network(network, tasks, config, partial(der_images.augment, flip=True))

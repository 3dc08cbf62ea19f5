"""DER on images: the paper's ResNet-18 on CIFAR-10, Tiny ImageNet or your own.

The learner is der.py's, unchanged. This file adds what any project must: a network, an
augmentation and a stream of batches. image_files.py reads the images.

    python examples/der_images.py --data cifar10 --method der++ --buffer-size 500

The buffer holds plain images, and each sample from it is augmented again. As in the paper, batch
norm sees the stream and each sample apart, except in ER. der.py's departures 1, 2, 6 and 8 apply.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import ClassVar

import image_files
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
import der
from common import UserError, flag


@dataclass
class Config(der.Config):
    data: str = flag("cifar10", "cifar10, tiny-imagenet, an .npz, or a directory of train/<class>/")
    ways: int = flag(None, "classes per task, in sorted order (default: 2; tiny-imagenet: 20)", 1)
    buffer_size: int = flag(500, "|M|: images in the buffer", 0)
    lr: float = flag(None, "SGD's learning rate (default: the paper's)", 0)
    batch_size: int = flag(32, "stream images in a step", 1)
    replay_size: int = flag(32, "images in a batch from M", 1)
    epochs: int = flag(None, "passes over each task (default: 50; tiny-imagenet: 100)", 1)
    classes: int = flag(None, "initial size of the head, which grows (default: the class count)", 1)
    size: int = flag(None, "side of a resized image (default: 32; tiny-imagenet: 64)", 16, 512)
    # With only a few channels, oneDNN's strided 1 × 1 convolution crashes in the backward pass.
    width: int = flag(64, "channels of the first stage; 20 needs a tenth of the arithmetic", 16)
    shift: int = flag(4, "maximum translation of an augmented image, in pixels", 0, 512)
    flip: bool = flag(
        None, "mirror half of the images (default: on cifar10 and tiny-imagenet only)"
    )
    predict: str | None = flag(None, "label an image, a directory's images or an .npz's x_test")

    fixed_after_first_task = {"method", "buffer_size", "lr", "size", "width", "dev"}

    encoder: ClassVar[str] = ""  # type: ignore[misc]
    lora_rank: ClassVar[int] = 0  # type: ignore[misc]
    aspect_window: ClassVar[int] = 0  # type: ignore[misc]
    shots: ClassVar[None] = None  # type: ignore[misc]
    shuffle: ClassVar[bool] = False  # type: ignore[misc]
    min_steps: ClassVar[int] = 0  # type: ignore[misc]


# The paper's best (lr, α, β) for each of these buffer sizes. JOINT has SGD's.
PAPER_BUFFER_SIZES = (200, 500, 5120)
PAPER_HYPERPARAMETERS: dict[str, list[tuple[float, ...]]] = {
    "cifar10 sgd": [(0.1,)] * 3,
    "cifar10 er": [(0.1,)] * 3,
    "cifar10 der": [(0.03, 0.3)] * 3,
    "cifar10 der++": [(0.03, 0.1, 0.5), (0.03, 0.2, 0.5), (0.03, 0.1, 1)],
    "tiny-imagenet sgd": [(0.03,)] * 3,
    "tiny-imagenet er": [(0.1,), (0.03,), (0.1,)],
    "tiny-imagenet der": [(0.03, 0.1)] * 3,
    "tiny-imagenet der++": [(0.03, 0.1, 1), (0.03, 0.2, 0.5), (0.03, 0.1, 0.5)],
}
BENCHMARK_DEFAULTS: dict[str, dict[str, object]] = {
    "cifar10": {"ways": 2, "epochs": 50, "size": 32},
    "tiny-imagenet": {"ways": 20, "epochs": 100, "size": 64},
}
CHANNEL_STATISTICS = {  # each channel's mean and standard deviation
    "cifar10": [(0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2615)],
    "tiny-imagenet": [(0.4802, 0.4480, 0.3975), (0.2770, 0.2691, 0.2821)],
}


def resolve_config(config: Config) -> Config:
    """Return a copy with the paper's settings for the nearest buffer size; else CIFAR-10's."""
    config = common.resolve_config(config)
    is_benchmark = config.data in BENCHMARK_DEFAULTS
    benchmark = config.data if is_benchmark else "cifar10"
    method = "sgd" if config.method == "joint" else config.method
    nearest = min(PAPER_BUFFER_SIZES, key=lambda size: abs(size - config.buffer_size))
    row = PAPER_HYPERPARAMETERS[f"{benchmark} {method}"][PAPER_BUFFER_SIZES.index(nearest)]
    defaults = BENCHMARK_DEFAULTS[benchmark] | dict(zip(("lr", "alpha", "beta"), row, strict=False))
    # Mirroring changes the class of a digit, a letter or an arrow.
    return config.apply_defaults(defaults | {"flip": is_benchmark})


# ---- The network and the augmentation ------------------------------------------------------------


def create_convolution(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Module:
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(out_channels))


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels  # where the channels double, the resolution halves
        self.first = create_convolution(in_channels, out_channels, stride=stride)
        self.second = create_convolution(out_channels, out_channels)
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1:
            self.shortcut = create_convolution(in_channels, out_channels, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()


class ResNet18(nn.Module):
    """For small images: a 3 × 3 first convolution, and no max pooling. It reads bytes."""

    colours: Tensor  # [2, 3]: a row of CHANNEL_STATISTICS

    def __init__(self, config: Config, labels: list[str], head_size: int) -> None:
        super().__init__()
        widths = [config.width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
        blocks = map(ResidualBlock, widths, widths[1:])
        self.body = nn.Sequential(create_convolution(3, widths[0]), nn.ReLU(inplace=True), *blocks)
        self.head = nn.Linear(widths[-1], head_size)
        statistics = CHANNEL_STATISTICS.get(config.data, CHANNEL_STATISTICS["cifar10"])
        self.register_buffer("colours", torch.tensor(statistics))
        self.labels, self.is_bf16 = labels, common.select_dtype(config) == torch.bfloat16
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        mean, std = self.colours[..., None, None]
        x = (images / 255 - mean) / std
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.is_bf16):
            feature_maps = self.body(x)  # [B, 8·width, size/8, size/8]
        logits = self.head(feature_maps.float().mean((2, 3)))
        return logits if self.training else logits[:, : len(self.labels)]  # the others are unused


def augment(images: Tensor, shift: int = 4, flip: bool = False) -> Tensor:
    """Pad with black, crop at random and mirror: each image independently, in one operation."""
    (count, _, size, _), device = images.shape, images.device
    padded = F.pad(images, [shift] * 4)
    top, left = torch.randint(2 * shift + 1, (2, count, 1), device=device)
    rows, columns = (start + torch.arange(size, device=device) for start in (top, left))
    if flip:
        columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    batch_indices = torch.arange(count, device=device)[:, None, None]
    views = padded[batch_indices, :, rows[:, :, None], columns[:, None, :]]  # [B, size, size, 3]
    return views.permute(0, 3, 1, 2)


# ---- The tasks -----------------------------------------------------------------------------------


@dataclass(kw_only=True)
class DatasetTask(der.ImageTask):
    """A task, with what a checkpoint stores about its whole data set."""

    labels: list[str]  # of every task, in the order of the head's outputs
    white_levels: image_files.WhiteLevels


def assign_classes(
    class_names: list[str], ways: int, restored: common.Checkpoint | None
) -> dict[str, list[str]]:
    """Return each task's classes, by task name. Completed tasks keep theirs, and come first."""
    tasks, known = {}, restored.state["labels"] if restored else []
    for name in restored.record["tasks"] if restored else []:
        # A task's name lists its classes, whose own names may have commas.
        counts = [n for n in range(len(known) + 1) if name.startswith(", ".join(known[:n]))]
        tasks[name], known = known[: max(counts)], known[max(counts) :]
    completed = {label for labels in tasks.values() for label in labels}
    planned = [label for label in known if label in class_names]  # by an interrupted run
    added = image_files.sort_classes(set(class_names) - completed - set(planned))
    for labels in batched(planned + added, ways):
        name = ", ".join(labels)
        if common.normalize_label(name) in map(common.normalize_label, tasks):
            name += f" (task {len(tasks) + 1})"  # "a, b" after "A, B": task names ignore case
        tasks[name] = list(labels)
    return tasks


def select_classes(split: image_files.Split, labels: list[str], classes: range) -> der.Pair:
    """Return the images of these classes, and the index of each one's label."""
    images, image_labels = split
    label_to_index = {labels[index]: index for index in classes}
    targets = torch.tensor([label_to_index.get(label, -1) for label in image_labels])
    return images[targets >= 0], targets[targets >= 0]


def create_task(
    name: str, classes: range, labels: list[str], dataset: image_files.ImageDataset, config: Config
) -> DatasetTask:
    train_data = select_classes(dataset.train, labels, classes)
    eval_data = select_classes(dataset.test, labels, classes)
    if config.dev:
        train_data, eval_data = der.split_holdout(train_data, 10)
    digest = hashlib.sha256(name.encode())
    for tensor in (*train_data, *eval_data):
        digest.update(tensor.numpy().tobytes())
    device = common.select_device(config)
    train_data, eval_data = ((x.to(device), y.to(device)) for x, y in (train_data, eval_data))
    return DatasetTask(
        name,
        data_hash=digest.hexdigest()[:16] if len(train_data[1]) else "",
        make_batches=partial(der.make_shuffled_batches, train_data, config.batch_size),
        eval_data=eval_data,
        classes=classes,
        labels=labels,
        white_levels=dataset.white_levels,
    )


def validate_task(task: DatasetTask, config: Config, restored: common.Checkpoint | None) -> None:
    location = f"{config.data}: task {task.name!r}"
    if restored and task.name in restored.record["tasks"]:
        stored_hash = restored.record["data"][restored.record["tasks"].index(task.name)]
        if task.data_hash not in ("", stored_hash):
            hint = "restore them, or remove its classes and give --after, with a new --out"
            raise UserError(f"{location} was completed with other images; {hint}")
    elif config.dev and not task.data_hash:
        raise UserError(f"{location} has one training image, which --dev holds out; add more")
    elif not len(task.eval_data[1]):
        raise UserError(f"{location} has no test image; add one")


def load_tasks(config: Config, seed: int, restored: common.Checkpoint | None) -> list[DatasetTask]:
    """Read --data, and split its classes into tasks that continue `restored`."""
    if restored and restored.script != config.script:
        raise UserError(f"cannot continue a run of {restored.script}.py; use that script")
    for name in ("size", "dev") if restored else ():  # they change every task's data hash
        if restored and (stored := restored.config[name]) != getattr(config, name):
            raise UserError(f"the restored run has --{name} {stored}; omit --{name} to continue it")
    known_levels = get_white_levels(restored) if restored else {}
    dataset = image_files.load_dataset(config.data, config.size, known_levels)
    (_, train_labels), (_, test_labels) = dataset.train, dataset.test
    task_to_labels = assign_classes(list(set(train_labels)), config.ways, restored)
    labels = [label for task_labels in task_to_labels.values() for label in task_labels]
    if unknown_labels := set(test_labels) - set(labels):
        cause = f"the test class {min(unknown_labels)!r} has no training image"
        raise UserError(f"{config.data}: {cause}; add one, or rename or remove the class")
    summary = f"read {len(train_labels)} training and {len(test_labels)} test images"
    summary += f" of {len(set(train_labels))} classes"
    new_labels = set(labels).difference(restored.state["labels"] if restored else [])
    common.log_message(summary + (f", {len(new_labels)} of them new" if restored else ""))
    tasks, start = [], 0
    for name, task_labels in task_to_labels.items():
        task = create_task(name, range(start, start + len(task_labels)), labels, dataset, config)
        validate_task(task, config, restored)
        tasks.append(task)
        start += len(task_labels)
    return [task for task in tasks if len(task.eval_data[1])]  # --after needs no old image


# ---- A run ---------------------------------------------------------------------------------------


def get_white_levels(checkpoint: common.Checkpoint) -> image_files.WhiteLevels:
    """A migrated run stores none: it read arrays as bytes, and files at their full range."""
    wide_level = 255 if checkpoint.config["data"].endswith(".npz") else 65535
    return checkpoint.state.get("white_levels", {"8-bit": 255, "wide": wide_level})


def build_learner(config: Config, state: common.State, labels: list[str]) -> der.Learner:
    initial_size = max(config.classes or 0, len(labels))
    head_size = len(state["model"]["head.weight"]) if state else initial_size
    network = ResNet18(config, labels, head_size).to(common.select_device(config))
    optimizer = torch.optim.SGD(network.parameters(), config.lr, fused=True)
    learner = der.Learner(config, network, optimizer)
    if state:
        learner.load_state(state)
    return learner


def train(config: Config) -> common.JsonObject:
    """Train every seed, and return the content of results.json."""
    config = resolve_config(config)
    augment_batch = partial(augment, shift=config.shift, flip=config.flip)
    for run in common.iterate_runs(config, load_tasks):
        last_task = run.tasks[-1]
        assert isinstance(last_task, DatasetTask)  # only a completed task can lack its images
        labels = last_task.labels
        learner = build_learner(config, run.checkpoint.state, labels)
        network, optimizer, buffer = learner.network, learner.optimizer, learner.buffer
        for tasks in der.iterate_task_groups(run, config):
            der.grow_head(network.head, len(labels), optimizer)
            stream = der.iterate_epochs(tasks, config)
            der.train_on_stream(
                network, optimizer, buffer, stream, config, run.logger, augment_batch
            )
            state = learner.get_state() | {"labels": labels, "white_levels": last_task.white_levels}
            run.save_task(state, der.evaluate(network, labels, run))
    return common.summarize_results(config.out)


def load(config: Config) -> ResNet18:
    """Return the network in `config.out`."""
    config, checkpoint = common.load_trained(config)
    return build_learner(config, checkpoint.state, checkpoint.state["labels"]).network.eval()


def predict(config: Config, source: str | Path) -> Iterator[common.JsonObject]:
    """Label an image, a directory's images or an .npz's x_test with the network in `config.out`."""
    config, checkpoint = common.load_trained(config)
    network = build_learner(config, checkpoint.state, checkpoint.state["labels"]).network
    white_levels, device = get_white_levels(checkpoint), common.select_device(config)
    images, origins = image_files.read_unlabelled_images(Path(source), config.size, white_levels)
    common.log_message(f"read {len(images)} images")
    with common.evaluation_mode(network):  # a megabyte at a time, to fit a CPU's cache
        chunks = images.split(2**20 // images[0].numel())
        logits = torch.cat([network(chunk.to(device)) for chunk in chunks])
    predictions = common.format_predictions(logits, network.labels, config.scores)
    return (prediction | origin for prediction, origin in zip(predictions, origins, strict=True))


def main() -> None:
    common.run_cli(Config, __doc__, train, predict)


if __name__ == "__main__":
    main()

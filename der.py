"""DER and DER++: replay old inputs, and match the logits that they got when they were stored.

Buzzega, Boschini, Porrello, Abati and Calderara. Dark Experience for General Continual Learning:
a Strong, Simple Baseline. NeurIPS 2020, arXiv 2004.07211.

The learner sees a stream of batches: no task boundaries, no task ids, and a memory of fixed size.
It keeps a uniform sample of the inputs, each with the logits that the network gave it at the time.
Matching those logits later distils from the whole training trajectory, where LwF and iCaRL distil
from the network at a task boundary. DER++ replays the labels as well.

    python der.py --data seq-mnist --method der++ --buffer-size 500

Symbols. For the paper's ResNet and its augmentation, see examples/der_images.py.

    h(x)  the logits           f(x) = softmax(h(x))      ℓ  cross-entropy
    M     the buffer           z    stored logits        t_c  the current task

Departures from the paper, and what it leaves open. 1 to 3 follow the authors' code.

 1. ‖z − h(x)‖² is a mean over the classes, not a sum: the paper's values of α assume so.
 2. z comes from the forward pass before the update, has every class, and is never refreshed.
 3. On Sequential MNIST, DER and DER++ replay up to 128 examples at once (paper: 10, as the batch).
 4. Unless the network has batch norm, the stream and the replayed batches share one forward pass.
 5. Text and seq-digits are ours. Text takes Adam and several epochs (a directory: 40 steps or
    more). Its head learns at 1e-3, and its entity markers start as the embeddings of brackets.
 6. The hidden layers run in bf16 on a CPU that has it; `--precision fp32` is the paper's setting.
 7. MNIST-360 follows the paper. The authors' code doubles the offsets and samples with replacement.
 8. A head may grow. z is then NaN for the newer classes, and Eq. 5 leaves those out.
"""

__lazy_modules__ = ["sklearn.datasets"]

import gzip
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import common
from common import Example, LossLogger, flag

type Pair = tuple[Tensor, Tensor]  # inputs, labels

IMAGE_STREAMS = ("seq-mnist", "perm-mnist", "rot-mnist", "mnist-360", "seq-digits")


@dataclass
class Config(common.TextConfig):
    data: Any = flag(
        "seq-mnist", f"{', '.join(IMAGE_STREAMS)}; fewrel, asc, banking77; a directory"
    )
    method: Literal["sgd", "joint", "er", "der", "der++"] = flag(
        "der++", "sgd replays nothing, joint shuffles all tasks together, er replays labels alone"
    )
    buffer_size: int = flag(None, "|M|: examples in the buffer (default: 500; text: 80)", 0)
    alpha: float = flag(None, "α: weight of the replayed logits (default: the paper's, or 0.5)", 0)
    beta: float = flag(None, "β: weight of the replayed labels (default: the paper's, or 0.5)", 0)
    lr: float = flag(None, "learning rate (default: the paper's; text: 1e-5; LoRA: 3e-4)", 0)
    batch_size: int = flag(None, "stream examples in a step (default: the paper's, or 16)", 1)
    replay_size: int = flag(None, "examples in a batch from M (default: the authors', or 16)", 1)
    epochs: int = flag(None, "passes over each task (default: 1; seq-digits: 5; text: 10)", 1)
    min_steps: int = flag(None, "minimum steps in a text task (default: 40; fewrel, asc: 0)", 0)
    classes: int = flag(None, "initial size of the text head, which grows (default: 100)", 1)

    fixed_after_first_task = {"method", "buffer_size", "lr", "lora_rank", "aspect_window"}


# The authors' best (lr, batch size, replay size, α, β) for three buffer sizes. JOINT has SGD's.
PAPER_HYPERPARAMETERS: dict[str, list[tuple[float, ...]]] = {
    "seq sgd": [(0.03, 10, 10)] * 3,
    "seq er": [(0.01, 10, 10), (0.1, 10, 10), (0.1, 10, 10)],
    "seq der": [(0.03, 10, 10, 0.2), (0.03, 10, 128, 1), (0.1, 10, 128, 0.5)],
    "seq der++": [(0.03, 10, 128, 0.2, 1), (0.03, 10, 10, 1, 0.5), (0.1, 10, 64, 0.2, 0.5)],
    "perm sgd": [(0.2, 128, 128)] * 3,
    "perm er": [(0.2, 128, 128)] * 3,
    "perm der": [(0.2, 128, 128, 1), (0.2, 128, 128, 1), (0.2, 128, 128, 0.5)],
    "perm der++": [(0.1, 128, 128, 1, 1), (0.2, 128, 128, 1, 0.5), (0.2, 128, 128, 0.5, 1)],
    "rot sgd": [(0.2, 128, 128)] * 3,
    "rot er": [(0.2, 128, 128)] * 3,
    "rot der": [(0.2, 128, 128, 1), (0.2, 128, 128, 0.5), (0.2, 128, 128, 0.5)],
    "rot der++": [(0.1, 128, 128, 1, 0.5), (0.2, 128, 128, 0.5, 1), (0.2, 128, 128, 0.5, 0.5)],
    "360 sgd": [(0.1, 4, 4)] * 3,
    "360 er": [(0.2, 1, 16), (0.2, 1, 16), (0.2, 4, 16)],
    "360 der": [(0.1, 16, 64, 0.5), (0.2, 16, 16, 0.5), (0.1, 8, 16, 0.5)],
    "360 der++": [(0.2, 16, 16, 0.5, 1), (0.2, 16, 16, 0.5, 1), (0.2, 16, 128, 0.2, 1)],
}


def resolve_config(config: Config) -> Config:
    """Return a copy with a value for every flag: the paper's, for the nearest buffer size."""
    config = common.resolve_config(config, {"min_steps": 0} if config.epochs else {})
    path = Path(config.data if isinstance(config.data, str) else "python")
    has_image_directories = (path / "train").is_dir() and not any(path.glob("train.*"))
    is_image_benchmark = config.data in ("cifar10", "tiny-imagenet")
    if has_image_directories or is_image_benchmark or path.suffix == ".npz":
        raise common.UserError(f"for images, run python examples/der_images.py --data {path}")
    defaults = {"batch_size": 16, "replay_size": 16, "alpha": 0.5, "beta": 0.5}
    if config.data not in IMAGE_STREAMS:
        defaults |= {"lr": 3e-4 if config.lora_rank else 1e-5, "epochs": 10, "buffer_size": 80}
        defaults["classes"] = 80 if config.data == "fewrel" else 3 if config.data == "asc" else 100
        defaults["min_steps"] = 0 if config.data in ("fewrel", "asc") else 40
        return config.apply_defaults(defaults)
    config = config.apply_defaults({"buffer_size": 500, "classes": 10, "min_steps": 0})
    stream = config.data.removeprefix("mnist-").removesuffix("-mnist")
    method = "sgd" if config.method == "joint" else config.method
    if rows := PAPER_HYPERPARAMETERS.get(f"{stream} {method}"):
        sizes = [200, 500, 1000 if config.data == "mnist-360" else 5120]
        nearest = min(sizes, key=lambda size: abs(size - config.buffer_size))
        names = ["lr", "batch_size", "replay_size"]
        names += ["alpha", "beta"] if config.buffer_size in sizes else []  # elsewhere 0.5 is stable
        defaults |= dict(zip(names, rows[sizes.index(nearest)], strict=False), epochs=1)
    return config.apply_defaults({"lr": 0.03, "epochs": 5} | defaults)


# ---- The equations -------------------------------------------------------------------------------
#
# The goal is one network that is good at every task so far:
#   Eq. 1:  argmin_θ Σ_{t≤t_c} L_t,   L_t = E_{(x,y)~D_t} ℓ(y, f(x))
#
# Only the current task's labels are available, so mimic the network's outputs after each old task:
#   Eq. 2:  L_tc + α Σ_{t<t_c} E_{x~D_t} KL(f_{θ*_t}(x) ‖ f(x))
#
# That still needs the old inputs. Keep a few of each task, with their logits z:
#   Eq. 3:  L_tc + α Σ_{t<t_c} E_{(x,z)~M_t} KL(softmax(z) ‖ f(x))
#
# That still needs task boundaries. Keep one uniform sample of the whole stream instead:
#   Eq. 4:  L_tc + α E_{(x,z)~M} KL(softmax(z) ‖ f(x))
#
# At a high temperature, with logits centred on zero, minimizing that KL is minimizing the distance
# between the logits, which also keeps what the softmax squashes away. Only Eq. 5 and 6 are trained.
#
# `replay_loss` and `Reservoir` need only `import torch`, so they can be pasted into any project.
# Their x is a tensor, a tokenizer's dict of tensors, or a list such as one of strings.


def replay_loss(
    network: torch.nn.Module,
    x: "Any",
    y: torch.Tensor,
    buffer: "Reservoir",
    replay_size: int,
    alpha: float = 0.5,
    beta: float = 0.5,
    method: str = "der++",
    log: "Callable[..., None]" = lambda **terms: None,
    augment: "Callable[[Any], Any]" = lambda x: x,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the loss of one step, and the logits z of x, to be stored."""
    if method not in ("er", "der", "der++"):
        raise ValueError(f"method must be 'er', 'der' or 'der++', not {method!r}")
    if pad_token_id := getattr(getattr(network, "config", None), "pad_token_id", None):
        buffer.padding_values["input_ids"] = pad_token_id  # a causal classifier searches for it
    ce = torch.nn.functional.cross_entropy

    def mse(stored: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        differences = stored.float() - logits[:, : stored.shape[1]]  # squares overflow fp16
        return differences.nan_to_num().square().sum() / stored.isfinite().sum()  # departure 8

    def h(*batches: "Any") -> "Sequence[torch.Tensor]":  # the logits of a new view of each batch
        is_uniform = torch.is_tensor(x) and len({batch.shape[1:] for batch in batches}) == 1
        has_batch_norm = is_uniform and any(hasattr(m, "running_mean") for m in network.modules())
        if is_uniform and (method == "er" or not has_batch_norm):  # departure 4
            return network(augment(torch.cat(batches))).split(list(map(len, batches)))
        views = map(augment, batches)
        outputs = [network(**view) if hasattr(view, "keys") else network(view) for view in views]
        return [getattr(output, "logits", output) for output in outputs]

    if not len(buffer):
        [z] = h(x)
        terms = {"stream": ce(z, y)}
    elif method == "er":  # one mean over both, so it is not DER++ with α = 0 and β = 1
        x1, y1, _ = buffer.sample(replay_size)
        z, h1 = h(x, x1)
        terms = {"stream_and_replay": ce(torch.cat([z, h1]), torch.cat([y, y1]))}
    elif method == "der":
        x1, _, z1 = buffer.sample(replay_size)
        z, h1 = h(x, x1)
        # Eq. 5, DER:  L_tc + α E_{(x′,z′)~M} ‖z′ − h(x′)‖²                            (departure 1)
        terms = {"stream": ce(z, y), "logits": alpha * mse(z1, h1)}
    else:  # logits stored just after a sudden shift are biased to earlier tasks, so add labels
        (x1, _, z1), (x2, y2, _) = buffer.sample(replay_size), buffer.sample(replay_size)
        z, h1, h2 = h(x, x1, x2)
        # Eq. 6, DER++:  Eq. 5 + β E_{(x″,y″)~M} ℓ(y″, f(x″))
        terms = {"stream": ce(z, y), "logits": alpha * mse(z1, h1), "labels": beta * ce(h2, y2)}
    loss = torch.stack(list(terms.values())).sum()
    log(loss=loss, **terms)
    return loss, z


# ---- The algorithms ------------------------------------------------------------------------------


def train_on_stream(
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    buffer: "Reservoir",
    stream: Iterable[Pair],
    config: Config,
    logger: LossLogger,
    augment: Callable[[Tensor], Tensor] = lambda x: x,
) -> None:
    """Algorithms 1 (DER) and 2 (DER++). The baselines sgd and joint have a buffer of size 0."""
    network.train()
    method = "er" if config.method in ("sgd", "joint") else config.method
    settings = config.replay_size, config.alpha, config.beta, method
    for x, y in logger.track_stage("learn", stream):
        # 1. Sample from M, augment x and the samples, and compute Eq. 5 or 6.
        loss, z = replay_loss(network, x, y, buffer, *settings, logger.log, augment)
        # 2. Take one step.
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # 3. Offer M the plain x, with the logits of its view from before the step (departure 2).
        buffer.add(x, y, z)


class Reservoir:
    """M: at any moment, every example seen so far is equally likely to be in it."""

    def __init__(self, size: int, pad_token_id: int = 0) -> None:
        self.size, self.seen = size, 0
        self.columns: dict[str, Any] = {}  # x or its entries, y and z, with one row for each slot
        self.padding_values = {"input_ids": pad_token_id, "x": pad_token_id, "z": torch.nan}

    def __len__(self) -> int:
        return min(self.seen, self.size)

    def add(self, x: "Any", y: torch.Tensor, z: torch.Tensor) -> None:
        """Algorithm 3, for a batch. If two rows get one slot, the later wins, as one by one."""
        slot_to_row = {}
        for row, uniform in enumerate(
            torch.rand(len(y), dtype=torch.float64, device="cpu").tolist()
        ):
            # With N seen before: slot N while M is not full; then j ~ U{0, …, N}, kept if j < |M|
            slot = self.seen if self.seen < self.size else int(uniform * (self.seen + 1))
            if slot < self.size:
                slot_to_row[slot] = row
            self.seen += 1
        if slot_to_row:
            inputs = dict(x) if hasattr(x, "keys") else {"x": x}
            for name, values in (inputs | {"y": y, "z": z}).items():
                self.write_column(name, values, slot_to_row)

    def write_column(self, name: str, values: "Any", slot_to_row: dict[int, int]) -> None:
        if not torch.is_tensor(values):
            column = self.columns.setdefault(name, {})
            column.update({slot: values[row] for slot, row in slot_to_row.items()})
            return
        if name not in self.columns:
            try:
                self.columns[name] = values.new_empty(self.size, *values.shape[1:])
            except RuntimeError:
                raise MemoryError(
                    f"a buffer size of {self.size} does not fit in memory; reduce it"
                ) from None
        # Token ids differ in length and logits in their number of classes: pad the narrower.
        gap = values.shape[-1] - self.columns[name].shape[-1] if values.ndim > 1 else 0
        pad, padding_value = torch.nn.functional.pad, self.padding_values.get(name, 0)
        if gap > 0:
            self.columns[name] = pad(self.columns[name], (0, gap), value=padding_value)
        elif gap < 0:
            values = pad(values, (0, -gap), value=padding_value)
        pairs = torch.tensor(list(slot_to_row.items()), device="cpu")
        slots, rows = pairs.to(values.device, non_blocking=True).T
        self.columns[name].index_copy_(0, slots, values.detach().index_select(0, rows))

    def sample(self, count: int) -> "tuple[Any, torch.Tensor, torch.Tensor]":
        """Return up to `count` of the (x, y, z), without replacement."""
        slots = torch.randperm(len(self), device="cpu")[:count]
        batch: dict[str, Any] = {}
        for name, column in self.columns.items():
            if torch.is_tensor(column):
                batch[name] = column.index_select(0, slots.to(column.device, non_blocking=True))
            else:
                batch[name] = [column[slot] for slot in slots.tolist()]
        y, z = batch.pop("y"), batch.pop("z")
        return batch.get("x", batch), y, z

    def state_dict(self) -> "dict[str, Any]":
        columns = self.columns.items()
        filled = {k: c[: len(self)].clone() if torch.is_tensor(c) else dict(c) for k, c in columns}
        return {"seen": self.seen, "columns": filled}

    def load_state_dict(self, state: "dict[str, Any]") -> None:
        self.seen, self.columns = state["seen"], {}
        for name, values in state["columns"].items():
            if len(values) != len(self):
                raise ValueError(f"the state is of a buffer of another size than {self.size}")
            self.write_column(name, values, {slot: slot for slot in range(len(self))})


# ---- The networks --------------------------------------------------------------------------------


class ImageNetwork(nn.Module):
    """The paper's MLP. It reads bytes, which keeps the stream and the buffer small."""

    def __init__(self, pixel_count: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        first, second, last = nn.Linear(pixel_count, 100), nn.Linear(100, 100), nn.Linear(100, 10)
        for layer in (first, second, last):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        self.body, self.head = nn.Sequential(first, nn.ReLU(), second, nn.ReLU()), last
        self.is_bf16 = dtype == torch.bfloat16

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.is_bf16):
            hidden = self.body(images / 255)  # [B, pixels] -> [B, 100]
        return self.head(hidden.float())  # logits are stored, so they keep full precision


class TextNetwork(nn.Module):
    """An encoder and a linear head. It reads indices into `data`, so M holds no sentence."""

    def __init__(self, config: Config, encoder: common.Encoder) -> None:
        super().__init__()
        self.encoder, self.labels = encoder, list[str]()
        self.head = nn.Linear(encoder.feature_size, config.classes).to(encoder.device)
        self.memory: list[Example] = []  # between tasks, the sentence in each of M's slots
        self.data = encoder.tokenizer([])

    def forward(self, indices: Tensor) -> Tensor:
        return self.head(self.encoder(self.data[indices]))

    def predict_logits(self, batch: common.Batch) -> Tensor:
        with common.evaluation_mode(self):
            return self.head(self.encoder.extract_features(batch))[:, : len(self.labels)]


def grow_head(head: nn.Linear, class_count: int, optimizer: torch.optim.Optimizer) -> None:
    """Add outputs until there are `class_count`. The optimizer then restarts its head's state."""
    if class_count > head.out_features:
        added = nn.Linear(head.in_features, class_count - head.out_features).to(head.weight.device)
        for name, new_rows in added.named_parameters():
            old = getattr(head, name)
            setattr(head, name, new := nn.Parameter(torch.cat([old.data, new_rows.data])))
            optimizer.state.pop(old, None)
            for group in optimizer.param_groups:
                group["params"] = [new if p is old else p for p in group["params"]]
        head.out_features = class_count


class Learner:
    """What a checkpoint holds: a network with a linear `head`, its optimizer, and M."""

    def __init__(self, config: Config, network: Any, optimizer: torch.optim.Optimizer) -> None:
        self.network, self.optimizer = network, optimizer
        self.buffer = Reservoir(0 if config.method in ("sgd", "joint") else config.buffer_size)

    def get_state(self) -> common.State:
        state = {"model": self.network.state_dict(), "optimizer": self.optimizer.state_dict()}
        return state | {"buffer": self.buffer.state_dict()}

    def load_state(self, state: common.State) -> None:
        grow_head(self.network.head, len(state["model"]["head.weight"]), self.optimizer)
        self.network.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        device = self.network.head.weight.device
        columns = {name: column.to(device) for name, column in state["buffer"]["columns"].items()}
        self.buffer.load_state_dict(state["buffer"] | {"columns": columns})


def learn_text_task(
    learner: Learner, data: common.Batch, config: Config, logger: LossLogger
) -> None:
    network, buffer = learner.network, learner.buffer
    network.labels = list(dict.fromkeys([*network.labels, *common.group_by_label(data)]))
    grow_head(network.head, len(network.labels), learner.optimizer)
    network.data = data + network.encoder.tokenizer(network.memory)
    if len(buffer):  # M's sentences follow the task's in network.data, so slot i moves there
        buffer.columns["x"] = len(data) + torch.arange(buffer.size)
    targets = common.encode_labels(data, network.labels, network.encoder.device)
    sizes = config.batch_size, config.epochs, config.min_steps
    batches = common.sample_batch_indices(len(data), *sizes)
    stream = [(indices, common.select_rows(targets, indices)) for indices in batches]
    train_on_stream(network, learner.optimizer, buffer, stream, config, logger)
    if len(buffer):
        network.memory = network.data[buffer.columns["x"][: len(buffer)]].examples


# ---- The image streams. Tasks exist only here and in the evaluation ------------------------------


@dataclass(kw_only=True)
class ImageTask(common.Task[list[Example]]):
    make_batches: Callable[[], list[Pair]]  # one epoch
    eval_data: Pair
    classes: range | None = None  # its labels, if no other task has them


MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
MNIST_MD5 = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}


def load_mnist(directory: str, url: str, file_to_md5: dict[str, str]) -> tuple[Pair, Pair]:
    """Return the training and test data of a data set in MNIST's format."""

    def read_idx(path: Path) -> Tensor:
        content = torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8)
        return content[16:].view(-1, 784) if "images" in path.name else content[8:].long()

    x_train, y_train, x_test, y_test = (
        common.download_file(f"{directory}/{name}", url + name, read_idx, f"md5:{md5}")
        for name, md5 in file_to_md5.items()
    )
    return (x_train, y_train), (x_test, y_test)


def split_holdout(data: Pair, stride: int) -> tuple[Pair, Pair]:
    x, y = data
    is_held_out = torch.arange(len(y), device=y.device) % stride == 0
    return (x[~is_held_out], y[~is_held_out]), (x[is_held_out], y[is_held_out])


def load_images(name: str, dev: bool) -> tuple[Pair, Pair]:
    """Return the training and evaluation images, as bytes. `dev` holds out a tenth of the first."""
    if name == "seq-digits":
        x, y = map(torch.from_numpy, load_digits(return_X_y=True))
        train, test = split_holdout(((x * 255 / 16).byte(), y.long()), 5)
    else:
        train, test = load_mnist("mnist", MNIST_URL, MNIST_MD5)
    return split_holdout(train, 10) if dev else (train, test)


def make_shuffled_batches(data: Pair, batch_size: int) -> list[Pair]:
    x, y = data
    order = torch.randperm(len(y), device=x.device)
    return [(x.index_select(0, indices), y[indices]) for indices in order.split(batch_size)]


def concatenate_batches(batches: Iterable[Pair]) -> Pair:
    inputs, labels = zip(*batches, strict=True)
    return torch.cat(inputs), torch.cat(labels)


def rotate(images: Tensor, degrees: Tensor) -> Tensor:
    """Turn 28 × 28 images anticlockwise, by one angle or one each, to the nearest pixel."""
    cos, sin = degrees.deg2rad().cos()[:, None], degrees.deg2rad().sin()[:, None]
    pixels = torch.arange(784, device=images.device)
    down, right = pixels // 28 - 13.5, pixels % 28 - 13.5
    row = (cos * down + sin * right + 13.5).round().long()  # where each pixel comes from
    column = (cos * right - sin * down + 13.5).round().long()
    is_inside = (row >= 0) & (row < 28) & (column >= 0) & (column < 28)
    return images.gather(1, ((28 * row + column) * is_inside).expand_as(images)) * is_inside


def create_mnist_360(train: Pair, test: Pair, batch_size: int) -> tuple[list[Pair], Pair]:
    """Pairs of digits that rotate as they pass: (0, 1), (1, 2) … (8, 0), three times over."""

    def rotate_digit(data: Pair, digit: int, offset: float) -> Pair:
        is_digit = data[1] == digit
        [(x, y)] = make_shuffled_batches((data[0][is_digit], data[1][is_digit]), len(is_digit))
        # Eq. 9:  the c-th image of digit d turns by 360°·c/|d| + O_d
        return rotate(x, 360 * torch.arange(len(y), device=y.device) / len(y) + offset), y

    digits = [rotate_digit(train, d, (d - 1) * 30) for d in range(9)]  # a rotated 9 would be a 6
    groups = [list(zip(x.tensor_split(6), y.tensor_split(6), strict=True)) for x, y in digits]
    stream = []
    for first in [*range(9)] * 3:
        (x1, y1), (x2, y2) = groups[first].pop(0), groups[(first + 1) % 9].pop(0)
        while (r1 := len(y1)) + (r2 := len(y2)):
            # Eq. 7:  N₁ = min(round(B·r₁/(r₁ + r₂)), r₁),   r: the images left in a group
            n1 = min(round(batch_size * r1 / (r1 + r2)), r1)
            # Eq. 8:  N₂ = min(B − N₁, r₂)
            n2 = min(batch_size - n1, r2)
            stream.append((torch.cat([x1[:n1], x2[:n2]]), torch.cat([y1[:n1], y2[:n2]])))
            x1, y1, x2, y2 = x1[n1:], y1[n1:], x2[n2:], y2[n2:]
    return stream, concatenate_batches(rotate_digit(test, d, 0) for d in range(9))


def create_image_tasks(config: Config, *_: object) -> list[ImageTask]:
    device, name = common.select_device(config), config.data
    train, test = ((x.to(device), y.to(device)) for x, y in load_images(name, config.dev))
    if name == "mnist-360":
        batches, rotated = create_mnist_360(train, test, config.batch_size)
        return [
            ImageTask("all digits", data_hash=name, make_batches=batches.copy, eval_data=rotated)
        ]

    def create_task(index: int) -> ImageTask:
        # Sampled once and on the CPU: the same for training and test, and on any device.
        permutation, angle = torch.randperm(784).to(device), 180 * torch.rand(1).to(device)

        def transform(x: Tensor, y: Tensor) -> Pair:
            if name == "perm-mnist":
                return x.gather(1, permutation.expand_as(x)), y
            if name == "rot-mnist":
                return rotate(x, angle), y
            return x[y // 2 == index], y[y // 2 == index]

        return ImageTask(
            f"task {index + 1}",
            data_hash=f"{name} {index + 1}",
            make_batches=lambda: make_shuffled_batches(transform(*train), config.batch_size),
            eval_data=transform(*test),
            classes=range(2 * index, 2 * index + 2) if name.startswith("seq") else None,
        )

    return [create_task(index) for index in range(5 if name.startswith("seq") else 20)]


def iterate_epochs(tasks: list[ImageTask], config: Config) -> Iterator[Pair]:
    """Yield one task's stream, or for JOINT all tasks shuffled together."""
    for _ in range(config.epochs):
        batches = [batch for task in tasks for batch in task.make_batches()]
        if config.method == "joint":
            batches = make_shuffled_batches(concatenate_batches(batches), config.batch_size)
        yield from batches


# ---- A run ---------------------------------------------------------------------------------------


def iterate_task_groups(run: common.Run, config: Config) -> Iterator[list[Any]]:
    """Yield the tasks to train on next: one at a time, or for JOINT all at once."""
    if config.method == "joint" and run.completed_task_count:
        raise common.UserError("--method joint cannot add tasks to a run; train it from scratch")
    for task in run.iterate_remaining_tasks():
        if config.method != "joint":
            yield [task]
        elif task is run.tasks[-1]:
            yield run.tasks
        else:
            run.complete_task({})


def evaluate(network: nn.Module, labels: Sequence[object], run: common.Run) -> common.Metrics:
    """Return the accuracy on each task among all classes (Class-IL) and its own (Task-IL)."""
    task_count = len(run.seen_tasks)
    metrics: common.Metrics = {"accuracy": [None] * task_count, "task_il": [None] * task_count}
    for index, task in enumerate(run.seen_tasks if run.should_evaluate else []):
        if not isinstance(task, ImageTask):  # with --after, a completed task may have no images
            continue
        x, y = task.eval_data
        with common.evaluation_mode(network):  # a megabyte at a time, to fit a CPU's cache
            logits = torch.cat([network(part) for part in x.split(2**20 // x[0].numel())])
        targets, predictions = ([labels[i] for i in row.tolist()] for row in (y, logits.argmax(1)))
        run.record_predictions(task.name, range(1, len(y) + 1), targets, predictions)
        metrics["accuracy"][index] = common.compute_accuracy(targets, predictions)
        if task.classes:
            class_indices = task.classes.start + logits[:, task.classes].argmax(1)
            predictions = [labels[i] for i in class_indices.tolist()]
            metrics["task_il"][index] = common.compute_accuracy(targets, predictions)
    return metrics


def build_learner(config: Config, checkpoint: common.Checkpoint) -> Learner:
    if config.data in IMAGE_STREAMS:
        mlp = ImageNetwork(64 if config.data == "seq-digits" else 784, common.select_dtype(config))
        mlp.to(common.select_device(config))
        learner = Learner(config, mlp, torch.optim.SGD(mlp.parameters(), config.lr, fused=True))
    else:
        network = TextNetwork(config, common.load_encoder(config, checkpoint))
        network.labels, network.memory = checkpoint.state.get("labels", []), checkpoint.memory
        parameters = [p for name, p in network.named_parameters() if not name.startswith("head.")]
        optimizer = torch.optim.Adam(parameters, config.lr, fused=True)
        optimizer.add_param_group({"params": network.head.parameters(), "lr": 1e-3})  # departure 5
        learner = Learner(config, network, optimizer)
    if checkpoint.state:
        learner.load_state(checkpoint.state)
    return learner


def train_on_images(config: Config) -> None:
    for run in common.iterate_runs(config, create_image_tasks):
        learner = build_learner(config, run.checkpoint)
        network, optimizer, buffer = learner.network, learner.optimizer, learner.buffer
        for tasks in iterate_task_groups(run, config):
            stream = iterate_epochs(tasks, config)
            train_on_stream(network, optimizer, buffer, stream, config, run.logger)
            run.save_task(learner.get_state(), evaluate(network, range(10), run))


def train_on_text(config: Config) -> None:
    for run in common.iterate_runs(config, common.load_tasks):
        learner = build_learner(config, run.checkpoint)
        network = learner.network
        run.tokenize_tasks(network.encoder.tokenizer)
        for first, *others in iterate_task_groups(run, config):
            data = sum((task.train for task in others), first.train)
            learn_text_task(learner, data, config, run.logger)
            state = learner.get_state() | {"labels": network.labels}
            run.save_task(state, run.evaluate_classifier(network), network.memory)


def train(config: Config) -> common.JsonObject:
    """Train every seed, and return the content of results.json."""
    config = resolve_config(config)
    if config.data in IMAGE_STREAMS:
        train_on_images(config)
    else:
        train_on_text(config)
    return common.summarize_results(config.out)


def load(config: Config, memory: bool = True) -> nn.Module:
    """Return the network in `config.out`. For text, `network.memory` has M's sentences."""
    return build_learner(*common.load_trained(config, memory)).network.eval()


def predict(config: Config, rows: object) -> Iterator[common.JsonObject]:
    """Label a file, a DataFrame, dicts or strings with the text model in `config.out`."""
    config, checkpoint = common.load_trained(config, memory=False)
    if config.data in IMAGE_STREAMS:
        raise common.UserError(f"--predict labels text, but {config.out} was trained on images")
    return common.predict_rows(build_learner(config, checkpoint).network, rows, config.scores)


def main() -> None:
    common.run_cli(Config, __doc__, train, predict)


if __name__ == "__main__":
    main()

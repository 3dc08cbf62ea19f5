"""Distillation objectives side by side: how much each helps a student, and what it transfers.

A teacher learns from all the training images, shifted and jittered. A far smaller student learns
from a few of them, unaltered, under one of the objectives in objectives.py. It is evaluated for
accuracy, for fidelity to the teacher (Stanton et al. 2021, arXiv 2106.05945), and for the
properties that it inherits (Ojha et al. 2022, arXiv 2205.16004), against a baseline: the same
student trained with no teacher.

    python examples/distillation.py --objective kd
    python examples/distillation.py --objective dist --resume    # reuses the teacher and baseline
    python examples/distillation.py --objective all --data digits

This is not the papers' experiment, which has ResNets, CIFAR-100 and 240 epochs of SGD.

 1. The teacher has seen more images than the student, so that it has knowledge to transfer.
 2. The student's inputs are fixed, so the teacher's outputs are computed once.
 3. Every network trains with Adam, which tolerates the objectives' very different scales.
"""

# mypy: disable-error-code="misc"
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, get_args

import objectives
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
import der
from common import LossLogger, flag

type Images = tuple[Tensor, Tensor]  # [N, 1, side, side] from 0 to 1, and their labels
type LossFunction = Callable[[Tensor, float], Tensor]  # of a batch's indices and training_progress
Objective = Literal[
    "none", "kd", "review", "sskd", "gld", "crcd", "wsl", "tf-self", "tf-virtual", "eskd", "dist"
]
BATCH_SIZE = 64  # GLD's weight assumes it


@dataclass
class Config(common.Config):
    data: Literal["fashion-mnist", "digits"] = flag(
        "fashion-mnist", "the images; digits needs no download"
    )
    objective: Literal[Objective, "all"] = flag("kd", "the student's loss; none uses no teacher")
    rows: int = flag(None, "the student's training images (default: 2000; digits: 256)", 64)
    epochs: int = flag(40, "training epochs of the student", 1)
    teacher_epochs: int = flag(6, "training epochs of the teacher", 1)
    lr: float = flag(3e-2, "Adam's peak learning rate", 0)
    seeds: tuple[int, ...] = flag((0,), "random seeds: one student each, with one teacher", 0)
    out: str = flag(None, "parent of the teacher's and each objective's run (default: a new one)")
    resume: bool = flag(False, "keep the networks in --out, and train only the missing ones")
    # Shared flags that do not apply here.
    precision: ClassVar = "fp32"
    matrix: ClassVar
    after: ClassVar
    predict: ClassVar
    scores: ClassVar


# ---- The networks --------------------------------------------------------------------------------


class Outputs(NamedTuple):
    logits: Tensor  # z, [B, 10]
    features: Tensor  # f, [B, C]
    maps: list[Tensor]  # each stage's F, before its ReLU


class Network(nn.Module):
    """Three stages, each at half the last one's resolution; average pooling; a classifier."""

    def __init__(self, is_teacher: bool = False) -> None:
        super().__init__()
        self.widths = [32, 64, 128] if is_teacher else [16, 32, 64]
        self.stages = nn.ModuleList()
        for in_channels, width in pairwise([1, *self.widths]):
            layers = [nn.Conv2d(in_channels, width, 3, padding=1), nn.BatchNorm2d(width)]
            if is_teacher:
                layers += [nn.ReLU(), nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)]
            self.stages.append(nn.Sequential(*layers))
        self.classifier = nn.Linear(self.widths[-1], 10)

    def forward(self, images: Tensor) -> Outputs:
        maps = [self.stages[0](images)]
        for stage in self.stages[1:]:
            maps.append(stage(F.max_pool2d(maps[-1], 2).relu()))
        features = maps[-1].relu().mean((2, 3))
        return Outputs(self.classifier(features), features, maps)

    def extract_outputs(
        self, images: Tensor, select: Callable[[Outputs], Iterable[Tensor]]
    ) -> list[Tensor]:
        """Return what `select` takes from the outputs, for any number of images."""
        with common.evaluation_mode(self):
            chunks = [select(self(chunk)) for chunk in images.split(250)]
        return [torch.cat(column) for column in zip(*chunks, strict=True)]

    def predict_classes(self, images: Tensor) -> Tensor:
        return self.extract_outputs(images, lambda outputs: [outputs.logits.argmax(1)])[0]


# ---- Images --------------------------------------------------------------------------------------

FASHION_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
FASHION_MD5 = {
    "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
}


def load_images(config: Config) -> list[Images]:
    """Return the training images and the evaluation images."""
    device, side = common.select_device(config), 8 if config.data == "digits" else 28
    if config.data == "digits":
        splits = der.load_images("seq-digits", config.dev)
    else:
        (x, y), test_data = der.load_mnist("fashion-mnist", FASHION_URL, FASHION_MD5)
        dev_data = x[50_000:], y[50_000:]
        splits = (x[:50_000], y[:50_000]), dev_data if config.dev else test_data
    return [(x.to(device).view(-1, 1, side, side) / 255, y.to(device)) for x, y in splits]


def shift_images(images: Tensor) -> Tensor:
    """Translate each image by up to a tenth of its side, on each axis."""
    transforms = torch.eye(2, 3, device=images.device).repeat(len(images), 1, 1)
    transforms[:, :, 2].uniform_(-0.2, 0.2)  # the side runs from −1 to 1
    grid = F.affine_grid(transforms, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, "nearest", align_corners=False)


def jitter_images(images: Tensor) -> Tensor:
    """Change each image's contrast and brightness."""
    gain, offset = torch.rand(2, len(images), 1, 1, 1, device=images.device)
    return (images * (0.6 + 0.8 * gain) + 0.4 * (offset - 0.5)).clamp(0, 1)


def add_rotations(images: Tensor) -> Tensor:
    """[B, …] -> [4B, …]: each image, followed by its rotations by 90°, 180° and 270°."""
    return torch.stack([images.rot90(k, (2, 3)) for k in range(4)], 1).flatten(0, 1)


# ---- Training ------------------------------------------------------------------------------------


def minimize_loss(
    modules: list[nn.Module],
    compute_loss: LossFunction,
    example_count: int,
    epochs: int,
    lr: float,
    logger: LossLogger,
) -> None:
    """The one training loop. It drops each epoch's last, partial batch."""
    parameters = list(nn.ModuleList(modules).train().parameters())
    orders = [torch.randperm(example_count, device=parameters[0].device) for _ in range(epochs)]
    batches = [indices for order in orders for indices in order.split(BATCH_SIZE)]
    batches = [indices for indices in batches if len(indices) == BATCH_SIZE]
    optimizer = torch.optim.Adam(parameters, lr, fused=True)
    schedule = common.create_linear_schedule(optimizer, len(batches), 0.1)
    for step, indices in enumerate(logger.track_stage("learn", batches)):
        loss = compute_loss(indices, step / len(batches))
        logger.log(loss=loss)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def train_teacher(teacher: Network, data: Images, config: Config, logger: LossLogger) -> None:
    x, y = data

    def compute_loss(indices: Tensor, training_progress: float) -> Tensor:
        return F.cross_entropy(teacher(jitter_images(shift_images(x[indices]))).logits, y[indices])

    minimize_loss([teacher], compute_loss, len(y), config.teacher_epochs, config.lr, logger)


def build_auxiliary_module(objective: str, student: Network, teacher: Network) -> nn.Module:
    """Return the objective's own layers, which train with the student and are then discarded."""
    if objective == "review":
        return objectives.Review(*([*x.widths, x.widths[-1]] for x in (student, teacher)))
    if objective == "crcd":
        return objectives.CRCD(student.widths[-1], teacher.widths[-1])
    return nn.Identity()


def train_student(
    student: Network, teacher: Network, data: Images, config: Config, logger: LossLogger
) -> None:
    """Pass the objective what it needs from both networks. SSKD has a function of its own."""
    x, y = data
    map_count = 3 if config.objective in ("review", "gld") else 0  # the maps are large
    z_t, f_t, *maps_t = teacher.extract_outputs(
        x, lambda t: [t.logits, t.features, *t.maps[:map_count]]
    )
    auxiliary_module = build_auxiliary_module(config.objective, student, teacher).to(x.device)

    def compute_loss(indices: Tensor, training_progress: float) -> Tensor:
        s, labels = student(x[indices]), y[indices]
        t = Outputs(z_t[indices], f_t[indices], [maps[indices] for maps in maps_t])
        match config.objective:
            case "kd":
                return objectives.kd(s.logits, t.logits, labels)
            case "wsl":
                return objectives.weighted_soft_labels(s.logits, t.logits, labels)
            case "tf-self":
                return objectives.self_teacher(s.logits, t.logits, labels)
            case "tf-virtual":
                return objectives.virtual_teacher(s.logits, labels)
            case "eskd":
                return objectives.early_stopped(s.logits, t.logits, labels, training_progress)
            case "dist":
                return objectives.dist(s.logits, t.logits, labels)
            case "gld":
                local_s = objectives.global_and_local_logits(s.maps[-1].relu(), student.classifier)
                local_t = objectives.global_and_local_logits(t.maps[-1].relu(), teacher.classifier)
                return objectives.gld(local_s, local_t, labels)
            case "review":
                levels_s = [*(maps.relu() for maps in s.maps), s.features[:, :, None, None]]
                levels_t = [*t.maps, t.features[:, :, None, None]]
                return auxiliary_module(s.logits, levels_s, levels_t, labels, training_progress)
            case "crcd":
                g_s = objectives.feature_gradient(s.logits, student.classifier.weight, labels)
                g_t = objectives.feature_gradient(t.logits, teacher.classifier.weight, labels)
                elements_s, elements_t = [s.features, g_s], [t.features, g_t]
                return auxiliary_module(s.logits, elements_s, t.logits, elements_t, labels)
        return F.cross_entropy(s.logits, labels)

    modules = [student, auxiliary_module]
    minimize_loss(modules, compute_loss, len(y), config.epochs, config.lr, logger)


def train_sskd_student(
    student: Network, teacher: Network, data: Images, config: Config, logger: LossLogger
) -> None:
    """SSKD trains the teacher's projection head first, then the student."""
    x, y = data
    sskd = objectives.SSKD(student.widths[-1], teacher.widths[-1]).to(x.device)
    teacher_outputs = teacher.extract_outputs(add_rotations(x), lambda t: [t.logits, t.features])
    z_t, f_t = (output.unflatten(0, (-1, 4)) for output in teacher_outputs)  # [N, 4, ·]

    def compute_head_loss(indices: Tensor, training_progress: float) -> Tensor:
        return sskd.head_loss(f_t[indices])

    def compute_loss(indices: Tensor, training_progress: float) -> Tensor:
        s = student(add_rotations(x[indices]))
        z_s, f_s = (output.unflatten(0, (-1, 4)) for output in (s.logits, s.features))
        return sskd(z_s, f_s, z_t[indices], f_t[indices], y[indices])

    minimize_loss([sskd.teacher_head], compute_head_loss, len(y), 10, config.lr, logger)
    minimize_loss([student, sskd], compute_loss, len(y), config.epochs, config.lr, logger)


# ---- Measurements --------------------------------------------------------------------------------


class ModelDiagnostics(NamedTuple):
    """A network's behaviour on the evaluation images."""

    logits: Tensor
    activation_maps: Tensor  # for the target class, [N, H·W]
    noisy_predictions: Tensor  # under Gaussian noise, which no network was trained on
    invariance: dict[str, float]  # agreement between two augmentations of one image


def compute_agreement(first: Tensor, second: Tensor) -> float:
    return 100 * (first == second).float().mean().item()


@torch.no_grad()
def compute_diagnostics(network: Network, data: Images) -> ModelDiagnostics:
    x, y = data
    logits, maps = network.extract_outputs(x, lambda out: [out.logits, out.maps[-1].relu()])
    # The class-activation map:  CAM = ReLU(Σ_c W_yc·F_c)
    activation_maps = torch.einsum("nc,nchw->nhw", network.classifier.weight[y], maps).relu()
    torch.manual_seed(0)  # every network gets the same noise and augmentations
    noisy_predictions = network.predict_classes((x + 0.1 * torch.randn_like(x)).clamp(0, 1))
    invariance = {}
    for name, augment in {"shift": shift_images, "jitter": jitter_images}.items():
        first, second = (network.predict_classes(augment(x)) for _ in range(2))
        invariance[f"{name}_invariance"] = compute_agreement(first, second)
    return ModelDiagnostics(logits, activation_maps.flatten(1), noisy_predictions, invariance)


def compute_metrics(
    student: ModelDiagnostics, baseline: ModelDiagnostics, teacher: ModelDiagnostics, y: Tensor
) -> dict[str, float]:
    """All are in percent, except KL, which is in nats. A gain is over the baseline."""

    def measure_robustness(model: ModelDiagnostics) -> dict[str, float]:
        agreement = compute_agreement(model.noisy_predictions, teacher.noisy_predictions)
        return model.invariance | {"noisy_agreement": agreement}

    predictions = student.logits.argmax(1)
    student_similarity = F.cosine_similarity(student.activation_maps, teacher.activation_maps)
    baseline_similarity = F.cosine_similarity(baseline.activation_maps, teacher.activation_maps)
    metrics = {
        "accuracy": compute_agreement(predictions, y),
        "agreement": compute_agreement(predictions, teacher.logits.argmax(1)),
        "kl": objectives.soft_targets(student.logits, teacher.logits, 1).mean().item(),
        # Images whose CAM is nearer the teacher's than the baseline's is. A tie counts half.
        "cam_closer": 50 + 50 * (student_similarity - baseline_similarity).sign().mean().item(),
    }
    robustness, baseline_robustness = measure_robustness(student), measure_robustness(baseline)
    gains = {f"{name}_gain": robustness[name] - baseline_robustness[name] for name in robustness}
    return metrics | robustness | gains


# ---- A run ---------------------------------------------------------------------------------------


def choose_output_directory(config: Config) -> Path:
    """Return a new runs/NAME, NAME-2, …; with --resume or --overwrite, the newest that exists."""
    unnamed_flags = {"objective": None, "resume": None, "overwrite": None}
    new_path = common.resolve_config(replace(config, **unnamed_flags)).out  # type: ignore[arg-type]
    stem, _, number = new_path.rpartition("-")
    if (config.resume or config.overwrite) and number.isdecimal() and Path(stem).is_dir():
        return Path(stem if number == "2" else f"{stem}-{int(number) - 1}")
    return Path(new_path)


def resolve_config(config: Config) -> Config:
    """Return a copy with a value for every flag. --resume takes them from the runs in --out."""
    root = Path(config.out or choose_output_directory(config))
    source = root / ("none" if common.find_checkpoints(root / "none") else "teacher")
    config = replace(config, out=str(source), objective=config.objective or "kd")
    config = replace(common.resolve_config(config), out=str(root))
    return config.apply_defaults({"rows": 256 if config.data == "digits" else 2000})


def create_run_configs(config: Config) -> dict[str, Config]:
    """Return the config of each run in --out, in the order of training."""
    teacher_out = str(Path(config.out, "teacher"))
    configs = {"teacher": replace(config, out=teacher_out, objective="none", seeds=(0,))}
    for name in get_args(Objective) if config.objective == "all" else ("none", config.objective):
        configs[name] = replace(config, out=str(Path(config.out, name)), objective=name)
    return configs


def train(config: Config) -> dict[str, common.JsonObject]:
    """Train the teacher, the baseline and the students. Return each one's results.json, by name."""
    config = resolve_config(config)
    (x, y), eval_data = load_images(config)
    if config.rows > len(y):
        raise common.UserError(f"--rows must be at most {len(y)} with --data {config.data}")
    student_data = x[: config.rows], y[: config.rows]
    diagnose = cache(lambda network: compute_diagnostics(network, eval_data))

    @cache
    def load_network(name: str, seed: int) -> Network:
        network = Network(is_teacher=name == "teacher").to(x.device)
        network.load_state_dict(common.load_checkpoint(Path(config.out, name), seed).state)
        return network

    def train_network(name: str, run_config: Config) -> common.JsonObject:
        task = common.Task[Images](name, data_hash=config.data)
        for run in common.iterate_runs(run_config, lambda *_: [task]):
            # It is built first, so that every objective starts from the same weights.
            network = Network(is_teacher=name == "teacher").to(x.device)
            teacher = network if name == "teacher" else load_network("teacher", 0)
            baseline = network if name in ("teacher", "none") else load_network("none", run.seed)
            for _ in run.iterate_remaining_tasks():
                if name == "teacher":
                    train_teacher(network, (x, y), run_config, run.logger)
                elif name == "sskd":
                    train_sskd_student(network, teacher, student_data, run_config, run.logger)
                else:  # tf-self learns from the baseline, but is measured as the others are
                    source = baseline if name == "tf-self" else teacher
                    train_student(network, source, student_data, run_config, run.logger)
                diagnostics = diagnose(network), diagnose(baseline), diagnose(teacher)
                run.save_task(network.state_dict(), compute_metrics(*diagnostics, eval_data[1]))
        return common.summarize_results(run_config.out)

    return {name: train_network(name, c) for name, c in create_run_configs(config).items()}


def main() -> None:
    common.run_cli(Config, __doc__, train)


if __name__ == "__main__":
    main()

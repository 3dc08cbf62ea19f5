"""Class means: adapt the encoder once, freeze it, and from then on keep only running sums.

After the first task it takes no gradient step and stores no example, and the later tasks' order
makes no difference. It is streaming linear discriminant analysis (Hayes and Kanan 2020), on an
encoder adapted to the first task alone (Panos et al. 2023) and read at a prompt's masks (Schick and
Schütze 2021). To start a method of your own from common.py, copy this file.

    python examples/class_means.py --shots 5

    x  an example's features, [d]   μ_c  class c's mean, of n_c examples
    w  an example's weight          W_c  class c's weight: the number of tasks that have it
    S  the within-class covariance  P    S, shrunk and inverted

--shrinkage (λ), --noise (κ) and --prior (π) are selected on held-out training examples, unless they
are given. Of those examples too, only sums are kept. If most classes have one example, λ is 3 and κ
is estimated from the class means.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

import common
from common import Batch, Example, LossLogger, flag

type Sums = dict[str, Tensor]

PROMPTS = {
    "relation": "[SEP] HEAD [MASK] TAIL . TAIL is the [MASK] of HEAD .",
    "aspect": "The ASPECT is [MASK] .",
}
# The candidates for λ, for π's largest penalty on a logit, and for the scale of the confidence.
SHRINKAGES = [10, 3, 1, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001]
PENALTIES = [1, 0, 2, 3, 4, 6, 8, 12, 16, 24]  # a tie selects the first
LOGIT_SCALES = torch.logspace(0, 3, 31, dtype=torch.float64)


@dataclass
class Config(common.TextConfig):
    epochs: int = flag(None, "training epochs in the first task; 0 skips them (default: 2)", 0)
    min_steps: int = flag(None, "minimum batches in the first task (default: 40; --epochs: 0)", 0)
    batch_size: int = flag(16, "examples in a batch of the first task", 1)
    lr: float = flag(None, "the encoder's peak learning rate (default: 2e-5; LoRA: 3e-4)", 0)
    skip_layers: int = flag(1, "number of the encoder's last layers to remove", 0)
    fourier: int = flag(0, "random Fourier directions, for dozens of examples a class", 0, 5000)
    shrinkage: float | None = flag(None, "λ: shrinkage of S (default: selected on the data)", 1e-3)
    noise: float | None = flag(None, "κ: correction for noisy means (default: selected)", 0)
    prior: float | None = flag(None, "π: preference for recurring classes (default: selected)", 0)

    fixed_after_first_task = common.TextConfig.fixed_after_first_task | {"skip_layers", "fourier"}


def resolve_config(config: Config) -> Config:
    """Return a copy with the defaults applied."""
    min_steps = 40 if config.epochs is None else 0
    config = common.resolve_config(config)
    lr = 3e-4 if config.lora_rank else 2e-5
    return config.apply_defaults({"epochs": 2, "min_steps": min_steps, "lr": lr})


# ---- The formulas --------------------------------------------------------------------------------


def accumulate_statistics(sums: Sums, x: Tensor, targets: Tensor, class_count: int) -> Sums:
    """Return `sums` plus one task. w is 1 over the class's examples in the task."""
    x, is_member = x.double(), F.one_hot(targets, class_count).double()  # [N, d], [N, C]
    w = is_member / is_member.sum(0).clamp(min=1)
    # For each class:  W_c = Σ w,   Σ w²,   Σ w·x
    totals = {"weight": w.sum(0), "squares": w.square().sum(0), "x": w.T @ x}
    for name in totals.keys() & sums.keys():
        totals[name][: len(sums[name])] += sums[name]  # the earlier classes come first
    # Over all classes:  Σ w·xxᵀ
    totals["outer"] = sums.get("outer", 0) + x.T @ (w.sum(1, keepdim=True) * x)
    return sums | totals


def compute_class_means(sums: Sums) -> tuple[Tensor, Tensor]:
    # μ_c = Σ w·x / W_c,   n_c = W_c² / Σ w²
    return sums["x"] / sums["weight"][:, None], sums["weight"].square() / sums["squares"]


def iterate_whitenings(sums: Sums, shrinkages: Iterable[float]) -> Iterator[tuple[Tensor, Tensor]]:
    """For each λ, yield A with P = AAᵀ, and tr(PS): the mean squared distance within a class."""
    means, _ = compute_class_means(sums)
    # S = (Σ w·xxᵀ − Σ_c W_c μ_c μ_cᵀ) / Σ_c W_c = V·diag(e)·Vᵀ
    covariance = (sums["outer"] - sums["x"].T @ means) / sums["weight"].sum()
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    for shrinkage in shrinkages:
        # P = (S + λ·mean(e)·I)⁻¹ = V·diag(e + λ·mean(e))⁻¹·Vᵀ
        shrunk = eigenvalues + shrinkage * eigenvalues.mean().clamp(min=1e-6)
        yield eigenvectors / shrunk.sqrt(), (eigenvalues / shrunk).sum().clamp(min=1e-9)


def compute_distances(x: Tensor, means: Tensor, whitening: Tensor) -> Tensor:
    # d_c = (x − μ_c)ᵀP(x − μ_c) = ‖Aᵀx − Aᵀμ_c‖²                                  [N, d] -> [N, C]
    return torch.cdist(x @ whitening, means @ whitening).square()


def compute_logits(distances: Tensor, counts: Tensor, trace: Tensor, noise: float) -> Tensor:
    # Noise in a mean of n examples adds about tr(PS)/n to each d_c, and so hides rare classes.
    # logit_c = −½(d_c − κ·tr(PS)/n_c),   to which the prior adds π·log W_c
    return -0.5 * (distances - noise * trace / counts)


def normalize_logits(logits: Tensor, distances: Tensor, trace: Tensor) -> Tensor:
    """Divide by the predicted class's distance, which lowers the confidence far from all means."""
    return logits / (distances.gather(1, logits.argmax(1, keepdim=True)) + trace)


# ---- Selecting λ, κ and π ------------------------------------------------------------------------


def estimate_noise(distances: Tensor, counts: Tensor, trace: Tensor, targets: Tensor) -> float:
    """κ is not selected by a loss: a new task's examples would only ever favour its own classes."""
    # For a held-out example of class y:  d_y ≈ κ·tr(PS)·(1 + 1/n_y)
    ratios = distances / (trace * (1 + 1 / counts))
    median = ratios.gather(1, targets[:, None]).median().item()
    return min(median, 100)  # tr(PS) is 0 if each class's examples are all equal


def estimate_one_shot_noise(sums: Sums, shrinkage: float) -> float:
    """A class of one example has none to hold out, but its mean is a query for the other classes.

    Return the κ at which one-shot classes win these queries in proportion to their number.
    """
    means, counts = compute_class_means(sums)
    is_single = counts < 1.5
    if is_single.all() or is_single.sum() < 2:
        return 2.0  # select_settings' default; there is nothing to compare
    [(whitening, trace)] = iterate_whitenings(sums, [shrinkage])
    distances = compute_distances(means, means, whitening).fill_diagonal_(torch.inf)[is_single]
    # With κ·tr(PS)/n_c taken as 0 for the larger classes, a one-shot class wins a query if
    # κ > (min d over the one-shot classes − min d over the larger classes) / tr(PS)
    thresholds = (distances[:, is_single].amin(1) - distances[:, ~is_single].amin(1)) / trace
    one_shot_fraction = is_single.double().mean()
    return thresholds.quantile(one_shot_fraction).clamp(0, 100).item()


def list_priors(sums: Sums, config: Config) -> list[float]:
    """Return π for each of PENALTIES. The penalty, unlike π, keeps its effect as the W_c grow."""
    log_range = (sums["weight"].max() / sums["weight"].min()).log().item()
    if config.prior is not None:
        return [config.prior]
    return [penalty / log_range for penalty in PENALTIES] if log_range > 1e-6 else [1.0]


def compute_calibration_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy at each of LOGIT_SCALES."""
    # Smoothing, as in Platt's scaling, keeps a few correct predictions from meaning certainty.
    smoothed = F.one_hot(targets, logits.shape[1]) + 1 / ((len(logits) + 1) * logits.shape[1])
    log_probabilities = (LOGIT_SCALES[:, None, None] * logits).log_softmax(2)  # [31, N, C]
    return -(F.normalize(smoothed, p=1) * log_probabilities).sum(2).mean(1)


def evaluate_candidates(sums: Sums, x: Tensor, targets: Tensor, config: Config) -> Sums:
    """Return what a task's held-out examples add to the sums. The axes are λ, π and the scale."""
    means, counts = compute_class_means(sums)
    shrinkages = [config.shrinkage] if config.shrinkage else SHRINKAGES
    noises, scores, losses = [], [], []
    for whitening, trace in iterate_whitenings(sums, shrinkages):
        distances = compute_distances(x, means, whitening)
        noises.append(estimate_noise(distances, counts, trace, targets))
        noise = noises[-1] if config.noise is None else config.noise
        for prior in list_priors(sums, config):
            logits = compute_logits(distances, counts, trace, noise) + prior * sums["weight"].log()
            scores.append(common.compute_macro_f1(targets.tolist(), logits.argmax(1).tolist()))
            logits = normalize_logits(logits, distances, trace)
            losses.append(compute_calibration_losses(logits, targets))
    weight = len(x) * sums["weight"].sum()  # a later task is nearer to the final model
    return {
        "held_out_weight": weight,
        "noise": weight * torch.tensor(noises),
        "macro_f1": torch.tensor(scores).view(len(shrinkages), -1),  # each task counts alike
        "surprise": weight * torch.stack(losses).view(len(shrinkages), -1, len(LOGIT_SCALES)),
    }


def select_settings(sums: Sums, config: Config) -> tuple[Any, float]:
    """Return `config` with values for λ, κ and π, and the logits' scale (0 if there is none)."""
    defaults = {"shrinkage": 3.0, "noise": 2.0, "prior": 1.0}
    if "surprise" not in sums:  # no example could be held out
        return config.apply_defaults(defaults), 0.0
    shape = len(SHRINKAGES), len(PENALTIES)
    # Each λ takes the π with the best macro-F1. Cross-entropy, being less noisy, then selects λ.
    prior_indices = sums.get("macro_f1", torch.zeros(1)).expand(shape).argmax(1)
    losses = sums["surprise"].expand(*shape, -1)[torch.arange(shape[0]), prior_indices]
    index = SHRINKAGES.index(defaults["shrinkage"])
    _, counts = compute_class_means(sums)
    if counts.median() < 1.5:
        defaults["noise"] = estimate_one_shot_noise(sums, config.shrinkage or SHRINKAGES[index])
    elif "noise" in sums:
        # The model has more examples than any validation had, so it takes the next smaller λ.
        index = min(int(losses.amin(1).argmin()) + 1, len(SHRINKAGES) - 1)
        priors = list_priors(sums, config)
        defaults["shrinkage"] = SHRINKAGES[index]
        defaults["noise"] = float(sums["noise"].expand(shape[0])[index] / sums["held_out_weight"])
        defaults["prior"] = priors[prior_indices[index]] if len(priors) > 1 else priors[0]
    return config.apply_defaults(defaults), float(LOGIT_SCALES[losses[index].argmin()])


class Classifier:
    """x -> logits, from the sums alone."""

    def __init__(self, sums: Sums, config: Config) -> None:
        self.settings, self.logit_scale = select_settings(sums, config)
        self.means, self.counts = compute_class_means(sums)
        [(self.whitening, self.trace)] = iterate_whitenings(sums, [self.settings.shrinkage])
        self.log_prior = self.settings.prior * sums["weight"].log()

    def __call__(self, x: Tensor) -> Tensor:
        distances = compute_distances(x, self.means, self.whitening)
        logits = compute_logits(distances, self.counts, self.trace, self.settings.noise)
        logits += self.log_prior
        if not self.logit_scale:
            return logits
        return self.logit_scale * normalize_logits(logits, distances, self.trace)


# ---- The model -----------------------------------------------------------------------------------


class PromptTokenizer(common.Tokenizer):
    """[CLS] sentence prompt [SEP], pooled at any start markers and at the prompt's masks."""

    def __init__(self, base: common.Tokenizer, position_count: int) -> None:
        super().__init__(base.pretrained, base.kind, base.max_length, is_causal=False)
        self.marker_ids, self.position_count = base.marker_ids, position_count
        self.template = self.backend.encode("a")  # an aspect is in the prompt, not in a pair
        self.span_count = 4 if self.kind == "relation" else 1

    def encode_example(self, example: Example) -> tuple[list[int], list[int], list[common.Span]]:
        mask_id, sep_id = self.pretrained.mask_token_id, self.pretrained.sep_token_id
        entities = [example.text[start:end] for start, end in example.entities]
        names = dict(zip(("HEAD", "TAIL"), entities, strict=False)) | {"ASPECT": example.aspect}
        prompt_ids = []
        for word in PROMPTS[self.kind].split():
            word_ids, _ = self.tokenize_text(word if word == "." else " " + names.get(word, word))
            word_ids = word_ids[: self.position_count // 16]
            prompt_ids += {"[MASK]": [mask_id], "[SEP]": [sep_id]}.get(word, word_ids)
        spare_count = self.position_count - 2 - self.max_length  # RoBERTa's positions start at 2
        sentence_ids, _ = self.mark_and_crop(example, max(len(prompt_ids) - spare_count, 0))
        ids = [self.pretrained.cls_token_id, *sentence_ids, *prompt_ids, sep_id]
        type_ids = [int(index > ids.index(sep_id)) for index in range(len(ids))]
        anchor_ids = [*self.marker_ids[::2], mask_id]
        anchors = [i for anchor in anchor_ids for i, token in enumerate(ids) if token == anchor]
        return ids, type_ids, [(index, index + 1) for index in anchors]


class Model:
    """Sentence -> x -> logits. It removes the encoder's last layers and sets its tokenizer."""

    def __init__(self, config: Config, encoder: common.Encoder) -> None:
        self.config, self.encoder, tokenizer = config, encoder, encoder.tokenizer
        layers: Any = next((x for x in encoder.modules() if isinstance(x, nn.ModuleList)), [])
        del layers[max(1, len(layers) - config.skip_layers) :]
        has_window = tokenizer.kind == "aspect" and tokenizer.aspect_window
        if tokenizer.kind in PROMPTS and not has_window and not tokenizer.is_causal:
            position_count = getattr(encoder.model.config, "max_position_embeddings", 512)
            encoder.tokenizer = PromptTokenizer(tokenizer, position_count)
        self.labels: list[str] = []
        self.sums: Sums = {}
        self.classifier: Classifier | None = None  # built on demand, once for each task
        self.feature_cache = WeakIdKeyDictionary()  # by Batch; valid since the encoder is frozen

    def extract_features(self, batch: Batch) -> Tensor:
        if batch not in self.feature_cache:
            self.feature_cache[batch] = self.encoder.extract_features(batch).cpu()
        x = self.feature_cache[batch]
        # Random Fourier features (Rahimi and Recht 2007):  [cos Ωx̂, sin Ωx̂],  Ω ~ N(0, 1), fixed
        omega = torch.from_numpy(np.random.RandomState(0).randn(x.shape[1], self.config.fourier))
        angles = F.normalize(x).double() @ omega
        return torch.cat([angles.cos(), angles.sin()], 1) if self.config.fourier else x.double()

    def predict_logits(self, batch: Batch) -> Tensor:
        self.classifier = self.classifier or Classifier(self.sums, self.config)
        return self.classifier(self.extract_features(batch))

    def get_state(self) -> common.State:
        return {"model": self.encoder.state_dict(), "sums": self.sums, "labels": self.labels}

    def load_state(self, state: common.State) -> None:
        self.encoder.load_state_dict(state["model"])
        self.sums, self.labels, self.classifier = state["sums"], state["labels"], None


# ---- Training ------------------------------------------------------------------------------------


def adapt_encoder(encoder: common.Encoder, data: Batch, config: Config, logger: LossLogger) -> None:
    """Plain training on the first task, through a head that is then discarded."""
    labels = list(common.group_by_label(data))
    head = nn.Linear(encoder.feature_size, len(labels), device=encoder.device)
    nn.init.zeros_(head.weight)  # a random head would first move the features at random
    optimizer = torch.optim.Adam(encoder.train().parameters(), config.lr, fused=True)
    optimizer.add_param_group({"params": head.parameters(), "lr": 1e-3})
    duration = config.epochs, config.min_steps
    batches = common.sample_batch_indices(len(data), config.batch_size, *duration)
    schedule = common.create_linear_schedule(optimizer, len(batches), warmup_fraction=0.1)
    for indices in logger.track_stage("adapt", batches):
        batch = data[indices]
        targets = common.encode_labels(batch, labels, encoder.device)
        loss = F.cross_entropy(head(encoder(batch)), targets)
        logger.log(loss=loss)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def validate_on_held_out(model: Model, x: Tensor, targets: Tensor, config: Config) -> None:
    """Hold out every third example of each class, or the second of two, and add their metrics."""
    is_member = F.one_hot(targets)
    rank = (is_member * is_member.cumsum(0)).sum(1)  # within the class, from 1
    is_held_out = (rank % 3 == 0) | ((rank == 2) & (is_member.sum(0)[targets] == 2))
    is_kept = ~is_held_out
    sums = accumulate_statistics(model.sums, x[is_kept], targets[is_kept], len(model.labels))
    _, counts = compute_class_means(sums)
    if is_held_out.any() and counts.max() > 1.5:  # S needs two examples of a class
        metrics = evaluate_candidates(sums, x[is_held_out], targets[is_held_out], config)
        model.sums |= {name: model.sums.get(name, 0) + metrics[name] for name in metrics}


def learn_task(model: Model, data: Batch, config: Config, logger: LossLogger) -> None:
    if config.epochs and not model.labels:
        adapt_encoder(model.encoder, data, config, logger)
    model.labels = list(dict.fromkeys([*model.labels, *common.group_by_label(data)]))
    x = model.extract_features(data)
    targets = common.encode_labels(data, model.labels, x.device)
    validate_on_held_out(model, x, targets, config)
    model.sums = accumulate_statistics(model.sums, x, targets, len(model.labels))
    model.classifier = None


# ---- A run ---------------------------------------------------------------------------------------


def build_model(config: Config, checkpoint: common.Checkpoint) -> Model:
    model = Model(config, common.load_encoder(config, checkpoint))
    if checkpoint.state:
        model.load_state(checkpoint.state)
    return model


def train(config: Config) -> common.JsonObject:
    """Train every seed, and return the content of results.json."""
    config = resolve_config(config)
    for run in common.iterate_runs(config, common.load_tasks):
        model = build_model(config, run.checkpoint)
        run.tokenize_tasks(model.encoder.tokenizer)
        for task in run.iterate_remaining_tasks():
            learn_task(model, task.train, config, run.logger)
            run.save_task(model.get_state(), run.evaluate_classifier(model))
        selected, _ = select_settings(model.sums, config)
        flags = "--shrinkage {shrinkage:g} --noise {noise:.3g} --prior {prior:.3g}"
        common.log_message(f"seed {run.seed} classifies with {flags.format_map(vars(selected))}")
    return common.summarize_results(config.out)


def load(config: Config) -> Model:
    """Return the model in `config.out`."""
    return build_model(*common.load_trained(config))


def predict(config: Config, rows: object) -> Iterator[common.JsonObject]:
    """Label a file, a DataFrame, dicts or strings with the model in `config.out`."""
    return common.predict_rows(load(config), rows, config.scores)


def main() -> None:
    common.run_cli(Config, __doc__, train, predict)


if __name__ == "__main__":
    main()

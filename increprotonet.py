"""IncreProtoNet: add new relations from a few examples each, with no retraining.

Ren, Cai, Chen, Wang and Li. A Two-phase Prototypical Network Model for Incremental Few-shot
Relation Classification. COLING 2020, aclanthology.org/2020.coling-main.142.

Phase 1 learns the base relations from plenty of data, as prototypes in the space of an encoder f.
That space suits novel relations badly, so phase 2 freezes it and trains a second encoder g, on
episodes in which some base relations act as novel. A query is a blend of its f and its g, weighted
by which space it fits better. A new relation then costs one mean over its examples.

    python increprotonet.py --shots 5

Symbols. Formulas go by the paper's names, and follow the authors' code.

    E(x)  token features           p_r   a base prototype      d  squared Euclidean distance
    f, g  the CNN and the MetaCNN  p′_n  a novel prototype     q  a query, z its blend
    m_r   a learned centre         K     support examples      Q, R, N  queries, base, novel

Departures from the paper and its authors' code.

 1. Checkpoints are chosen on validation data (authors' code: test data). Phase 1 validates on
    prototypes of 20 examples. Phase 2 chooses by the harmonic mean of Base and Novel, among those
    whose Base is within 4 points of phase 1's.
 2. p_r is the paper's mean over r's examples (authors' code: the 100 nearest m_r), without dropout.
 3. Max-pooling sees no padding, and a long sentence is cropped around its entities, not cut short.
 4. Above a Hugging Face encoder, f learns 4 times and m_r 60 times as fast, being new.
    Gradients are clipped to norm 1, there is no dropout above E, and markers start as brackets.
 5. Triplets are sampled from the episode's own queries, so they cost no further pass.
 6. E is frozen after phase 1, so it is computed once, without dropout, and kept in half precision.
 7. For GloVe, words are split at punctuation as well, so that raw text works.
 8. GloVe's phase 1 has λ = 2 and dropout on f, chosen on validation data. At λ = 0.1 the examples
    lie far from m_r, so their mean p_r classifies worse, and Novel collapses in phase 2.
    Its phase 2 lowers the authors' learning rate of 0.1 for under 5 shots or under 4 episodes.
 9. The default recipe has 3% of the authors' phase 1 and 4% of their phase 2: `--recipe authors`.
"""

from __future__ import annotations

import copy
import hashlib
import math
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import harmonic_mean
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

import common
from common import Batch, Example, LossLogger, Task, UserError, flag, group_by_label, select_rows

type Groups = dict[str, Tensor]  # example indices, by relation
type Embed = Callable[[Tensor], Tensor]  # f or g, of example indices: [N] -> [N, 230]

FILTER_COUNT, QUERIES_PER_CLASS, VALIDATION_EPISODES = 230, 5, 200
TRAINING_BASE_COUNT = 30  # relations that act as base in a training episode


@dataclass
class Config(common.TextConfig):
    data: Any = flag("fewrel", "fewrel, or a directory whose first task has the base relations")
    vectors: str | None = flag(None, "a GloVe text file, used in fp32 in place of --encoder")
    method: Literal["increprotonet", "deepprotonet", "protonet"] = flag(
        "increprotonet", "deepprotonet uses f in place of g; protonet also trains f on episodes"
    )
    recipe: Literal["short", "authors"] = flag("short", "the row of RECIPES to apply on fewrel")
    alignment: bool = flag(True, "use prototype attention alignment, not z = (f + g)/2")
    triplet: bool = flag(True, "train on the triplet loss")
    base: str | None = flag(None, "a run whose phase 1 to reuse; seeds that it lacks share one")
    base_steps: int = flag(None, "training steps in phase 1 (short: 750)", 1)
    batch_size: int = flag(None, "examples in a batch of phase 1 (short: 32)", 1)
    lr: float = flag(None, "learning rate in phase 1 (short: 5e-5; LoRA: 3e-4)", 0)
    rows: int = flag(None, "maximum examples per relation for p_r and phase 2 (short: 100)", 2)
    meta_steps: int = flag(None, "training steps in phase 2 (short: 600)", 1)
    meta_episodes: int = flag(None, "episodes in a step of phase 2 (short: 1)", 1)
    meta_lr: float = flag(None, "phase 2's learning rate (2e-3; 1 shot: 1e-3; GloVe: 0.1)", 0)
    margin: float = flag(None, "margin of the triplet loss (default: 3; 1 shot: 10)", 0)
    test_episodes: int = flag(2000, "test episodes, each with all base and 5 novel relations", 1)
    support: str | None = flag(None, "with --predict, a file of the novel relations' examples")
    after: ClassVar[None] = None  # type: ignore[misc]  # --support adds relations
    shuffle: ClassVar[bool] = False  # type: ignore[misc]  # each episode samples its own shots

    runtime_flags = common.Config.runtime_flags | {"base", "support"}


RECIPE_FLAGS = ("base_steps", "batch_size", "lr", "rows", "meta_steps", "meta_episodes")
RECIPES = {
    "short": (750, 32, 5e-5, 100, 600, 1),
    "authors": (8000, 100, 2e-5, 700, 4000, 4),
    "vectors": (25_000, 100, 0.1, 700, 4000, 4),  # the authors' settings for GloVe
    "directory": (200, 32, 5e-5, 700, 200, 1),
    "directory vectors": (2000, 32, 0.1, 700, 200, 1),
}


def resolve_config(config: Config) -> Config:
    """Return a copy with a value for every flag. Those of phase 1 come from --base, if given."""
    stored = common.load_checkpoint(config.base, device="meta").config if config.base else {}
    names = {"encoder", "lora_rank", "vectors", "base_steps", "batch_size", "lr", "rows"}
    config = common.resolve_config(config, {name: stored.get(name) for name in names})
    for name in names - {"encoder"} if stored else ():  # the encoder is compared by its hash
        if getattr(config, name) != stored.get(name):
            raise UserError(f"--base {config.base} has another {common.format_flag(name)}")
    if stored and (stored["method"] == "protonet") != (config.method == "protonet"):
        raise UserError("--method protonet has a phase 1 of its own; omit --base")
    recipe: str = "vectors" if config.vectors else config.recipe
    if config.data != "fewrel":
        recipe = "directory vectors" if config.vectors else "directory"
    defaults = dict(zip(RECIPE_FLAGS, RECIPES[recipe], strict=True))
    defaults["meta_lr"], defaults["margin"] = (1e-3, 10.0) if config.shots == 1 else (2e-3, 3.0)
    if config.lora_rank:
        defaults["lr"] = 3e-4
    if config.vectors:
        config.precision, defaults["margin"] = "fp32", 5.0
        # The authors' 0.1 suits 4 episodes of 5 shots. With fewer of either, Novel collapses.
        episode_count = config.meta_episodes or defaults["meta_episodes"]
        shot_count = min(config.shots or 5, 5)
        defaults["meta_lr"] = 0.1 * episode_count * shot_count / (4 * 5)  # departure 8
    return config.apply_defaults(defaults)


# ---- The formulas --------------------------------------------------------------------------------


def compute_squared_distances(points: Tensor, prototypes: Tensor) -> Tensor:
    # d(a, b) = ‖a − b‖² = ‖a‖² − 2a·b + ‖b‖²                     [Q, 230], [R, 230] -> [Q, R]
    return points.square().sum(1, True) - 2 * points @ prototypes.T + prototypes.square().sum(1)


def deep_prototype_loss(f: Tensor, centres: Tensor, targets: Tensor, weight: float = 0.1) -> Tensor:
    """Phase 1: be nearest to the target's centre, and also near it, to leave space for others."""
    d = compute_squared_distances(f, centres)
    # L = CE(−d(f(x), m_r), y) + λ·d(f(x), m_y)/230,   λ = `weight`                  (departure 8)
    return F.cross_entropy(-d, targets) + weight * d.gather(1, targets[:, None]).mean() / f.shape[1]


def compute_prototypes(embed: Embed, groups: Iterable[Tensor]) -> Tensor:
    """One point for each relation: by f for a base relation, by g for a novel one."""
    groups = list(groups)
    vectors = embed(torch.cat(groups)).split([len(group) for group in groups])
    # p_r = mean of f over r's examples;   p′_n = mean of g over n's K examples        (departure 2)
    return torch.stack([part.mean(0) for part in vectors])


def attention(queries: Tensor, prototypes: Tensor) -> Tensor:
    """The nearest that a space's prototypes come to explaining each query."""
    # v = Σ_r softmax_r(−d(q, p_r))·p_r
    return F.softmax(-compute_squared_distances(queries, prototypes), 1) @ prototypes  # [Q, 230]


def align(f: Tensor, g: Tensor, base: Tensor, novel: Tensor) -> Tensor:
    """Prototype attention alignment: favour the space whose prototypes explain the query better."""
    base_distance = (f - attention(f, base)).square().sum(1)
    novel_distance = (g - attention(g, novel)).square().sum(1)
    # (w_b, w_n) = softmax(−d(f(q), v_base), −d(g(q), v_novel))
    weights = F.softmax(-torch.stack([base_distance, novel_distance], 1), 1)  # [Q, 2]
    # z = w_b·f(q) + w_n·g(q)
    return weights[:, :1] * f + weights[:, 1:] * g


def classify(f: Tensor, g: Tensor, base: Tensor, novel: Tensor, alignment: bool) -> Tensor:
    """One prediction among the base and the novel relations together."""
    z = align(f, g, base, novel) if alignment else (f + g) / 2
    # logits = −d(z, ·) over the base and the novel prototypes
    return -compute_squared_distances(z, torch.cat([base, novel]))  # [Q, R + N]


def triplet_loss(positive: Tensor, negative: Tensor, margin: float) -> Tensor:
    """Keep a novel prototype nearer to its own queries than to others. It takes their distances."""
    # L = mean max(0, margin + d(z(pos), p′_n) − d(z(neg), p′_n))                      (departure 5)
    return F.relu(margin + positive - negative).mean()


# ---- The model -----------------------------------------------------------------------------------


@dataclass(frozen=True)
class TokenFeatures:
    """E(x) of several sentences, end to end with no padding."""

    values: Tensor  # [T, hidden_size]
    lengths: Tensor  # [N], on the CPU

    def __getitem__(self, indices: Tensor) -> TokenFeatures:
        lengths = self.lengths[indices]
        shifts = self.lengths.cumsum(0)[indices] - lengths.cumsum(0)  # from new rows to old rows
        rows = torch.arange(int(lengths.sum())) + shifts.repeat_interleave(lengths)
        return TokenFeatures(select_rows(self.values, rows), lengths)


class CNN(nn.Module):
    """The architecture of both f and g."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(hidden_size, FILTER_COUNT, 3, padding=1)

    def forward(self, features: TokenFeatures) -> Tensor:
        tokens, sentence_count = features.values.float(), len(features.lengths)
        sentence_ids = torch.repeat_interleave(features.lengths).to(
            tokens.device, non_blocking=True
        )
        # A row of zeros after each sentence keeps the windows apart. Rounding the total up leaves
        # few distinct shapes, each of which costs the convolution a new plan.
        rows = torch.arange(len(tokens), device=tokens.device) + sentence_ids
        row_count = 256 * math.ceil((len(tokens) + sentence_count) / 256)
        spaced = tokens.new_zeros(row_count, tokens.shape[1])
        windows = self.convolution(spaced.index_copy_(0, rows, tokens).T).T[rows]  # [T, 230]
        zeros = windows.new_zeros(sentence_count, FILTER_COUNT)  # a maximum with 0 is the ReLU
        # Instance encoder:  f(x) = max over tokens of ReLU(Conv1d(E(x)))              (departure 3)
        return zeros.scatter_reduce(0, sentence_ids[:, None].expand_as(windows), windows, "amax")


class Model(nn.Module):
    def __init__(self, config: Config, encoder: common.Encoder | GloVe, base: list[str]) -> None:
        super().__init__()
        self.encoder, self.device, self.base = encoder, common.select_device(config), base
        self.alignment, self.has_meta_cnn = config.alignment, config.method == "increprotonet"
        self.f, self.g = CNN(encoder.hidden_size), CNN(encoder.hidden_size)
        self.centres = nn.Parameter(torch.zeros(len(base), FILTER_COUNT))
        self.prototypes: Tensor = nn.Buffer(torch.zeros(len(base), FILTER_COUNT))
        self.novel: dict[str, Tensor] = {}  # p′_n, by relation
        self.embedding_cache: dict[Batch, tuple[Tensor, Tensor]] = {}
        self.phase = 0  # the last one completed
        self.to(self.device)

    @property
    def labels(self) -> list[str]:
        return [*self.base, *self.novel]

    def encode_tokens(self, batch: Batch) -> TokenFeatures:
        states = self.encoder.encode_tokens(batch).flatten(0, 1)
        rows = batch.attention_mask.flatten().nonzero()[:, 0]
        return TokenFeatures(select_rows(states, rows), batch.attention_mask.sum(1))

    def extract_token_features(self, batch: Batch) -> TokenFeatures:
        """Return E(x) with no gradient and no dropout, in half precision (departure 6)."""
        chunks = common.show_progress(torch.arange(len(batch)).split(128), "encoding")
        with common.evaluation_mode(self):
            values = [self.encode_tokens(batch[chunk]).values.half() for chunk in chunks]
        return TokenFeatures(torch.cat(values), batch.attention_mask.sum(1))

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return f and g of any number of examples, with no gradient."""
        f, g = [], []
        for chunk in torch.arange(len(batch)).split(1024):
            features = self.extract_token_features(batch[chunk])
            f.append(apply_frozen(self.f, features))
            g.append(apply_frozen(self.g, features) if self.has_meta_cnn else f[-1])
        return torch.cat(f), torch.cat(g)

    def embed_cached(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return `embed` from a cache, which is valid once phase 2 has ended."""
        if batch not in self.embedding_cache:
            self.embedding_cache[batch] = self.embed(batch)
        return self.embedding_cache[batch]

    def predict_logits(self, batch: Batch) -> Tensor:
        f, g = self.embed(batch)
        if not self.novel:
            return -compute_squared_distances(f, self.prototypes)
        return classify(f, g, self.prototypes, torch.stack([*self.novel.values()]), self.alignment)

    def get_state(self) -> common.State:
        state = {"model": self.state_dict(), "labels": self.base, "novel": self.novel}
        return state | {"phase": self.phase, "words": getattr(self.encoder, "words", [])}

    def load_state(self, state: common.State) -> None:
        self.load_state_dict(state["model"])
        self.novel = {label: p.to(self.device) for label, p in state["novel"].items()}
        self.phase = state["phase"]


@torch.no_grad()
def apply_frozen(cnn: CNN, features: TokenFeatures) -> Tensor:
    return torch.cat([cnn(features[i]) for i in torch.arange(len(features.lengths)).split(256)])


# ---- Episodes ------------------------------------------------------------------------------------


class Episode(NamedTuple):
    base: list[str]
    support: list[Tensor]  # example indices, for each novel relation
    queries: Tensor  # example indices
    targets: Tensor  # the base relations come first


def group_indices(examples: Iterable[Example], start: int = 0, limit: int | None = None) -> Groups:
    groups = defaultdict(list)
    for index, example in enumerate(examples, start):
        groups[example.label].append(index)
    return {label: torch.tensor(indices[:limit]) for label, indices in groups.items()}


def sample_without_replacement(indices: Tensor, count: int) -> Tensor:
    return indices[torch.randperm(len(indices))[:count]]


def sample_episode(
    base: Groups, support: Groups, novel: Groups, base_count: int, novel_count: int, shots: int
) -> Episode:
    """Queries come from `base` and `novel`. No relation has both roles, and no example does."""
    labels = list(support)
    novel_labels = [labels[i] for i in torch.randperm(len(labels))[:novel_count].tolist()]
    labels = [label for label in base if label not in novel_labels]
    base_labels = [labels[i] for i in torch.randperm(len(labels))[:base_count].tolist()]
    support_sets = []
    for label in novel_labels:
        max_size = len(support[label]) - (1 if support is novel else 0)  # leaves a query
        support_sets.append(sample_without_replacement(support[label], min(shots, max_size)))
    groups = [sample_without_replacement(base[label], QUERIES_PER_CLASS) for label in base_labels]
    for label, support_set in zip(novel_labels, support_sets, strict=True):
        candidates = novel.get(label, support_set[:0])
        candidates = sample_without_replacement(candidates, QUERIES_PER_CLASS + len(support_set))
        groups.append(candidates[~torch.isin(candidates, support_set)][:QUERIES_PER_CLASS])
    targets = torch.repeat_interleave(torch.tensor([len(group) for group in groups]))
    return Episode(base_labels, support_sets, torch.cat(groups), targets)


def sample_triplets(episode: Episode, count: int) -> Tensor:
    """Return three rows: novel relations, and a positive and a negative query for each."""
    triplets, is_novel = [], episode.targets >= len(episode.base)
    for relation in episode.targets[is_novel].unique():
        is_positive = episode.targets == relation
        for is_negative in (~is_novel, is_novel & ~is_positive):  # half the negatives are base
            positives = is_positive.float().multinomial(count // 2, replacement=True)
            negatives = is_negative.float().multinomial(count // 2, replacement=True)
            triplets.append(torch.stack([relation.expand_as(positives), positives, negatives]))
    return torch.cat(triplets, 1)


def compute_episode_logits(model: Model, episode: Episode, f: Embed, g: Embed) -> Tensor:
    base = select_rows(model.prototypes, torch.tensor([model.base.index(r) for r in episode.base]))
    novel = compute_prototypes(g, episode.support)
    return classify(f(episode.queries), g(episode.queries), base, novel, model.alignment)


def loss_terms(
    logits: Tensor, episode: Episode, triplet_count: int, config: Config
) -> dict[str, Tensor]:
    """Return phase 2's terms on one episode. A new entry of `terms` is trained on, and logged."""
    # L = CE + 1.0·triplet
    terms = {"ce": F.cross_entropy(logits, episode.targets.to(logits.device, non_blocking=True))}
    if config.triplet:
        triplets = sample_triplets(episode, triplet_count).to(logits.device, non_blocking=True)
        relations, positives, negatives = triplets
        distances = -logits[positives, relations], -logits[negatives, relations]
        terms["triplet"] = triplet_loss(*distances, config.margin)
    return terms


def compute_episode_metrics(episodes: list[Episode], logits: Iterable[Tensor]) -> dict[str, float]:
    predictions = torch.cat([episode_logits.argmax(1) for episode_logits in logits]).cpu()
    is_correct = (predictions == torch.cat([episode.targets for episode in episodes])).double()
    is_base = torch.cat([episode.targets < len(episode.base) for episode in episodes])
    subsets = {"base": is_correct[is_base], "novel": is_correct[~is_base], "both": is_correct}
    metrics = {name: 100 * subset.mean().item() for name, subset in subsets.items()}
    return metrics | {"harmonic": harmonic_mean([metrics["base"], metrics["novel"]])}


def evaluate_episodes(
    model: Model, episodes: list[Episode], f: Tensor, g: Tensor
) -> dict[str, float]:
    """`f` and `g` have a row for each example."""
    lookups = partial(select_rows, f), partial(select_rows, g)
    logits = (compute_episode_logits(model, episode, *lookups) for episode in episodes)
    return compute_episode_metrics(episodes, logits)


def compute_base_accuracy(model: Model, batch: Batch, f: Tensor) -> float:
    """The accuracy of phase 1 alone, with no novel relation competing."""
    nearest = compute_squared_distances(f, model.prototypes).argmin(1).tolist()
    return common.compute_accuracy([e.label for e in batch], [model.base[i] for i in nearest])


# ---- The two phases, and the test ----------------------------------------------------------------


def compute_phase_1_loss(model: Model, data: Batch, batch: Tensor | Episode) -> Tensor:
    def f(indices: Tensor) -> Tensor:
        return model.f(model.encode_tokens(data[indices]))

    if isinstance(batch, Episode):  # the ProtoNet baseline's centres are a support set's means
        queries, centres = f(batch.queries), compute_prototypes(f, batch.support)
        distances = compute_squared_distances(queries, centres)
        return F.cross_entropy(-distances, batch.targets.to(model.device))
    targets = common.encode_labels(data[batch], model.base, model.device)
    if isinstance(model.encoder, GloVe):  # departure 8
        return deep_prototype_loss(F.dropout(f(batch), 0.2), model.centres, targets, weight=2)
    return deep_prototype_loss(f(batch), model.centres, targets)


def create_phase_1_optimizer(
    model: Model, config: Config
) -> tuple[torch.optim.Optimizer, LambdaLR]:
    if config.vectors:
        sgd = torch.optim.SGD(model.parameters(), config.lr)
        return sgd, LambdaLR(sgd, lambda step: 1 if step < 0.8 * config.base_steps else 0.1)
    others = [p for name, p in model.named_parameters() if not name.startswith(("f.", "centres"))]
    adamw = torch.optim.AdamW(others, config.lr, fused=True)
    adamw.add_param_group({"params": model.f.parameters(), "lr": 4 * config.lr})  # departure 4
    adamw.add_param_group({"params": model.centres, "lr": 60 * config.lr})
    warmup_fraction = 300 / 8000  # the authors' warm-up steps, of all their steps
    return adamw, common.create_linear_schedule(adamw, config.base_steps, warmup_fraction)


def train_phase_1(model: Model, base: Task[Batch], config: Config, logger: LossLogger) -> None:
    """Train E, f and the centres on the base relations."""
    steps, groups, best_accuracy = config.base_steps, group_indices(base.train), -1.0
    optimizer, schedule = create_phase_1_optimizer(model, config)
    batches: list[Any]  # of index tensors, or of episodes
    if config.method == "protonet":  # episodes of about a batch's size
        ways = max(2, config.batch_size // (2 * QUERIES_PER_CLASS))
        batches = [sample_episode({}, groups, groups, 0, ways, 5) for _ in range(steps)]
    else:
        batches = common.sample_batch_indices(len(base.train), config.batch_size, 1, steps)[:steps]
    model.train()
    for step, batch in enumerate(logger.track_stage("phase 1", batches), 1):
        loss = compute_phase_1_loss(model, base.train, batch)
        logger.log(loss=loss)
        loss.backward()
        if not config.vectors:
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 1000 == 0 or step == steps:  # validate, on prototypes of 20 (departure 1)
            subsets = [indices[:20] for indices in groups.values()]
            model.prototypes = compute_prototypes(lambda i: model.embed(base.train[i])[0], subsets)
            accuracy = compute_base_accuracy(model, base.dev, model.embed(base.dev)[0])
            if accuracy > best_accuracy:
                best_accuracy, best_weights = accuracy, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_weights)
    model.phase = 1


def train_phase_2(
    model: Model, base: Task[Batch], novel_dev: Batch, config: Config, logger: LossLogger
) -> dict[str, float]:
    """Freeze phase 1, and train g. Return the metrics on the validation episodes."""
    # 1. E, f and the base prototypes are computed once.
    train_data = base.train[torch.cat([*group_indices(base.train, 0, config.rows).values()])]
    features = model.extract_token_features(base.dev + novel_dev + train_data)
    dev, novel = group_indices(base.dev), group_indices(novel_dev, len(base.dev))
    train = group_indices(train_data, len(base.dev) + len(novel_dev))
    f = apply_frozen(model.f, features)
    model.prototypes = compute_prototypes(partial(select_rows, f), train.values())
    base_accuracy = compute_base_accuracy(model, base.dev, f[: len(base.dev)])

    # 2. Sample the validation episodes. If there are no novel relations, base ones act as novel.
    support, queries = (novel, novel) if novel else (train, dev)
    sizes = len(train), min(5, len(train) // 2), config.shots or 5
    episodes = [sample_episode(dev, support, queries, *sizes) for _ in range(VALIDATION_EPISODES)]
    validation_indices = torch.arange(len(base.dev) + len(novel_dev))
    validation_features = features[validation_indices] if novel else features

    def validate() -> dict[str, float]:
        g = apply_frozen(model.g, validation_features) if model.has_meta_cnn else f
        return {"phase_1": base_accuracy} | evaluate_episodes(model, episodes, f, g)

    # 3. Train g.
    if model.has_meta_cnn:
        train_meta_cnn(model, train, features, f, validate, config, logger)
    model.phase = 2
    return validate()


def train_meta_cnn(
    model: Model,
    train: Groups,
    features: TokenFeatures,
    f: Tensor,
    validate: Callable[[], dict[str, float]],
    config: Config,
    logger: LossLogger,
) -> None:
    """Train a new g on episodes in which some base relations act as novel."""
    model.g = CNN(model.encoder.hidden_size).to(model.device)
    # E and f are precomputed, so they get no gradient and do not change.
    optimizer = torch.optim.SGD(model.parameters(), config.meta_lr, weight_decay=1e-5)
    shots, best_rank = config.shots or 5, (-np.inf, -np.inf)
    novel_count, triplet_count = (5, 10) if config.vectors or shots == 1 else (10, 20)
    novel_count = min(novel_count, max(2, len(train) // 4))
    for step in logger.track_stage("phase 2", range(1, config.meta_steps + 1)):
        for _ in range(config.meta_episodes):
            episode = sample_episode(train, train, train, TRAINING_BASE_COUNT, novel_count, shots)
            embeds = partial(select_rows, f), lambda indices: model.g(features[indices])
            logits = compute_episode_logits(model, episode, *embeds)
            terms = loss_terms(logits, episode, triplet_count, config)
            loss = torch.stack(list(terms.values())).sum()
            logger.log(loss=loss, **terms)
            (loss / config.meta_episodes).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0 or step == config.meta_steps:
            # Select by the harmonic mean, among checkpoints whose base accuracy is within 4 points
            # of phase 1's (departure 1). Otherwise an untrained g with a low Base can be selected.
            metrics = validate()
            rank = min(metrics["base"], metrics["phase_1"] - 4), metrics["harmonic"]
            if rank > best_rank:
                best_rank, best_g = rank, copy.deepcopy(model.g)
    model.g = best_g


def add_relations(model: Model, support: Iterable[Example], g: Tensor) -> None:
    """Adding a relation takes no gradient step. `g` has a row for each support example."""
    groups = group_indices(support)
    prototypes = compute_prototypes(partial(select_rows, g), groups.values())
    model.novel = dict(zip(groups, prototypes, strict=True))


def evaluate_test_episodes(
    model: Model, base: Task[Batch], novel: list[Task[Batch]], config: Config
) -> dict[str, float]:
    """Add the relations of the `novel` tasks, and evaluate them among the base relations."""
    support_examples = common.collect_examples(novel, "train")
    query_examples = common.collect_examples(novel, "test")
    is_shared = support_examples == query_examples  # as in FewRel's protocol
    batches = [task.train for task in novel] + [base.test]
    batches += [] if is_shared else [task.test for task in novel]
    f, g = map(torch.cat, zip(*map(model.embed_cached, batches), strict=True))
    add_relations(model, support_examples, g)
    support, start = group_indices(support_examples), len(support_examples)
    base_queries = dict.fromkeys(model.base, torch.arange(0))  # a relation may have no test example
    base_queries |= group_indices(base.test, start)
    queries = support if is_shared else group_indices(query_examples, start + len(base.test))
    arguments = base_queries, support, queries, len(model.base), 5, config.shots or start
    episodes = [sample_episode(*arguments) for _ in range(config.test_episodes)]
    return evaluate_episodes(model, episodes, f, g)


# ---- GloVe, and the split into base and novel ----------------------------------------------------


class WordTokenizer(common.Tokenizer):
    """Its two pooled spans mark each entity's first word."""

    def __init__(self, words: list[str]) -> None:
        self.word_to_id = {word: index for index, word in enumerate(words)}
        self.kind, self.span_count, self.max_length = "relation", 2, 40
        self.marker_ids, self.unknown_id, self.is_causal = [], None, False

    def encode_example(self, example: Example) -> tuple[list[int], list[int], list[common.Span]]:
        words = list(re.finditer(r"\w+|\S", example.text))  # departure 7
        starts, ends = [word.start() for word in words], [word.end() for word in words]
        spans = [(bisect_right(ends, a), bisect_left(starts, b)) for a, b in example.entities]
        words, spans = common.crop_tokens(words, spans, self.max_length, example.location)
        ids = [self.word_to_id.get(word.group().lower(), len(self.word_to_id)) for word in words]
        return ids, [0] * len(ids), [(start, start + 1) for start, _ in spans]


class GloVe(nn.Module):
    """E(x): each word's vector, and its offset from each entity as two vectors of 5."""

    def __init__(self, words: list[str], vectors: Tensor) -> None:
        super().__init__()
        self.words, self.tokenizer = words, WordTokenizer(words)
        self.hidden_size = vectors.shape[1] + 10
        table = F.pad(vectors, (0, 0, 0, 1))  # a last row for unknown words
        self.vectors = nn.Embedding.from_pretrained(table, freeze=False, sparse=True)
        self.head, self.tail = nn.Embedding(80, 5), nn.Embedding(80, 5)  # offsets from −40

    def encode_tokens(self, batch: Batch) -> Tensor:
        device, positions = self.vectors.weight.device, torch.arange(batch.input_ids.shape[1])
        offsets = (40 + positions - batch.pooling_weights.argmax(2, keepdim=True)).to(device)
        words = self.vectors(batch.input_ids.to(device))
        return torch.cat([words, self.head(offsets[:, 0]), self.tail(offsets[:, 1])], 2)


def read_vectors(path: str) -> tuple[list[str], Tensor]:
    """Read a word and its numbers from each line, except word2vec's first line of two counts."""
    vectors, size = dict[str, np.ndarray](), 0
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if not line.strip() or (number == 1 and re.fullmatch(r"\d+ \d+", line.strip())):
                continue
            try:
                cells = line.encode().split()  # as bytes, since a word may be Unicode white space
                size = size or len(cells) - 1
                vector = np.asarray_chkfinite(cells[-size:], np.float32).reshape(size)
                word = b" ".join(cells[:-size]).decode()  # some have spaces, as ". . ." does
            except ValueError:
                raise UserError(f"{path}, row {number}: not a UTF-8 word and its vector") from None
            vectors.setdefault(word.lower(), vector)
    if not vectors:
        raise UserError(f"{path}: there are no vectors")
    return list(vectors), torch.from_numpy(np.stack(list(vectors.values())))


FEWREL_URL = (
    "https://raw.githubusercontent.com/thunlp/FewRel/278a2315d2138810a379cd8d5718914dc56e2582"
)
FEWREL_MD5 = {
    "train_wiki.json": "5e663e9c3f1bfbdb2de72696e9504fd7",
    "val_wiki.json": "3f25573428c0332cb64b367a275ab0c7",
    "pid2name.json": "0fe4c5a197c83668d1c7ef255cba5474",
}
NOVEL_VALIDATION = "P1435 P495 P123 P178 P156 P710 P974 P118 P101 P800".split()


def load_fewrel_file(name: str) -> list[Example]:
    url, checksum = f"{FEWREL_URL}/data/{name}", f"md5:{FEWREL_MD5[name]}"
    return common.download_file(
        f"fewrel/{name}", url, lambda p: list(common.read_examples(p)), checksum
    )


def split_base_and_novel(config: Config) -> tuple[common.Tasks, list[Example]]:
    """Return the base task and the novel tasks, and the novel examples to validate on."""
    if config.data == "fewrel":  # 54 base relations, 10 novel to validate on and 16 to test on
        groups = group_by_label(load_fewrel_file("train_wiki.json"))
        validation = [e for label in NOVEL_VALIDATION for e in groups.pop(label)[: config.rows]]
        slices = slice(0, 550), slice(550, 600), slice(600, 700)
        train, dev, test = ([e for group in groups.values() for e in group[s]] for s in slices)
        examples = load_fewrel_file("val_wiki.json")
        return [Task("base", train, dev, test), Task("novel", examples, [], examples)], validation
    base, *novel = common.load_tasks(config)
    groups = group_by_label(base.train)
    if len(groups) < 4 or min(map(len, groups.values())) < 3:
        sizes = sorted((len(group), label) for label, group in groups.items())[:4]
        raise UserError(
            f"the first task needs 4 relations or more, each of 3 examples; it has {sizes}"
        )
    validate_novel_labels(common.collect_examples(novel), groups)
    if unknown := [example for example in base.dev + base.test if example.label not in groups]:
        raise UserError(f"{unknown[0].location}: {unknown[0].label!r} is not a base relation")
    if len(group_by_label(base.dev)) < len(groups):  # hold out every sixth example
        base.dev += [example for group in groups.values() for example in group[::6]]
        base.train = [e for group in groups.values() for i, e in enumerate(group) if i % 6]
    return [replace(base, name="base"), *novel], []


def validate_novel_labels(examples: list[Example], base_labels: Iterable[str]) -> None:
    base_labels = set(map(common.normalize_label, base_labels))
    for example in examples:
        if common.normalize_label(example.label) in base_labels:
            raise UserError(f"{example.location}: {example.label!r} is already a base relation")


# ---- A run ---------------------------------------------------------------------------------------


def build_model(config: Config, checkpoint: common.Checkpoint, base_labels: list[str]) -> Model:
    state = checkpoint.state
    if not config.vectors:
        model = Model(config, common.load_encoder(config, checkpoint), base_labels)
    elif state:  # a checkpoint needs no file of vectors
        encoder = GloVe(state["words"], state["model"]["encoder.vectors.weight"][:-1])
        model = Model(config, encoder, base_labels)
    else:
        model = Model(config, GloVe(*read_vectors(config.vectors)), base_labels)
        with open(config.vectors, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        checkpoint.record["prints"]["encoder"] = digest[:16]
    if state:
        model.load_state(state)
    return model


def restore_phase_1(run: common.Run, base_directory: str) -> None:
    base = common.load_checkpoint(base_directory, run.seed)
    if base.state.get("base_hash") != run.tasks[0].data_hash:
        raise UserError(f"--base {base_directory} was not trained on this base data")
    run.checkpoint.state = base.state | {"novel": {}, "phase": 1}
    run.record["prints"]["encoder"] = base.record["prints"]["encoder"]


def train(config: Config) -> common.JsonObject:
    """Train every seed, and return the content of results.json."""
    if config.support:
        raise UserError("--support needs --predict")
    config = resolve_config(config)
    tasks, novel_dev = split_base_and_novel(config)
    for run in common.iterate_runs(config, lambda *_: tasks[:1] if config.dev else tasks):
        if config.base and not run.checkpoint.state:
            restore_phase_1(run, config.base)
        model = build_model(config, run.checkpoint, list(group_by_label(tasks[0].train)))
        run.tokenize_tasks(model.encoder.tokenizer)
        base = run.tasks[0]
        base_hash = {"base_hash": base.data_hash}
        for task in run.iterate_remaining_tasks():
            if model.phase == 0:
                train_phase_1(model, base, config, run.logger)
                run.save_checkpoint(model.get_state() | base_hash, task_number=1)
            metrics = {}
            if task is base:
                common.seed_generators(run.seed, 1)  # the same whether phase 1 ran or was loaded
                novel_batch = model.encoder.tokenizer(novel_dev)
                dev_metrics = train_phase_2(model, base, novel_batch, config, run.logger)
                metrics = {f"dev_{name}": value for name, value in dev_metrics.items()}
                if not config.dev:
                    f, _ = model.embed_cached(base.test)
                    metrics["phase_1"] = compute_base_accuracy(model, base.test, f)
            elif run.should_evaluate:  # each novel task is tested with those before it
                metrics = evaluate_test_episodes(model, base, run.seen_tasks[1:], config)
            run.save_task(model.get_state() | base_hash, metrics)
    return common.summarize_results(config.out)


def load(config: Config) -> Model:
    """Return the model in `config.out`."""
    config, checkpoint = common.load_trained(config)
    if checkpoint.state["phase"] < 2:
        raise UserError(f"{config.out} stopped before phase 2 ended; continue it with --resume")
    return build_model(config, checkpoint, checkpoint.state["labels"]).eval()


def predict(config: Config, rows: object, support: object = None) -> Iterator[common.JsonObject]:
    """Label rows among the base relations and those of `support`, or else of the later tasks."""
    model, support = load(config), config.support if support is None else support
    if support is not None:
        if not (examples := list(common.read_examples(support))):
            raise UserError("--support has no examples")
        validate_novel_labels(examples, model.base)
        spellings = {common.normalize_label(e.label): e.label for e in reversed(examples)}
        examples = [replace(e, label=spellings[common.normalize_label(e.label)]) for e in examples]
        batch = model.encoder.tokenizer(examples)
        add_relations(model, batch, model.embed(batch)[1])
    return common.predict_rows(model, rows, config.scores)


def main() -> None:
    common.run_cli(Config, __doc__, train, predict)


if __name__ == "__main__":
    main()

"""SCKD: learn new relations from a few examples each, keeping one example of every old one.

Wang, Wang and Hu. Serial Contrastive Knowledge Distillation for Continual Few-shot Relation
Extraction. Findings of ACL 2023, arXiv 2305.06616.

Relations arrive in tasks, and a few examples are enough to overwrite the earlier ones. SCKD keeps
the model from before the task as a teacher, and distils it at three depths in series: features,
hidden vectors, predictions. Noise around each prototype gives pseudo samples to contrast against,
and swapping similar entities between the task and the memory gives more sentences.

    python sckd.py --shots 5

Symbols. A hat means unit length; j is the current model, and j − 1 the teacher.

    f  features: the encoder's states at the two entities     D  the task's training data
    h  hidden vector: a projection of f                       M  memory, L examples per relation
    o  logits: the classifier on h                            B, R  batch size, relations seen
    δ  a relation's standard deviation of h                   P, S  dropout passes, triplet samples

Departures from the paper. 1 to 8 follow the authors' code, 9 to 11 are ours, and 12 to 16 were
chosen on dev data. `--recipe paper` undoes those marked *, and `--recipe authors` takes the
settings of the code behind the published results. The steps are those of `learn_task`.

 1.* T = 2 (paper: 0.08). Batches of 16 are not accumulated (paper: 4 are).
 2.  Eq. 1 has a GELU before the layer norm.
 3.* Eq. 7 has a margin of 1.
 4.  The classifier has no bias.
 5.* Eq. 2 and 9 are means over P = 10 dropout passes, and a consistency loss makes those agree.
 6.  Memory is chosen after step 6, so a new relation's prototype is the mean of all its examples.
 7.  Eq. 5 samples one scalar η for each pseudo sample.
 8.  The first task runs steps 6 and 7 too, with the triplet and consistency losses and no teacher.
 9.* The first task's step 6 lasts 2 epochs (authors' code: 15), as it has 20 times the data.
10.  An entity is swapped only for its most similar one. Each epoch samples either a sentence or
     one of its variants, so augmentation does not change the number of batches.
11.  Eq. 6 uses the mean h of the passes, and Eq. 7 the first pass's h. The teacher has no dropout.
12.* α = γ = 10 (paper: 0.5; authors' code: 1), which retains more of the old relations.
13.* Entities are swapped from a cosine of 0.7. At the paper's 0.95, hardly a pair qualifies.
14.* The classifier learns at 2e-3 (paper: 1e-3), and step 7 lasts 10 epochs (authors' code: 20).
15.* Except on FewRel, steps 1 and 7 get 40 batches or more.
16.  The entity markers <e1> </e1> <e2> </e2> start with the embeddings of [ ] ( ).
"""

from __future__ import annotations

__lazy_modules__ = ["sklearn.cluster"]

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from torch import Tensor, nn

import common
from common import Batch, Example, LossLogger, flag

type Terms = dict[str, Tensor]  # the losses on one batch, by name


@dataclass
class Config(common.TextConfig):
    method: Literal["sckd", "lwf", "finetune", "joint"] = flag(
        "sckd", "lwf distils by L_pd alone; finetune is step 1 alone; joint is step 1 on all tasks"
    )
    recipe: Literal["tuned", "paper", "authors"] = flag("tuned", "the column of RECIPES to apply")
    aspect_window: int = flag(0, "tokens pooled on each side of an aspect; 0 pools [CLS]", 0)
    memory_size: int = flag(1, "L: examples kept for each relation", 0)
    distillation: bool = flag(True, "train on L_dst, Eq. 11")
    augmentation: bool = flag(None, "swap similar entities in step 4 (tuned: True)")
    keep_classifier: bool = flag(None, "keep the previous task's classifier (tuned: True)")
    fd: bool = flag(True, "train on L_fd, Eq. 4")
    rd: bool = flag(None, "train on L_rd, Eq. 6 (tuned: True)")
    dtr: bool = flag(True, "train on L_dtr, Eq. 7")
    pd: bool = flag(True, "train on L_pd, Eq. 9")
    alpha: float = flag(None, "α: weight of L_fd (tuned: 10)", 0)
    beta: float = flag(1.0, "β: weight of L_hcd", 0)
    gamma: float = flag(None, "γ: weight of L_pd (tuned: 10)", 0)
    temperature: float = flag(None, "T: temperature in Eq. 10 (tuned: 2)", 0.001)
    margin: float = flag(None, "margin of the triplet loss (tuned: 1)", 0)
    similarity: float = flag(None, "minimum cosine for swapping two entities (tuned: 0.7)", 0, 1)
    pseudo_samples: int = flag(10, "pseudo samples for each relation, Eq. 5", 0)
    dropout_passes: int = flag(None, "P: passes through the projection per batch (tuned: 10)", 1)
    adapt_epochs: int = flag(None, "training epochs in step 1 (default: 5)", 0)
    task_epochs: int = flag(15, "training epochs in step 6", 0)
    first_task_epochs: int = flag(None, "training epochs in the first task's step 6 (tuned: 2)", 0)
    memory_epochs: int = flag(None, "training epochs in step 7 (tuned: 10)", 0)
    min_steps: int = flag(None, "minimum batches in steps 1 and 7 (tuned: 40; fewrel: 0)", 0)
    batch_size: int = flag(16, "B: examples in a batch", 1)
    accumulation: int = flag(None, "batches in each optimizer step (tuned: 1)", 1)
    lr: float = flag(None, "learning rate, except the classifier's (default: 1e-5; LoRA: 3e-4)", 0)
    classifier_lr: float = flag(None, "the classifier's learning rate (tuned: 2e-3)", 0)


RECIPES = {  # tuned, paper, authors. The paper's epochs are those of the authors' code.
    "alpha": (10.0, 0.5, 1.0),
    "gamma": (10.0, 0.5, 1.0),
    "temperature": (2.0, 0.08, 2.0),
    "margin": (1.0, 0.0, 1.0),
    "similarity": (0.7, 0.95, 0.95),
    "dropout_passes": (10, 1, 10),
    "accumulation": (1, 4, 1),
    "classifier_lr": (2e-3, 1e-3, 1e-3),
    "first_task_epochs": (2, 15, 15),
    "memory_epochs": (10, 20, 20),
    "augmentation": (True, True, False),  # the authors' code never trains on its variants
    "rd": (True, True, False),  # its L_rd is always 0
    "keep_classifier": (True, True, False),
}


def get_recipe(name: str) -> dict[str, object]:
    column = ["tuned", "paper", "authors"].index(name)
    return {setting: values[column] for setting, values in RECIPES.items()}


def resolve_config(config: Config) -> Config:
    """Return a copy with a value for every flag. A given --recipe overrides a restored run's."""
    preset = get_recipe(config.recipe) if config.recipe else {}
    has_epochs = (config.adapt_epochs, config.memory_epochs) != (None, None)
    if has_epochs or config.recipe in ("paper", "authors"):
        preset["min_steps"] = 0
    config = common.resolve_config(config, preset)
    if config.method == "joint" and config.after:
        raise common.UserError("--method joint needs every task's examples; omit --after")
    defaults = get_recipe(config.recipe) | {"lr": 3e-4 if config.lora_rank else 1e-5}
    defaults |= {"adapt_epochs": 5, "min_steps": 0 if config.data == "fewrel" else 40}
    return config.apply_defaults(defaults)


# ---- The equations. Logits are [B, R], or [P, B, R] with the dropout passes ----------------------


def classification_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy over all the relations seen so far."""
    targets = targets.expand(logits.shape[:-1])
    # Eq. 2:  L_csf = −mean log softmax(o)_y                                           (departure 5)
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def prototype(hidden: Tensor) -> Tensor:
    """The mean hidden vector of one relation's available examples."""
    # Eq. 3:  p_r = meanᵢ hᵢ                                                           (departure 6)
    return hidden.mean(0)  # [examples, hidden_size] -> [hidden_size]


def feature_distillation(features: Tensor, old_features: Tensor) -> Tensor:
    """Preserve the direction of the encoder's features."""
    # Eq. 4:  L_fd = mean(1 − f̂ʲ⁻¹·f̂ʲ)
    return (1 - F.cosine_similarity(old_features, features, dim=-1)).mean()


def pseudo_samples(mean: Tensor, std: Tensor, count: int) -> Tensor:
    """Sample vectors around a prototype, in place of the examples that M does not keep."""
    # Eq. 5:  s_r = p_r + η·δ_r,   η ~ N(0, 1)                                         (departure 7)
    return mean + torch.randn(count, 1, device=mean.device) * std  # [count, hidden_size]


def representation_distillation(hidden: Tensor, old_hidden: Tensor) -> Tensor:
    """The cosine distance between the current projection of f and the teacher's."""
    # Eq. 6:  L_rd = mean(1 − ĥʲ⁻¹·ĥʲ)                                                (departure 11)
    return (1 - F.cosine_similarity(old_hidden, hidden, dim=-1)).mean()


def distillation_triplet(
    hidden: Tensor, old_hidden: Tensor, samples: Tensor, same_label: Tensor, margin: float
) -> Tensor:
    """Pull h towards its relation's hardest sample, and push it from the other relations'.

    `same_label` [B, S] marks the samples of each example's relation. The teacher picks the hardest.
    """
    distances = torch.cdist(old_hidden, samples)  # [B, S]
    positive = samples[distances.masked_fill(~same_label, -1).argmax(1)]  # z⁺: the farthest
    negative = samples[distances.masked_fill(same_label, torch.inf).argmin(1)]  # z⁻: the nearest
    # Eq. 7:  L_dtr = mean max(0, ‖hʲ − z⁺‖ − ‖hʲ − z⁻‖ + margin)                      (departure 3)
    loss = F.relu((hidden - positive).norm(dim=1) - (hidden - negative).norm(dim=1) + margin)
    return (loss * ~same_label.all(1)).mean()  # with only one relation there is no z⁻


def prediction_distillation(logits: Tensor, old_logits: Tensor, temperature: float) -> Tensor:
    """Preserve the probabilities among the old relations, as Learning without Forgetting does."""
    # Eq. 10:  c = softmax(o/T), over the old relations only
    old_probabilities = F.softmax(old_logits / temperature, -1)
    log_probabilities = F.log_softmax(logits[..., : old_logits.shape[-1]] / temperature, -1)
    # Eq. 9:  L_pd = −mean Σ_r cʲ⁻¹_r log cʲ_r                                         (departure 5)
    return -(old_probabilities * log_probabilities).sum(-1).mean()


def consistency_loss(logits: Tensor) -> Tensor:
    """Make the P dropout passes agree. It is not in the paper (departure 5)."""
    logits = logits.reshape(-1, *logits.shape[-2:])  # [P, B, R]
    log_each, log_mean = logits.log_softmax(-1), logits.mean(0).log_softmax(-1)
    # L_con = mean over passes of Σ over the batch of KL(softmax(o) ‖ softmax(mean o))
    return (log_each.exp() * (log_each - log_mean)).sum((1, 2)).mean()


# ---- The model -----------------------------------------------------------------------------------


class Model(nn.Module):
    """Sentence -> f -> h -> o. It never reads a relation's name or description."""

    def __init__(self, config: Config, encoder: common.Encoder) -> None:
        super().__init__()
        self.encoder, self.device, size = encoder, encoder.device, encoder.hidden_size
        linear = nn.Linear(encoder.feature_size, size)
        # Eq. 1:  h = LN(GELU(W·Dropout(f) + b))                                       (departure 2)
        self.projection = nn.Sequential(nn.Dropout(0.5), linear, nn.GELU(), nn.LayerNorm(size))
        self.classifier: nn.Linear  # created by add_labels
        self.labels: list[str] = []
        self.memory: list[Example] = []  # M
        self.deviations: dict[int, Tensor] = {}  # δ_r, by r's index in `labels`
        self.to(self.device)

    def add_labels(self, labels: Iterable[str], keep_weights: bool = True) -> None:
        """Give the classifier a row for each new relation, with no bias (departure 4)."""
        old_count, self.labels = len(self.labels), list(dict.fromkeys([*self.labels, *labels]))
        classifier = nn.Linear(self.encoder.hidden_size, len(self.labels), bias=False)
        if keep_weights and old_count:
            classifier.weight.data[:old_count] = self.classifier.weight.data
        self.classifier = classifier.to(self.device)

    def encode_labels(self, batch: Batch) -> Tensor:
        return common.encode_labels(batch, self.labels, self.device)

    def hidden(self, examples: Batch | list[Example]) -> Tensor:
        """Return h with no gradient and no dropout, [N, hidden_size]."""
        batch = examples if isinstance(examples, Batch) else self.encoder.tokenizer(examples)
        with common.evaluation_mode(self.projection):
            return self.projection(self.encoder.extract_features(batch))

    def predict_logits(self, batch: Batch) -> Tensor:
        with common.evaluation_mode(self):
            return self.classifier(self.hidden(batch))  # [N, R]

    def get_state(self) -> common.State:
        return {"model": self.state_dict(), "labels": self.labels, "deviations": self.deviations}

    def load_state(self, state: common.State) -> None:
        self.add_labels(state["labels"])
        self.load_state_dict(state["model"])
        self.deviations = {r: std.to(self.device) for r, std in state["deviations"].items()}


# ---- The loss. Eq. 13, backward transfer, is among common.py's metrics ---------------------------


def loss_terms(
    model: Model,
    teacher: Model | None,
    batch: Batch,
    old_features: Tensor | None,
    samples: tuple[Tensor, Tensor],
    config: Config,
) -> Terms:
    """Steps 6 and 7: every term on one batch. A new entry of `terms` is trained on, and logged."""
    targets = model.encode_labels(batch)
    features = model.encoder(batch)  # [B, feature_size]
    hidden = model.projection(features.expand(config.dropout_passes, -1, -1))  # [P, B, hidden_size]
    logits = model.classifier(hidden)  # [P, B, R]
    terms = {"csf": classification_loss(logits, targets), "con": consistency_loss(logits)}

    old_hidden = hidden[0].detach()  # in the first task, the model picks its own triplets
    if teacher and old_features is not None:
        # Serial: the teacher's projection reads the current f, and its classifier the current h.
        # Only old_features comes from the teacher's encoder.
        with torch.no_grad():
            old_hidden, old_logits = teacher.projection(features), teacher.classifier(hidden)
        terms["fd"] = feature_distillation(features, old_features)
        terms["rd"] = representation_distillation(hidden.mean(0), old_hidden)
        terms["pd"] = prediction_distillation(logits, old_logits, config.temperature)
    vectors, sample_targets = samples
    same_label = targets[:, None] == sample_targets
    terms["dtr"] = distillation_triplet(hidden[0], old_hidden, vectors, same_label, config.margin)

    # An ablation, or the LwF baseline, leaves out some of the distillation terms.
    is_enabled = {"fd": config.fd, "rd": config.rd, "dtr": config.dtr, "pd": config.pd}
    for name in is_enabled:
        is_in_method = config.method == "sckd" or name == "pd"
        if not (config.distillation and is_enabled[name] and is_in_method):
            terms.pop(name, None)
    return terms


def total_loss(config: Config, csf: Tensor, **terms: Tensor) -> Tensor:
    """A term that is absent counts as 0. A term of your own is added with a weight of 1."""
    fd, rd, dtr, pd = (terms.pop(name, 0.0) for name in ("fd", "rd", "dtr", "pd"))
    # Eq. 8:  L_hcd = L_rd + L_dtr
    hcd = rd + dtr
    # Eq. 11:  L_dst = α·L_fd + β·L_hcd + γ·L_pd
    dst = config.alpha * fd + config.beta * hcd + config.gamma * pd
    # Eq. 12:  L = λ₁·L_csf + λ₂·L_dst,   λ₁ = λ₂ = 1;   the rest is L_con             (departure 5)
    return csf + dst + sum(terms.values())


# ---- Algorithm 1, and then its steps -------------------------------------------------------------


def learn_task(model: Model, data: Batch, config: Config, logger: LossLogger | None = None) -> None:
    """Algorithm 1, with the paper's step numbers. Step 2 runs after step 6 (departure 6)."""
    logger = logger or LossLogger()
    teacher = create_teacher(model) if model.labels else None
    new_labels = [label for label in common.group_by_label(data) if label not in model.labels]

    # 1. Adapt the previous model to D.
    model.add_labels(new_labels, config.keep_classifier)
    adapt(model, data, config, logger)

    # 3, 5. Compute every relation's prototype, and pseudo samples around it.
    pool = data + model.encoder.tokenizer(model.memory)  # from here on, D and M are indices into it
    data_indices, memory_indices = torch.arange(len(pool)).tensor_split([len(data)])
    samples = create_triplet_samples(model, pool, config.pseudo_samples)

    # 4. Augment D with M's entities, and M with D's.
    pool, variants = augment(model, pool, data_indices, memory_indices, config)
    old_features = teacher.encoder.extract_features(pool) if teacher else None

    def compute_terms(indices: Tensor) -> Terms:  # steps 6 and 7 have the same loss
        indices = sample_variants(variants, indices)
        old = None if old_features is None else common.select_rows(old_features, indices)
        return loss_terms(model, teacher, pool[indices], old, samples, config)

    # 6. Train on the augmented D.
    epochs = config.task_epochs if teacher else config.first_task_epochs
    batches = common.sample_batch_indices(len(data), config.batch_size, epochs)
    train_stage(model, "task", batches, compute_terms, config, logger)

    # 2. Keep L typical examples of each new relation (departure 6).
    exemplars = select_exemplars(model, data, new_labels, config.memory_size)
    memory_indices = torch.cat([memory_indices, data_indices[exemplars]])
    model.memory = pool[memory_indices].examples

    # 7. Train on the augmented M.
    sizes = config.batch_size, config.memory_epochs, config.min_steps
    batches = [memory_indices[i] for i in common.sample_batch_indices(len(model.memory), *sizes)]
    train_stage(model, "memory", batches, compute_terms, config, logger)


def create_teacher(model: Model) -> Model:
    """Copy the model. Frozen weights, such as the backbone under LoRA, are shared instead."""
    shared = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    return copy.deepcopy(model, memo=shared).eval()


def train_stage(
    model: Model,
    stage: str,
    batches: list[Tensor],
    compute_terms: Callable[[Tensor], Terms],
    config: Config,
    logger: LossLogger,
) -> None:
    """Minimize Eq. 12 over the index batches, with a new optimizer."""
    parameters = [p for name, p in model.named_parameters() if not name.startswith("classifier.")]
    optimizer = torch.optim.Adam(parameters, config.lr, fused=True)
    optimizer.add_param_group({"params": model.classifier.parameters(), "lr": config.classifier_lr})
    model.train()
    for step, indices in enumerate(logger.track_stage(stage, batches), 1):
        terms = compute_terms(indices)
        loss = total_loss(config, **terms)
        logger.log(loss=loss, **terms)
        (loss / config.accumulation).backward()
        if step % config.accumulation == 0 or step == len(batches):
            optimizer.step()
            optimizer.zero_grad()


def adapt(model: Model, data: Batch, config: Config, logger: LossLogger) -> None:
    """Step 1: plain training with Eq. 2."""

    def compute_terms(indices: Tensor) -> Terms:
        batch = data[indices]
        logits = model.classifier(model.projection(model.encoder(batch)))
        return {"csf": classification_loss(logits, model.encode_labels(batch))}

    sizes = config.batch_size, config.adapt_epochs, config.min_steps
    batches = common.sample_batch_indices(len(data), *sizes)
    train_stage(model, "adapt", batches, compute_terms, config, logger)


def select_exemplars(model: Model, data: Batch, labels: list[str], count: int) -> list[int]:
    """Step 2: the index of the example nearest each centre of a k-means over each relation's h."""
    hidden = model.hidden(data).cpu().numpy()  # [N, hidden_size]
    exemplars: list[int] = []
    for label in labels:
        distinct = {example: index for index, example in enumerate(data) if example.label == label}
        indices = list(distinct.values())
        if 0 < count < len(indices):
            kmeans = KMeans(count, random_state=int(torch.randint(2**31, ())))
            distances = kmeans.fit_transform(hidden[indices])
            indices = [indices[nearest] for nearest in dict.fromkeys(distances.argmin(0))]
        exemplars += indices[:count]
    return exemplars


def create_triplet_samples(model: Model, batch: Batch, count: int) -> tuple[Tensor, Tensor]:
    """Steps 3 and 5: the real and pseudo samples that Eq. 7 chooses from, and their relations."""
    hidden, targets = model.hidden(batch), model.encode_labels(batch)
    samples, sample_targets = [hidden], [targets]
    for target in targets.unique():
        relation_hidden = hidden[targets == target]
        # δ_r is stored when r first appears, since L = 1 example has no spread. Only p_r moves.
        std = model.deviations.setdefault(int(target), relation_hidden.std(0, correction=0))
        samples.append(pseudo_samples(prototype(relation_hidden), std, count))
        sample_targets.append(target.repeat(count))
    return torch.cat(samples), torch.cat(sample_targets)  # [S, hidden_size], [S]


def augment(
    model: Model, pool: Batch, data_indices: Tensor, memory_indices: Tensor, config: Config
) -> tuple[Batch, list[list[int]]]:
    """Step 4: append variants to `pool`. For each example, list its index and its variants'."""
    tokenizer, variants = model.encoder.tokenizer, [[index] for index in range(len(pool))]
    if not config.augmentation or not len(memory_indices) or tokenizer.kind != "relation":
        return pool, variants
    # An entity's representation is the state at its start marker, or a causal model's end marker.
    head_start, head_end, tail_start, tail_end = tokenizer.marker_ids
    marker_ids = (head_end, tail_end) if tokenizer.is_causal else (head_start, tail_start)
    is_marker = torch.stack([pool.input_ids == marker_id for marker_id in marker_ids], 1)
    features = model.encoder.extract_features(replace(pool, pooling_weights=is_marker.float()))
    entities = F.normalize(features.view(len(pool), 2, -1), dim=2)  # [N, head and tail, size]

    new_examples: list[Example] = []
    for indices, sources in ((data_indices, memory_indices), (memory_indices, data_indices)):
        source_entities = entities[sources].flatten(0, 1)
        names = [e.text[start:end] for e in pool[sources] for start, end in e.entities]
        for block in indices.split(256):  # so that memory does not grow with |D|·|M|
            cosines, nearest = (entities[block] @ source_entities.T).cpu().max(2)
            for row, entity in (cosines >= config.similarity).nonzero().tolist():
                example = pool.examples[block[row]]
                variant = swap_entity(example, entity, names[nearest[row, entity]])
                if variant != example:
                    with suppress(common.UserError):
                        tokenizer.encode_example(variant)  # raises if the entities are too long
                        variants[block[row]].append(len(pool) + len(new_examples))
                        new_examples.append(variant)
    return pool + tokenizer(new_examples), variants


def sample_variants(variants: list[list[int]], indices: Tensor) -> Tensor:
    """Replace each index by itself or by one of its variants, at random (departure 10)."""
    choices = [variants[index] for index in indices.tolist()]
    return torch.tensor([choice[torch.randint(len(choice), ())] for choice in choices])


def swap_entity(example: Example, entity: int, name: str) -> Example:
    """Return the example with `name` as its head (0) or tail (1), unless the two overlap."""
    (_, first_end), (second_start, _) = sorted(example.entities)
    if first_end > second_start:
        return example
    start, end = example.entities[entity]
    shift = len(name) - (end - start)
    spans = [(a + shift, b + shift) if a >= end else (a, b) for a, b in example.entities]
    spans[entity] = (start, end + shift)
    text = example.text[:start] + name + example.text[end:]
    return replace(example, text=text, entities=tuple(spans))


# ---- The joint baseline, and a run ---------------------------------------------------------------


def learn_jointly(
    model: Model, examples: list[Example], config: Config, logger: LossLogger
) -> None:
    """Train on all tasks so far, then classify by the nearest prototype."""
    groups = common.group_by_label(examples)
    model.add_labels(groups)
    # Sample at most the median class size per relation in each epoch, so that large classes do not
    # dominate the loss.
    max_per_label = int(torch.tensor([len(group) for group in groups.values()]).median())
    balanced: list[Example] = []
    for _ in range(config.adapt_epochs):
        shuffled = [examples[index] for index in torch.randperm(len(examples))]
        for group in common.group_by_label(shuffled, max_per_label).values():
            balanced += group
    adapt(model, model.encoder.tokenizer(balanced), replace(config, adapt_epochs=1), logger)
    prototypes = torch.stack([prototype(model.hidden(groups[r])) for r in model.labels])
    model.classifier.weight.data = F.normalize(prototypes)


def build_model(config: Config, checkpoint: common.Checkpoint) -> Model:
    model = Model(config, common.load_encoder(config, checkpoint))
    if checkpoint.state:
        model.load_state(checkpoint.state)
        model.memory = checkpoint.memory
    return model


def train(config: Config) -> common.JsonObject:
    """Train every seed, and return the content of results.json."""
    config = resolve_config(config)
    for run in common.iterate_runs(config, common.load_tasks):
        model = build_model(config, run.checkpoint)
        run.tokenize_tasks(model.encoder.tokenizer)
        for task in run.iterate_remaining_tasks():
            if config.method == "finetune":
                model.add_labels(common.group_by_label(task.train), config.keep_classifier)
                adapt(model, task.train, config, run.logger)
            elif config.method == "joint":
                examples = common.collect_examples(run.seen_tasks, "train")
                learn_jointly(model, examples, config, run.logger)
            else:
                learn_task(model, task.train, config, run.logger)
            run.save_task(model.get_state(), run.evaluate_classifier(model), model.memory)
    return common.summarize_results(config.out)


def load(config: Config, memory: bool = True) -> Model:
    """Return the model in `config.out`. `model.memory` has M's sentences."""
    return build_model(*common.load_trained(config, memory)).eval()


def predict(config: Config, rows: object) -> Iterator[common.JsonObject]:
    """Label a file, a DataFrame, dicts or strings with the model in `config.out`."""
    return common.predict_rows(load(config, memory=False), rows, config.scores)


def main() -> None:
    common.run_cli(Config, __doc__, train, predict)


if __name__ == "__main__":
    main()

"""CLASSIC: aspect sentiment across domains, with no task id and no stored examples.

Ke, Liu, Xu and Shu. CLASSIC: Continual and Contrastive Learning of Aspect Sentiment Classification
Tasks. EMNLP 2021, arXiv 2112.02714.

The encoder is frozen, and small adapters inside it learn. Each task learns a mask over the
adapters' units; later tasks may read the units that it claims, but not change them. An example
under each task's mask is another view of it, and three contrastive losses use those views: to
distil the earlier tasks into the newest (CED), to use what all tasks share (CKS), and to
sharpen the current one (CSC). The newest mask then serves every domain.

    python classic.py --data asc

Symbols. Eq. 1 has the paper's number; the other formulas go by its names.

    t  the current task, i an earlier one      e_t, m  a task's embedding, and its mask
    hⁱ the [CLS] state under task i's mask     m_acc   the units that earlier tasks claimed
    s  the masks' sharpness                    B, C    batch size, classes

Departures from the paper. 3, 6, 7 and 9 were chosen on dev data.

 1. Earlier tasks' views come from the model as it stands when a task starts, with dropout off, so
    they are computed once. Otherwise they would drift, since layer norms and head have no mask.
 2. m_acc is rounded to 0 or 1 and nothing decays, so a protected weight stays bit-identical.
 3. h is the [CLS] state, not BERT's pooler output, which not every encoder has. On a directory it
    is the mean state within two tokens of the aspect, which needs far fewer examples.
 4. Contrastive losses are means over their anchors. The sparsity term, the adapters' shape, the
    embeddings' gradient and the optimizer's settings follow the authors' code.
 5. An epoch of one batch runs at s_max. Examples are cropped at 256 tokens (authors' code: 128).
 6. λ₂ = 0.01 (paper: 1). CED is a sum over up to 18 teachers, and at 1 it dominates the loss.
 7. A new mask starts open on the claimed units and on 5% of the free ones. In the authors' code
    (`--no-inherit`) it starts on a random half of all, and the free units run out.
 8. CKS contrasts h_CKS with hᵗ, as the paper does, but also each of the two sets within itself.
 9. The default recipe has smaller adapters, fewer epochs and a higher learning rate than the
    authors' code, whose settings are `--recipe authors`.

The authors' code also departs from the paper, and there this follows the paper: CED is on and uses
every earlier task, the attention maps h, and h_CKS has no cross-entropy of its own.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import Batch, LossLogger, flag

S_MAX = 400
EMBEDDING_LIMIT = 6  # |e| stays below this


@dataclass
class Config(common.TextConfig):
    data: Any = flag("asc", "asc, or a directory with train and test files")
    method: Literal["classic", "sequential"] = flag(
        "classic", "sequential trains the adapters with cross-entropy alone, and no masks"
    )
    recipe: Literal["short", "authors"] = flag("short", "the row of RECIPES to apply on asc")
    csc: bool = flag(True, "train on contrastive supervised learning of the current task")
    ced: bool = flag(True, "train on contrastive ensemble distillation")
    cks: bool = flag(True, "train on contrastive knowledge sharing")
    csc_weight: float = flag(1.0, "λ₁: weight of L_CSC", 0)
    ced_weight: float = flag(0.01, "λ₂: weight of L_CED", 0)
    cks_weight: float = flag(1.0, "λ₃: weight of L_CKS", 0)
    inherit: bool = flag(True, "start a new mask on the claimed units, not on a random half")
    sparsity: float = flag(0.75, "weight of the fraction of the free units that a task claims", 0)
    temperature: float = flag(1.0, "τ: temperature in Eq. 1", 0.001)
    adapter_size: int = flag(None, "hidden units in an adapter (short: 256)", 1)
    epochs: int = flag(None, "epochs for a task with up to 1,000 examples (short: 4)", 1)
    large_epochs: int = flag(None, "epochs for a task with over 1,000 examples (short: 2)", 1)
    batch_size: int = flag(32, "B: examples in a batch", 1)
    lr: float = flag(None, "Adam's peak learning rate (short: 1e-3)", 0)
    classes: int = flag(3, "C: initial size of the head, which grows with the labels", 2)
    lora_rank: ClassVar[int] = 0  # type: ignore[misc]  # the adapters take LoRA's place

    fixed_after_first_task = {"method", "adapter_size", "aspect_window"}


RECIPE_FLAGS = ("adapter_size", "epochs", "large_epochs", "lr")
RECIPES = {
    "short": (256, 4, 2, 1e-3),
    "authors": (2000, 30, 10, 5e-5),
    "directory": (256, 30, 10, 1e-3),
}


def resolve_config(config: Config) -> Config:
    """Return a copy with a value for every flag."""
    config = common.resolve_config(config)
    recipe = config.recipe if config.data == "asc" else "directory"
    return config.apply_defaults(dict(zip(RECIPE_FLAGS, RECIPES[recipe], strict=True)))


# ---- The formulas: task masks --------------------------------------------------------------------


def task_mask(embedding: Tensor, sharpness: Tensor | float) -> Tensor:
    """A gate on each unit: soft enough to learn while s is small, nearly binary at s_max."""
    # m = σ(s·e_t)
    return torch.sigmoid(sharpness * embedding)


def anneal_sharpness(batch_number: int, batch_count: int) -> float:
    """Within every epoch, go from all gates half open to all decided."""
    if batch_count == 1:
        return S_MAX
    # s = 1/s_max + (s_max − 1/s_max)(b − 1)/(batches − 1)
    return 1 / S_MAX + (S_MAX - 1 / S_MAX) * (batch_number - 1) / (batch_count - 1)


def compute_accumulated_mask(masks: Tensor) -> Tensor:
    # m_acc = the maximum of the earlier masks, rounded                                (departure 2)
    return (masks > 0.5).any(0).float()  # [t − 1, adapters, units] -> [adapters, units]


def sample_embedding(claimed: Tensor, inherit: bool) -> Tensor:
    """e_t before training. A small task moves it little, so the initial value matters."""
    if not inherit:
        return 0.02 * torch.randn_like(claimed)
    # e > 0 on nearly all claimed units, and on 5% of the free ones:  P(N(0, 1) > 1.645) = 0.05
    return 0.1 * (torch.randn_like(claimed) + torch.where(claimed > 0, 3, -1.645))


def sparsity_loss(mask: Tensor, claimed: Tensor) -> Tensor:
    """Leave units for later tasks. Using a unit that is already claimed costs nothing."""
    # L = Σ m(1 − m_acc) / Σ(1 − m_acc)
    return (mask * (1 - claimed)).sum() / (1 - claimed).sum().clamp(min=1)


def compute_gradient_masks(a1: Tensor, a2: Tensor) -> list[Tensor]:
    """Return the factors on the gradients of W₁, b₁, W₂ and b₂, given m_acc of their layers."""
    # g′ = g ⊙ (1 − m_acc);   W₂[i, j] joins two units, and is protected if both are claimed
    return [1 - a1[:, None], 1 - a1, 1 - torch.minimum(a2[:, None], a1), 1 - a2]


def compute_gradient_scale(embedding: Tensor, sharpness: float) -> Tensor:
    """A factor on e_t's gradient that undoes the annealing, under which a sharp gate gets none."""
    # (s_max/s)·(cosh(clip(s·e, ±50)) + 1)/(cosh(e) + 1)
    sharpened = (sharpness * embedding).clamp(-50, 50)
    return S_MAX / sharpness * (sharpened.cosh() + 1) / (embedding.cosh() + 1)


# ---- The formulas: contrastive losses ------------------------------------------------------------


def contrastive_loss(views: Tensor, groups: Tensor, temperature: float) -> Tensor:
    """Pull together the views of one group, and push apart all others.  [..., N, size] -> [...]"""
    is_diagonal = torch.eye(len(groups), dtype=torch.bool, device=views.device)
    similarity = (views @ views.mT / temperature).masked_fill(is_diagonal, -1e30)  # N may be 1
    # Eq. 1:  L_ij = −log[ exp(h_i·h_j/τ) / Σ_{k≠i} exp(h_i·h_k/τ) ]
    pair_losses = -F.log_softmax(similarity, -1)
    # The mean over each anchor's positives j, then over the anchors i that have any (departure 4).
    is_positive = (groups[:, None] == groups) & ~is_diagonal
    anchor_losses = (pair_losses * is_positive).sum(-1) / is_positive.sum(-1).clamp(min=1)
    return anchor_losses.sum(-1) / is_positive.any(-1).sum().clamp(min=1)


def ensemble_distillation(logits: Tensor, old_logits: Tensor, temperature: float) -> Tensor:
    """CED: each earlier task is a teacher, whose logits the current task's must single out."""
    views = torch.cat([old_logits, logits.expand_as(old_logits)], 1)  # [t − 1, 2B, C]
    example_indices = torch.arange(len(logits), device=logits.device).repeat(2)
    # L_CED = Σ_{i<t} Eq. 1;   a positive pair is one example under mask i and under mask t
    return contrastive_loss(views, example_indices, temperature).sum()


def knowledge_sharing(shared: Tensor, hidden: Tensor, targets: Tensor, tau: float) -> Tensor:
    """CKS: bring the current view near the merged views of the examples with its label."""
    # L_CKS = Eq. 1 on the unit-length h_CKS and hᵗ together; positives share a label (departure 8)
    return contrastive_loss(F.normalize(torch.cat([shared, hidden])), targets.repeat(2), tau)


def supervised_contrast(hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """CSC: cluster the current task's examples by label."""
    # L_CSC = Eq. 1 on the unit-length hᵗ;   positives share a label
    return contrastive_loss(F.normalize(hidden), targets, temperature)


# ---- The model -----------------------------------------------------------------------------------

# An adapter follows each attention block and each feed-forward block. Their names end with these.
ADAPTED_SUFFIXES = (
    *("output.dropout", "out_lin", "ffn.dropout", "attn.o", "attn.Wo", "mlp.Wo"),  # BERT's family
    *("attn.c_proj", "mlp.c_proj", "attn.o_proj", "mlp.down_proj"),  # GPT-2 and Llama
)


class Adapter(nn.Module):
    """All adapters share e and s. This one's gates, m₁ and m₂, are row `index` of the mask."""

    def __init__(self, model: Model, index: int, adapter_size: int) -> None:
        super().__init__()
        self.embedding, self.sharpness, self.index = model.embedding, model.sharpness, index
        self.unit_counts = [adapter_size, model.encoder.hidden_size]
        self.input_projection = nn.Linear(model.encoder.hidden_size, adapter_size)
        self.output_projection = nn.Linear(adapter_size, model.encoder.hidden_size)
        for layer in (self.input_projection, self.output_projection):
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        mask = task_mask(self.embedding[self.index], self.sharpness)
        m1, m2 = mask.to(x.dtype).split(self.unit_counts)
        # A(x) = x + m₂ ⊙ ReLU(W₂ (m₁ ⊙ ReLU(W₁x + b₁)) + b₂)
        return x + m2 * F.relu(self.output_projection(m1 * F.relu(self.input_projection(x))))


class TaskAttention(nn.Module):
    """Merge an example's views into one that holds what the tasks share. Only training uses it."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.f, self.g, self.q, self.v = (nn.Linear(size, size, bias=False) for _ in range(4))
        self.gamma = nn.Parameter(torch.zeros(()))

    def forward(self, views: Tensor) -> Tensor:
        # α_ji = softmax_i(f(hⁱ)ᵀ g(hʲ))
        alpha = F.softmax(self.g(views) @ self.f(views).mT, -1)  # [B, t, size] -> [B, j, i]
        # o_j = v(Σ_i α_ji q(hⁱ))
        attended = self.v(alpha @ self.q(views))
        # h_CKS = Σ_i (γ·o_i + hⁱ)
        return (self.gamma * attended + views).sum(1)  # [B, size]


class Model(nn.Module):
    """A frozen encoder with two adapters in each layer, and one head for all tasks."""

    def __init__(self, config: Config, encoder: common.Encoder) -> None:
        super().__init__()
        self.encoder, self.device, self.labels = encoder, encoder.device, list[str]()
        modules = dict(encoder.model.named_modules())
        names = [name for name in modules if name.endswith(ADAPTED_SUFFIXES)]
        if len(names) != 2 * encoder.model.config.num_hidden_layers:
            cause = f"found {len(names)} blocks to adapt, not two in each layer"
            raise common.UserError(f"--encoder {config.encoder}: {cause}; edit ADAPTED_SUFFIXES")
        norms = [module for module in modules.values() if type(module).__name__.endswith("Norm")]
        encoder.freeze(trainable=nn.ModuleList(norms).parameters())

        shape = len(names), config.adapter_size + encoder.hidden_size  # [adapters, units]
        self.embedding = nn.Parameter(torch.zeros(shape, device=self.device))  # the active e
        self.sharpness = torch.tensor(float(S_MAX), device=self.device)
        self.task_embeddings = torch.zeros(0, *shape, device=self.device)  # e_i of completed tasks
        self.adapters = [Adapter(self, index, config.adapter_size) for index in range(len(names))]
        for name, adapter in zip(names, self.adapters, strict=True):
            encoder.model.set_submodule(name, nn.Sequential(modules[name], adapter))
        self.head = nn.Linear(encoder.feature_size, config.classes)
        self.to(self.device)

    @property
    def masks(self) -> Tensor:
        return task_mask(self.task_embeddings, S_MAX)  # [completed tasks, adapters, units]

    def add_labels(self, labels: Iterable[str]) -> None:
        self.labels = list(dict.fromkeys([*self.labels, *labels]))
        if len(self.labels) > (old_count := self.head.out_features):
            head = nn.Linear(self.head.in_features, len(self.labels)).to(self.device)
            head.weight.data[:old_count] = self.head.weight.data
            head.bias.data[:old_count] = self.head.bias.data
            self.head = head

    def predict_logits(self, batch: Batch) -> Tensor:
        """There is no task id: the newest mask, which stays active, serves every domain."""
        with common.evaluation_mode(self):
            return self.head(self.encoder.extract_features(batch))[:, : len(self.labels)]

    def get_state(self) -> common.State:
        state = {"model": self.state_dict(), "task_embeddings": self.task_embeddings}
        return state | {"labels": self.labels}

    def load_state(self, state: common.State) -> None:
        class_count = len(state["model"]["head.bias"])
        self.head = nn.Linear(self.head.in_features, class_count).to(self.device)
        self.load_state_dict(state["model"])
        self.labels = state["labels"]
        self.task_embeddings = state["task_embeddings"].to(self.device)


# ---- The algorithm -------------------------------------------------------------------------------


def loss_terms(
    model: Model,
    attention: TaskAttention,
    batch: Batch,
    old_hidden: Tensor,  # [t − 1, B, size]: the batch under each earlier task's mask
    old_logits: Tensor,  # [t − 1, B, C]
    claimed: Tensor,
    config: Config,
) -> dict[str, Tensor]:
    """Return the weighted terms on one batch. A new entry of `terms` is trained on, and logged."""
    targets, tau = common.encode_labels(batch, model.labels, model.device), config.temperature
    hidden = F.dropout(model.encoder(batch), 0.1, model.training)  # hᵗ, [B, size]
    logits = model.head(hidden)
    # L = L_CE + λ₁·L_CSC + λ₂·L_CED + λ₃·L_CKS + 0.75·L_sparsity                  (departures 4, 6)
    terms = {"ce": F.cross_entropy(logits, targets)}
    if config.method == "sequential":
        return terms
    if config.csc:
        terms["csc"] = config.csc_weight * supervised_contrast(hidden, targets, tau)
    if config.ced:
        terms["ced"] = config.ced_weight * ensemble_distillation(logits, old_logits, tau)
    if config.cks:
        shared = attention(torch.cat([old_hidden, hidden[None]]).transpose(0, 1))
        terms["cks"] = config.cks_weight * knowledge_sharing(shared, hidden, targets, tau)
    mask = task_mask(model.embedding, model.sharpness)
    terms["sparsity"] = config.sparsity * sparsity_loss(mask, claimed)
    return terms


def learn_task(
    model: Model, task: common.Task[Batch], config: Config, logger: LossLogger | None = None
) -> None:
    """Train on one domain, and add its embedding to the model."""
    logger, data, is_masked = logger or LossLogger(), task.train, config.method == "classic"
    model.add_labels(common.group_by_label(data))
    old_hidden = extract_old_views(model, data, config)
    old_logits = model.head(old_hidden).detach()
    claimed, gradient_masks = start_task(model, config)
    attention = TaskAttention(model.encoder.feature_size).to(model.device)
    epoch_count = config.large_epochs if len(data) > 1000 else config.epochs
    epochs = [common.sample_batch_indices(len(data), config.batch_size) for _ in range(epoch_count)]
    parameters = [*model.parameters(), *attention.parameters()]
    optimizer = torch.optim.Adam(parameters, config.lr, fused=True)
    schedule = common.create_linear_schedule(optimizer, epoch_count * len(epochs[0]), 0.1)
    best_dev_loss = math.inf
    for batches in epochs:
        model.train()
        for number, indices in enumerate(logger.track_stage("learn", batches), 1):
            # 1. One pass, under the current task's mask.
            sharpness = anneal_sharpness(number, len(batches)) if is_masked else S_MAX
            model.sharpness.fill_(sharpness)
            rows = indices.to(model.device, non_blocking=True)
            views = old_hidden[:, rows], old_logits[:, rows]
            terms = loss_terms(model, attention, data[indices], *views, claimed, config)
            loss = torch.stack(list(terms.values())).sum()
            logger.log(loss=loss, **terms)
            loss.backward()
            # 2. One step, which changes nothing that an earlier task claimed.
            take_protected_step(model, optimizer, gradient_masks, sharpness)
            schedule.step()
        # Keep the epoch with the lowest dev loss; with no dev examples, the last.
        if (dev_loss := compute_dev_loss(model, task.dev)) <= best_dev_loss:
            best_dev_loss, best_weights = dev_loss, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_weights)
    model.task_embeddings = torch.cat([model.task_embeddings, model.embedding.detach()[None]])


def extract_old_views(model: Model, data: Batch, config: Config) -> Tensor:
    """Return hⁱ of every example under each earlier mask, [t − 1, N, size] (departure 1)."""
    is_needed = config.method == "classic" and (config.ced or config.cks)
    embeddings = model.task_embeddings if is_needed else model.task_embeddings[:0]
    views = torch.empty(len(embeddings), len(data), model.encoder.feature_size, device=model.device)
    for index, embedding in enumerate(embeddings):
        model.embedding.data.copy_(embedding)
        views[index] = model.encoder.extract_features(data)
    return views


def start_task(model: Model, config: Config) -> tuple[Tensor, dict[Tensor, Tensor]]:
    """Initialize e_t. Return m_acc, and the factor on each protected parameter's gradient."""
    claimed = compute_accumulated_mask(model.masks)
    model.embedding.data.copy_(sample_embedding(claimed, config.inherit))
    if config.method == "sequential":  # the baseline opens every unit, and protects none
        model.embedding.data.fill_(EMBEDDING_LIMIT)
        return claimed, {}
    gradient_masks: dict[Tensor, Tensor] = {}
    for adapter, units in zip(model.adapters, claimed, strict=True):
        weights = [*adapter.input_projection.parameters(), *adapter.output_projection.parameters()]
        factors = compute_gradient_masks(*units.split(adapter.unit_counts))
        gradient_masks.update(zip(weights, factors, strict=True))
    return claimed, gradient_masks


def take_protected_step(
    model: Model,
    optimizer: torch.optim.Optimizer,
    gradient_masks: dict[Tensor, Tensor],
    sharpness: float,
) -> None:
    scale = compute_gradient_scale(model.embedding.detach(), sharpness)
    for parameter, factor in [*gradient_masks.items(), (model.embedding, scale)]:
        parameter.grad.mul_(factor)  # type: ignore[union-attr]
    optimizer.step()
    optimizer.zero_grad()
    model.embedding.data.clamp_(-EMBEDDING_LIMIT, EMBEDDING_LIMIT)


def compute_dev_loss(model: Model, dev: Batch) -> float:
    """An epoch ends at s_max, so this is the loss under the mask that would be kept."""
    if not (indices := [i for i, example in enumerate(dev) if example.label in model.labels]):
        return 0.0
    batch = dev[indices]
    logits = model.head(model.encoder.extract_features(batch))
    loss = F.cross_entropy(logits, common.encode_labels(batch, model.labels, model.device)).item()
    if not math.isfinite(loss):
        raise common.UserError(f"the dev loss is {loss}; reduce --lr")
    return loss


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
            learn_task(model, task, config, run.logger)
            metrics = run.evaluate_classifier(model)
            if config.method == "classic":  # capacity can run out
                claimed_fraction = compute_accumulated_mask(model.masks).mean().item()
                metrics["free_units"] = 100 * (1 - claimed_fraction)
            run.save_task(model.get_state(), metrics)
    return common.summarize_results(config.out)


def load(config: Config) -> Model:
    """Return the model in `config.out`."""
    return build_model(*common.load_trained(config)).eval()


def predict(config: Config, rows: object) -> Iterator[common.JsonObject]:
    """Label a file, a DataFrame or dicts with the model in `config.out`."""
    return common.predict_rows(load(config), rows, config.scores)


def main() -> None:
    common.run_cli(Config, __doc__, train, predict)


if __name__ == "__main__":
    main()

"""Distillation objectives, one function or small module each. distillation.py trains with them.

Each is the student's whole loss on a batch, and sends no gradient to the teacher. To copy one, take
`soft_targets`, `average_pool` and the functions just above it too. The weights are their authors',
tuned for CIFAR-100. In the formulas:

    z  logits, [B, K]             f  the pooled feature, [B, C]      s, t  student, teacher
    y  labels, [B]                F  a stage's map, [B, C, H, W]     p(τ) = softmax(z/τ)
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def soft_targets(student: Tensor, teacher: Tensor, tau: float) -> Tensor:
    """Return one loss for each row. τ² keeps the gradient's scale the same at any temperature."""
    log_s, log_t = (F.log_softmax(z / tau, -1) for z in (student, teacher.detach()))
    # KD(τ) = τ²·KL(p_t(τ) ‖ p_s(τ))
    return tau**2 * (log_t.exp() * (log_t - log_s)).sum(-1)


# ---- From the logits -----------------------------------------------------------------------------


def kd(student: Tensor, teacher: Tensor, y: Tensor) -> Tensor:
    """Hinton, Vinyals and Dean 2015: learn the wrong classes' probabilities too."""
    # L = 0.1·CE + 0.9·KD(4)
    return 0.1 * F.cross_entropy(student, y) + 0.9 * soft_targets(student, teacher, 4).mean()


def weighted_soft_labels(student: Tensor, teacher: Tensor, y: Tensor) -> Tensor:
    """Zhou et al. 2021, arXiv 2102.00650: lower the weight where the student's CE is lower."""
    teacher = teacher.detach()
    ce_s, ce_t = (F.cross_entropy(z, y, reduction="none") for z in (student, teacher))
    # w = stop-gradient[1 − exp(−CE_s/CE_t)]
    weight = 1 - torch.exp(-ce_s.detach() / ce_t.clamp(min=1e-7))
    soft = F.cross_entropy(student / 4, F.softmax(teacher / 4, 1), reduction="none")
    # L = CE + 2.25·τ²·mean(w · soft cross-entropy),   τ = 4
    return ce_s.mean() + 2.25 * 4**2 * (weight * soft).mean()


def self_teacher(student: Tensor, trained_copy: Tensor, y: Tensor) -> Tensor:
    """Yuan et al. 2020: a teacher need be no better than the student."""
    soft = soft_targets(student, trained_copy, 6).mean()
    # L = 0.05·CE + 0.95·(50/K)·KD(6)
    return 0.05 * F.cross_entropy(student, y) + 0.95 * 50 / student.shape[1] * soft


def virtual_teacher(student: Tensor, y: Tensor) -> Tensor:
    """The same paper: with a hand-designed teacher, distillation is label smoothing."""
    class_count = student.shape[1]
    # p_d puts 0.99 on the label, and divides the rest evenly
    designed = torch.full_like(student, 0.01 / (class_count - 1)).scatter(1, y[:, None], 0.99)
    soft = soft_targets(student, designed / 20, 1).mean()
    # L = 0.9·CE + 0.1·(100/K)·KL(softmax(p_d/20) ‖ p_s(1))
    return 0.9 * F.cross_entropy(student, y) + 0.1 * 100 / class_count * soft


def early_stopped(student: Tensor, teacher: Tensor, y: Tensor, training_progress: float) -> Tensor:
    """Cho and Hariharan 2019: a small student cannot fit labels and teacher both.

    `training_progress` is the completed fraction of the steps. Stopping halfway is our choice.
    """
    if training_progress >= 0.5:
        return F.cross_entropy(student, y)
    # L = 0.9·CE + 0.1·KD(4) at first, then CE alone
    return 0.9 * F.cross_entropy(student, y) + 0.1 * soft_targets(student, teacher, 4).mean()


def correlation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """DIST's term, on [B, K] probabilities: match their pattern, whatever their scale or offset."""

    def correlate(dim: int) -> Tensor:
        s, t = (p - p.mean(dim, keepdim=True) for p in (student, teacher.detach()))
        return F.cosine_similarity(s, t, dim)

    # (1 − mean correlation of the rows) + (1 − mean correlation of the columns)
    return (1 - correlate(1).mean()) + (1 - correlate(0).mean())


def dist(student: Tensor, teacher: Tensor, y: Tensor) -> Tensor:
    """Huang et al. 2022: a far stronger teacher cannot be matched exactly."""
    relations = correlation_loss(F.softmax(student / 4, 1), F.softmax(teacher / 4, 1))
    # L = CE + 2τ²·(both correlation terms),   τ = 4
    return F.cross_entropy(student, y) + 2 * 4**2 * relations


# ---- From the logits of each part of the image ---------------------------------------------------


def average_pool(maps: Tensor, size: int) -> Tensor:
    """F.adaptive_avg_pool2d, which Apple's GPUs reject unless `size` divides the map's side."""

    def create_weights(side: int) -> Tensor:  # [size, side]
        positions = torch.arange(side, device=maps.device)
        # Window i runs from ⌊i·side/size⌋ up to ⌈(i + 1)·side/size⌉
        borders = torch.arange(size + 1, device=maps.device)[:, None] * side / size
        is_inside = (positions >= borders[:-1].floor()) & (positions < borders[1:].ceil())
        return is_inside.to(maps.dtype) / is_inside.sum(1, keepdim=True)

    row_weights, column_weights = map(create_weights, maps.shape[2:])
    return row_weights @ maps @ column_weights.T  # [B, C, size, size]


def global_and_local_logits(last_map: Tensor, classifier: nn.Module) -> Tensor:
    """Apply a network's classifier to the whole map, and to each quarter of it: [B, 5, K]."""
    pooled = [average_pool(last_map, size).flatten(2) for size in (1, 2)]
    return classifier(torch.cat(pooled, 2).mT)


def gld(student: Tensor, teacher: Tensor, y: Tensor) -> Tensor:
    """Kim et al., ICCV 2021, on `global_and_local_logits`: match the parts, and their relations."""
    teacher = teacher.detach()

    def compute_relations(z: Tensor) -> Tensor:
        rows = z.flatten(0, 1)  # [5B, K]
        # D = squared distances among all the rows, each row of D scaled to unit length
        return F.normalize((rows[:, None] - rows).square().sum(2))

    # ND = KL(softmax(z_t/std(z_t)) ‖ softmax(z_s/std(z_s)))
    s, t = (z / z.std(2, keepdim=True).clamp(min=1e-7) for z in (student, teacher))
    nd = soft_targets(s, t, 1).mean(0)  # [5]
    # L = 0.3·CE + 0.7·ND(global) + Σ₄ ND(local) + 500·MSE(D_t, D_s),   500 at batch 64
    loss = 0.3 * F.cross_entropy(student[:, 0], y) + 0.7 * nd[0] + nd[1:].sum()
    return loss + 500 * F.mse_loss(compute_relations(student), compute_relations(teacher))


# ---- From the feature maps -----------------------------------------------------------------------


def hierarchical_context_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Compare two maps at full size, then ever more coarsely."""
    error = student - teacher.detach()
    errors = [error] + [average_pool(error, n) for n in (4, 2, 1) if n < error.shape[-1]]
    weights = [0.5**level for level in range(len(errors))]
    # HCL = the mean of the MSEs, weighted 1, ½, ¼, ⅛
    terms = [weight * e.square().mean() for weight, e in zip(weights, errors, strict=True)]
    return torch.stack(terms).sum() / sum(weights)


class Review(nn.Module):
    """Chen et al. 2021, arXiv 2104.09044: a teacher's stage guides the student's deeper ones too.

    The levels run from shallow to deep: each stage's map, then f as a 1×1 map. The teacher's maps
    come from before the ReLU.
    """

    def __init__(self, student_widths: list[int], teacher_widths: list[int]) -> None:
        super().__init__()
        width = student_widths[-1]

        def create_block(in_channels: int, out_channels: int, kernel_size: int) -> nn.Module:
            convolution = nn.Conv2d(
                in_channels, out_channels, kernel_size, padding="same", bias=False
            )
            return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))

        self.input_blocks = nn.ModuleList(create_block(c, width, 1) for c in student_widths)
        self.attention = nn.ModuleList(nn.Conv2d(2 * width, 2, 1) for _ in student_widths[:-1])
        self.output_blocks = nn.ModuleList(create_block(width, c, 3) for c in teacher_widths)

    def fuse_levels(self, levels: list[Tensor]) -> list[Tensor]:
        """Attention-based fusion, from deep to shallow."""
        # u = BN(conv1×1(F_s));   the deepest h = u
        fused = [block(level) for block, level in zip(self.input_blocks, levels, strict=True)]
        for index in reversed(range(len(levels) - 1)):
            u = fused[index]
            r = F.interpolate(fused[index + 1], u.shape[2:])  # the deeper h, upsampled
            # (a, b) = sigmoid(conv1×1([u; r]));   h = a·u + b·r
            a, b = self.attention[index](torch.cat([u, r], 1)).sigmoid().split(1, 1)
            fused[index] = a * u + b * r
        # o = BN(conv3×3(h))
        return [block(h) for block, h in zip(self.output_blocks, fused, strict=True)]

    def forward(
        self,
        logits: Tensor,
        student: list[Tensor],
        teacher: list[Tensor],
        y: Tensor,
        training_progress: float,
    ) -> Tensor:
        context = sum(map(hierarchical_context_loss, self.fuse_levels(student), teacher))
        # L = CE + λ·warm-up·Σ HCL,   λ = 1;  the warm-up takes a twelfth of the training
        return F.cross_entropy(logits, y) + min(1, 12 * training_progress) * context


# ---- From relations among examples ---------------------------------------------------------------


class SSKD(nn.Module):
    """Xu et al. 2020, arXiv 2006.07114: match the teacher's outputs on rotated images.

    Logits are [B, 4, K] and features [B, 4, C]: each image plain, then in its three rotations.
    """

    def __init__(self, student_width: int, teacher_width: int) -> None:
        super().__init__()
        self.student_head, self.teacher_head = (
            nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
            for width in (student_width, teacher_width)
        )

    @staticmethod
    def compute_similarities(projections: Tensor) -> tuple[Tensor, Tensor]:
        """A = cos(rotated, plain), [3B, B]; and the image that each row came from."""
        unit = F.normalize(projections, dim=2)
        sources = torch.arange(len(unit), device=unit.device)[:, None].expand(-1, 3)
        return unit[:, 1:].flatten(0, 1) @ unit[:, 0].T, sources.flatten()

    def head_loss(self, teacher_features: Tensor) -> Tensor:
        """First the teacher's head alone learns to find a rotated image's source."""
        # L = CE(A_t, the index of the source)
        return F.cross_entropy(
            *self.compute_similarities(self.teacher_head(teacher_features.detach()))
        )

    @staticmethod
    def select_rows(similarities: Tensor, sources: Tensor) -> Tensor:
        """Mask the rows whose source the teacher ranks first, and the best 75% of the rest."""
        ranks = (similarities > similarities.gather(1, sources[:, None])).sum(1)
        indices = ranks.argsort(stable=True).argsort()  # each row's index when sorted by rank
        return indices + 1 <= (ranks == 0).sum() + 0.75 * (ranks > 0).sum()

    def forward(self, z_s: Tensor, f_s: Tensor, z_t: Tensor, f_t: Tensor, y: Tensor) -> Tensor:
        a_s, sources = self.compute_similarities(self.student_head(f_s))
        a_t, _ = self.compute_similarities(self.teacher_head(f_t).detach())
        mask, soft = self.select_rows(a_t, sources), soft_targets(z_s, z_t, 4)  # [3B], [B, 4]
        similarity_loss = (mask * soft_targets(a_s, a_t, 0.5)).sum() / mask.sum()
        # L = 0.1·CE + 0.9·KD(4) on plain views + 2.7·KD(4) on rotated views + 10·KD(0.5) on A
        plain_loss = 0.1 * F.cross_entropy(z_s[:, 0], y) + 0.9 * soft[:, 0].mean()
        return plain_loss + 2.7 * soft[:, 1:].mean() + 10 * similarity_loss


def feature_gradient(logits: Tensor, classifier_weight: Tensor, y: Tensor) -> Tensor:
    """CE's gradient for each feature. With a linear classifier W it needs no backward pass."""
    # g = ∂CE/∂f = Wᵀ(p − onehot(y))
    return (logits.softmax(1) - F.one_hot(y, logits.shape[1])) @ classifier_weight


class Relation(nn.Module):
    """The relation of each example j to each teacher anchor i: [B, B, size], of unit length."""

    def __init__(self, anchor_width: int, width: int, size: int = 64) -> None:
        super().__init__()
        self.w1, self.w2 = nn.Linear(anchor_width, size), nn.Linear(width, size)
        self.w, self.projection = nn.Linear(size, size), nn.Linear(size, size)

    def forward(self, anchors: Tensor, elements: Tensor) -> Tensor:
        # r_ij = W·ReLU(W₁φ_t,i − W₂φ_j)
        relations = self.w(F.relu(self.w1(anchors)[:, None] - self.w2(elements)))
        return F.normalize(self.projection(relations), dim=2)


def relation_contrast(teacher: Tensor, cross: Tensor) -> Tensor:
    """From the teacher's r_ij, pick out the student's r_ij among the batch's r_ik."""
    # h = exp((cos(proj r^T, proj r^TS) − 1)/0.05)
    log_h = (teacher @ cross.mT - 1) / 0.05  # [i, j, k]
    is_positive = torch.eye(log_h.shape[1], dtype=torch.bool, device=log_h.device)
    log_not_h = torch.log1p(-log_h.exp().clamp(max=1 - 1e-6))
    # L_RC = −log h(same j) − Σ_negatives log(1 − h)
    return -torch.where(is_positive, log_h, log_not_h).sum(2).mean()


class CRCD(nn.Module):
    """Zhu et al. 2021, arXiv 2103.16367: match relations among features, and among their gradients.

    The negatives are the batch's other examples, in place of the paper's queue of 500.
    """

    def __init__(self, student_width: int, teacher_width: int) -> None:
        super().__init__()
        # One of each for f, and one for g
        self.within = nn.ModuleList(Relation(teacher_width, teacher_width) for _ in range(2))
        self.across = nn.ModuleList(Relation(teacher_width, student_width) for _ in range(2))

    def forward(
        self, z_s: Tensor, student: list[Tensor], z_t: Tensor, teacher: list[Tensor], y: Tensor
    ) -> Tensor:
        """`student` and `teacher` are each [f, g], with g from `feature_gradient`."""
        # L = CE + KD(4) + 0.5·L_RC(f) + 0.5·L_RC(g)
        loss = F.cross_entropy(z_s, y) + soft_targets(z_s, z_t, 4).mean()
        for within, across, s, t in zip(self.within, self.across, student, teacher, strict=True):
            t = t.detach()
            loss = loss + 0.5 * relation_contrast(within(t, t), across(t, s))
        return loss

"""Each objective against loops over plain numbers, and the property that defines it."""

import math
from itertools import product

import numpy as np
import objectives
import pytest
import torch
from pytest import approx
from torch import tensor

B, K = 4, 5
LABELS = [0, 3, 3, 1]
Y = tensor(LABELS)


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.fixture
def s(seed_generator):
    return 2 * torch.randn(B, K)


@pytest.fixture
def t(s):
    return 2 * torch.randn(B, K)


def softmax(row, tau=1):
    powers = [math.exp(float(z) / tau) for z in row]
    return [power / sum(powers) for power in powers]


def kl(p, q):
    return sum(a * math.log(a / b) for a, b in zip(p, q, strict=True))


def ce(rows):
    return [-math.log(softmax(row)[label]) for row, label in zip(rows, LABELS, strict=True)]


def kd(student, teacher, tau):
    pairs = zip(student, teacher, strict=True)
    return np.mean([tau**2 * kl(softmax(t, tau), softmax(s, tau)) for s, t in pairs])


def cosine(a, b):
    return float(a @ b / a.norm() / b.norm())


def compute_gradient(loss, *inputs):
    student = inputs[0].clone().requires_grad_()
    return torch.autograd.grad(loss(student, *inputs[1:]), student)[0]


def test_kd_matches_reference(s, t):
    assert objectives.kd(s, t, Y) == approx(0.1 * np.mean(ce(s)) + 0.9 * kd(s, t, 4), rel=1e-5)


def test_soft_targets_match_centred_logits_at_high_temperature(s, t):
    gradient = compute_gradient(
        lambda s: objectives.soft_targets(s, t.double(), 1e4).sum(), s.double()
    )
    error = (s - t).double()
    torch.testing.assert_close(gradient, (error - error.mean(1, True)) / K, atol=1e-3, rtol=0)


def test_weighted_soft_labels_match_reference_value_and_gradient(s, t):
    weights = [1 - math.exp(-a / b) for a, b in zip(ce(s), ce(t), strict=True)]
    soft = [-np.dot(softmax(b, 4), np.log(softmax(a, 4))) for a, b in zip(s, t, strict=True)]
    expected = np.mean(ce(s)) + 36 * np.dot(weights, soft) / B
    assert objectives.weighted_soft_labels(s, t, Y) == approx(expected, rel=1e-5)
    # The weight is a constant to the gradient.
    soft_gradient = tensor(weights)[:, None] * ((s / 4).softmax(1) - (t / 4).softmax(1)) * 36 / 4
    gradient = (s.softmax(1) - torch.eye(K)[Y] + soft_gradient) / B
    torch.testing.assert_close(compute_gradient(objectives.weighted_soft_labels, s, t, Y), gradient)


def test_weighted_soft_labels_vanish_when_student_loss_is_zero(t):
    confident = 30 * torch.eye(K)[Y]
    assert objectives.weighted_soft_labels(confident, t, Y) == approx(0, abs=1e-4)
    assert objectives.weighted_soft_labels(confident, confident, Y).isfinite()


def test_teacher_free_losses_match_reference(s, t):
    expected = 0.05 * np.mean(ce(s)) + 9.5 * kd(s, t, 6)
    assert objectives.self_teacher(s, t, Y) == approx(expected, rel=1e-4)
    designed = [softmax([0.99 if k == y else 0.0025 for k in range(K)], 20) for y in LABELS]
    soft = np.mean([kl(p, softmax(row)) for p, row in zip(designed, s, strict=True)])
    assert objectives.virtual_teacher(s, Y) == approx(0.9 * np.mean(ce(s)) + 2 * soft, rel=1e-5)


def test_virtual_teacher_has_label_smoothing_gradient(s):
    low = softmax([0.99, *[0.0025] * 4], 20)[1]

    def compute_smoothed_loss(s):
        return 2.9 * torch.nn.functional.cross_entropy(s, Y, label_smoothing=2 * K * low / 2.9)

    torch.testing.assert_close(
        compute_gradient(objectives.virtual_teacher, s, Y),
        compute_gradient(compute_smoothed_loss, s),
    )


def test_early_stopped_drops_teacher_halfway(s, t):
    early, late = (objectives.early_stopped(s, t, Y, progress) for progress in (0.49, 0.5))
    assert early == approx(0.9 * np.mean(ce(s)) + 0.1 * kd(s, t, 4), rel=1e-5)
    assert late == approx(np.mean(ce(s)))


def test_dist_matches_reference(s, t):
    p, q = (np.array([softmax(row, 4) for row in z]) for z in (s, t))
    rows = np.mean([np.corrcoef(p[i], q[i])[0, 1] for i in range(B)])
    columns = np.mean([np.corrcoef(p[:, k], q[:, k])[0, 1] for k in range(K)])
    assert objectives.dist(s, t, Y) == approx(np.mean(ce(s)) + 32 * (2 - rows - columns), rel=1e-5)


def test_correlation_loss_is_invariant_to_positive_affine_transform(s, t):
    p, q, loss = s.softmax(1), t.softmax(1), objectives.correlation_loss
    assert loss(p, 3 * q + 0.2) == approx(loss(p, q).item(), abs=1e-5)
    assert loss(q, -q) == approx(4)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_average_pool_matches_torch_in_values_and_gradients(size):
    for shape in product([2, 3, 4, 7, 8, 14, 28], [7, 14]):
        maps, gradient = (
            torch.randn(2, 3, *shape, requires_grad=True),
            torch.randn(2, 3, size, size),
        )
        outputs = (
            objectives.average_pool(maps, size),
            torch.nn.functional.adaptive_avg_pool2d(maps, size),
        )
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(x, maps, gradient) for x in outputs))


def test_global_and_local_logits_pool_map_and_quarters():
    last = torch.arange(16.0).view(1, 1, 4, 4)
    logits = objectives.global_and_local_logits(last, lambda pooled: 2 * pooled)
    assert logits.flatten().tolist() == [15, 5, 9, 21, 25]


def test_gld_matches_reference_at_any_teacher_scale():
    s, t = torch.randn(2, B, 5, K)

    def nd(part):
        return kd(*([row / row.std() for row in z[:, part]] for z in (s, t)), 1)

    def compute_relations(z):
        rows = z.reshape(-1, K).numpy()
        distances = np.array([[np.sum((a - b) ** 2) for b in rows] for a in rows])
        return distances / np.linalg.norm(distances, axis=1, keepdims=True)

    expected = 0.3 * np.mean(ce(s[:, 0])) + 0.7 * nd(0) + sum(map(nd, range(1, 5)))
    expected += 500 * np.mean((compute_relations(s) - compute_relations(t)) ** 2)
    assert objectives.gld(s, t, Y) == approx(expected, rel=1e-5)
    assert objectives.gld(s, 7 * t, Y) == approx(expected, rel=1e-5)


def test_hierarchical_context_loss_matches_hand_computed_value():
    error = torch.zeros(1, 1, 4, 4)
    error[0, 0, 0, 0] = 4  # the MSE is 1 at 4×4, ¼ at 2×2 and 1/16 at 1×1
    loss = objectives.hierarchical_context_loss
    assert loss(error, 0 * error) == approx((1 + 1 / 8 + 1 / 64) / 1.75)
    assert loss(tensor([[[[3.0]]]]), tensor([[[[1.0]]]])) == 4


@torch.no_grad()
def test_review_matches_hand_computed_value():
    review = objectives.Review([1, 1], [1, 1]).eval()  # fresh batch norms change nothing
    for convolution, _ in [*review.input_blocks, *review.output_blocks]:
        torch.nn.init.dirac_(convolution.weight)
    review.attention[0].weight.zero_()
    review.attention[0].bias.copy_(tensor([0, math.log(3)]))  # a = ½, b = ¾
    levels = [torch.full((B, 1, 2, 2), 2.0), torch.full((B, 1, 1, 1), 4.0)]
    context = (0.5 * 2 + 0.75 * 4) ** 2 + 4**2
    for progress, warmup in ((1 / 24, 0.5), (0.9, 1)):
        loss = review(torch.zeros(B, K), levels, [0 * level for level in levels], Y, progress)
        assert loss == approx(math.log(K) + warmup * context, rel=1e-3)


def test_review_output_depends_on_same_and_deeper_levels_only():
    levels = [torch.randn(B, 2, size, size, requires_grad=True) for size in (4, 2, 1)]
    for index, output in enumerate(objectives.Review([2] * 3, [3] * 3).fuse_levels(levels)):
        gradients = torch.autograd.grad(output.sum(), levels, allow_unused=True, retain_graph=True)
        assert [gradient is not None for gradient in gradients] == [
            level >= index for level in range(3)
        ]


@torch.no_grad()
def test_sskd_matches_reference():
    sskd, (z_s, z_t) = objectives.SSKD(6, 7), torch.randn(2, B, 4, K)
    f_s, f_t = 3 * torch.randn(B, 4, 6), 3 * torch.randn(B, 4, 7)
    views = list(product(range(B), (1, 2, 3)))
    a_s, a_t = (
        [[cosine(h[i, turn], h[j, 0]) for j in range(B)] for i, turn in views]
        for h in (sskd.student_head(f_s), sskd.teacher_head(f_t))
    )
    ranks = [sorted(a_t[n], reverse=True).index(a_t[n][i]) for n, (i, _) in enumerate(views)]
    count = ranks.count(0) + int(0.75 * (len(ranks) - ranks.count(0)))
    selected = sorted(range(len(ranks)), key=ranks.__getitem__)[:count]
    expected = 0.1 * np.mean(ce(z_s[:, 0])) + 0.9 * kd(z_s[:, 0], z_t[:, 0], 4)
    expected += 2.7 * kd([z_s[v] for v in views], [z_t[v] for v in views], 4)
    expected += 10 * kd([a_s[n] for n in selected], [a_t[n] for n in selected], 0.5)
    assert count < len(views) and sskd(z_s, f_s, z_t, f_t, Y) == approx(expected, rel=1e-5)
    head_losses = [-math.log(softmax(a_t[n])[i]) for n, (i, _) in enumerate(views)]
    assert sskd.head_loss(f_t) == approx(np.mean(head_losses), rel=1e-5)


def test_sskd_select_rows_drops_worst_ranked_rows():
    rows = tensor([[3.0, 2, 1], [1, 2, 3], [2, 3, 1], [2, 3, 1], [2, 1, 3]])
    selected = objectives.SSKD.select_rows(rows, torch.zeros(5, dtype=torch.long))
    assert selected.tolist() == [True, False, True, True, True]


def test_feature_gradient_matches_autograd():
    f, head = torch.randn(B, 3), torch.nn.Linear(3, K)
    gradient = compute_gradient(
        lambda f: torch.nn.functional.cross_entropy(head(f), Y, reduction="sum"), f
    )
    torch.testing.assert_close(objectives.feature_gradient(head(f), head.weight, Y), gradient)


@torch.no_grad()
def test_crcd_matches_reference(s, t):
    crcd, student, teacher = objectives.CRCD(3, 6), torch.randn(2, B, 3), torch.randn(2, B, 6)

    def compute_relation(module, anchor, element):
        return module.projection(module.w((module.w1(anchor) - module.w2(element)).relu()))

    expected = np.mean(ce(s)) + kd(s, t, 4)
    for n, i, j, k in product(range(2), range(B), range(B), range(B)):
        within = compute_relation(crcd.within[n], teacher[n, i], teacher[n, j])
        cross = compute_relation(crcd.across[n], teacher[n, i], student[n, k])
        h = math.exp((cosine(within, cross) - 1) / 0.05)
        expected -= 0.5 * math.log(h if j == k else 1 - h) / B**2
    assert crcd(s, list(student), t, list(teacher), Y) == approx(expected, rel=1e-5)


def test_relation_contrast_penalizes_mismatched_and_similar_relations():
    matched, loss = torch.eye(2)[None], objectives.relation_contrast
    assert loss(matched, matched) == approx(0, abs=1e-6) and loss(matched, matched.flip(1)) > 20
    close = tensor([[[1, 0], [0.95, math.sqrt(1 - 0.95**2)]]])
    assert loss(close, close) == approx(-math.log(1 - math.exp(-1)), rel=1e-4)


def test_objectives_pass_gradcheck():
    s, t = torch.randn(2, B, 5, K).double()
    review, sskd, crcd = objectives.Review([5], [5]), objectives.SSKD(K, K), objectives.CRCD(K, K)

    def compute_losses(
        s,
    ):  # the weighted soft labels stop a gradient on purpose, and have their own test
        z = s[:, 0], t[:, 0]
        return (
            *(loss(*z, Y) for loss in (objectives.kd, objectives.self_teacher, objectives.dist)),
            objectives.virtual_teacher(z[0], Y),
            objectives.early_stopped(*z, Y, 0),
            objectives.gld(s, t, Y),
            review.double()(z[0], [s[..., None]], [t[..., None]], Y, 1),
            sskd.double()(s[:, :4], s[:, 1:], t[:, :4], t[:, 1:], Y),
            crcd.double()(z[0], [s[:, 1], s[:, 2]], z[1], [t[:, 1], t[:, 2]], Y),
        )

    assert torch.autograd.gradcheck(compute_losses, s.clone().requires_grad_())


def test_objectives_send_no_gradient_to_teacher():
    def create_pair(*shape):
        return torch.randn(*shape, requires_grad=True), torch.randn(*shape, requires_grad=True)

    (s, t), (f_s, f_t), (m_s, m_t) = (
        create_pair(B, 5, K),
        create_pair(B, 4, 3),
        create_pair(B, 3, 2, 2),
    )
    z, sskd = (s[:, 0], t[:, 0]), objectives.SSKD(3, 3)
    plain = objectives.kd, objectives.weighted_soft_labels, objectives.self_teacher, objectives.dist
    losses = [loss(*z, Y) for loss in plain] + [
        objectives.early_stopped(*z, Y, 0),
        objectives.gld(s, t, Y),
        objectives.Review([3], [3])(z[0], [m_s], [m_t], Y, 1),
        sskd(s[:, :4], f_s, t[:, :4], f_t, Y),
        objectives.CRCD(3, 3)(z[0], [f_s[:, 0], f_s[:, 1]], z[1], [f_t[:, 0], f_t[:, 1]], Y),
    ]
    sum(losses).backward()
    assert all(x.grad is None for x in (t, f_t, m_t, *sskd.teacher_head.parameters()))
    assert all(x.grad.any() for x in (s, f_s, m_s))
    sskd.head_loss(f_t).backward()
    assert f_t.grad is None

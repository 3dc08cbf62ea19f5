import math
import sys
from pathlib import Path

import forgetting
import torch
from pytest import approx
from torch import tensor

import common
import der


def create_zero_layer(input_size):
    layer = torch.nn.Linear(input_size, 2, bias=False)
    torch.nn.init.zeros_(layer.weight)
    return layer


def test_task_il_accuracy_excludes_other_tasks_classes():
    logits = tensor([[9.0, 0, 2, 1], [9, 0, 2, 1], [0, 0, 1, 2], [0, 0, 2, 1]])
    assert forgetting.compute_accuracies(logits, tensor([2, 3, 3, 2]), range(2, 4)) == (50, 75)


def test_lwf_loss_distils_only_old_classes_at_temperature_two():
    logits, old_logits = tensor([[4.0, 1, 5]]).log(), tensor([[9.0, 1]]).log()
    soft_loss = -(3 / 4) * math.log(2 / 3) - (1 / 4) * math.log(1 / 3)
    assert forgetting.lwf_loss(logits, tensor([2]), old_logits) == approx(math.log(2) + soft_loss)


def test_fisher_trace_is_mean_of_squared_gradient_norms():
    # At zero weights an example's gradient is (±½, ∓½) ⊗ x, of squared norm ‖x‖²/2.
    x, y = tensor([[3.0, 4], [3, 4], [1, 0]]), tensor([0, 1, 0])
    trace = forgetting.compute_fisher_trace(create_zero_layer(2), x, y)
    assert trace == approx((12.5 + 12.5 + 0.5) / 3)


def test_perturbed_loss_rises_by_curvature_and_keeps_weights():
    # Each example's logit gap is N(0, 2σ²), and log(1 + eᵈ) ≈ log 2 + d/2 + d²/8.
    torch.manual_seed(0)
    network, x, y = create_zero_layer(500), torch.eye(500), torch.zeros(500).long()
    assert forgetting.compute_perturbed_loss(network, x, y, 0) == approx(math.log(2))
    increase = forgetting.compute_perturbed_loss(network, x, y, 0.1) - math.log(2)
    assert increase == approx(2 * 0.1**2 / 8, rel=0.07)
    assert not network.weight.any()


def test_calibration_error_weights_each_bin_by_its_count():
    logits = tensor([[0.95, 0.05]] * 2 + [[0.25, 0.75]] * 3 + [[1, 0]]).log()
    table = forgetting.compute_reliability_table(logits, tensor([0, 1, 1, 1, 1, 0]))
    assert forgetting.compute_calibration_error(table) == approx(100 * (0.9 + 0.75) / 6)


def test_boundary_reservoir_stores_only_logits_from_task_end():
    network, buffer = create_zero_layer(2), forgetting.BoundaryReservoir(5)
    batch, optimizer = (torch.eye(2), tensor([0, 1])), torch.optim.SGD(network.parameters(), 1)
    config = der.resolve_config(der.Config())
    der.train_on_stream(network, optimizer, buffer, [batch], config, common.LossLogger())
    assert len(buffer) == 0
    buffer.end_task(network, *batch)
    _, y, z = buffer.sample(5)
    assert z[y.argsort()].tolist() == [[0.25, -0.25], [-0.25, 0.25]]


def test_main_shows_that_only_replay_prevents_forgetting(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", "forgetting.py --data seq-digits --seeds 0".split())
    monkeypatch.setattr(forgetting, "compute_fisher_trace", lambda *_: 0)  # slow; tested above
    monkeypatch.setattr(forgetting, "NOISE_STDS", [0.05])
    forgetting.main()
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    class_il, task_il = ({row[0]: float(row[column]) for row in rows} for column in (1, 2))
    assert all(class_il[name] < 35 and task_il[name] > 70 for name in ("SGD", "LwF"))
    assert all(class_il[name] > 50 for name in ("ER", "FDR", "DER", "DER++"))
    assert Path("forgetting.png").stat().st_size > 10_000

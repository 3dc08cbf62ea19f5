import math
import sys
from pathlib import Path

import distillation
import pytest
import torch
from distillation import Config, ModelDiagnostics
from pytest import approx
from support import are_weights_equal, read_directory_bytes, read_run_metrics
from torch import tensor

import common

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def make_config(**changes):
    settings = dict(data="digits", rows=64, epochs=1, teacher_epochs=1, device="cpu")
    return Config(**settings | changes)


@pytest.fixture
def small_dataset(monkeypatch):
    """Truncate the digits, for tests that need no accuracy."""
    load_images = distillation.load_images

    def load_truncated_images(config):
        return [(x[:64], y[:64]) for x, y in load_images(config)]

    monkeypatch.setattr(distillation, "load_images", load_truncated_images)


@pytest.mark.parametrize("device", DEVICES)
def test_every_objective_trains_a_different_student(small_dataset, device):
    results = distillation.train(make_config(objective="all", epochs=3, device=device))
    assert len({result["mean"]["kl"] for result in results.values()}) == 12


def test_kd_student_agrees_with_teacher_more_than_baseline_does():
    results = distillation.train(make_config(epochs=20))
    assert min(result["mean"]["accuracy"] for result in results.values()) > 25  # chance is 10
    assert results["kd"]["mean"]["agreement"] > results["none"]["mean"]["agreement"] + 15


def test_resume_reuses_teacher_and_settings_and_matches_uninterrupted_run(small_dataset):
    distillation.train(make_config(objective="none", out="out", seeds=(3,)))
    teacher_files = read_directory_bytes("out/teacher")
    with pytest.raises(common.UserError, match="give --resume or --overwrite"):
        distillation.train(make_config(out="out"))
    with pytest.raises(common.UserError, match="--teacher-epochs 1, not 2"):
        distillation.train(make_config(out="out", resume=True, teacher_epochs=2))
    distillation.train(Config(out="out", resume=True, device="cpu"))
    distillation.train(make_config(out="uninterrupted", seeds=(3,)))
    assert read_run_metrics("out/kd") == read_run_metrics("uninterrupted/kd")
    assert read_directory_bytes("out/teacher")["seed-0.pt"] == teacher_files["seed-0.pt"]


def test_main_trains_in_a_new_directory_and_resumes_the_newest(small_dataset, monkeypatch):
    command = "distillation.py --data digits --rows 64 --epochs 1 --teacher-epochs 1 --objective"
    for arguments in ("none", "kd --resume", "none", "wsl --resume", "none", "dist --resume"):
        monkeypatch.setattr(sys, "argv", f"{command} {arguments}".split())
        distillation.main()
    runs = [{path.name for path in root.iterdir()} for root in sorted(Path("runs").iterdir())]
    assert runs == [{"teacher", "none", name} for name in ("kd", "wsl", "dist")]


def test_train_rejects_more_rows_than_the_dataset_has():
    with pytest.raises(common.UserError, match="--rows must be at most 1437"):
        distillation.train(make_config(out="out", rows=2000))
    assert not Path("out").exists()


def test_initial_weights_depend_on_seed_and_not_on_objective(small_dataset, monkeypatch):
    weights = []
    monkeypatch.setattr(distillation, "train_student", lambda s, *_: weights.append(s.state_dict()))
    distillation.train(make_config(seeds=(0, 1)))
    none_0, none_1, kd_0, kd_1 = weights
    assert are_weights_equal(none_0, kd_0) and are_weights_equal(none_1, kd_1)
    assert not are_weights_equal(kd_0, kd_1)


def test_metrics_match_hand_computed_values():
    def create_diagnostics(logits, maps, noisy_predictions, invariance):
        tensors = map(tensor, (logits, maps, noisy_predictions))
        return ModelDiagnostics(*tensors, {"shift": invariance})

    log_3 = math.log(3)
    teacher = create_diagnostics([[log_3, 0], [log_3, 0]], [[1.0, 0], [1, 0]], [0, 0], 90)
    student = create_diagnostics([[log_3, 0], [0, log_3]], [[2.0, 1], [1, 1]], [0, 0], 80)
    baseline = create_diagnostics([[0.0, 1], [0, 1]], [[1.0, 2], [1, 1]], [0, 1], 70)
    expected = {"accuracy": 100, "agreement": 50, "kl": log_3 / 4, "cam_closer": 75, "shift": 80}
    expected |= {"shift_gain": 10, "noisy_agreement": 100, "noisy_agreement_gain": 50}
    metrics = distillation.compute_metrics(student, baseline, teacher, tensor([0, 1]))
    assert metrics == approx(expected)


def test_activation_map_is_the_classifier_at_each_position():
    network, x, y = distillation.Network().eval(), torch.rand(3, 1, 8, 8), tensor([4, 0, 9])
    features = network(x).maps[-1].relu().flatten(2).mT  # [N, H·W, C]
    expected = (network.classifier(features) - network.classifier.bias)[range(3), :, y].relu()
    diagnostics = distillation.compute_diagnostics(network, (x, y))
    torch.testing.assert_close(diagnostics.activation_maps, expected)


def test_add_rotations_keeps_each_image_beside_its_rotations():
    image = tensor([[[[1.0, 2], [3, 4]]]])
    corners = distillation.add_rotations(torch.cat([image, 0 * image]))[:, 0, 0, 0]
    assert corners.tolist() == [1, 2, 4, 3, 0, 0, 0, 0]


def test_shift_images_translates_by_up_to_a_tenth_of_the_side():
    torch.manual_seed(0)
    images = torch.zeros(200, 1, 28, 28)
    images[:, 0, 14, 14] = 1
    offsets = distillation.shift_images(images).nonzero()[:, 2:] - 14
    assert len(offsets) == 200 and set(offsets.flatten().tolist()) == set(range(-3, 4))

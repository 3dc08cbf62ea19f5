"""--device and --precision, as far as they can be tested without a GPU."""

from contextlib import nullcontext

import pytest
import torch
from support import make_test_config, parametrize_scripts

import common


@pytest.fixture
def unusable_gpus(monkeypatch):
    """A GPU whose kernels fail, as when this build of torch does not support it."""
    create_ones = torch.ones

    def create_on_cpu_only(*size, device):
        if device != "cpu":
            raise RuntimeError("no kernel image is available for execution on the device")
        return create_ones(*size)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", create_on_cpu_only)


def test_auto_device_skips_an_unusable_gpu(unusable_gpus):
    assert common.select_device(common.Config(device="auto")) == torch.device("cpu")


def test_explicit_unusable_device_is_rejected(unusable_gpus):
    with pytest.raises(common.UserError, match="--device cuda; give --device cpu"):
        common.select_device(common.Config(device="cuda"))


@pytest.mark.parametrize(
    "precision, is_native, expected",
    [
        ("auto", True, torch.bfloat16),
        ("auto", False, torch.float32),
        ("fp32", True, torch.float32),
        ("bf16", False, torch.bfloat16),
    ],
)
def test_auto_precision_is_bf16_only_where_it_is_native(
    precision, is_native, expected, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": is_native})
    assert common.select_dtype(common.Config(device="cpu", precision=precision)) == expected


@parametrize_scripts
def test_first_training_step_runs_on_another_device(script, encoder_paths, monkeypatch):
    """A meta tensor cannot be combined with a CPU tensor, and has no value to synchronize on."""

    class StepReached(Exception):
        pass

    def report_gradient_devices(optimizer):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        raise StepReached(*{p.grad.device.type for p in parameters if p.grad is not None})

    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch.optim.Adam, "step", report_gradient_devices)
    monkeypatch.setattr(torch.optim.AdamW, "step", report_gradient_devices)
    encoder_path = encoder_paths["deberta-v2"]  # BERT reads the mask's values to look for padding
    with pytest.raises(StepReached, match="^meta$"):
        script.train(make_test_config(script, encoder_path, device="meta"))

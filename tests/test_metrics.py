"""Metrics and training utilities, against cases worked by hand."""

import pytest
import torch

import common


def test_accuracy_is_the_percentage_of_equal_pairs():
    assert common.compute_accuracy(list("aabb"), list("aabc")) == 75


def test_macro_f1_averages_over_labels_in_targets_or_predictions():
    expected = 100 * (1 + 2 / 3 + 0) / 3
    assert common.compute_macro_f1(list("aabb"), list("aabc")) == pytest.approx(expected)


@pytest.mark.parametrize(
    "matrix, expected",
    [
        ([[80], [90, 70], [60, 75, 50]], {"bwt": (-20 + 5) / 2, "forgetting": (30 - 5) / 2}),
        ([[80], [90, 70], [None, 75, 50]], {"bwt": 5, "forgetting": -5}),
        ([[None], [60, 75]], {}),
        ([[80]], {}),
    ],
)
def test_transfer_metrics_cover_tasks_evaluated_at_every_step(matrix, expected):
    assert common.compute_transfer_metrics(matrix) == expected


@pytest.mark.parametrize(
    "warmup_fraction, expected", [(0.5, [0.5, 1, 1, 0.5]), (0, [1, 1, 2 / 3, 1 / 3])]
)
def test_linear_schedule_warms_up_then_decays(warmup_fraction, expected):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    schedule, learning_rates = common.create_linear_schedule(optimizer, 4, warmup_fraction), []
    for _ in range(4):
        learning_rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    assert learning_rates == pytest.approx(expected)


def test_sample_batch_indices_adds_whole_epochs_to_reach_min_steps():
    batches = common.sample_batch_indices(5, batch_size=2, epochs=1, min_steps=4)
    assert [len(batch) for batch in batches] == [2, 2, 1] * 2
    for epoch in (batches[:3], batches[3:]):
        assert sorted(torch.cat(epoch).tolist()) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("was_training", [True, False])
def test_evaluation_mode_restores_the_mode_after_an_exception(was_training):
    module = torch.nn.Dropout().train(was_training)
    with pytest.raises(KeyError), common.evaluation_mode(module):
        assert not module.training and not torch.is_grad_enabled()
        raise KeyError
    assert module.training == was_training


def test_loss_logger_names_the_term_step_and_stage_of_a_nan():
    logger = common.LossLogger()
    with pytest.raises(common.UserError, match="'custom' is nan at step 2 of stage 'adapt'"):
        for value in logger.track_stage("adapt", [1.0, torch.nan, 1.0]):
            logger.log(finite=1.0, custom=torch.tensor(value))

"""The tool that measures each CLASSIC loss term's fraction of the gradient."""

import gradient_shares
import torch
from pytest import approx
from support import are_models_equal, make_test_config

import classic


def test_gradient_fractions_match_hand_computed_norms():
    a, b = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    terms = {"both": (3 * a + 4 * b).sum(), "one": 15 * a.sum()}  # norms of 5 and 15
    fractions = gradient_shares.compute_gradient_fractions(terms, [a, b])
    assert fractions == approx({"both": 25, "one": 75})


def test_measurement_changes_no_weight_and_follows_the_loss_weights(tiny_encoder_path):
    classic.train(make_test_config(classic, tiny_encoder_path, 2, csc_weight=0.0))
    config = make_test_config(classic, tiny_encoder_path, 2, csc_weight=0.0, out="measured")
    means = gradient_shares.train(config)["mean"]
    assert are_models_equal("out", "measured")
    fractions = [means[f"{name}_share"] for name in ("ce", "ced", "cks")]
    assert means["csc_share"] == 0 and min(fractions) > 0 and sum(fractions) == approx(100)

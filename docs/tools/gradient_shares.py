"""Run CLASSIC, and record the fraction of the gradient that each loss term contributes.

    python docs/tools/gradient_shares.py --dev

It takes classic.py's flags. The metric TERM_share is the norm of that term's gradient on the
adapters, divided by the sum of all terms' norms: the mean over every fifth step, in percent. The
gradient is taken before `take_protected_step` zeroes its part on the claimed units.
"""

from collections import defaultdict
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

import classic
import common

TERMS = ("ce", "csc", "ced", "cks")


def compute_gradient_fractions(terms: dict[str, Tensor], weights: list[Tensor]) -> dict[str, float]:
    norms = {}
    for name, term in terms.items():
        gradients = torch.autograd.grad(term, weights, retain_graph=True, materialize_grads=True)
        norms[name] = torch.nn.utils.get_total_norm(gradients).item()
    return {name: 100 * norm / sum(norms.values()) for name, norm in norms.items()}


class GradientLogger(common.LossLogger):
    """A step logs its terms before its backward pass, so they still have their autograd graph."""

    def __init__(self, model: classic.Model, fractions: dict[str, list[float]]) -> None:
        super().__init__()
        self.fractions, self.weights = fractions, list[Tensor]()
        for adapter in model.adapters:  # adapter.parameters() would include the task embedding
            self.weights += adapter.input_projection.parameters()
            self.weights += adapter.output_projection.parameters()

    def log(self, **terms: Any) -> None:
        super().log(**terms)
        if self.step_counts[self.stage] % 5 == 1:
            measured_terms = {name: terms[name] for name in TERMS if name in terms}
            for name, fraction in compute_gradient_fractions(measured_terms, self.weights).items():
                self.fractions[f"{name}_share"].append(fraction)


def train(config: classic.Config) -> common.JsonObject:
    """Train as classic.py does, and return the content of results.json."""
    config = classic.resolve_config(config)
    for run in common.iterate_runs(config, common.load_tasks):
        model = classic.build_model(config, run.checkpoint)
        run.tokenize_tasks(model.encoder.tokenizer)
        fractions = defaultdict(list, run.checkpoint.state.get("shares", {}))
        for task in run.iterate_remaining_tasks():
            run.logger = GradientLogger(model, fractions)
            classic.learn_task(model, task, config, run.logger)
            metrics = run.evaluate_classifier(model)
            metrics |= {name: fmean(values) for name, values in fractions.items()}
            run.save_task(model.get_state() | {"shares": dict(fractions)}, metrics)
    return common.summarize_results(config.out)


if __name__ == "__main__":
    common.run_cli(classic.Config, __doc__, train, classic.predict)

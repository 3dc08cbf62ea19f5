"""class_means.py's classifier in IncreProtoNet's setting, in place of its whole second phase.

The encoder is that of an increprotonet.py run's phase 1, and x is its states at both start markers.
The base relations give S and their means. A novel relation is one more mean, of its K support
examples. It is evaluated on episodes that are sampled as in increprotonet.py.

    python examples/class_means_episodes.py --phase-1 runs/base --shots 5
"""

# mypy: disable-error-code="misc"
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import chain
from typing import Any, ClassVar

import class_means
import torch
from torch import Tensor

import common
import increprotonet
from common import Example, Task, UserError, flag


@dataclass
class Config(common.Config):
    phase_1: str = flag("runs/base", "the --out of an increprotonet.py run with an --encoder")
    data: str = flag("fewrel", "the data that this run was trained on: fewrel, or a directory")
    shots: int = flag(5, "K: support examples of a novel relation", 1)
    shrinkage: float = flag(3.0, "λ: weight of the scaled identity that is added to S", 1e-3)
    noise: float = flag(4.0, "κ: noise correction; high, since novel relations vary more", 0)
    test_episodes: int = flag(2000, "test episodes, each with all base and 5 novel relations", 1)
    # Shared flags that do not apply here.
    matrix: ClassVar[bool] = True
    after: ClassVar[None] = None
    predict: ClassVar[None] = None
    scores: ClassVar[bool] = False


@dataclass
class Phase1:
    """An increprotonet.py run, and the examples to evaluate it on."""

    config: increprotonet.Config
    checkpoint: common.Checkpoint
    splits: list[list[Example]]  # base train, base queries, novel support and novel queries
    data_hash: str  # of the examples, and of the centres, which identify the model


def load_phase_1(config: Config, seed: int) -> Phase1:
    source = increprotonet.Config(out=config.phase_1, seeds=(seed,))
    source = replace(source, device=config.device, precision=config.precision)
    stored, checkpoint = common.load_trained(source)
    data_config = replace(stored, data=config.data, shots=None)
    (base, *novel), novel_dev = increprotonet.split_base_and_novel(data_config)
    if stored.vectors or checkpoint.state["base_hash"] != common.hash_task(base):
        cause = f"has no --encoder that was trained on {config.data}"
        raise UserError(f"--phase-1 {config.phase_1} {cause}; give such a run, and its --data")
    support = novel_dev if config.dev else common.collect_examples(novel, "train")
    queries = novel_dev if config.dev else common.collect_examples(novel, "test")
    if not support:
        hint = "omit --dev" if config.dev else "add a second task"
        raise UserError(f"{config.data} has no novel relation to evaluate on; {hint}")
    train = list(chain(*common.group_by_label(base.train, stored.rows).values()))
    splits = [train, base.dev if config.dev else base.test, support, queries]
    centres_hash = sha256(checkpoint.state["model"]["centres"].numpy()).hexdigest()[:16]
    examples_hash = common.hash_examples(common.collect_examples([base, *novel]))
    return Phase1(stored, checkpoint, splits, centres_hash + examples_hash)


def load_tasks(config: Config, seed: int, _: object) -> list[Task[Any]]:
    return [Task("episodes", data_hash=load_phase_1(config, seed).data_hash)]


def evaluate_episodes(config: Config, phase_1: Phase1) -> dict[str, float]:
    train, base_queries, support, queries = phase_1.splits
    labels = list(common.group_by_label(train))
    encoder = increprotonet.build_model(phase_1.config, phase_1.checkpoint, labels).encoder
    assert isinstance(encoder, common.Encoder)  # load_phase_1 rejects GloVe
    is_shared = support == queries  # as in FewRel's protocol
    pool = train + base_queries + support + ([] if is_shared else queries)
    x = encoder.extract_features(encoder.tokenizer(pool)).cpu().double()

    targets = common.encode_labels(train, labels, x.device)
    sums = class_means.accumulate_statistics({}, x[: len(train)], targets, len(labels))
    base_means, base_counts = class_means.compute_class_means(sums)
    [(whitening, trace)] = class_means.iterate_whitenings(sums, [config.shrinkage])
    x, base_means = x @ whitening, base_means @ whitening  # once, not in each episode

    def compute_logits(episode: increprotonet.Episode) -> Tensor:
        order = [labels.index(label) for label in episode.base]
        novel_means = increprotonet.compute_prototypes(lambda rows: x[rows], episode.support)
        means = torch.cat([base_means[order], novel_means])
        counts = torch.cat([base_counts[order], torch.tensor([*map(len, episode.support)])])
        distances = torch.cdist(x[episode.queries], means).square()
        return class_means.compute_logits(distances, counts, trace, config.noise)

    base_groups = dict.fromkeys(labels, torch.arange(0))  # a relation may have no query
    base_groups |= increprotonet.group_indices(base_queries, len(train))
    support_groups = increprotonet.group_indices(support, len(train) + len(base_queries))
    query_groups = increprotonet.group_indices(queries, len(pool) - len(queries))
    groups = base_groups, support_groups, support_groups if is_shared else query_groups
    episodes = [
        increprotonet.sample_episode(*groups, len(labels), 5, config.shots)
        for _ in range(config.test_episodes)
    ]
    return increprotonet.compute_episode_metrics(episodes, map(compute_logits, episodes))


def train(config: Config) -> common.JsonObject:
    """Evaluate every seed, and return the content of results.json."""
    config = common.resolve_config(config)
    for run in common.iterate_runs(config, load_tasks):
        for _ in run.iterate_remaining_tasks():
            run.save_task({}, evaluate_episodes(config, load_phase_1(config, run.seed)))
    return common.summarize_results(config.out)


def main() -> None:
    common.run_cli(Config, __doc__, train)


if __name__ == "__main__":
    main()

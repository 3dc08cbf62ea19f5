"""Builders of tiny encoders, data sets and configs, and readers of a run's files."""

import csv
import json
import os
import random
import re
import string
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

import classic
import der
import increprotonet
import sckd

ROOT = Path(__file__).parents[1]
FAMILIES = "bert roberta distilbert mpnet deberta-v2 modernbert electra xlm-roberta".split()
CAUSAL_FAMILIES = ["gpt2", "llama"]
NAMES = "ada bo cy di ed flo gus hal".split()
RELATION_KEYWORDS = "owns likes built sold sees hides paints feeds leads joins calls wins".split()
SENTIMENT_KEYWORDS = {
    "positive": ["good", "great"],
    "negative": ["bad", "poor"],
    "neutral": ["usual", "fair"],
}
NOISE_WORDS = "the a then now today often is was".split()
WORDS = (
    NAMES
    + RELATION_KEYWORDS
    + NOISE_WORDS
    + [word for words in SENTIMENT_KEYWORDS.values() for word in words]
)


def requires_benchmark(directory):
    present = Path(os.environ.get("PLAINCL_DATA", "nowhere"), directory).is_dir()
    return pytest.mark.skipif(not present, reason=f"$PLAINCL_DATA holds no {directory}")


def build_tokenizer(family):
    """Bytes for the RoBERTa kind, Unigram tokens for XLM-R, and word tokens for the others."""
    letters = string.ascii_lowercase + string.digits
    if family in ("roberta", "modernbert", *CAUSAL_FAMILIES):
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet())]
        vocabulary = {token: index for index, token in enumerate(tokens)}
        if family in CAUSAL_FAMILIES:
            return transformers.GPT2Tokenizer(vocab=vocabulary, merges=[])
        return transformers.RobertaTokenizer(vocab=vocabulary, merges=[])
    if family == "xlm-roberta":
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "▁", *(f"▁{w}" for w in [*WORDS, *"[]()"])]
        tokens += [*letters, *string.punctuation, "<mask>"]
        return transformers.XLMRobertaTokenizer(vocab=[(token, -1.0) for token in tokens])
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *letters]
    tokens = dict.fromkeys([*tokens, *string.punctuation, *(f"##{c}" for c in letters)])
    if family == "mpnet":
        tokens = ["<s>", "<pad>", "</s>", "<mask>", *tokens]
        return transformers.MPNetTokenizer(vocab={p: i for i, p in enumerate(tokens)})
    return transformers.BertTokenizer(vocab={p: i for i, p in enumerate(tokens)})


def build_encoder(family, directory, seed=0, **changes):
    tokenizer = build_tokenizer(family)
    size = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    size |= {"intermediate_size": 64, "initializer_range": 0.1}
    if family in ("roberta", "xlm-roberta"):
        size |= {"max_position_embeddings": 514, "type_vocab_size": 1}
    elif family == "distilbert":
        size = {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 64, "initializer_range": 0.1}
    elif family == "deberta-v2":
        size |= {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
    elif family == "modernbert":
        size |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "local_attention": 8}
        size |= {"cls_token_id": 0, "sep_token_id": 2}
    elif family in CAUSAL_FAMILIES:
        size |= {"bos_token_id": 0, "eos_token_id": 2}
    elif family == "electra":
        size |= {"embedding_size": 16}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **size | changes)
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def generate_relation_rows(split, task):
    """Four relations a task, each identified by one keyword."""
    generator = random.Random(f"{split}{task}")
    for keyword in RELATION_KEYWORDS[4 * task : 4 * task + 4]:
        for _ in range(8 if split == "train" else 5):
            head, tail = generator.sample(NAMES, 2)
            ending = " ".join(generator.sample(NOISE_WORDS, generator.randint(1, 3)))
            text = f"<e1>{head}</e1> {keyword} <e2>{tail}</e2> {ending}"
            yield {"task": f"t{task}", "label": keyword, "text": text}


def generate_plain_rows(split, task):
    for row in generate_relation_rows(split, task):
        yield row | {"text": re.sub("</?e[12]>", "", row["text"])}


def generate_aspect_rows(split, task):
    generator = random.Random(f"{split}{task}")
    for label, words in SENTIMENT_KEYWORDS.items():
        for _ in range(8 if split == "train" else 5):
            aspect = generator.choice(NAMES[2 * task : 2 * task + 2])
            text = f"{aspect} {generator.choice(NOISE_WORDS)} {generator.choice(words)}"
            yield {"task": f"t{task}", "label": label, "aspect": aspect, "text": text}


def write_csv(path, rows, **dialect):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def write_dataset(directory, generate_rows, task_count=3):
    Path(directory).mkdir(exist_ok=True)
    for split in ("train", "dev", "test"):
        write_csv(
            Path(directory, f"{split}.csv"),
            [row for task in range(task_count) for row in generate_rows(split, task)],
        )
    return str(directory)


# For each script: its kind of data, and settings under which a run takes under a second.
TEST_SETTINGS = {
    sckd: (
        generate_relation_rows,
        dict(adapt_epochs=1, task_epochs=1, first_task_epochs=1, memory_epochs=2, similarity=0.5),
    ),
    der: (generate_relation_rows, dict(epochs=1, buffer_size=10)),
    classic: (generate_aspect_rows, dict(epochs=2, adapter_size=8, batch_size=8, lr=1e-3)),
    increprotonet: (generate_relation_rows, dict(base_steps=3, meta_steps=3, test_episodes=10)),
}
parametrize_scripts = pytest.mark.parametrize(
    "script", TEST_SETTINGS, ids=lambda script: script.__name__
)


def make_test_config(script, encoder, task_count=3, **changes):
    """Return a config that trains quickly into ./out, and write its data to ./data."""
    generate_rows, settings = TEST_SETTINGS.get(script, (generate_relation_rows, {"epochs": 1}))
    data = write_dataset("data", generate_rows, task_count)
    shared = {"data": data, "encoder": encoder, "out": "out", "device": "cpu", "precision": "fp32"}
    return script.Config(**shared | settings | changes)


def format_flags(config):
    flags = []
    for name, value in vars(config).items():
        if value is not None:
            option = ("--no-" if value is False else "--") + name.replace("_", "-")
            values = value if isinstance(value, list | tuple) else [value]
            flags += [option] if isinstance(value, bool) else [option, *map(str, values)]
    return flags


def run_python(*arguments):
    """Run a subprocess on one thread, as the tests' own process does."""
    command, env = [sys.executable, *map(str, arguments)], os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, capture_output=True, text=True, env=env)


def read_directory_bytes(directory):
    return {path.name: path.read_bytes() for path in Path(directory).glob("[!.]*")}


def read_checkpoint(out, seed=0):
    return torch.load(Path(out, f"seed-{seed}.pt"), weights_only=True)


def read_run_metrics(out):
    """Return results.json's runs, without their durations."""
    runs = json.loads(Path(out, "results.json").read_text())["runs"]
    return [run | {"seconds": 0} for run in runs]


def read_losses(out, seed=0):
    """Return each loss term's values in order."""
    losses = {}
    with open(Path(out, f"losses-{seed}.csv"), newline="") as file:
        for row in csv.DictReader(file):
            losses.setdefault(row["term"], []).append(float(row["value"]))
    return losses


def are_weights_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def are_models_equal(first_out, second_out):
    first, second = (read_checkpoint(out)["state"]["model"] for out in (first_out, second_out))
    return are_weights_equal(first, second)

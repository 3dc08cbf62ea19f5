"""Data, encoder, metrics and runs: what the papers take for granted. It contains no method.

Example, Task, Batch      a labelled sentence; the splits that arrive together; tokenized examples
Tokenizer, Encoder        examples -> Batch; Batch -> features, by a Hugging Face model
compute_accuracy, ...     the metrics
sample_batch_indices      shuffled index batches; beside it, a schedule and LossLogger
Config, TextConfig, flag  the flags that all scripts share; resolve_config applies their defaults
run_cli, UserError        a script's command line; invalid input, which it prints as one line
read_examples, load_tasks a file or a DataFrame -> examples; the tasks that --data names
iterate_runs, Run         the seeds to train; one seed, which evaluates and saves
load_trained, Checkpoint  a stored run; predict_rows labels new text with its model
"""

from __future__ import annotations

__lazy_modules__ = ["transformers", "sklearn.metrics"]  # --help and image runs need neither

import argparse
import copy
import csv
import hashlib
import inspect
import io
import json
import math
import os
import random
import re
import sys
import time
import urllib.request
import warnings
import zlib
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import Field, dataclass, field, fields, replace
from importlib.metadata import version
from itertools import accumulate, batched, chain, count, groupby, islice, pairwise, zip_longest
from pathlib import Path
from statistics import fmean, mode, stdev
from typing import Any, ClassVar, Literal, Self, get_args, get_origin, get_type_hints
from unicodedata import normalize

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from filelock import FileLock, Timeout
from sklearn.metrics import f1_score
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.lr_scheduler import LambdaLR
from tqdm import tqdm

# ---- Data types ----------------------------------------------------------------------------------

type Span = tuple[int, int]  # [start, end)
type JsonObject = dict[str, Any]
type State = dict[str, Any]  # tensors and plain values, for torch.load(weights_only=True)
type Metrics = dict[str, Any]  # each is a float, or a list with a float or None for each task


class UserError(Exception):
    """Invalid input or configuration. `run_cli` prints the message without a traceback."""


@dataclass(frozen=True)
class Example:
    """A sentence of one of three kinds: with two entities, with an aspect, or plain."""

    text: str  # without entity markers
    label: str = ""
    entities: tuple[Span, ...] = ()  # the head's and the tail's characters in `text`
    aspect: str = ""
    aspect_start: int = 0  # of the aspect's occurrences, the nearest to this character is read
    task: str = field(default="", compare=False)
    id: object = field(default="", compare=False)
    source: str = field(default="input", compare=False)
    row_number: int = field(default=0, compare=False)

    @property
    def kind(self) -> str:
        return "aspect" if self.aspect else "relation" if self.entities else "plain"

    @property
    def location(self) -> str:
        return f"{self.source}, row {self.row_number}"


@dataclass
class Task[Data]:
    """The splits that arrive together: lists of examples, or a Batch each once tokenized."""

    name: str
    train: Data = field(default_factory=list)  # type: ignore[assignment]
    dev: Data = field(default_factory=list)  # type: ignore[assignment]
    test: Data = field(default_factory=list)  # type: ignore[assignment]
    data_hash: str = ""  # a run computes it from the examples, unless it is set


@dataclass(frozen=True, eq=False)
class Batch:
    """Tokenized examples, on the CPU: a whole split, or a slice of one."""

    examples: list[Example]
    input_ids: Tensor  # [N, L]
    token_type_ids: Tensor  # [N, L]
    attention_mask: Tensor  # [N, L], False at padding
    pooling_weights: Tensor  # [N, K, L]: the K features are pooling_weights @ token states

    def __len__(self) -> int:
        return len(self.examples)

    def __iter__(self) -> Iterator[Example]:
        return iter(self.examples)

    def __getitem__(self, indices: Tensor | list[int] | slice | int) -> Batch:
        indices = torch.arange(len(self))[indices].reshape(-1)
        length = int(self.attention_mask[indices].any(0).sum())  # drops needless padding
        tensors = [tensor[indices, ..., :length] for tensor in self.get_tensors()]
        return Batch([self.examples[index] for index in indices.tolist()], *tensors)

    def __add__(self, other: Batch) -> Batch:
        length = max(self.input_ids.shape[1], other.input_ids.shape[1])
        pairs = zip(self.get_tensors(length), other.get_tensors(length), strict=True)
        return Batch(self.examples + other.examples, *map(torch.cat, pairs))

    def get_tensors(self, padded_length: int = 0) -> list[Tensor]:
        tensors = [self.input_ids, self.token_type_ids, self.attention_mask, self.pooling_weights]
        padding = padded_length - self.input_ids.shape[1]
        return [F.pad(tensor, (0, padding)) for tensor in tensors] if padding > 0 else tensors


def group_by_label(
    examples: Iterable[Example], max_per_label: int | None = None
) -> dict[str, list[Example]]:
    """Labels come in order of first appearance, so a new task changes no earlier label's index."""
    groups = defaultdict(list)
    for example in examples:
        groups[example.label].append(example)
    return {label: group[:max_per_label] for label, group in groups.items()}


def encode_labels(examples: Iterable[Example], labels: list[str], device: torch.device) -> Tensor:
    targets = torch.tensor([labels.index(example.label) for example in examples], dtype=torch.long)
    return targets.to(device, non_blocking=True)


# ---- Tokenizer -----------------------------------------------------------------------------------


class Tokenizer:
    """Examples of one kind -> Batch. It has no weights."""

    def __init__(self, pretrained: Any, kind: str, max_length: int, is_causal: bool) -> None:
        self.pretrained, self.backend = pretrained, pretrained.backend_tokenizer
        self.backend.no_padding()
        self.backend.no_truncation()
        self.backend.encode_special_tokens = True  # a literal "[MASK]" or "</s>" stays text
        self.kind, self.max_length, self.is_causal = kind, max_length, is_causal
        self.span_count = 2 if kind == "relation" and not is_causal else 1  # K
        self.aspect_window = 0  # tokens pooled on either side of an aspect; 0 pools [CLS]
        self.marker_ids: list[int] = []  # of <e1> </e1> <e2> </e2>, which no text can produce
        self.unknown_id: int | None = pretrained.unk_token_id
        self.special_pattern = re.compile("|".join(map(re.escape, pretrained.all_special_tokens)))
        # Encode a dummy input, to find the positions of special tokens such as [CLS] and [SEP].
        is_pair = kind == "aspect" and not is_causal
        self.template = self.backend.encode("a", "a" if is_pair else None)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a model's copies share it

    def __call__(self, examples: Iterable[Example]) -> Batch:
        examples = list(examples)
        validate_kind(examples, self.kind)
        rows = [self.encode_example(example) for example in examples]
        lengths = np.array([len(ids) for ids, _, _ in rows], dtype=np.int64)
        positions = np.arange(lengths.max(initial=0))
        attention_mask = positions < lengths[:, None]
        input_ids, type_ids = np.zeros((2, *attention_mask.shape), dtype=np.int64)
        input_ids[attention_mask] = [i for ids, _, _ in rows for i in ids]
        type_ids[attention_mask] = [i for _, types, _ in rows for i in types]
        spans = np.reshape([spans for _, _, spans in rows], (-1, self.span_count, 2))
        is_pooled = (spans[..., :1] <= positions) & (positions < spans[..., 1:])  # [N, K, L]
        weights = (is_pooled / is_pooled.sum(2, keepdims=True).clip(min=1)).astype(np.float32)
        return Batch(examples, *map(torch.tensor, (input_ids, type_ids, attention_mask, weights)))

    def encode_example(self, example: Example) -> tuple[list[int], list[int], list[Span]]:
        """Return input_ids, token_type_ids and the K spans of tokens whose states are pooled."""
        if self.is_causal and self.kind != "plain":
            # Only the last token attends to all the others, so a prompt ends where a label would.
            tail = example.text[slice(*example.entities[1])] if example.entities else ""
            prompt = f" Here {tail} is the" if tail else f" The {example.aspect} is"
            prompt_ids, _ = self.tokenize_text(prompt)
            ids = self.mark_and_crop(example, len(prompt_ids))[0] + prompt_ids
            return self.add_special_tokens([ids], [(len(ids) - 1, len(ids))])
        if self.kind == "aspect":
            aspect_ids, _ = self.tokenize_text(example.aspect)
            ids, [(start, end)] = self.mark_and_crop(example, len(aspect_ids))
            window = max(start - self.aspect_window, 0), min(end + self.aspect_window, len(ids))
            span = window if start < end else (0, len(ids))  # the aspect may not occur
            input_ids, type_ids, spans = self.add_special_tokens([aspect_ids, ids], [span])
            return input_ids, type_ids, spans if self.aspect_window else [(0, 1)]
        ids, spans = self.mark_and_crop(example)
        input_ids, type_ids, spans = self.add_special_tokens([ids], [(i, i + 1) for i, _ in spans])
        return input_ids, type_ids, spans if example.entities else [(0, len(input_ids))]

    def tokenize_text(
        self, text: str, boundaries: Iterable[int] = ()
    ) -> tuple[list[int], list[float]]:
        """Return the ids, and each token's midpoint in `text`. No token spans a boundary."""
        split_offsets = {offset for offset in boundaries if text[offset - 1 : offset + 1].isalnum()}
        # Split inside a literal special token, which a Unigram model would still match.
        split_offsets |= {match.start() + 1 for match in self.special_pattern.finditer(text)}
        ids, midpoints = [], []
        for start, end in pairwise(sorted({0, *split_offsets, len(text)})):
            encoding = self.backend.encode(text[start:end], add_special_tokens=False)
            ids += encoding.ids
            midpoints += [start + (left + right) / 2 for left, right in encoding.offsets]
        return ids, midpoints

    def mark_and_crop(self, example: Example, reserved: int = 0) -> tuple[list[int], list[Span]]:
        """Return the sentence's ids with markers, and the spans of its entities or its aspect."""
        ids, midpoints = self.tokenize_text(example.text, chain(*example.entities))
        # Sort by offset. At one offset, end markers come first, and the longer entity is outermost.
        # Insert from right to left, so that `midpoints` stays valid.
        markers = []
        for index, (start, end) in enumerate(example.entities):
            markers.append((start, 1, -end, index, self.marker_ids[2 * index]))
            markers.append((end, 0, -start, -index, self.marker_ids[2 * index + 1]))
        for offset, *_, marker_id in sorted(markers, reverse=True):
            ids.insert(bisect_left(midpoints, offset), marker_id)
        if example.entities:
            head, head_end, tail, tail_end = map(ids.index, self.marker_ids)
            spans = [(head, head_end + 1), (tail, tail_end + 1)]
        else:
            start, end = (bisect_left(midpoints, offset) for offset in find_aspect(example))
            spans = [(start, end)]
        token_budget = self.max_length - self.template.sequence_ids.count(None) - reserved
        return crop_tokens(ids, spans, token_budget, example.location)

    def add_special_tokens(
        self, sequences: list[list[int]], spans: list[Span]
    ) -> tuple[list[int], list[int], list[Span]]:
        """Fill in the template, and shift `spans`, which index the last sequence."""
        template, remaining = self.template, dict(enumerate(sequences))
        input_ids, type_ids, shift = list[int](), list[int](), 0
        for slot, index in enumerate(template.sequence_ids):  # None is a special token
            shift = len(input_ids) if index in remaining else shift
            ids = [template.ids[slot]] if index is None else remaining.pop(index, [])
            input_ids += ids
            type_ids += [template.type_ids[slot]] * len(ids)
        return input_ids, type_ids, [(start + shift, end + shift) for start, end in spans]


def validate_kind(examples: Iterable[Example], kind: str) -> None:
    expected = {"relation": "<e1>…</e1> and <e2>…</e2>", "aspect": "an aspect"}
    for example in examples:
        if example.kind != kind:
            raise UserError(f"{example.location}: expected {expected.get(kind, 'plain text')}")


def find_aspect(example: Example) -> Span:
    """Return the aspect's characters, as a whole word if possible; (0, 0) if it does not occur."""
    aspect = re.escape(example.aspect)
    for pattern in (rf"(?i)\b{aspect}\b", f"(?i){aspect}") if aspect else ():
        if spans := [match.span() for match in re.finditer(pattern, example.text)]:
            return min(spans, key=lambda span: abs(span[0] - example.aspect_start))
    return 0, 0


def crop_tokens[T](
    tokens: list[T], spans: list[Span], limit: int, location: str
) -> tuple[list[T], list[Span]]:
    """Keep the `limit` tokens that are nearest to a span. Return them, and the spans among them."""
    if len(tokens) <= limit:
        return tokens, spans
    indices = np.arange(len(tokens))
    distances = np.min([np.maximum(start - indices, indices - end + 1) for start, end in spans], 0)
    if np.sum(distances <= 0) > limit:
        raise UserError(f"{location}: the entities or the aspect exceed the token limit")
    kept = sorted(np.argsort(distances, kind="stable")[:limit].tolist())
    spans = [(bisect_left(kept, start), bisect_left(kept, end)) for start, end in spans]
    return [tokens[index] for index in kept], spans


# ---- Encoder -------------------------------------------------------------------------------------

_PACKABLE_MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "distilbert", "electra", "gpt2", "llama")
# Not cuDNN's kernel, which plans again for each shape and so doubles the time of a step.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Encoder(nn.Module):
    """Batch -> features. `model` is the stock Hugging Face model, and its own forward runs."""

    def __init__(self, config: TextConfig, kind: str) -> None:
        super().__init__()
        self.device, self.dtype = select_device(config), select_dtype(config)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)  # for weights that the files lack: a pooler
            self.model, self.tokenizer = _load_pretrained(config.encoder, kind, self.dtype)
            self.pretrained_hash = _hash_pretrained(self.model, self.tokenizer)
            self._add_markers()
        self.tokenizer.aspect_window = config.aspect_window
        self.hidden_size: int = self.model.config.hidden_size
        is_packable = self.model.config.model_type in _PACKABLE_MODEL_TYPES
        self.is_packed = self.device.type == "cpu" and is_packable
        if self.is_packed:
            transformers.AttentionInterface.register("packed", _compute_packed_attention)
            masks = transformers.AttentionMaskInterface
            masks.register("packed", masks()["sdpa"])
            self.model.set_attn_implementation("packed")
        if config.lora_rank:
            self._add_lora(config.lora_rank)
        self.to(self.device).train()

    @property
    def feature_size(self) -> int:
        return self.tokenizer.span_count * self.hidden_size

    def forward(self, batch: Batch) -> Tensor:
        """Return the K pooled states side by side, [B, feature_size]."""
        pooling_weights = batch.pooling_weights.to(self.device, non_blocking=True)
        return (pooling_weights @ self.encode_tokens(batch)).flatten(1)

    def encode_tokens(self, batch: Batch) -> Tensor:
        """Return the last layer's states, [B, L, hidden_size]."""
        tensors = batch.input_ids, batch.token_type_ids, batch.attention_mask
        ids, type_ids, mask = (x.long().to(self.device, non_blocking=True) for x in tensors)
        inputs = {"input_ids": ids, "attention_mask": mask}
        if type_count := getattr(self.model.config, "type_vocab_size", 0):
            inputs["token_type_ids"] = type_ids.clamp(max=type_count - 1)
        autocast = torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)
        with autocast, sdpa_kernel(_ATTENTION_KERNELS):
            if self.is_packed:
                return _encode_packed(self.model, **inputs).float()
            return self.model(**inputs).last_hidden_state.float()

    def extract_features(self, batch: Batch) -> Tensor:
        """Return `forward` of any number of examples, with no gradient and no dropout."""
        order = batch.attention_mask.sum(1).argsort(stable=True)  # similar lengths pad less
        chunks = order.split(64 if self.device.type == "cpu" else 512)
        with evaluation_mode(self):
            features = [self(batch[chunk]) for chunk in show_progress(chunks, "encoding")]
        return torch.cat(features)[order.argsort()]

    def freeze(self, trainable: Iterable[nn.Parameter] = ()) -> None:
        """Freeze all weights but these. `state_dict` omits those that stay frozen."""
        self.model.requires_grad_(False)
        for parameter in trainable:
            parameter.requires_grad_(True)
        for module in self.model.modules():
            if isinstance(module, nn.Linear) and not module.weight.requires_grad:
                module.to(self.dtype)  # autocast would round the same weights in every pass
        self.register_state_dict_post_hook(_omit_frozen_weights)
        self.register_load_state_dict_pre_hook(_keep_frozen_weights)

    def _add_markers(self) -> None:
        """The markers start as brackets: a few dozen steps cannot train a random vector."""
        first_id = max(self.model.config.vocab_size, len(self.tokenizer.pretrained))
        self.tokenizer.marker_ids = list(range(first_id, first_id + 4))
        table = self.model.resize_token_embeddings(first_id + 4, mean_resizing=False).weight.data
        table[first_id:] = table[[self.tokenizer.tokenize_text(f" {x}")[0][-1] for x in "[]()"]]

    def _add_lora(self, rank: int) -> None:
        import peft  # in the extra `lora`

        lora_config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        with warnings.catch_warnings(action="ignore"):  # peft reports GPT-2's transposed weights
            peft.inject_adapter_in_model(lora_config, self.model)
        self.freeze([parameter for parameter in self.model.parameters() if parameter.requires_grad])
        self.model.set_input_embeddings(_MarkerEmbedding(self.model.get_input_embeddings()))


class _MarkerEmbedding(nn.Module):
    """A frozen embedding table with a trainable offset on its last four rows, the markers."""

    def __init__(self, table: nn.Embedding) -> None:
        super().__init__()
        self.table = table
        self.offsets = nn.Parameter(torch.zeros(5, table.embedding_dim))  # row 0 stays zero

    def forward(self, input_ids: Tensor) -> Tensor:
        rows = (input_ids - (self.table.num_embeddings - 5)).clamp(min=0)
        return self.table(input_ids) + F.embedding(rows, self.offsets, padding_idx=0)


def _omit_frozen_weights(encoder: nn.Module, state: State, prefix: str, *_: object) -> None:
    for name, parameter in encoder.named_parameters():
        if not parameter.requires_grad:
            state.pop(prefix + name, None)


def _keep_frozen_weights(encoder: nn.Module, state: State, prefix: str, *_: object) -> None:
    for name, parameter in encoder.named_parameters():
        if not parameter.requires_grad:
            state.setdefault(prefix + name, parameter)


def _load_pretrained(name: str, kind: str, dtype: torch.dtype) -> tuple[Any, Tokenizer]:
    try:
        if name.startswith((".", "/", "~")) and not os.path.isdir(name):
            raise ValueError("there is no such directory")
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        is_supported = is_masked or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if config.is_encoder_decoder or not is_supported:
            raise ValueError(f"{config.model_type} is not a masked or a causal language model")
        if config.model_type == "deberta" and dtype == torch.bfloat16:
            raise ValueError("DeBERTa v1 overflows in bf16; give --precision fp32")
        config.use_cache = False
        model, loading_info = transformers.AutoModel.from_pretrained(
            name, config=config, dtype=torch.float32, use_kernels=False, output_loading_info=True
        )
        if missing := sorted(key for key in loading_info["missing_keys"] if "pooler" not in key):
            raise ValueError(f"it lacks {len(missing)} weights, such as {missing[0]}")
        # Two inputs that differ only in their padding must give equal states.
        ids = torch.tensor([[5, 6, 7, 8, 9, 0, 0, 0], [5, 6, 7, 8, 9, 3, 4, 5]])
        states = model(ids, attention_mask=(ids > 0)[[0, 0]].long()).last_hidden_state
        if not torch.allclose(states[0, :5], states[1, :5], atol=1e-4):
            raise ValueError("its features depend on the padding, as FNet's and ConvBERT's do")
        pretrained = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(pretrained) < config.vocab_size / 2:  # with no files, transformers makes one up
            raise ValueError("it has no tokenizer files; write them with save_pretrained")
        if not pretrained.is_fast:
            raise ValueError("its tokenizer has a Python backend, which gives no character offsets")
    except Exception as error:  # a truncated file or a missing library can fail in any way
        raise UserError(f"cannot use --encoder {name}: {error}") from error
    position_count = getattr(config, "max_position_embeddings", 512) - _get_first_position(model)
    is_causal = getattr(config, "is_decoder", False) or not is_masked
    return model, Tokenizer(pretrained, kind, min(256, position_count), is_causal)


def _get_first_position(model: nn.Module) -> int:
    padding_index = getattr(getattr(model, "embeddings", None), "padding_idx", None)
    return 0 if padding_index is None else padding_index + 1  # RoBERTa counts from 2


def _hash_pretrained(model: Any, tokenizer: Tokenizer) -> str:
    """Hash the weights and the tokenizer, except added tokens and a pooler, which may be random."""
    table, checksums = model.get_input_embeddings().weight, []
    for name, parameter in model.named_parameters():
        weight = table[: tokenizer.pretrained.vocab_size] if parameter is table else parameter
        if "pooler" not in name:
            checksums.append(zlib.crc32(weight.detach().contiguous().numpy()))
    vocabulary = sorted(tokenizer.pretrained.get_vocab().items())
    probe_ids, _ = tokenizer.tokenize_text("Is Case képt?")  # shows how it treats case and accents
    return _hash_json([sorted(checksums), vocabulary, probe_ids])


# ---- Metrics, in percent -------------------------------------------------------------------------


def compute_accuracy(targets: Sequence[object], predictions: Sequence[object]) -> float:
    return 100 * sum(a == b for a, b in zip(targets, predictions, strict=True)) / len(targets)


def compute_macro_f1(targets: Sequence[str], predictions: Sequence[str]) -> float:
    """Average over the labels in either: one "neutral" on a two-class task makes the divisor 3."""
    return 100 * float(f1_score(targets, predictions, average="macro"))


def compute_transfer_metrics(matrix: list[list[Any]]) -> dict[str, float]:
    """matrix[j][i] is ACC_j,i: the accuracy on task i after task j, or None if not evaluated."""
    histories = [[row[i] for row in matrix[i:]] for i in range(len(matrix) - 1)]
    histories = [history for history in histories if None not in history]
    # BWT = mean over i < J of (ACC_J,i − ACC_i,i)
    changes = [history[-1] - history[0] for history in histories]
    # forgetting = mean over i < J of (max over i ≤ j < J of ACC_j,i − ACC_J,i)
    drops = [max(history[:-1]) - history[-1] for history in histories]
    return {"bwt": fmean(changes), "forgetting": fmean(drops)} if histories else {}


# ---- Training utilities --------------------------------------------------------------------------


def seed_generators(*keys: int) -> None:
    random.seed(str(keys))
    torch.manual_seed(random.getrandbits(63))
    np.random.seed(random.getrandbits(32))


def sample_batch_indices(
    example_count: int, batch_size: int, epochs: int = 1, min_steps: int = 0
) -> list[Tensor]:
    """Return shuffled index batches for `epochs` epochs, adding epochs to reach `min_steps`."""
    steps_per_epoch = math.ceil(example_count / batch_size)
    epochs = max(epochs, math.ceil(min_steps / steps_per_epoch)) if example_count else 0
    orders = [torch.randperm(example_count) for _ in range(epochs)]
    return [indices for order in orders for indices in order.split(batch_size)]


def select_rows(tensor: Tensor, indices: Tensor) -> Tensor:
    """Return `tensor[indices]`, which with indices on the CPU would synchronize with a GPU."""
    return tensor.index_select(0, indices.to(tensor.device, non_blocking=True))


def create_linear_schedule(
    optimizer: torch.optim.Optimizer, step_count: int, warmup_fraction: float
) -> LambdaLR:
    """Raise the learning rate linearly during the warm-up, then lower it linearly to 0."""
    warmup = max(math.ceil(step_count * warmup_fraction), 1)
    decay = max(step_count - warmup, 1)
    return LambdaLR(optimizer, lambda step: min((step + 1) / warmup, (step_count - step) / decay))


@contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Turn off gradients and dropout, then restore each submodule's mode."""
    modes = {submodule: submodule.training for submodule in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for submodule, was_training in modes.items():
            submodule.training = was_training


def log_message(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def show_progress[T](items: Iterable[T], description: str) -> tqdm[T]:
    return tqdm(items, description, leave=False, disable=None, delay=1)


class LossLogger:
    """Loop over `logger.track_stage(name, batches)`, and call `logger.log(name=term, …)`."""

    def __init__(self) -> None:
        self.rows: list[tuple[str, int, str, float]] = []  # stage, step, term, value
        self.pending_losses: list[tuple[int, str, Tensor]] = []
        self.stage, self.step_counts = "", Counter[str]()

    def track_stage[T](self, stage: str, batches: Iterable[T]) -> Iterator[T]:
        self.stage, flush_time = stage, time.monotonic()
        for batch in (progress_bar := show_progress(batches, stage)):
            self.step_counts[stage] += 1
            yield batch
            if time.monotonic() > flush_time + 1:  # reading a value synchronizes with the GPU
                progress_bar.set_postfix(self.flush_losses(), refresh=False)
                flush_time = time.monotonic()
        self.flush_losses()

    def log(self, **terms: Tensor | float) -> None:
        step = self.step_counts[self.stage]
        self.pending_losses += [(step, k, torch.as_tensor(x).detach()) for k, x in terms.items()]

    def flush_losses(self) -> dict[str, float]:
        """Move the pending losses to `rows`, and return each term's latest value."""
        latest_values = {}
        for step, name, term in self.pending_losses:
            latest_values[name] = value = term.item()
            if not math.isfinite(value):
                location = f"step {step} of stage {self.stage!r}"
                raise UserError(f"loss term {name!r} is {value} at {location}; reduce --lr")
            self.rows.append((self.stage, step, name, value))
        self.pending_losses.clear()
        return latest_values


# ---- Configuration and the command line ----------------------------------------------------------


def flag(default: object, help: str, minimum: float = -math.inf, maximum: float = math.inf) -> Any:
    """Declare a field of a Config. It is None, for "not given", until `resolve_config` runs."""
    metadata = {"default": default, "help": help, "range": (minimum, maximum)}
    return field(default=None, metadata=metadata)


@dataclass
class Config:
    """Each field is a flag. A script's Config extends this one, and hides a flag as a ClassVar."""

    data: Any = flag("fewrel", "fewrel, asc, banking77, or a directory with train and test files")
    dev: bool = flag(False, "evaluate on dev data instead of test data, to choose settings")
    matrix: bool = flag(True, "evaluate after every task, not only after the last")
    seeds: tuple[int, ...] = flag((0,), "one run each; seed k takes a benchmark's k-th order", 0)
    device: str = flag("auto", "where to compute: auto, cpu, mps, cuda or cuda:N")
    precision: Literal["auto", "fp32", "bf16"] = flag("auto", "auto is bf16 on a CPU that has it")
    out: str = flag(None, "the run's directory (default: a new one in runs/)")
    resume: bool = flag(False, "continue the run in --out, with its settings")
    after: str | None = flag(None, "start from this run's model, memory and settings")
    overwrite: bool = flag(False, "train from scratch, and replace the run in --out")
    tensorboard: bool = flag(False, "write the losses and metrics to --out/tensorboard-SEED")
    predict: str | None = flag(None, "print predictions for this file, by the model in --out")
    scores: bool = flag(False, "with --predict, print every label's probability")

    # All other flags are settings: the seeds in one directory, and a resumed run, must share them.
    # The data and the encoder are compared by their hashes, so that their directories can move.
    runtime_flags: ClassVar[set[str]] = {"data", "encoder", "seeds", "device", "out"}
    runtime_flags |= {"resume", "after", "overwrite", "tensorboard", "predict", "scores"}
    fixed_after_first_task: ClassVar[set[str]] = set()  # the settings that --after cannot change
    script: ClassVar[str] = "common"  # the name of the file that defines the Config
    code_hash: ClassVar[str] = ""  # of that file, and of those that define its base classes

    def __init_subclass__(cls) -> None:
        for name, annotation in inspect.get_annotations(cls).items():
            default = vars(cls).get(name)
            if not isinstance(default, Field) and "ClassVar" not in str(annotation):
                setattr(cls, name, flag(default, ""))  # a bare `weight: float = 1.0` is a flag
        paths = [getattr(sys.modules.get(c.__module__), "__file__", "") for c in cls.__mro__[:-1]]
        sources = [Path(path).read_bytes() for path in paths if os.path.isfile(path)]
        cls.script = Path(paths[0]).stem or "notebook"
        cls.code_hash = hashlib.sha256(b"".join(sources)).hexdigest()

    def __post_init__(self) -> None:
        if hasattr(self.data, "columns"):
            raise UserError('expected a DataFrame for each split: data={"train": …, "test": …}')
        hints = get_type_hints(type(self))
        for spec in (spec for spec in fields(self) if getattr(self, spec.name) is not None):
            value, hint = getattr(self, spec.name), hints[spec.name]
            if get_origin(hint) is tuple:
                value = tuple(np.ravel(value).tolist())  # also from one number, or from a range
                if not value:
                    raise UserError(f"{format_flag(spec.name)} needs at least one value")
            elif isinstance(value, Path | torch.device | np.generic):
                value = value.item() if isinstance(value, np.generic) else str(value)
            setattr(self, spec.name, value)
            if get_origin(hint) is Literal and value not in get_args(hint):
                raise UserError(f"{format_flag(spec.name)} must be one of {get_args(hint)}")
            low, high = spec.metadata.get("range", (-math.inf, math.inf))
            for x in value if isinstance(value, tuple) else [value]:
                if isinstance(x, int | float) and not (low <= x <= high and abs(x) < 1e18):
                    raise UserError(f"{format_flag(spec.name)} must be in [{low}, {high}], not {x}")

    def apply_defaults(self, defaults: Mapping[str, object]) -> Self:
        """Return a copy in which `defaults` replace the values that were not given."""
        names = [spec.name for spec in fields(self) if getattr(self, spec.name) is None]
        return replace(self, **{name: defaults.get(name) for name in names})  # type: ignore

    def get_flag_defaults(self) -> JsonObject:
        defaults = {spec.name: spec.metadata.get("default") for spec in fields(self)}
        data = _get_data_source(self.data or defaults["data"])
        return defaults | _BENCHMARK_DEFAULTS.get(data, {})

    def to_json(self) -> JsonObject:
        values = {spec.name: getattr(self, spec.name) for spec in fields(self)}
        values |= {"data": _get_data_source(self.data), "out": None}
        for name in ("encoder", "after"):
            if os.path.isdir(values.get(name) or ""):
                values[name] = os.path.realpath(values[name])
        return json.loads(json.dumps(values, default=str))


@dataclass
class TextConfig(Config):
    encoder: str = flag("google-bert/bert-base-uncased", "a Hugging Face model's name or directory")
    lora_rank: int = flag(0, "train LoRA updates of this rank, with peft; 0 trains all weights", 0)
    aspect_window: int = flag(2, "tokens pooled on each side of an aspect; 0, as on asc: [CLS]", 0)
    shots: int | None = flag(None, "examples per label after task 1 (default: all; fewrel: 5)", 1)
    ways: int | None = flag(None, "labels per task, if the files name no tasks (default: 10)", 1)
    shuffle: bool = flag(False, "let the seed sample a directory's task order and shots")

    fixed_after_first_task = {"lora_rank", "aspect_window"}


def _get_data_source(data: object) -> str:
    """Return a data directory as an absolute path, and a benchmark's name as it is."""
    name = data if isinstance(data, str) else "python-objects"
    is_directory = any(Path(name).glob("train*", case_sensitive=False))
    return os.path.realpath(name) if is_directory and name not in _BENCHMARK_DEFAULTS else name


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def resolve_config[C: Config](config: C, preset: Mapping[str, object] | None = None) -> C:
    """Choose --out, and give each flag that is None a value. The first of these sources wins:

    1. `preset`;
    2. with --resume, the flags of the run in --out; with --after, that run's settings;
    3. the flag's default.
    """
    if config.resume and config.overwrite:
        raise UserError("give --resume or --overwrite, not both")
    out = config.out or _choose_directory(config, reuse=config.resume or config.overwrite)
    config = replace(config, out=out).apply_defaults(preset or {})
    is_resumed = config.resume and find_checkpoints(out)
    if source := out if is_resumed else config.after:
        checkpoint = load_checkpoint(source, device="meta")
        if checkpoint.config.keys() - vars(config).keys():
            raise UserError(f"{source} has flags of {checkpoint.script}.py; continue it with that")
        stored = checkpoint.config
        if is_resumed:
            excluded = {"device", "out", "overwrite", "predict"}
            stored["seeds"] = sorted({*stored["seeds"], *find_checkpoints(out)})
        else:
            excluded = config.runtime_flags - {"data", "encoder"}
            if config.data and stored["data"] in _BENCHMARK_DEFAULTS:  # they would drop examples
                excluded |= {"shots", "ways"}
        config = config.apply_defaults({name: stored[name] for name in stored.keys() - excluded})
    return config.apply_defaults(config.get_flag_defaults())


def _choose_directory(config: Config, reuse: bool) -> str:
    """Return a new runs/NAME, NAME-2, …; with `reuse`, the newest that trained on this data."""
    defaults = config.get_flag_defaults()
    values = config.apply_defaults(defaults).to_json()
    parts = [config.script, Path(values["data"]).name]
    for name in values:
        is_named = name in ("encoder", "after") or name not in {"precision", *config.runtime_flags}
        if is_named and getattr(config, name) not in (None, defaults[name]):
            parts.append(f"{name}={Path(str(values[name])).name}")
    stem = "-".join(parts)
    stem = stem if len(stem) <= 120 else f"{stem[:110]}-{_hash_json(stem)[:8]}"
    directories = {}
    for path in Path("runs").glob("*/seed-*.pt"):
        if match := re.fullmatch(rf"{re.escape(stem)}(?:-(\d+))?", path.parent.name):
            directories[int(match[1] or 1)] = str(path.parent)
    for number in sorted(directories, reverse=True) if reuse else []:
        if load_checkpoint(directories[number], device="meta").config["data"] == values["data"]:
            return directories[number]
    numbers = count(max(directories, default=0) + 1)
    paths = (Path("runs", f"{stem}-{number}" if number > 1 else stem) for number in numbers)
    return str(next(path for path in paths if not any(path.glob("[!.]*"))))


def select_device(config: Config) -> torch.device:
    for name in ("cuda", "mps", "cpu") if config.device == "auto" else (config.device,):
        # Run a kernel, since a GPU can be present but unsupported by this build of torch.
        with suppress(RuntimeError, AssertionError, ImportError):
            return torch.ones(1, device=name).device
    raise UserError(f"torch cannot compute on --device {config.device}; give --device cpu")


def select_dtype(config: Config) -> torch.dtype:
    """Return the dtype of matrix products. Where bf16 is emulated, it is far slower than fp32."""
    # At the papers' batch sizes a GPU waits for Python, and bf16's casts only add to the wait.
    is_cpu = select_device(config).type == "cpu"
    is_native = is_cpu and torch.cpu.get_capabilities().get("avx512_bf16", False)
    is_bf16 = is_native if config.precision == "auto" else config.precision == "bf16"
    return torch.bfloat16 if is_bf16 else torch.float32


def _create_parser(config_class: type[Config], description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.error = lambda message: sys.exit(f"error: {message} (see --help)")  # type: ignore
    hints = get_type_hints(config_class)
    for spec in fields(config_class):
        hint, default = hints[spec.name], spec.metadata.get("default")
        value_type = str if spec.name == "data" else (get_args(hint) or [hint])[0]  # of int | None
        options: JsonObject = {"type": value_type}
        if get_origin(hint) is Literal:
            options = {"choices": get_args(hint), "type": type(get_args(hint)[0])}
        elif get_origin(hint) in (tuple, list):
            options["nargs"] = "+"
        elif value_type is bool:
            options = {"action": argparse.BooleanOptionalAction}
        help = spec.metadata.get("help", "") + ("" if default is None else f" (default: {default})")
        parser.add_argument(format_flag(spec.name), help=help.replace("%", "%%"), **options)
    return parser


def run_cli(config_class: type[Config], doc: str | None, train: Any, predict: Any = None) -> None:
    """Call `train(config)`, or print `predict(config, path)`. Invalid input ends in one line."""
    if hasattr(sys.stdout, "reconfigure"):  # a notebook's has none
        sys.stdout.reconfigure(errors="backslashreplace")  # a console's encoding may lack α
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "32")  # a CPU kernel for each batch shape would fill gigabytes
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it lists the unused output head
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    arguments = _create_parser(config_class, (doc or "").split("\n\n")[0]).parse_args()
    try:
        config = config_class(**vars(arguments))
        if config.predict is None:
            train(config)
        else:
            for prediction in predict(config, Path(config.predict)):
                print(json.dumps(prediction))
    except (UserError, OSError, ModuleNotFoundError, MemoryError, torch.OutOfMemoryError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    except KeyboardInterrupt:
        sys.exit("interrupted: --resume continues from the last completed task")


# ---- File readers --------------------------------------------------------------------------------

COLUMN_NAMES = {  # normalized; where a file has a role's first name, the others are not used
    "text": ("text", "sentence", "utterance", "review", "query", "question", "content"),
    "aspect": ("aspect", "term", "aspectterm"),
    "label": ("label", "category", "class", "intent", "relation", "polarity", "sentiment"),
    "task": ("task", "domain", "taskid", "taskname"),
}
ENTITY_COLUMNS = set("head tail h t subject object subj obj e1 e2 entity1 entity2".split())
MISSING_VALUES = {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "NaN", "nan", "<NA>"}
MARKERS = ("<e1>", "</e1>", "<e2>", "</e2>")
MAX_TEXT_LENGTH = 100_000  # characters
# $T$; [/E1] with [/E2]; [E11] with [E22]; or << a >> with [[ b ]]
_OTHER_MARKERS = r"\$T\$|^(?=.*\[/E1\]).*\[/E2\]|^(?=.*\[E11\]).*\[E22\]|^(?=.*<< ).*\[\[ "
_TOO_LONG = f"over {MAX_TEXT_LENGTH:,} characters; shorten or split the text"
_CONVERTER_HINT = "convert it with examples/convert.py"

type Rows = Iterator[tuple[int, object]]  # each row after its number


def read_examples(
    rows: Any, labelled: bool = True, aspects: bool = True, source: str = "input"
) -> Iterator[Example]:
    """Read a file, a DataFrame, a string, or an iterable of dicts, strings or examples."""
    if isinstance(rows, str):
        is_file_name = " " not in rows and Path(rows).suffix.lower() in _READERS
        rows = Path(rows) if is_file_name or os.path.isfile(rows) else [rows]
    if not isinstance(rows, Path):
        rows = rows.to_dict("records") if hasattr(rows, "columns") else rows
        numbered = enumerate([rows] if isinstance(rows, dict) else rows, 1)
    elif rows.suffix.lower() in _READERS:
        source, numbered = str(rows), _READERS[rows.suffix.lower()](rows)  # type: ignore
    else:
        raise UserError(f"{rows}: expected a file of {', '.join(_READERS)}; {_CONVERTER_HINT}")
    roles = ["text"] + (["aspect"] if aspects else []) + (["label", "task"] if labelled else [])
    unused_columns: set[str] = set()
    for row_number, row in numbered:
        try:
            example = _parse_entity_markers(_parse_row(row, roles, unused_columns))
        except UserError as error:
            raise UserError(f"{source}, row {row_number}: {error}") from None
        yield replace(example, source=source, row_number=row_number)
    if labelled and unused_columns:
        log_message(f"note: {source}: unused columns: {sorted(unused_columns)[:20]}")


def normalize_column_name(name: object) -> str:
    return re.sub(r"[\s_-]", "", str(name)).casefold()


def normalize_label(name: str) -> str:
    """Case makes no difference to a label or a task, nor does pandas' 1.0 for 1."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", name.casefold())


def normalize_cell(cell: object, role: str = "cell") -> str:
    """Return a cell as text with single spaces, or "" for a missing value."""
    text = "" if cell is None else str(cell)
    if len(text) > MAX_TEXT_LENGTH:
        raise UserError(_TOO_LONG)
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"the {role} has half of a Unicode surrogate pair; fix or remove it")
    is_list_text = role == "label" and re.fullmatch(r"\s*\[([-\d'\"].*)?\]\s*", text)
    if is_list_text or isinstance(cell, list | tuple | dict | np.ndarray):
        raise UserError(f"the {role} must be one value, not {text[:40]}; give each its own row")
    return "" if text.strip() in MISSING_VALUES else " ".join(normalize("NFC", text).split())


def _parse_row(row: Any, roles: list[str], unused_columns: set[str]) -> Example:
    if isinstance(row, Example):  # its text stays as it is, since its offsets refer to that
        values = {role: _pop_cell(dict(vars(row)), role) for role in roles}
        entities = tuple((int(start), int(end)) for start, end in row.entities)
        if len(entities) not in (0, 2) or not all(0 <= a < b <= len(row.text) for a, b in entities):
            raise UserError("entities must be two (start, end) character spans within the text")
        return replace(row, **values | {"text": row.text, "entities": entities})  # type: ignore
    row = row.to_dict() if hasattr(row, "to_dict") else row  # one row of a DataFrame
    row = row if isinstance(row, Mapping | list | tuple) else {"text": row}
    if not isinstance(row, Mapping):
        raise UserError(f'expected an object such as {{"text": …}}; {_CONVERTER_HINT}')
    cells = {normalize_column_name(name): cell for name, cell in row.items()}
    row_id = cells.pop("id", None)
    row_id = "" if str(row_id) in ("None", *MISSING_VALUES) else row_id
    if "text" not in cells and (cells.keys() >= {"tokens", "h"} or "subjstart" in cells):
        values = {role: _pop_cell(cells, role) for role in roles if role in ("label", "task")}
        return _parse_fewrel_or_tacred(row, id=row_id, **values)
    text = next((str(cells[name]) for name in COLUMN_NAMES["text"] if name in cells), "")
    has_markers = "<e1>" in text.lower()
    if has_markers and "aspect" not in cells:  # then a column such as `term` is something else
        roles = [role for role in roles if role != "aspect"]
    example = Example(id=row_id, **{role: _pop_cell(cells, role) for role in roles})  # type: ignore
    offset = str(cells.get("aspectstart", cells.get("from"))).strip().removesuffix(".0")
    if example.aspect and offset.isdecimal():
        prefix = " ".join(text[: int(offset) + 1].split())  # as in the normalized text
        example = replace(example, aspect_start=max(len(prefix) - 1, 0))
        cells = {k: cell for k, cell in cells.items() if k not in ("aspectstart", "from", "to")}
    entity_columns = ENTITY_COLUMNS & cells.keys() if example.label and not example.aspect else ()
    if not has_markers and (len(entity_columns) > 1 or re.search(_OTHER_MARKERS, example.text)):
        raise UserError(f"the entities or the aspect are in another format; {_CONVERTER_HINT}")
    unused_columns.update(filter(None, cells))
    return example


def _pop_cell(cells: JsonObject, role: str) -> str:
    """Remove and return the cell that has this role. The text and the label are required."""
    names = [name for name in COLUMN_NAMES[role] if name in cells]
    if len(names) > 1 and role not in names:
        raise UserError(f"{' and '.join(names)} could each be the {role}; rename one to {role}")
    if not names and role in ("text", "label"):
        unlabelled_hint = "if the test file has no labels, rename the dev file to test"
        hint = f"rename one to {role}, or {unlabelled_hint if role == 'label' else _CONVERTER_HINT}"
        raise UserError(f"no {role} column among {list(cells)[:20]}; {hint}")
    cell = cells.pop(names[0]) if names else None
    if not (value := normalize_cell(cell, role)) and role in ("text", "label"):
        raise UserError(f"the {role} is missing (found {cell!r}); fix or delete this row")
    return value


def _parse_entity_markers(example: Example) -> Example:
    parts = re.split("(</?e[12]>)", example.text, flags=re.IGNORECASE)
    texts, markers = parts[::2], [marker.lower() for marker in parts[1::2]]
    if example.kind != "plain" or not markers:
        return example
    if sorted(markers) != sorted(MARKERS):
        raise UserError(f"the text needs each of {' '.join(MARKERS)} exactly once")
    text, offsets = "".join(texts), dict(zip(markers, accumulate(map(len, texts)), strict=False))
    entities = (offsets["<e1>"], offsets["</e1>"]), (offsets["<e2>"], offsets["</e2>"])
    if not all(text[start:end].strip() for start, end in entities):
        raise UserError("an entity is empty, or closes before it opens")
    return replace(example, text=text, entities=entities)


def _parse_fewrel_or_tacred(row: Mapping[str, Any], **values: Any) -> Example:
    try:
        if "h" in row:  # each entity's first mention
            return _join_words(row["tokens"], [row["h"][2][0], row["t"][2][0]], **values)
        entities = [(row[f"{entity}_start"], row[f"{entity}_end"]) for entity in ("subj", "obj")]
        return _join_words(row["token"], entities, **values)
    except (LookupError, TypeError) as error:
        raise UserError(f"not FewRel's or TACRED's format ({error!r}); {_CONVERTER_HINT}") from None


def _join_words(words: list[str], entities: Sequence[Sequence[int]], **values: Any) -> Example:
    """Create an example whose entities are given as word indices."""
    normalize_cell(text := " ".join(words), "text")  # validates it
    if not all(0 <= indices[0] <= indices[-1] < len(words) for indices in entities):
        raise UserError("an entity lies outside the sentence")
    starts = [0, *accumulate(len(word) + 1 for word in words)]
    spans = tuple((starts[indices[0]], starts[indices[-1] + 1] - 1) for indices in entities)
    return Example(text, entities=spans, **values)


def _read_lines(path: Path) -> Iterator[str]:
    # A byte that is not UTF-8 becomes a lone surrogate, so that the message can name its row.
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_LENGTH + 1), ""), 1):
            if len(line) > MAX_TEXT_LENGTH:
                raise UserError(f"{path}, row {number}: {_TOO_LONG}")
            if re.search("[\0\udc80-\udcff]", line):
                raise UserError(f"{path}, row {number}: not UTF-8; {_CONVERTER_HINT} --encoding")
            yield line.removeprefix("\ufeff")  # joined files have a byte-order mark each


def find_header(lines: Iterable[str]) -> tuple[int, str, list[str]] | None:
    """Return the number, delimiter and cells of the first line that names a text column."""
    title_width = 0  # the largest number of cells in an earlier line
    for number, (line, next_line) in enumerate(pairwise([*islice(lines, 50), ""]), 1):
        rows = {d: next(csv.reader([line], delimiter=d, skipinitialspace=True), []) for d in "\t,;"}
        for delimiter, cells in rows.items():
            names = set(map(normalize_column_name, cells))
            # A text column's name can also be a value, or a title above the header.
            is_value = title_width >= len(cells) > 1 and names.isdisjoint(COLUMN_NAMES["label"])
            is_title = (
                len(cells) == 1 and "text" not in names and next_line and find_header([next_line])
            )
            if names & set(COLUMN_NAMES["text"]) and not is_value and not is_title:
                return number, delimiter if len(cells) > 1 else "\0", cells  # NUL never splits
        title_width = max(title_width, *(sum(map(bool, cells)) for cells in rows.values()))
    return None


def is_unquoted_tsv(lines: Callable[[], Iterable[str]], column_count: int) -> bool:
    """Many TSV files have no quoting, and then their quotes are text."""
    try:
        rows = csv.reader(lines(), delimiter="\t", skipinitialspace=True, strict=True)
        multiline_count = sum("\n" in "".join(cells) for cells in rows)
    except csv.Error:
        return True
    tab_counts = {line.count("\t") for line in lines() if line.strip()}
    return multiline_count > 0 and tab_counts == {column_count - 1}


def _read_table(path: Path) -> Rows:
    if not (header := find_header(_read_lines(path))):
        found = next(_read_lines(path), "").strip()[:80]
        raise UserError(f"{path}: no text column in {found!r}; {_CONVERTER_HINT} --columns NAME...")
    number, delimiter, names = header[0], header[1], list(map(normalize_column_name, header[2]))
    if duplicates := [name for name in chain(*COLUMN_NAMES.values()) if names.count(name) > 1]:
        raise UserError(f"{path}, row {number}: two columns are named {duplicates[0]}")
    width = max(index for index, name in enumerate(names, 1) if name)
    dialect: JsonObject = {"delimiter": delimiter, "skipinitialspace": True, "strict": True}

    def read_body() -> Iterator[str]:
        return islice(_read_lines(path), header[0], None)

    if delimiter == "\t" and is_unquoted_tsv(read_body, len(names)):
        dialect["quoting"] = csv.QUOTE_NONE
    ends_with_text = names[width - 1] in COLUMN_NAMES["text"]  # then no cell can have shifted
    try:
        for number, cells in enumerate(csv.reader(read_body(), **dialect), header[0] + 1):
            is_shifted = len(cells) > len(names) and any(cells) and not ends_with_text
            if is_shifted or "".join(cells[width:]).strip():
                raise UserError(f"{path}, row {number}: more cells than columns; quote the text")
            # Two stray quotes make one valid cell of all the rows between them.
            inner_lines = [line for cell in cells for line in cell.split("\n")[1:]]
            if any(line.count(delimiter) >= width - 1 for line in inner_lines):
                log_message(f"note: {path}, row {number}: a quoted cell's lines look like rows")
            if sorted(map(normalize_column_name, cells)) == sorted(names):  # a joined file's header
                names = list(map(normalize_column_name, cells))
            elif "".join(cells).strip():
                yield number, dict(zip_longest(names, cells[: len(names)]))
    except csv.Error as error:
        cause = f'{error}; put the cell in quotes, and write each quote inside it as ""'
        cause = f"{_TOO_LONG}, or close its quote" if "field limit" in cause else cause
        raise UserError(f"{path}, row {number + 1}: {cause}") from None


def _read_text(path: Path) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(_read_lines(path), 1) if line.strip())


def _parse_json(content: str | bytes, location: object) -> object:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{location}: invalid JSON ({error}); fix or {_CONVERTER_HINT}") from None


def _read_jsonl(path: Path) -> Rows:
    return ((n, _parse_json(line, f"{path}, row {n}")) for n, line in _read_text(path))


def _read_json(path: Path) -> Rows:
    """Read an array of rows, FewRel's {relation: [rows]}, or JSON Lines under another name."""
    content = _validate_file_size(path).read_bytes()
    if re.search(rb"\}[ \t]*[\r\n][\s\xef\xbb\xbf]*\{", content):  # objects with no comma between
        return _read_jsonl(path)
    document = _parse_json(content, path)
    if isinstance(document, list):
        return enumerate(document, 1)
    if not isinstance(document, dict) or not set(map(type, document.values())) <= {list, dict}:
        return enumerate([document], 1)  # a single row
    if set(map(normalize_column_name, document)) & set(COLUMN_NAMES["text"]):
        raise UserError(f'{path}: has columns, not rows; in pandas use to_json(orient="records")')
    rows = [(label, row) for label, group in document.items() for row in group]
    if not all(isinstance(row, dict) and "h" in row for _, row in rows):
        raise UserError(f"{path}: expected an array of rows, not an object; {_CONVERTER_HINT}")
    return enumerate((row | {"relation": label} for label, row in rows), 1)


def _validate_file_size(path: Path) -> Path:
    if path.stat().st_size > 2**30:
        raise UserError(f"{path}: larger than the limit of 1 GiB")
    return path


_READERS = {".csv": _read_table, ".tsv": _read_table, ".jsonl": _read_jsonl, ".json": _read_json}
_READERS[".txt"] = _read_text  # one text on each line, for --predict


# ---- Tasks and benchmarks ------------------------------------------------------------------------

SPLIT_NAMES = {"train": ["train"], "dev": ["dev", "validation", "valid", "val"], "test": ["test"]}
_BENCHMARK_DEFAULTS = {
    "fewrel": {"shots": 5},
    "asc": {"aspect_window": 0},
    "banking77": {"ways": 11},
}
_REPOSITORIES = {
    "cfre": "qcwthu/Continual_Fewshot_Relation_Learning/"
    "9d94a9ddc9de6300deec1d5bd434cda0a7a3f1eb/data/fewrel",
    "asc": "ZixuanKe/LifelongSentClass/d02aae98f2111bb72d3f18f6a568d166d64e7ad7",
    "banking77": "PolyAI-LDN/task-specific-datasets/"
    "57ec275d8078af65b7731c2a98be812d844a6d6b/banking_data",
}

type Tasks = list[Task[list[Example]]]
type Splits = dict[str, list[Example]]


def load_tasks(config: TextConfig, seed: int = 0, restored: Checkpoint | None = None) -> Tasks:
    """Load the tasks that --data names. They continue those of `restored`, if it is given."""
    config = config.apply_defaults(config.get_flag_defaults())
    if config.data in ("fewrel", "asc"):
        if config.shuffle:
            raise UserError(f"{config.data} has published orders; give --seeds without --shuffle")
        return _load_fewrel(config, seed) if config.data == "fewrel" else _load_asc(seed)
    splits = _load_banking77(config) if config.data == "banking77" else _read_splits(config.data)
    is_tacred = any(e.label == "org:founded_by" and not e.task for e in splits["train"])
    if is_tacred:
        log_message("note: leaving out TACRED's no_relation, as SCKD's paper does")
        splits = {name: [e for e in splits[name] if e.label != "no_relation"] for name in splits}
    groups = _group_labels(splits["train"], config.ways or (5 if is_tacred else 10), is_tacred)
    tasks = _partition_into_tasks(splits, groups, restored.label_to_task if restored else {})

    record = restored.record if restored else {"data": [], "tasks": []}
    hash_to_name = dict(zip(record["data"], record["tasks"], strict=True))
    # --shots spares the very first task, which under --after may be absent from this data.
    is_first_spared = not config.after or is_tacred or hash_task(tasks[0]) in hash_to_name
    task_numbers = count(len(record["tasks"]) + 1)
    for task in (task for task in tasks if task.train):
        if config.shuffle:
            task.data_hash = hash_task(task)  # every seed samples from the same data
            random.Random(seed).shuffle(task.train)
        shots = config.shots
        if shots and is_first_spared and task is tasks[0]:
            shots = 100 if is_tacred else None  # as in SCKD's paper
        if shots:
            task.train = list(chain(*group_by_label(task.train, shots).values()))
        if not task.train[0].task:
            task.name = hash_to_name.get(hash_task(task)) or f"task {next(task_numbers)}"
    if config.shuffle:
        start = 1 if config.shots and is_first_spared else 0  # a spared task stays first
        tasks[start:] = random.Random(seed).sample(tasks[start:], len(tasks) - start)
    return tasks


def _group_labels(examples: list[Example], ways: int, merge_remainder: bool) -> dict[str, str]:
    """Name a group for each label. With `merge_remainder`, the first group is the larger one."""
    labels = list(dict.fromkeys(normalize_label(example.label) for example in examples))
    remainder = len(labels) % ways if merge_remainder else 0
    return {label: f"group {max(i - remainder, 0) // ways}" for i, label in enumerate(labels)}


def _read_splits(data: object) -> Splits:
    """Read a directory, a dict from split names to rows, or a list of tasks."""
    splits: Splits = {name: [] for name in SPLIT_NAMES}
    data = _find_split_files(Path(data)) if isinstance(data, str) else data
    if isinstance(data, dict) and data.keys() <= splits.keys():
        splits |= {name: list(read_examples(rows, source=name)) for name, rows in data.items()}
    elif isinstance(data, list | tuple) and all(isinstance(task, Task) for task in data):
        for task in data:
            for name, examples in splits.items():
                rows = read_examples(getattr(task, name), source=f"task {task.name!r}, {name}")
                examples += [replace(example, task=task.name) for example in rows]
    else:
        raise UserError(f"data must be a directory, a list of Tasks, or a dict of {list(splits)}")
    if not splits["train"]:
        raise UserError("--data has no training examples")
    return splits


def _find_split_files(directory: Path) -> dict[str, Path]:
    if not directory.is_dir():
        raise UserError(f"--data {directory} is neither a benchmark (see --help) nor a directory")
    names, paths = sorted(path.name for path in directory.glob("[!.]*")), {}
    for split, stems in SPLIT_NAMES.items():
        expected = [stem + suffix for stem in stems for suffix in _READERS if suffix != ".txt"]
        matches = [name for name in names if name.lower() in expected]
        if len(matches) > 1 or (not matches and split != "dev"):
            hint = "examples/convert.py reads other formats, and can hold out test examples"
            raise UserError(
                f"{directory} needs one of {expected[:4]}, and has {names[:20]}; {hint}"
            )
        if matches:
            paths[split] = _validate_file_size(directory / matches[0])
    unused = [name for name in names if directory / name not in paths.values()]
    if unused := [name for name in unused if not name.lower().startswith("readme")]:
        log_message(f"note: unused files in {directory}: {unused[:20]}")
    return paths


def _partition_into_tasks(
    splits: Splits, label_to_group: dict[str, str], known_label_to_task: dict[str, str]
) -> Tasks:
    labels = [*known_label_to_task, *group_by_label(splits["train"])]
    canonical_labels = {normalize_label(label): label for label in reversed(labels)}  # the first
    has_task_column = any(example.task for example in splits["train"])
    label_to_tasks, tasks = defaultdict[str, set[str]](set), dict[str, Task[list[Example]]]()
    for split, example in [(name, e) for name, examples in splits.items() for e in examples]:
        key, location = normalize_label(example.label), example.location
        if not (label := canonical_labels.get(key)):
            raise UserError(f"{location}: no training example has the label {example.label!r}")
        name = example.task if has_task_column else label_to_group.get(key, example.task)
        if not name and split != "train" and len(label_to_tasks[key]) <= 1:  # its label's only task
            name = min(label_to_tasks[key], default="") or known_label_to_task[label]
        if not name:
            raise UserError(f"{location}: the task is missing; name it in a task column")
        if split == "train":
            label_to_tasks[key].add(normalize_label(name))
        elif normalize_label(name) not in tasks and not known_label_to_task:
            raise UserError(f"{location}: no training example has the task {name!r}")
        task = tasks.setdefault(normalize_label(name), Task(name))
        getattr(task, split).append(replace(example, label=label))
    return list(tasks.values())


def collect_examples(tasks: Iterable[Task[Any]], *splits: str) -> list[Example]:
    return [e for task in tasks for split in splits or SPLIT_NAMES for e in getattr(task, split)]


def _log_dataset_summary(tasks: Tasks, known_labels: Iterable[str]) -> None:
    """Report what was read, and what in it looks like a mistake."""
    train, dev, test = (collect_examples(tasks, split) for split in SPLIT_NAMES)
    groups = group_by_label(train)
    known_count = len(groups.keys() & known_labels)
    labels = f"{len(groups)} labels ({len(groups) - known_count} new, {known_count} known)"
    sizes = f"{len(train)} train, {len(dev)} dev and {len(test)} test examples"
    log_message(f"read {len(tasks)} tasks, {labels}, {sizes} ({train[0].kind})")
    train_labels = {replace(example, label=""): example.label for example in train}
    # In an episodic protocol, one list serves as both splits.
    held_out = collect_examples([task for task in tasks if task.test is not task.train], "test")
    leaked = [e.location for e in held_out if replace(e, label="") in train_labels]
    conflicting = [e.location for e in train if train_labels[replace(e, label="")] != e.label]
    notes = {"examples in both train and test": leaked}
    notes["equal examples with different labels"] = conflicting
    if not train[0].task:
        notes["test examples that name a task, unlike train"] = [e.location for e in test if e.task]
    notes["labels with a single example"] = [name for name in groups if len(groups[name]) == 1]
    for note, items in notes.items():
        if items:
            log_message(f"note: {note}: {len(items)}, such as {items[:3]}")


def download_file[T](name: str, url: str, read: Callable[[Path], T], checksum: str = "") -> T:
    """Return `read` of a file that is downloaded on first use. `checksum` is "algorithm:hex"."""
    path = Path(os.environ.get("PLAINCL_DATA") or "~/.cache/plaincl").expanduser() / name
    is_cached = path.exists()
    try:
        if not is_cached:
            log_message(f"downloading {url}")
            with urllib.request.urlopen(url, timeout=60) as response:
                content = response.read()
            algorithm, _, expected = checksum.partition(":")
            if expected and hashlib.new(algorithm, content).hexdigest() != expected:
                raise ValueError(f"its {algorithm} is not {expected}")
            write_atomically({path: content})
        return read(path)
    except Exception as error:  # a wrong file can fail its reader in any way
        if is_cached:
            raise UserError(
                f"{path} is damaged ({error}); delete it to download it again"
            ) from error
        path.unlink(missing_ok=True)
        raise UserError(f"cannot download {url} ({error}); retry, or save it as {path}") from error


def _load_benchmark_file(
    benchmark: str, name: str, read: Callable[[Path], Any], size: int = 0, checksum: str = ""
) -> list[Any]:
    def read_and_count(path: Path) -> list[object]:
        items = list(read(path))
        if size and len(items) != size:
            raise ValueError(f"expected {size} entries, found {len(items)}")
        return items

    url = f"https://raw.githubusercontent.com/{_REPOSITORIES[benchmark]}/{name}"
    return download_file(f"{benchmark}/{name.removeprefix('dat/')}", url, read_and_count, checksum)


def _load_fewrel(config: TextConfig, seed: int) -> Tasks:
    """Qin and Joty's split: 8 tasks of 10 relations. The first has 100 examples of each."""
    if config.shots not in (2, 5, 10):
        raise UserError("--shots must be 2, 5 or 10 with --data fewrel")
    if config.dev:
        raise UserError("fewrel has no dev split; examples/fewrel_dev.py builds one")
    directory = f"CFRLdata_10_100_10_{config.shots}"
    names = _load_benchmark_file("cfre", "relation_name.txt", _read_lines, 80)
    labels = _load_benchmark_file("cfre", "rel_index.npy", np.load, 80)
    clusters = _load_benchmark_file("cfre", f"{directory}/rel_cluster_label_0.npy", np.load, 80)
    label_to_cluster = dict(zip(labels, map(str, clusters), strict=True))
    order = "73054162 76324051 72315604 70125346 75642130 72016345".split()[seed % 6]
    tasks = {cluster: Task[list[Example]](f"cluster {cluster}") for cluster in order}
    for split, size in (("train", 1000 + 70 * config.shots), ("test", 8000)):
        for number, line in _load_benchmark_file(
            "cfre", f"{directory}/{split}_0.txt", _read_text, size
        ):
            # The second column's ten candidate labels are ignored: every seen relation competes.
            label, _, text, _, head, _, tail, _, _ = line.split("\t")
            entities = [list(map(int, entity.split())) for entity in (head, tail)]
            values = {"label": names[int(label) - 1].strip(), "source": split, "row_number": number}
            task = tasks[label_to_cluster[int(label)]]
            getattr(task, split).append(_join_words(text.split(" "), entities, **values))
    return list(tasks.values())


def _load_asc(seed: int) -> Tasks:
    """Ke et al.'s 19 review domains, in the seed's published order."""

    def read_domain(path: Path) -> Iterator[Example]:
        for number, row in enumerate(json.loads(path.read_bytes()).values(), 1):
            label = {"+": "positive", "-": "negative"}.get(row["polarity"], row["polarity"])
            text, aspect = row["sentence"].strip(), row["term"].strip()
            yield Example(text, label, aspect=aspect, source=str(path), row_number=number)

    _, order = _load_benchmark_file("asc", "asc_random", _read_text, 20)[seed % 20]
    tasks = []
    for corpus, domain in (name.split("_") for name in order.split()):
        corpus = "XuSemEval/asc/14" if corpus == "XuSemEval14" else f"{corpus[:5]}Domains/asc"
        names = [f"dat/{corpus}/{domain}/{split}.json" for split in SPLIT_NAMES]
        train, dev, test = (_load_benchmark_file("asc", name, read_domain) for name in names)
        tasks.append(Task(domain, train, dev, test))
    return tasks


def _load_banking77(config: Config) -> Splits:
    """Casanueva et al.'s 77 intents. --dev holds out every tenth training example."""
    checksums = "md5:cec64185f4197906aabce0781ef9a19b", "md5:8dcd9dc31b686c75ec1f24bf23c140cb"
    train = _load_benchmark_file("banking77", "train.csv", read_examples, 10_003, checksums[0])
    test = _load_benchmark_file("banking77", "test.csv", read_examples, 3080, checksums[1])
    dev = train[::10] if config.dev else []
    if config.dev:
        del train[::10]
    return {"train": train, "dev": dev, "test": test}


# ---- Stored runs ---------------------------------------------------------------------------------

FORMAT_VERSION = 3  # of checkpoints and results.json; examples/migrate.py converts earlier ones


@dataclass
class Checkpoint:
    """The content of seed-K.pt. A new run starts with one whose `state` is empty."""

    script: str
    config: JsonObject
    # The seed's entry in results.json: its metrics; the completed `tasks`, with hashes of their
    # `data` and of the split that was `scored`; and `prints`, hashes of code, encoder and --after.
    record: JsonObject
    kind: str = ""  # of the examples
    label_to_task: dict[str, str] = field(default_factory=dict)  # each label's first task
    state: State = field(default_factory=dict)  # what the script saved
    losses: str = "task,stage,step,term,value\r\n"  # losses-K.csv is a copy of this
    step_count: int = 0
    memory_hash: str = ""
    memory: list[Example] = field(default_factory=list)  # stored apart, in memory-K.jsonl


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def hash_examples(*splits: Iterable[Example]) -> str:
    def get_content(example: Example) -> list[object]:
        content = [example.text, example.label.casefold(), example.entities, example.aspect]
        return [*content, example.aspect_start] if example.aspect_start else [*content]

    return _hash_json([list(map(get_content, split)) for split in splits])


def hash_task(task: Task[Any]) -> str:
    """Return the task's data hash, or "" if it has nothing to train on."""
    return task.data_hash or (hash_examples(task.train, task.dev, task.test) if task.train else "")


def write_atomically(contents: Mapping[Path, bytes | State | None]) -> None:
    """Replace no file until all are on disk, so that a full disk changes none. None deletes."""
    prefix = f".plaincl-{os.getpid()}-"
    temporary_paths = {p: p.with_name(prefix + p.name) for p in contents if contents[p] is not None}
    try:
        for path, temporary_path in temporary_paths.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary_path.open("wb") as file:
                if isinstance(content := contents[path], bytes):
                    file.write(content)
                else:
                    torch.save(content, file)
                file.flush()
                os.fsync(file.fileno())
        for path, temporary_path in temporary_paths.items():
            temporary_path.replace(path)
        for path in contents.keys() - temporary_paths.keys():
            path.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:  # torch.save raises the second after the first
        cause = error.__context__ or error
        raise UserError(f"cannot write {path} ({cause}); fix that, then give --resume") from error
    finally:
        for temporary_path in temporary_paths.values():
            temporary_path.unlink(missing_ok=True)


def _validate_format(stored: JsonObject, directory: str | Path) -> None:
    if stored["format"] != FORMAT_VERSION:
        hint = f"convert it: python examples/migrate.py {directory} --out {directory}-migrated"
        hint = hint if stored["format"] < FORMAT_VERSION else "upgrade plaincl"
        raise UserError(f"{directory} has format {stored['format']}, not {FORMAT_VERSION}; {hint}")


def find_checkpoints(directory: str | Path) -> dict[int, Path]:
    paths = [path for path in Path(directory).glob("seed-*.pt") if path.stem[5:].isdecimal()]
    return dict(sorted((int(path.stem[5:]), path) for path in paths))


def load_checkpoint(directory: str | Path, seed: int = -1, device: str = "cpu") -> Checkpoint:
    """Load this seed or, if it is absent, the seed with the most tasks. "meta" reads no tensor."""
    if not (paths := find_checkpoints(directory)):
        raise UserError(f"{directory} has no checkpoint; give the --out directory of a trained run")
    if seed not in paths:
        seed = max(paths, key=lambda k: len(load_checkpoint(directory, k, "meta").record["tasks"]))
    try:
        stored = torch.load(paths[seed], device, weights_only=True)
    except Exception as error:  # a damaged file can fail in any way
        cause = type(error).__name__
        raise UserError(f"cannot load {paths[seed]} ({cause}); restore or delete it") from error
    if not isinstance(stored, dict) or "format" not in stored:
        raise UserError(f"{paths[seed]} is not a plaincl checkpoint; give another directory")
    _validate_format(stored, directory)
    return Checkpoint(**{k: v for k, v in stored.items() if k not in ("format", "versions")})


def _load_memory(directory: str | Path, checkpoint: Checkpoint) -> list[Example]:
    path, memory = Path(directory, f"memory-{checkpoint.record['seed']}.jsonl"), []
    with suppress(OSError, ValueError, TypeError, KeyError):  # the hash then differs
        for row in map(json.loads, path.read_bytes().splitlines()):
            memory.append(Example(**row | {"entities": tuple(map(tuple, row["entities"]))}))
    if hash_examples(memory) != checkpoint.memory_hash:
        raise UserError(f"{path} is missing or was changed; restore it to continue this run")
    return memory


def _load_seeds(directory: Path) -> dict[int, Checkpoint]:
    """Load each seed without its tensors. results.json supplies those with no checkpoint."""
    seeds = {}
    with suppress(OSError, ValueError, TypeError, KeyError):  # results.json is only derived
        results = json.loads((directory / "results.json").read_bytes())
        _validate_format(results, directory)
        for record in results["runs"]:
            seeds[record["seed"]] = Checkpoint(results["script"], results["config"], record)
    return seeds | {k: load_checkpoint(directory, k, "meta") for k in find_checkpoints(directory)}


def _create_header(checkpoint: Checkpoint) -> JsonObject:
    versions = {name: version(name) for name in ("torch", "transformers", "numpy")}
    header = {"format": FORMAT_VERSION, "script": checkpoint.script, "config": checkpoint.config}
    return header | {"versions": versions}


def _copy_to_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy_to_cpu(item) for key, item in value.items()}
    return value.detach().to("cpu", copy=True) if torch.is_tensor(value) else copy.deepcopy(value)


def serialize_checkpoint(checkpoint: Checkpoint) -> dict[str, bytes | State | None]:
    """Return the content of each of a seed's files, by name. Only the memory's has sentences."""
    seed, files = checkpoint.record["seed"], dict[str, bytes | State | None]()
    if checkpoint.memory:
        names = "text", "label", "entities", "aspect", "aspect_start"
        rows = [{name: getattr(example, name) for name in names} for example in checkpoint.memory]
        lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
        files[f"memory-{seed}.jsonl"] = "".join(lines).encode()
    stored = vars(checkpoint) | {"memory": [], "memory_hash": hash_examples(checkpoint.memory)}
    files[f"seed-{seed}.pt"] = _copy_to_cpu(stored | _create_header(checkpoint))
    return files | {f"losses-{seed}.csv": checkpoint.losses.encode()}


def _filter_by_max_task_count(records: list[JsonObject]) -> list[JsonObject]:
    max_task_count = max(len(record["tasks"]) for record in records)
    return [record for record in records if len(record["tasks"]) == max_task_count]


def serialize_results(seeds: dict[int, Checkpoint]) -> bytes:
    records = [seeds[seed].record for seed in sorted(seeds)]
    results = _create_header(list(seeds.values())[-1])
    results |= {"runs": records, "mean": {}, "std": {}}
    records = _filter_by_max_task_count(records)
    for name in records[0]:
        values = [record[name] for record in records if isinstance(record.get(name), float)]
        if name != "seconds" and len(values) == len(records):
            results["mean"][name] = fmean(values)
            results["std"][name] = stdev(values) if len(values) > 1 else 0.0
    return (json.dumps(results, indent=1, ensure_ascii=False) + "\n").encode()


def summarize_results(directory: str | Path) -> JsonObject:
    """Print mean ± std over the seeds with the most tasks, and return results.json's content."""
    path = Path(directory, "results.json")
    results = json.loads(path.read_bytes())
    seeds = [record["seed"] for record in _filter_by_max_task_count(results["runs"])]
    for name, mean in results["mean"].items():
        spread = f" ± {results['std'][name]:.2f}" if len(seeds) > 1 else ""
        print(f"{name} {mean:.2f}{spread}", end="  ")
    print(f"(seeds {seeds} in {path})")
    return results


def load_trained[C: Config](config: C, memory: bool = True) -> tuple[C, Checkpoint]:
    """Load the run in --out, with its settings: the first of --seeds, or the most complete seed."""
    out, seed = config.out or _choose_directory(config, reuse=True), (config.seeds or [-1])[0]
    checkpoint = load_checkpoint(out, seed)
    stored, record = checkpoint.config, checkpoint.record
    if checkpoint.script != config.script or seed not in (-1, record["seed"]):
        found = f"{checkpoint.script}.py's seeds {list(find_checkpoints(out))}"
        raise UserError(f"{out} has no such run of {config.script}.py; it has {found}")
    if config.data and _get_data_source(config.data) != _get_data_source(stored["data"]):
        raise UserError(f"{out} was trained on {stored['data']}; to use it, omit --data")
    if len(record["tasks"]) < record["planned"]:
        log_message(f"note: {out} completed {len(record['tasks'])} of {record['planned']} tasks")
    checkpoint.memory = _load_memory(out, checkpoint) if memory else []
    settings = stored.keys() & vars(config).keys() - config.runtime_flags - {"precision"}
    config = replace(config, out=out, **{name: stored[name] for name in {"data", *settings}})
    config = config.apply_defaults({"encoder": stored.get("encoder")})  # --encoder: it has moved
    return config.apply_defaults(config.get_flag_defaults()), checkpoint


def load_encoder(config: TextConfig, checkpoint: Checkpoint) -> Encoder:
    """Load --encoder, and verify that the checkpoint was trained from the same weights."""
    encoder = Encoder(config, checkpoint.kind)
    expected_hash = checkpoint.record["prints"].setdefault("encoder", encoder.pretrained_hash)
    if encoder.pretrained_hash != expected_hash:
        cause = "has other weights or another tokenizer than the run was trained with"
        raise UserError(f"--encoder {config.encoder} {cause}; give the run's encoder")
    return encoder


def predict_rows(model: Any, rows: object, scores: bool = False) -> Iterator[JsonObject]:
    """Yield a prediction for each row. `model` has `encoder`, `labels` and `predict_logits`."""
    tokenizer = model.encoder.tokenizer
    options = {"labelled": False, "aspects": tokenizer.kind == "aspect"}
    if isinstance(rows, str | Path):  # so that an invalid row raises before any output
        validate_kind(read_examples(rows, **options), tokenizer.kind)
    for chunk in batched(read_examples(rows, **options), 2048):
        logits = model.predict_logits(tokenizer(chunk))
        predictions = format_predictions(logits, model.labels, scores)
        for example, prediction in zip(chunk, predictions, strict=True):
            prediction |= {"text": example.text, "id": example.id, "aspect": example.aspect}
            for name, (start, end) in zip(("head", "tail"), example.entities, strict=False):
                prediction[name] = example.text[start:end]
            yield {name: value for name, value in prediction.items() if value != ""}


def format_predictions(logits: Tensor, labels: list[str], scores: bool) -> Iterator[JsonObject]:
    for row in logits.softmax(1).cpu().double().numpy():
        label, confidence = labels[row.argmax()], row.max().round(4).item()
        prediction: JsonObject = {"label": label, "confidence": confidence}
        if scores:
            prediction["scores"] = dict(zip(labels, row.round(4).tolist(), strict=True))
        yield prediction


# ---- A run ---------------------------------------------------------------------------------------

type LoadTasks = Callable[..., Sequence[Task[Any]]]  # takes the arguments of `load_tasks`


def iterate_runs(config: Config, load: LoadTasks = load_tasks) -> Iterator[Run]:
    """Yield a Run for each seed that has tasks left, while holding the lock on --out."""
    directory = Path(config.out)
    log_message(f"writing to {directory}" + (", and evaluating on dev data" if config.dev else ""))
    try:
        with FileLock(directory / ".lock", timeout=0):
            for path in directory.glob(".plaincl-*"):  # left by a killed process
                path.unlink()
            seeds = sorted(_load_seeds(directory).keys() & config.seeds)
            if seeds and not config.resume and not config.overwrite:
                raise UserError(f"{directory} has seeds {seeds}; give --resume or --overwrite")
            for seed in dict.fromkeys(config.seeds):
                seed_generators(seed)
                run = Run(config, seed, load)
                if run.completed_task_count < len(run.tasks):
                    try:
                        yield run
                    finally:
                        run.wait_until_saved()
                else:
                    log_message(f"seed {seed}: all {len(run.tasks)} tasks are already completed")
                    results = serialize_results(run.checkpoints)
                    write_atomically({directory / "results.json": results})
    except Timeout:
        raise UserError(f"another process is using {directory}; give another --out") from None


class Run:
    """One seed. `checkpoint` has the state to start from, and the record so far."""

    def __init__(self, config: Config, seed: int, load: LoadTasks) -> None:
        self.config, self.seed, self.directory = config, seed, Path(config.out)
        self.split = "dev" if config.dev else "test"
        self.logger, self.predictions = LossLogger(), defaultdict[str, list[object]](list)
        self.writer: Any = None  # TensorBoard's
        self.pending_save: Future[None] | None = None
        self.checkpoints = _load_seeds(self.directory)  # of every seed in the directory
        self.replaced_seeds = {seed} if config.overwrite else set()
        self.is_resumed = config.resume and seed in self.checkpoints
        source = config.out if self.is_resumed else config.after
        if config.after and Path(config.after).resolve() == self.directory.resolve():
            raise UserError("--after needs a new --out; --resume continues a run in its directory")
        if self.is_resumed and seed not in find_checkpoints(config.out):
            raise UserError(f"{config.out} has no seed-{seed}.pt to resume; give --overwrite")
        restored = load_checkpoint(source, seed) if source else None
        self.tasks = [replace(t, data_hash=hash_task(t)) for t in load(config, seed, restored)]
        self.record: JsonObject = {"seed": seed, "seconds": 0.0, "tasks": [], "data": []}
        self.record |= {"scored": [], "prints": {"code": config.code_hash, "start": ""}}
        self.checkpoint = Checkpoint(config.script, config.to_json(), self.record)
        if examples := collect_examples(self.tasks):
            self.checkpoint.kind = mode(example.kind for example in examples)
            _log_dataset_summary(self.tasks, restored.label_to_task if restored else [])
            unevaluated = [task.name for task in self.tasks if not getattr(task, self.split)]
            if unevaluated and (not config.after or len(unevaluated) == len(self.tasks)):
                raise UserError(f"task {unevaluated[0]!r} has no {self.split} example; add one")
        if source and restored:
            self._restore_tasks(source, restored)
            self._restore_checkpoint(source, restored)
            self._restore_metrics(restored)
        self.start_time = time.perf_counter() - self.record["seconds"]

    @property
    def completed_task_count(self) -> int:
        return len(self.record["tasks"])

    @property
    def seen_tasks(self) -> list[Task[Any]]:
        return self.tasks[: self.completed_task_count + 1]  # with the current one

    @property
    def should_evaluate(self) -> bool:
        return self.config.matrix or len(self.seen_tasks) == len(self.tasks)

    def tokenize_tasks(self, tokenizer: Tokenizer) -> None:
        """Replace each split by a Batch, so that an invalid example is found before training."""
        for task in self.tasks:
            task.train, task.dev, task.test = map(tokenizer, (task.train, task.dev, task.test))
        batches = [getattr(task, split) for task in self.tasks for split in SPLIT_NAMES]
        lengths = torch.cat([batch.attention_mask.sum(1) for batch in batches])
        if cropped_count := int((lengths >= tokenizer.max_length).sum()):
            log_message(f"note: cropped {cropped_count} examples to {tokenizer.max_length} tokens")
        ids = torch.cat([batch.input_ids[batch.attention_mask] for batch in batches]).tolist()
        # The text's own tokens: all but [CLS], [SEP] and the markers.
        token_count = len(ids) - 2 * len(lengths) - sum(map(ids.count, tokenizer.marker_ids))
        if not tokenizer.is_causal and ids.count(tokenizer.unknown_id) > token_count / 2:
            hint = "try --encoder google-bert/bert-base-multilingual-cased"
            raise UserError(f"most of the text is unknown to the encoder's tokenizer; {hint}")

    def iterate_remaining_tasks(self) -> Iterator[Task[Any]]:
        """Each task has its own random seed, so a resumed run equals an uninterrupted one."""
        self._validate_other_seeds()
        if self.config.tensorboard:
            from torch.utils.tensorboard import SummaryWriter  # in the extra `tensorboard`

            # purge_step hides the later events of an interrupted or a replaced run.
            path = self.directory / f"tensorboard-{self.seed}"
            self.writer = SummaryWriter(path, purge_step=self.checkpoint.step_count + 1)
        for index in range(self.completed_task_count, len(self.tasks)):
            seed_generators(self.seed, index)
            yield self.tasks[index]
        if self.writer:
            self.writer.close()

    def evaluate_classifier(self, model: Any) -> Metrics:
        """Evaluate `model.predict_logits` on each seen task, with all `model.labels` competing."""
        task_count = len(self.seen_tasks)
        metrics: Metrics = {"accuracy": [None] * task_count, "macro_f1": [None] * task_count}
        for index, task in enumerate(self.seen_tasks if self.should_evaluate else []):
            if batch := getattr(task, self.split):
                targets, row_numbers = [e.label for e in batch], [e.row_number for e in batch]
                label_indices = model.predict_logits(batch).argmax(1).tolist()
                predictions = [model.labels[i] for i in label_indices]
                self.record_predictions(task.name, row_numbers, targets, predictions)
                metrics["accuracy"][index] = compute_accuracy(targets, predictions)
                if self.checkpoint.kind == "aspect":
                    metrics["macro_f1"][index] = compute_macro_f1(targets, predictions)
        if self.checkpoint.kind == "aspect" and self.predictions:
            columns = self.predictions["label"], self.predictions["predicted"]
            metrics["pooled_accuracy"] = compute_accuracy(*columns)
        return metrics

    def record_predictions(
        self, task_name: str, row_numbers: Iterable[int], targets: list[Any], predictions: list[Any]
    ) -> None:
        """Keep these for answers-K.json, which compare.py reads."""
        self.predictions["row"] += row_numbers
        self.predictions["task"] += [task_name] * len(targets)
        self.predictions["label"] += targets
        self.predictions["predicted"] += predictions

    def save_task(self, state: State, metrics: Metrics, memory: Sequence[Example] = ()) -> None:
        """Complete the current task: record its metrics, save the run, and print one line."""
        task_name, task_number = self.seen_tasks[-1].name, len(self.seen_tasks)
        means = self.complete_task(metrics)
        self.save_checkpoint(state, task_number, memory)
        line = f"seed {self.seed}  {task_number}/{len(self.tasks)} {task_name!r}"
        line += "".join(f"  {name} {mean:.2f}" for name, mean in means.items())
        if "accuracy" in means and isinstance(accuracies := metrics["accuracy"], list):
            line += "  by task: " + " ".join("-" if x is None else f"{x:.0f}" for x in accuracies)
        print(line, flush=True)

    def complete_task(self, metrics: Metrics) -> dict[str, float]:
        """Add the current task to the record, without saving. Return each metric's mean."""
        record, task, means = self.record, self.seen_tasks[-1], {}
        record["tasks"].append(task.name)
        record["data"].append(task.data_hash)
        record["scored"].append(hash_examples(getattr(task, self.split)))
        for example in task.train:
            self.checkpoint.label_to_task.setdefault(example.label, task.name)
        for name, metric in metrics.items():
            if values := [x for x in np.ravel(metric) if x is not None]:
                means[name] = fmean(values)
            if values and isinstance(metric, list):
                matrix = record.setdefault(f"{name}_matrix", [])
                matrix += [[None] * length for length in range(len(matrix) + 1, len(metric))]
                matrix.append(metric)
        record |= means | compute_transfer_metrics(record.get("accuracy_matrix", []))
        return means

    def save_checkpoint(
        self, state: State, task_number: int, memory: Sequence[Example] = ()
    ) -> None:
        """Write the run's files. A long task can call this between its stages."""
        self.logger.flush_losses()
        device, record, losses = select_device(self.config), self.record, io.StringIO()
        cpu = f"{device.type}, {torch.get_num_threads()} threads"
        record["hardware"] = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
        record["bf16"] = select_dtype(self.config) == torch.bfloat16
        record["seconds"] = round(time.perf_counter() - self.start_time, 2)
        record["planned"] = len(self.tasks)
        csv.writer(losses).writerows((task_number, *row) for row in self.logger.rows)
        self.checkpoint.losses += losses.getvalue()
        if self.writer:
            self._write_tensorboard(self.writer)
        self.checkpoint.step_count += self.logger.step_counts.total()
        self.wait_until_saved()
        files = serialize_checkpoint(replace(self.checkpoint, state=state, memory=list(memory)))
        if self.predictions and self.completed_task_count == len(self.tasks):
            files[f"answers-{self.seed}.json"] = json.dumps(self.predictions).encode()
        while self.replaced_seeds:  # only now, so that a run that fails at once loses nothing
            self.checkpoints.pop(seed := self.replaced_seeds.pop(), None)
            for name in ("seed-{}.pt", "losses-{}.csv", "answers-{}.json", "memory-{}.jsonl"):
                files.setdefault(name.format(seed), None)
        self.checkpoints[self.seed] = self.checkpoint
        files["results.json"] = serialize_results(self.checkpoints)
        # On a GPU, writing takes as long as training a task, so the two overlap.
        contents = {self.directory / name: content for name, content in files.items()}
        self.pending_save = ThreadPoolExecutor().submit(write_atomically, contents)
        if self.completed_task_count == len(self.tasks):
            self.wait_until_saved()
        self.logger, self.predictions = LossLogger(), defaultdict(list)

    def wait_until_saved(self) -> None:
        """Wait for the files that `save_checkpoint` writes in the background. Raise its error."""
        pending_save, self.pending_save = self.pending_save, None
        if pending_save:
            pending_save.result()

    def _write_tensorboard(self, writer: Any) -> None:
        """Write the logged losses and then the metrics, on one step count for the whole run."""
        step = self.checkpoint.step_count
        for _, rows in groupby(self.logger.rows, key=lambda row: row[:2]):  # by stage and step
            step += 1
            for _, _, name, value in rows:
                writer.add_scalar(f"losses/{name}", value, step)
        for name, value in self.record.items():
            if isinstance(value, float) and name != "seconds":
                writer.add_scalar(f"metrics/{name}", value, step)
        writer.flush()

    def _restore_tasks(self, source: str, restored: Checkpoint) -> None:
        """Put the completed tasks first, each with whichever of its examples --data has."""
        completed = zip(restored.record["tasks"], restored.record["data"], strict=True)
        tasks = {normalize_label(name): Task[Any](name, data_hash=h) for name, h in completed}
        for task in self.tasks:
            known_task = tasks.get(key := normalize_label(task.name), task)
            if not known_task.data_hash:
                raise UserError(f"task {task.name!r} has no training example, here or in {source}")
            if task.data_hash not in ("", known_task.data_hash):
                hint = "give new examples a new task name, or restore the old ones"
                raise UserError(f"{source} completed task {task.name!r} with other data; {hint}")
            tasks[key] = replace(task, name=known_task.name, data_hash=known_task.data_hash)
        if len(tasks) > len(self.tasks) and not self.config.after:
            hint = f"give --after {source}, and a new --out"
            raise UserError(f"{source} was trained on other data; {hint}")
        if len(tasks) == len(restored.record["tasks"]) and not self.is_resumed:
            raise UserError(f"--data has no task that {source} has not completed")
        self.tasks = list(tasks.values())

    def _restore_checkpoint(self, source: str, restored: Checkpoint) -> None:
        """--resume and --after differ in which settings may change, and in what is recorded."""
        config, record = self.config, restored.record
        names = None if self.is_resumed else config.fixed_after_first_task
        if mismatch := self._find_mismatch(restored, names):
            raise UserError(f"cannot continue {source}: it {mismatch}")
        if restored.kind != self.checkpoint.kind:
            raise UserError(f"cannot continue {source}: its examples are of kind {restored.kind!r}")
        fingerprints = record["prints"] | {"code": config.code_hash}
        if self.is_resumed:
            if record["prints"]["code"] != config.code_hash:
                log_message(f"warning: the code has changed since seed {self.seed} was saved")
                fingerprints["code"] = _hash_json([record["prints"]["code"], config.code_hash])
            self.record |= record
            self.checkpoint.losses = restored.losses
            self.checkpoint.step_count = restored.step_count
        else:
            settings = {k: v for k, v in restored.config.items() if k not in config.runtime_flags}
            fingerprints["start"] = _hash_json([settings, sorted(record["data"])])
        self.record |= {"tasks": record["tasks"], "data": record["data"], "prints": fingerprints}
        self.checkpoint.state = restored.state
        self.checkpoint.label_to_task = restored.label_to_task
        self.checkpoint.memory = _load_memory(source, restored)

    def _restore_metrics(self, restored: Checkpoint) -> None:
        """Keep the earlier metrics, except of a task that is now evaluated on other examples."""
        is_same_split = restored.config["dev"] == self.config.dev
        hashes, is_comparable = [], []
        for task, old_hash in zip(self.tasks, restored.record["scored"], strict=False):
            examples = getattr(task, self.split)
            hashes.append(hash_examples(examples) if examples else old_hash)
            is_comparable.append(is_same_split and hashes[-1] == old_hash)
        self.record["scored"] = hashes
        for name, matrix in restored.record.items():
            if name.endswith("_matrix"):
                rows = [zip(row, is_comparable, strict=False) for row in matrix]
                self.record[name] = [[x if is_kept else None for x, is_kept in row] for row in rows]

    def _validate_other_seeds(self) -> None:
        """results.json averages over the directory's seeds, so they must be one experiment."""
        data_hashes, fingerprints = {task.data_hash for task in self.tasks}, self.record["prints"]
        for seed in self.checkpoints.keys() - {self.seed}:
            record = self.checkpoints[seed].record
            mismatch = self._find_mismatch(self.checkpoints[seed])
            if not data_hashes.issuperset(record["data"]):
                mismatch = mismatch or "was trained on other data"
            if any(record["prints"].get(k) != fingerprints.get(k) for k in ("encoder", "start")):
                mismatch = mismatch or "started from another --encoder or --after"
            if mismatch and not self.config.overwrite:
                hint = "give another --out, or replace it with --overwrite"
                raise UserError(f"seed {seed} in {self.directory} {mismatch}; {hint}")
            if mismatch:
                self.replaced_seeds.add(seed)
            elif record["prints"]["code"] != fingerprints["code"]:
                log_message(f"warning: seed {seed} in {self.directory} was trained by other code")

    def _find_mismatch(self, stored: Checkpoint, names: set[str] | None = None) -> str:
        """Say how `stored` differs from this run in these settings or, by default, in anything."""
        config = self.checkpoint.config
        if stored.script != self.config.script and names is None:
            return f"was written by {stored.script}.py"
        for name in sorted(config.keys() - self.config.runtime_flags if names is None else names):
            if name in stored.config and stored.config[name] != config[name]:
                return f"has {format_flag(name)} {stored.config[name]}, not {config[name]}"
        return ""


# ---- Packing, which makes the encoder faster on a CPU and changes no result ----------------------


def _encode_packed(model: nn.Module, attention_mask: Tensor, **inputs: Tensor) -> Tensor:
    """Run a batch's T tokens end to end as one row. On a CPU, padding would be 40% more work."""
    token_mask = attention_mask.bool()
    inputs["position_ids"] = token_mask.cumsum(1) - 1 + _get_first_position(model)
    inputs = {name: x[token_mask][None] for name, x in inputs.items()}  # [B, L] -> [1, T]
    # Given any 4-D mask, transformers does not build one of T × T.
    output = model(**inputs, attention_mask=torch.zeros(1, 1, 1, 1), token_mask=token_mask)
    return _unpack_tokens(output.last_hidden_state[0], token_mask)


def _unpack_tokens(tokens: Tensor, token_mask: Tensor) -> Tensor:
    indices = token_mask.flatten().cumsum(0) - 1  # padding repeats its row's last token
    return tokens.index_select(0, indices).unflatten(0, token_mask.shape)  # [T, …] -> [B, L, …]


def _compute_packed_attention(module: nn.Module, *inputs: Tensor, **kwargs: Any) -> tuple[Any, ...]:
    attend = transformers.AttentionInterface()["sdpa"]
    if (token_mask := kwargs.pop("token_mask", None)) is None:  # `model` was called directly
        return attend(module, *inputs, **kwargs)
    # The query, key and value:  [1, heads, T, size] -> [B, heads, L, size]
    qkv = [_unpack_tokens(x[0].transpose(0, 1), token_mask).transpose(1, 2) for x in inputs[:3]]
    mask = None if module.is_causal else token_mask[:, None, None]  # the padding comes last
    dtype = torch.float32 if torch.is_grad_enabled() else qkv[2].dtype  # bf16's backward is slow
    with torch.autocast("cpu", enabled=False):
        output, _ = attend(module, *(x.to(dtype) for x in qkv), mask, **kwargs)
    return output.flatten(0, 1).index_select(0, token_mask.flatten().nonzero()[:, 0])[None], None

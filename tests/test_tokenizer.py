"""common.Tokenizer and common.Batch: markers, cropping, pooling weights and slicing."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import CAUSAL_FAMILIES, FAMILIES, build_tokenizer

import common
from common import Example


def create_tokenizer(kind, family="bert"):
    pretrained = build_tokenizer(family)
    tokenizer = common.Tokenizer(pretrained, kind, 256, is_causal=family in CAUSAL_FAMILIES)
    tokenizer.marker_ids = list(range(len(pretrained), len(pretrained) + 4))
    return tokenizer


def parse_examples(*texts):
    return list(common.read_examples(texts, labelled=False))


def format_tokens(tokenizer, example):
    markers = dict(zip(tokenizer.marker_ids, common.MARKERS, strict=False))
    [ids] = tokenizer([example]).input_ids.tolist()
    return " ".join(markers.get(i) or tokenizer.pretrained.convert_ids_to_tokens(i) for i in ids)


@pytest.mark.parametrize(
    "text, expected",
    [
        ("<e2>bo</e2> owns <e1>ada</e1>", "<e2> bo </e2> owns <e1> ada </e1>"),
        ("ada owns <e1>ada</e1> <e2>ada</e2>", "ada owns <e1> ada </e1> <e2> ada </e2>"),
        ("<e2>ada</e2><e1>bo</e1>", "<e2> ada </e2> <e1> bo </e1>"),
        ("<e1><e2>ada</e2> bo</e1>", "<e1> <e2> ada </e2> bo </e1>"),
        ("<e2>ada <e1>bo</e1></e2>", "<e2> ada <e1> bo </e1> </e2>"),
        ("<e1><e2>ada</e2></e1>", "<e1> <e2> ada </e2> </e1>"),
        ("<E1> ada </E1>'s <e2>東京</e2>", "<e1> ada </e1> ' s <e2> [UNK] [UNK] </e2>"),
    ],
)
def test_tokenizer_inserts_markers_at_their_offsets(text, expected):
    [example] = parse_examples(text)
    assert format_tokens(create_tokenizer("relation"), example) == f"[CLS] {expected} [SEP]"


@pytest.mark.parametrize("family", FAMILIES + CAUSAL_FAMILIES)
def test_tokenizer_reads_special_token_strings_as_text(family):
    tokenizer = create_tokenizer("relation", family)
    examples = parse_examples("[MASK] <e1>[SEP]</e1> </s> <mask> <e2>[CLS] <s> <|endoftext|></e2>")
    [ids] = tokenizer(examples).input_ids.tolist()
    special_ids = set(tokenizer.pretrained.all_special_ids)
    if family not in CAUSAL_FAMILIES:
        ids, special_ids = ids[1:-1], special_ids - {tokenizer.unknown_id}
    assert not special_ids.intersection(ids)


def test_tokenizer_reads_unnamed_special_tokens_as_text():
    pretrained = build_tokenizer("llama")
    pretrained.backend_tokenizer.add_special_tokens(["<|eot_id|>"])  # as in Llama 3's files
    tokenizer = common.Tokenizer(pretrained, "plain", 256, is_causal=True)
    assert format_tokens(tokenizer, Example("<|eot_id|>")) == " ".join("<|eot_id|>")


def test_unigram_tokenizer_keeps_its_pair_template_and_adds_no_space():
    [relation] = parse_examples("<e1>ada</e1> owns <e2>bo</e2>")
    tokens = format_tokens(create_tokenizer("relation", "xlm-roberta"), relation)
    assert tokens == "<s> <e1> ▁ada </e1> ▁owns <e2> ▁bo </e2> </s>"
    aspect = Example("ada is good", aspect="ada")
    tokens = format_tokens(create_tokenizer("aspect", "xlm-roberta"), aspect)
    assert tokens == "<s> ▁ada </s> </s> ▁ada ▁is ▁good </s>"


@pytest.mark.parametrize(
    "row, expected_suffix",
    [
        ({"text": "<e1>ada</e1> owns <e2>bo</e2>" + " now" * 200}, " Here bo is the"),
        ({"text": "ada is good" + " now" * 200, "aspect": "ada"}, " The ada is"),
    ],
    ids=["relation", "aspect"],
)
def test_causal_tokenizer_pools_the_last_token_of_an_uncropped_prompt(row, expected_suffix):
    [example] = parse_examples(row)
    tokenizer = create_tokenizer(example.kind, "gpt2")
    batch = tokenizer([example])
    assert tokenizer.pretrained.decode(batch.input_ids[0, -20:]).endswith(expected_suffix)
    assert batch.pooling_weights.tolist() == [[[0] * 255 + [1]]]


@pytest.mark.parametrize(
    "text, aspect, expected",
    [
        ("the ada is good then now bo is bad", "bo", "then now bo is bad"),
        ("ada is good then now bo is bad", "Ada", "ada is good"),
        ("the adam is good then now ada", "ada", "then now ada"),
        ("the cy di is good now", "cy di", "the cy di is good"),
        ("ada is good then now", "bo", "ada is good then now"),
        ("the " * 300 + "now is bo was good then", "bo", "now is bo was good"),
    ],
    ids=["middle", "start", "whole word", "two words", "absent", "cropped"],
)
def test_aspect_window_averages_the_tokens_around_the_aspect(text, aspect, expected):
    tokenizer = create_tokenizer("aspect")
    tokenizer.aspect_window = 2
    batch = tokenizer([Example(text, aspect=aspect), Example("the " * 40, aspect="the")])
    weights = batch.pooling_weights[0, 0]
    assert tokenizer.pretrained.decode(batch.input_ids[0, weights > 0]) == expected
    assert weights[weights > 0].tolist() == pytest.approx(
        [1 / len(expected.split())] * len(expected.split())
    )


@given(st.data())
def test_crop_tokens_keeps_the_spans_and_the_nearest_tokens(data):
    length = data.draw(st.integers(2, 60))
    bounds = st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True).map(sorted)
    spans = data.draw(st.lists(bounds, min_size=1, max_size=2))
    span_tokens = {i for start, end in spans for i in range(start, end)}
    limit = len(span_tokens) + data.draw(st.integers(0, 20))
    kept, new_spans = common.crop_tokens(list(range(length)), spans, limit, "input")
    assert kept == sorted(set(kept)) and len(kept) == min(length, limit)
    assert [kept[start:end] for start, end in new_spans] == [[*range(*span)] for span in spans]
    distances = [min(abs(i - j) for j in span_tokens) for i in range(length)]
    largest_distance = max(distances[i] for i in kept)
    assert all(distances[i] >= largest_distance for i in range(length) if i not in kept)


def test_tokenizer_crops_long_text_around_distant_entities():
    noise, tokenizer = "the " * 600, create_tokenizer("relation")
    [example] = parse_examples(f"{noise} <e1>ada</e1> owns {noise} sees <e2>bo</e2> {noise}")
    tokens = format_tokens(tokenizer, example)
    assert "the <e1> ada </e1> owns the" in tokens and "the sees <e2> bo </e2> the" in tokens
    assert len(tokens.split()) == 256


@pytest.mark.parametrize(
    "text, message",
    [
        (f"<e1>{'ada ' * 300}</e1> <e2>bo</e2>", "exceed the token limit"),
        ("ada owns bo", "expected <e1>"),
    ],
    ids=["long entity", "no entities"],
)
def test_tokenizer_names_the_row_of_an_invalid_example(text, message):
    with pytest.raises(common.UserError, match=f"input, row 2: .*{message}"):
        create_tokenizer("relation")(parse_examples("<e1>a</e1> <e2>b</e2>", text))


@given(st.lists(st.integers(0, 3), max_size=5), st.lists(st.integers(0, 3), max_size=5))
def test_batch_slices_and_sums_equal_tokenizing_their_examples(first, second):
    tokenizer = create_tokenizer("aspect")
    examples = [Example("ada is" + " good" * count, aspect="ada") for count in range(4)]
    batch = tokenizer(examples)
    joined = batch[torch.tensor(first).long()] + batch[torch.tensor(second).long()]
    expected = tokenizer(examples[index] for index in first + second)
    assert joined.examples == expected.examples
    torch.testing.assert_close(joined.get_tensors(), expected.get_tensors())

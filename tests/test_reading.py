"""read_examples: each usual form of a file gives the same examples, or an error with the cause."""

import csv
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_csv

import common
from common import Example, UserError

TABLE = 'task,label,text\ngeo,capital of,"<e1>Lima</e1>, in <e2>Perú</e2>"\n'
ROW = {"label": "capital of", "text": "<e1>Lima</e1>, in <e2>Perú</e2>"}
EXAMPLE = Example("Lima, in Perú", "capital of", ((0, 4), (9, 13)))
TACRED_SPANS = '"subj_start": 0, "subj_end": 0, "obj_start": 0, "obj_end": 0'
MARKED_TEXT = "<e1>a</e1> <e2>b</e2>"


def read_content(content, name="a.csv", labelled=False):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(common.read_examples(name, labelled))


def read_texts(content, name="a.csv"):
    return [example.text for example in read_content(content, name)]


def shorten_id(value):
    return str(value)[:30]


@pytest.mark.parametrize(
    "content, name",
    [
        (TABLE, "a.csv"),
        ("\ufeff" + TABLE.replace("\n", "\r\n"), "A.CSV"),
        (TABLE.replace("\n", "\r"), "a.csv"),
        ("My text, labelled\n\n" + TABLE + ",,\n\n", "a.csv"),
        ("Review\n" + TABLE, "a.csv"),
        (TABLE + "task,label,text\n", "a.csv"),
        ("sep=;\ntask;label;text\ngeo;capital of;<e1>Lima</e1>, in <e2>Perú</e2>", "a.csv"),
        (',Text , LABEL,note,,\n0, "<e1>Lima</e1>,\nin <e2>Perú</e2>", capital  of ,x,,', "a.csv"),
        ("label\ttext\ncapital\xa0of\t<e1>Lima</e1>, in <e2>Perú</e2>\n", "a.tsv"),
        (TABLE.replace("task,label,text", "domain,relation,sentence"), "a.csv"),
        (TABLE.replace("task,label,text", "category,label,text"), "a.csv"),
        (TABLE.replace("task,", "term,"), "a.csv"),
        (TABLE.replace("ú", "u\u0301"), "a.csv"),
        (TABLE.replace("e1>", "E1>"), "a.csv"),
        (json.dumps([ROW], indent=1), "a.json"),
        ("\ufeff" + json.dumps(ROW), "a.json"),
        ('\ufeff{"Label": "capital of", "text": "<e1>Lima</e1>, in <e2>Perú</e2>"}\n\n', "a.jsonl"),
    ],
    ids=shorten_id,
)
def test_reader_gives_one_result_for_usual_variants(content, name):
    assert read_content(content, name, labelled=True) == [EXAMPLE]


@pytest.mark.parametrize(
    "content, name, message",
    [
        (TABLE.encode("cp1252"), "a.csv", "a.csv, row 2: not UTF-8.*--encoding"),
        (TABLE.encode("utf-16"), "a.csv", "a.csv, row 1: not UTF-8"),
        (TABLE.replace('"', ""), "a.csv", "row 2: more cells than columns"),
        (TABLE + 'geo,x,"open\ngeo,y,next\n', "a.csv", "row 3: .*quote"),
        ("aspect,text,notes\nx,Lovely screen, awful battery,\n", "a.csv", "row 2: more cells"),
        (TABLE + "geo,x\n", "a.csv", "row 3: the text is missing"),
        ("text\nfine\n#NAME?\n", "a.csv", r"row 3: the text is missing \(found '#NAME\?'\)"),
        ("1,Otters win\n", "a.csv", "no text column in '1,Otters win'.*convert.py --columns"),
        ("id,source,tweet\n1,mail,a\n2,review,b\n3,mail,c\n", "a.csv", "no text column"),
        ("", "a.csv", "no text column"),
        ("text,label,Label\n", "a.csv", "row 1: two columns are named label"),
        ("text\n<e1>a</e1> b\n", "a.csv", "row 2: .*exactly once"),
        (f"text\n{MARKED_TEXT} <e1>c</e1>\n", "a.csv", "row 2: .*exactly once"),
        ("text\n<e1> </e1> <e2>b</e2>\n", "a.csv", "row 2: an entity is empty"),
        ("text,aspect\nThe $T$ rattles,door\n", "a.csv", "row 2: .*convert.py"),
        ("text\n[E11] a [E12] [E21] b [E22]\n", "a.csv", "row 2: .*convert.py"),
        ("text\n[E1] a [/E1] [E2] b [/E2]\n", "a.csv", "row 2: .*convert.py"),
        ('{"text": "[[ b ]] binds << a >>"}', "a.jsonl", "row 1: .*convert.py"),
        ('{"text": NaN}', "a.jsonl", "row 1: the text is missing"),
        ('{"text": "a"}\n{"text": \n', "a.jsonl", "row 2: invalid JSON"),
        ("[1]", "a.jsonl", "row 1: expected an object"),
        ('{"text": ["a"]}', "a.jsonl", "row 1: .*one value"),
        ('{"text": "\\ud83d"}', "a.jsonl", "row 1: .*surrogate"),
        ('{"P1": [{"tokens": ["a"], "h": []}]}', "a.json", "row 1: not FewRel's or TACRED's"),
        ('[{"token": ["\\ud83d"], ' + TACRED_SPANS + "}]", "a.json", "row 1: .*surrogate"),
        ('{"token": ["a"], "h": {"pos": [0, 1]}}', "a.jsonl", "'token'.*convert.py"),
        ('{"0": {"sentence": "a", "term": "a"}}', "a.json", "array of rows.*convert.py"),
        ("[" * 50_000, "a.jsonl", "row 1: invalid JSON"),
        ("[" * 500_000, "a.json", "a.json: invalid JSON"),
        ('{"text": ' + "9" * 9000 + "}", "a.jsonl", "row 1: invalid JSON"),
        (b"PAR1\0", "a.parquet", r"expected a file of .*convert.py$"),
    ],
    ids=shorten_id,
)
def test_reader_error_names_the_file_row_and_cause(content, name, message):
    with pytest.raises(UserError, match=message):
        read_content(content, name)


@pytest.mark.parametrize(
    "content, advice, fixed_content",
    [
        ("text,label\na, b,x\n", "quote the text", 'text,label\n"a, b",x\n'),
        ('text,label\n"a" b,x\n', 'each quote inside it as ""', 'text,label\n"""a"" b",x\n'),
        ("review,query,label\na,b,x\n", "rename one to text", "text,query,label\na,b,x\n"),
        ("text,class,intent\na,x,y\n", "rename one to label", "text,label,intent\na,x,y\n"),
        ("text,topic\na,x\n", "rename one to label", "text,label\na,x\n"),
        ("text,label\na,x\n#REF!,y\n", "row 3: .*delete this row", "text,label\na,x\n"),
    ],
)
def test_reader_error_advice_fixes_the_file(content, advice, fixed_content):
    with pytest.raises(UserError, match=advice):
        read_content(content, labelled=True)
    assert [example.label for example in read_content(fixed_content, labelled=True)] == ["x"]


def test_reader_advises_records_for_the_default_json_of_pandas():
    frame = pd.DataFrame([ROW])
    with pytest.raises(UserError, match='orient="records"'):
        read_content(frame.to_json(), "a.json")
    assert read_content(frame.to_json(orient="records"), "a.json", labelled=True) == [EXAMPLE]


@pytest.mark.parametrize(
    "content, name, message",
    [
        *[(f"text,label\na,x\nb,{x}\n", "a.csv", "missing") for x in ("#N/A", " <NA> ", "nan", "")],
        *[(f'text,label\na,x\nb,"{x}"\n', "a.csv", "one value") for x in ("[1, 0]", "['a']", "[]")],
        ('\n\n{"text": "a", "relation": null}', "a.jsonl", "missing"),
        ('\n\n{"token": ["a"], "relation": null, ' + TACRED_SPANS + "}", "a.jsonl", "missing"),
        ('\n\n{"text": "a", "label": [1, 0]}', "a.jsonl", "one value"),
    ],
)
def test_reader_rejects_a_missing_or_multiple_label(content, name, message):
    with pytest.raises(UserError, match=f"row 3: the label .*{message}"):
        read_content(content, name, labelled=True)


CELLS = st.text(st.sampled_from("ab ,;\t\"'\n=[]é東😀\\"), max_size=8).map(lambda s: f"x{s}x")


@given(
    rows=st.lists(st.tuples(CELLS, CELLS, CELLS, CELLS), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_reader_round_trips_any_table(rows, delimiter, quoting):
    table = [{"label": a, "text": f"<e2>{b}</e2>{c}<e1>{d}</e1>"} for a, b, c, d in rows]
    path = write_csv("a.csv", table, delimiter=delimiter, quoting=quoting)
    examples = list(common.read_examples(path))
    assert examples == read_content("\n".join(map(json.dumps, table)), "a.jsonl", labelled=True)
    for example, (label, tail, _, head) in zip(examples, rows, strict=True):
        actual = [example.label, *(example.text[start:end] for start, end in example.entities)]
        assert [x.split() for x in actual] == [x.split() for x in (label, head, tail)]


def test_header_is_the_first_line_that_names_a_text_column():
    content = "id,origin,topic,text\n1,web,cost,Cheap.\n2,review,class,Fun.\n3,web,staff,Kind.\n"
    assert read_texts(content) == ["Cheap.", "Fun.", "Kind."]


@pytest.mark.parametrize("second", ["label,text\ny,b\n", "Text,Label\nb,y\n"])
def test_concatenated_files_skip_the_second_header(second):
    examples = read_content("\ufefflabel,text\nx,a\n\ufeff" + second, labelled=True)
    assert examples == [Example("a", "x"), Example("b", "y")]


@pytest.mark.parametrize("task_column", ["Task ID", "task-name", "Domain"])
def test_column_names_ignore_case_spaces_and_hyphens(task_column):
    content = f"Sentence,Aspect Term,Polarity,{task_column}\na brim,brim,good,hats\n"
    [example] = read_content(content, labelled=True)
    assert (example, example.task) == (Example("a brim", "good", aspect="brim"), "hats")


def test_aspect_offset_selects_the_occurrence():
    text = "old    fan hums, new fan purrs"
    examples = read_content(f'text,term,from,to\n"{text}",fan,7,10\n"{text}",fan,21,24\n')
    assert [common.find_aspect(example) for example in examples] == [(4, 7), (18, 21)]


def test_single_text_column_needs_no_quotes():
    assert read_texts('text\na, b; c\n"d, e"\n') == ["a, b; c", "d, e"]


@pytest.mark.parametrize("text", ["it shows [E1] and [E12]", "say [MASK]", "a << b"])
def test_plain_text_may_resemble_markers(text):
    assert read_content(f"utterance\n{text}\n") == [Example(text)]


def test_entity_columns_are_not_read_as_plain_text():
    with pytest.raises(UserError, match="row 2: .*convert.py"):
        read_content("text,head,tail,label\nada owns bo,ada,bo,owns\n", labelled=True)


@pytest.mark.parametrize(
    "texts", [['"Run" she said', 'a 3" nail', '"never closed'], ['"Fine', "loud", 'It is 15"']]
)
def test_unquoted_tsv_keeps_its_quotes(texts):
    assert read_texts("label\ttext\n" + "".join(f"x\t{t}\n" for t in texts), "a.tsv") == texts


@pytest.mark.parametrize("delimiter, name", [(",", "a.csv"), ("\t", "a.tsv")])
def test_quoted_cell_may_contain_a_line_break(delimiter, name):
    content = f'aspect{delimiter}text\nx{delimiter}"Good.\nCheap, too."\n'
    assert read_texts(content, name) == ["Good. Cheap, too."]


@pytest.mark.parametrize("delimiter", ",;")
def test_stray_quotes_that_merge_rows_are_reported(delimiter, capsys):
    read_content('aspect,text\nx,"wide\ny,tall\nz,is 9"\nw,flat\n'.replace(",", delimiter))
    assert "a.csv, row 2: a quoted cell's lines look like rows" in capsys.readouterr().err


@pytest.mark.parametrize("separator", ["\n", "\r\n", "\r", "\n  "])
def test_json_file_may_be_an_array_or_json_lines(separator):
    rows = [{"text": "a}\n{b", "label": 0}, {"text": "c", "label": 1}]
    for content in (json.dumps(rows, indent=0), separator.join(map(json.dumps, rows))):
        examples = read_content(content, "a.json", labelled=True)
        assert examples == [Example("a} {b", "0"), Example("c", "1")]


def test_fewrel_row_uses_the_first_mention_of_each_entity():
    row = {"tokens": list("a bca"), "h": ["a", "Q", [[4], [0]]], "t": ["", "", [[2, 3]]]}
    examples = read_content(json.dumps({"P1": [row]}), "a.json", labelled=True)
    assert examples == [Example("a   b c a", "P1", ((8, 9), (4, 7)))]


def test_tacred_row_keeps_its_task():
    content = f'[{{"token": ["a"], "relation": "x", "domain": "news", {TACRED_SPANS}}}]'
    assert [example.task for example in read_content(content, "a.json", labelled=True)] == ["news"]


def test_unused_dataframe_columns_may_contain_any_value():
    frame = pd.DataFrame({"text": ["a", "b"], "label": [pd.NA, [1]], 3: [np.ones(2), pd.NaT]})
    frame = frame.assign(subject="me", object=pd.NA, task=[{}, pd.NA], aspect=[pd.NA, np.nan])
    for rows in (frame, frame.to_dict("records"), (row for _, row in frame.iterrows())):
        assert list(common.read_examples(rows, labelled=False)) == [Example("a"), Example("b")]


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA], ids=repr)
def test_missing_text_in_pandas_names_its_row(missing):
    series = pd.Series(["a", missing], dtype=object, name="text")
    for rows in (series, series.to_frame()):
        with pytest.raises(UserError, match="row 2: the text is missing"):
            list(common.read_examples(rows, labelled=False))


@pytest.mark.parametrize("text", ["please open notes.txt", "data", "x" * 300], ids=shorten_id)
def test_string_that_names_no_file_is_a_text(text):
    Path("data").mkdir()
    assert list(common.read_examples(text, labelled=False)) == [Example(text)]


def test_missing_file_is_not_read_as_a_text():
    with pytest.raises((UserError, OSError), match="new.csv"):
        list(common.read_examples("new.csv", labelled=False))


LONG_TEXT_FORMATS = {
    "a.csv": lambda text: f"text\n{text}\n",
    "multiline.csv": lambda text: 'text,id\n"' + text.replace(" ", "\n") + '",1\n',
    "a.tsv": lambda text: f"id\ttext\n1\t{text}\n",
    "a.txt": lambda text: text,
    "a.jsonl": lambda text: json.dumps({"text": text}),
    "a.json": lambda text: json.dumps([{"text": text}]),
    "tacred.json": lambda text: f'[{{"token": ["{text}"], {TACRED_SPANS}}}]',
    "string": lambda text: text,
    "example": lambda text: [Example(text)],
    "dataframe": lambda text: pd.DataFrame({"text": [text]}),
}


@pytest.mark.parametrize("name", LONG_TEXT_FORMATS)
def test_text_limit_applies_to_every_format_with_little_memory(name):
    def create_input(length):
        rows = LONG_TEXT_FORMATS[name]("abcdefghi " * (length // 10))
        if "." not in name:
            return rows
        Path(name).write_text(rows)
        return Path(name)

    [example] = common.read_examples(create_input(99_000), labelled=False)
    assert len(example.text.strip()) == 98_999
    rows = create_input(length := 2_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"row \d: over 100,000 characters; shorten"):
            list(common.read_examples(rows, labelled=False))
        assert tracemalloc.get_traced_memory()[1] < 5 * length
    finally:
        tracemalloc.stop()

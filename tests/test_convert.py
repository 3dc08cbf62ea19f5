"""examples/convert.py: each format gives the right rows, and each error a step that works."""

import csv
import gzip
import json
import re
import sys
import zipfile
from collections import Counter
from pathlib import Path
from tempfile import mkdtemp

import convert
import convert_files
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import common

TEXT = "Blue Lake feeds the Ash river"
WORDS = TEXT.split()
MARKED = "<e1>Blue Lake</e1> feeds the <e2>Ash river</e2>"
E11 = "[E11] Blue Lake [E12] feeds the [E21] Ash river [E22]"
HEAD, TAIL = {"name": "blue lake", "pos": [0, 2]}, {"name": "Ash river", "pos": [4, 6]}
OPENNRE = {"token": WORDS, "h": HEAD, "t": TAIL, "relation": "feeds"}
INCLUSIVE = OPENNRE | {"h": HEAD | {"pos": [0, 1]}, "t": TAIL | {"pos": [4, 5]}}
CHARACTERS = {"text": TEXT, "h": {"pos": [0, 9]}, "t": {"pos": [20, 29]}, "relation": "feeds"}
FEWREL = {"tokens": WORDS, "h": ["blue lake", "Q1", [[0, 1]]], "t": ["", "", [[4, 5], [0]]]}
TACRED = {"token": WORDS, "subj_start": 0, "subj_end": 1, "obj_start": 4, "obj_end": 5}
POSITIONS = "text,label,e1,e1_start,e1_end,e2,e2_start,e2_end\n"
TABLE = "text,label\nhi,x\nyo,x\n"
XML = """<?xml version="1.0" encoding="UTF-8" standalone="yes"?>
<sentences>
  <sentence id="7:1"><text> Tea &amp; cake were cheap, the sofa so-so.</text>
    <aspectTerms>
      <aspectTerm term="Tea &amp; cake" polarity="positive" from="1" to="11"/>
      <aspectTerm term="sofa" polarity="conflict" from="28" to="32"/>
    </aspectTerms>
    <aspectCategories><aspectCategory category="price" polarity="positive"/></aspectCategories>
  </sentence>
  <sentence id="7:2"><text>We left at five.</text></sentence>
</sentences>
"""


def write_files(files):
    """Return a new directory with these files. Content that is not text is written as JSON."""
    source = Path(mkdtemp(dir="."), "source")
    for name, content in files.items():
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return source


def run_converter(*arguments):
    out = Path(mkdtemp(dir="."), "out")
    convert.main([*map(str, arguments), "--out", str(out)])
    return out


def convert_files_to_rows(files, *options):
    out = run_converter(write_files(files), *options)
    return {p.stem: list(map(json.loads, p.read_bytes().splitlines())) for p in out.iterdir()}


def convert_content(suffix, content, *options):
    """Return one file's rows. It serves as the test file too, so that no row is held out."""
    files = {f"train{suffix}": content, f"test{suffix}": content}
    return convert_files_to_rows(files, *options)["train"]


def load_tasks(directory):
    return common.load_tasks(common.TextConfig(data=str(directory)))


def get_error(files, *options):
    """Return the error message, having checked that it is one line and nothing was written."""
    source = write_files(files)
    with pytest.raises(SystemExit) as stop:
        convert.main([str(source), "--out", str(source.parent / "out"), *options])
    assert "\n" not in stop.value.code and len(stop.value.code) < 600
    assert list(source.parent.iterdir()) == [source]
    return stop.value.code


# ---- Relations -----------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "suffix, content",
    [
        (".csv", f"Sentence,Head,Tail,Relation\n{TEXT},Blue Lake,Ash river,feeds\n"),
        (".csv", f"\ufeffMy rows;\n\ntext;subject;object;class\n{TEXT};Blue Lake;Ash river;feeds"),
        (".csv", f"text|Entity 1|Entity 2|label\n{TEXT}|Blue Lake|Ash river|feeds"),
        (".csv", f"text,h,t,label\n{TEXT.replace(' ', chr(160))},Blue Lake,Ash river,feeds"),
        (".csv", f"{POSITIONS}{TEXT},feeds,Blue Lake,0,9,Ash river,20.0,29.0"),
        (".csv", f"{POSITIONS}{TEXT},feeds,Blue Lake,0,8,Ash river,20,28"),
        (".csv", "text,label\n[E1]Blue Lake[/E1] feeds the[E2] Ash river [/E2],feeds"),
        (".csv", "text,label\n<< Blue Lake >> feeds the [[ Ash river ]],feeds"),
        (".csv", "text,label\n<<Blue Lake>> feeds the [[Ash river]],feeds"),
        (".tsv", f"feeds\t{MARKED}\r\n"),
        (".tsv", f"{E11}\tfeeds\n"),
        (".tsv", "<< Blue Lake >> feeds the [[ Ash river ]]\tfeeds\n"),
        (".tsv", f'"feeds"\t"{MARKED}"\n'),
        (".txt", json.dumps(OPENNRE)),
        (".txt", repr(OPENNRE)),
        (".txt", INCLUSIVE),
        (".jsonl", CHARACTERS),
        (".json", {"feeds": [FEWREL]}),
        (".json", json.dumps([TACRED | {"relation": "feeds"}], indent=2)),
        (".json", {"P1": [{"relation": "feeds", "tokens": E11.split()}]}),
    ],
)
def test_relation_formats_give_the_same_row(suffix, content):
    assert convert_content(suffix, content) == [{"text": MARKED, "label": "feeds"}]


def test_angle_markers_keep_brackets_that_are_text():
    texts = ["[[ [3H]zorbin ]] binds << K[2] >>.", "a >> b"]
    rows = [convert_content(".jsonl", {"text": text, "label": "x"})[0] for text in texts]
    assert [row["text"] for row in rows] == ["<e2>[3H]zorbin</e2> binds <e1>K[2]</e1>.", "a >> b"]


@pytest.mark.parametrize(
    "table",
    [f"term,label,text\nfall,x,{E11}", f"term,label,text,h,t\nfall,x,{TEXT},Blue Lake,Ash river"],
)
def test_term_column_beside_entities_is_not_an_aspect(table):
    [task] = load_tasks(run_converter(write_files({"train.csv": table, "test.csv": table})))
    assert task.train == [common.Example(TEXT, "x", entities=((0, 9), (20, 29)))]


def test_semeval10_keeps_directed_labels_and_inner_quotes():
    train = (
        '1\t"A "tiny" <e1>spark</e1> lit the <e2>fire</e2>."\r\n'
        "Cause-Effect(e1,e2)\r\nComment:\r\n\r\n"
        '2\t"<e1>Ash</e1> came of the <e2>fire</e2>."\r\n'
        "Cause-Effect(e2,e1)\r\nComment: a\tb\r\n\r\n"
    )
    text = "The <e1>dent</e1> came of a <e2>van</e2>."
    test = f'8001\t"{text}"\r\nCause-Effect(e2,e1)\r\nComment:\r\n\r\n'
    rows = convert_files_to_rows({"a/TRAIN_FILE.TXT": train, "b/TEST_FILE_FULL.TXT": test})
    assert rows["train"][0]["text"] == 'A "tiny" <e1>spark</e1> lit the <e2>fire</e2>.'
    assert [row["label"] for row in rows["train"]] == ["Cause-Effect(e1,e2)", "Cause-Effect(e2,e1)"]
    assert rows["test"] == [{"text": text, "label": "Cause-Effect(e2,e1)", "id": "8001"}]


def test_entity_search_matches_whole_words_where_the_script_has_words():
    table = "text,head,tail,label\nAnnual fees bore Ann,Ann,fees,x\n小猫在箱子里,小猫,箱子,x"
    texts = [row["text"] for row in convert_content(".csv", table)]
    assert texts == ["Annual <e2>fees</e2> bore <e1>Ann</e1>", "<e1>小猫</e1>在<e2>箱子</e2>里"]


@settings(max_examples=30)
@given(st.lists(st.text("abé猫,;\"'\\{😀", min_size=1), min_size=2, max_size=8), st.data())
def test_token_and_character_positions_mark_the_same_words(words, data):
    border = data.draw(st.integers(1, len(words) - 1))
    left = data.draw(st.integers(0, border - 1)), border
    right = border, data.draw(st.integers(border + 1, len(words)))
    inclusive = data.draw(st.booleans())
    marked, tokens, cells = list(words), {"token": words, "label": "x"}, {"text": " ".join(words)}
    for number, (start, end) in enumerate(data.draw(st.permutations([left, right])), 1):
        marked[start] = f"<e{number}>" + marked[start]
        marked[end - 1] += f"</e{number}>"
        name, column = " ".join(words[start:end]), f"e{number}"
        stop = len(" ".join(words[:end]))
        tokens[column] = {"name": name, "pos": [start, end - inclusive]}
        cells |= {column: name, f"{column}_start": stop - len(name), f"{column}_end": stop}
    with open("table", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([[*cells, "label"], [*cells.values(), "x"]])
    rows = convert_files_to_rows({"train.jsonl": tokens, "test.csv": Path("table").read_bytes()})
    assert rows["train"] == rows["test"] == [{"text": " ".join(marked), "label": "x"}]


# ---- Aspects -------------------------------------------------------------------------------------

REVIEW = " The  lid is fine, the lid's lid creaks"  # the aspect is at 29, or 27 once normalized
REVIEW_TERM = '<aspectTerm term="lid" polarity="negative" from="29" to="32"/>'


@pytest.mark.parametrize(
    "suffix, content",
    [
        (".xml.seg", " The  lid is fine, the lid's $T$ creaks\r\nlid\r\n-1\r\n"),
        (".txt", "The lid is fine, the lid's $T$ creaks\nlid\nnegative\n\n"),
        (".csv", 'review,term,polarity\n"The  lid is fine, the lid\'s $T$ creaks",lid,negative\n'),
        (".csv", f'Sentence,Aspect Term,polarity,from,to\n"{REVIEW}",lid,negative,2.9E+01,32'),
        (".json", {"7": {"sentence": REVIEW, "term": " lid", "polarity": "-", "from": 29}}),
        (".jsonl", {"tokens": REVIEW.split(), "aspect": "lid", "label": "negative", "from": 6}),
        (".xml", f"<sentences><sentence><text>{REVIEW}</text>{REVIEW_TERM}</sentence></sentences>"),
    ],
)
def test_aspect_formats_keep_the_marked_occurrence(suffix, content):
    source = write_files({f"train{suffix}": content, f"test{suffix}": content})
    [example] = load_tasks(run_converter(source))[0].train
    text = "The lid is fine, the lid's lid creaks"
    assert example == common.Example(text, "negative", aspect="lid", aspect_start=27)
    assert common.find_aspect(example) == (27, 30)


def test_semeval14_reports_what_it_skips(capsys):
    row = {"text": "Tea & cake were cheap, the sofa so-so.", "label": "positive"}
    row |= {"aspect": "Tea & cake", "aspect_start": 0, "id": "7:1"}
    assert convert_content(".xml", XML) == [row]
    notes = capsys.readouterr().err
    assert all(f"{what}: 1" in notes for what in ("conflict", "no aspect term", "categories"))


def build_domain(*labels):
    rows = [{"sentence": f"lid {i}", "term": "lid", "polarity": x} for i, x in enumerate(labels)]
    return dict(enumerate(rows))


def test_domain_directories_become_tasks_with_shared_polarities():
    files = {"pans/train.json": build_domain(*"+-"), "pans/test.json": build_domain("-")}
    files["bars/train.json"] = build_domain(*["positive", "negative"] * 2)
    source = write_files(files)
    tasks = load_tasks(run_converter(source / "pans", source / "bars"))
    sizes = [(task.name, len(task.train), len(task.test)) for task in tasks]
    assert sizes == [("pans", 2, 1), ("bars", 2, 2)]
    assert {e.label for e in common.collect_examples(tasks)} == {"positive", "negative"}
    assert [task.name for task in load_tasks(run_converter(source))] == ["bars", "pans"]


def test_directories_with_equal_names_stay_separate_tasks():
    rows = convert_files_to_rows({"14/rest/train/a.csv": TABLE, "15/rest/train/a.csv": TABLE})
    assert [row["task"] for row in rows["test"]] == ["14/rest", "15/rest"]


def test_signs_that_are_not_polarities_stay():
    rows = convert_content(".csv", "text,label\nadd,+\nsubtract,-\nmultiply,*")
    assert [row["label"] for row in rows] == ["+", "-", "*"]


# ---- Tables and JSON -----------------------------------------------------------------------------


def test_clinc_keeps_its_splits_and_a_copy_is_read_once(capsys):
    keys = ("oos_val", "val", "train", "oos_test", "test", "oos_train")
    content = {key: [[key, "oos" if "oos" in key else "greet"]] for key in keys}
    rows = convert_files_to_rows({"data_full.json": content, "data_same.json": content})
    assert [row["text"] for row in rows["train"]] == ["train", "oos_train"]
    assert rows["dev"] == [{"text": "oos_val", "label": "oos"}, {"text": "val", "label": "greet"}]
    assert len(rows["test"]) == 2 and "repeats" in capsys.readouterr().err


def test_table_keeps_other_columns_and_obeys_a_split_column():
    header = "ID,Task Name,Query,Intent,Star count,split\n"
    table = f"{header}4,bank,hi,1.0,5,train\n\ufeff{header}5,bank,yo,NA,2,training\n"
    rows = convert_files_to_rows({"all.csv": table + "6,bank,bye,1,3,Test"})
    first = {"text": "hi", "label": "1", "task": "bank", "id": "4", "star count": "5"}
    assert rows["train"][0] == first
    assert [row["label"] for row in rows["train"] + rows["test"]] == ["1", "NA", "1"]


@pytest.mark.parametrize("first", ['"Hi," I said', '"Hi, I said'])
def test_tsv_quotes_are_text_when_unbalanced(first):
    rows = convert_content(".tsv", f'label\ttext\na\t{first}\nb\tIt is 15"\n')
    assert [row["text"] for row in rows] == [first, 'It is 15"']


def test_csv_reports_a_quoted_cell_that_spans_rows(capsys):
    assert convert_content(".csv", 'label,text\na,"one ""1""\ntwo"\n')[0]["text"] == 'one "1" two'
    assert "look like rows" not in capsys.readouterr().err
    convert_content(".csv", 'label,text\na,"one\nb,two"\n')
    assert "row 2: a quoted cell's lines look like rows" in capsys.readouterr().err


@pytest.mark.parametrize(
    "suffix, content, columns",
    [
        (".csv", '"1","Owls win","Again, yes"\n2,Fees,fall', "label text text"),
        (".csv", "7;Owls win Again, yes;1\n8;Fees fall;2", "_ text label"),
        (".tsv", "Owls win Again, yes\t1\ta\tb\nFees fall\t2\tc\td", "text label _ _"),
        (".csv", 'Topic,Title,Body\n1,Owls win,"Again, yes"\n2,Fees,fall', "label text text"),
        (".csv", 'News\ny,b,a\n1,"Again, yes",Owls win\n2,fall,Fees', "a=text b=text y=label"),
        (".csv", 'text,label,y\n"Owls win Again, yes",a,1\nFees fall,b,2', "y=label"),
        (".json", [{"y": 1, "x": "Owls win Again, yes"}, {"x": "Fees fall", "y": 2}], "label text"),
        (".jsonl", '[1, "Owls win Again, yes"]\n[2, "Fees fall"]', "label text"),
    ],
)
def test_columns_flag_names_renames_joins_and_drops(suffix, content, columns):
    expected = [{"text": "Owls win Again, yes", "label": "1"}, {"text": "Fees fall", "label": "2"}]
    assert convert_content(suffix, content, "--columns", *columns.split()) == expected


@pytest.mark.parametrize(
    "table, labels",
    [
        ("greet,hi\nbye,see you\n", ["greet", "bye"]),
        ("question,who\nquestion,why\nreview,fine\n", ["question", "question", "review"]),
        ("kind,words\ngreet,hi\ngreet,yo\n", ["greet", "greet"]),
        ("class,words\ngreet,hi\nbye,see you\n", ["greet", "bye"]),
    ],
)
def test_columns_flag_tells_a_header_from_data(table, labels):
    rows = convert_content(".csv", table, "--columns", "label", "text")
    assert [row["label"] for row in rows] == labels


def test_excel_reads_visible_sheets_and_their_splits(capsys):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Notes on the rows"])
    for title in ("Train", "Test", "old"):
        sheet = book.create_sheet(title)
        for cells in (["A title"], [], ["Text", "Label"], [title, 1], [None], [42, 2.0]):
            sheet.append(cells)
    sheet.sheet_state = "hidden"
    book.save("book.xlsx")
    rows = convert_files_to_rows({"rows.xlsx": Path("book.xlsx").read_bytes()})
    assert rows["train"] == [{"text": "Train", "label": "1"}, {"text": "42", "label": "2"}]
    assert rows["test"][0]["text"] == "Test"
    notes = capsys.readouterr().err
    assert "skipped sheet Sheet" in notes and "skipped sheet old" in notes


def test_excel_rejects_a_damaged_or_oversized_workbook(monkeypatch):
    pytest.importorskip("openpyxl")
    assert "cannot read the workbook" in get_error({"a.xlsx": TABLE})
    with zipfile.ZipFile("a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * 5000)
    monkeypatch.setattr(convert_files, "MAX_FILE_BYTES", 1000)
    assert "when unpacked" in get_error({"a.xlsx": Path("a.xlsx").read_bytes()})
    assert "limit of 1 GiB" in get_error({"a.csv": TABLE * 100})


def test_parquet_shards_are_pooled():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    source = write_files({"README.md": "A data set", "data/.keep": ""})
    for name in ("train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"):
        table = pyarrow.table({"tweet": [name[:11]], "label": [3]})
        parquet.write_table(table, source / "data" / f"{name}.parquet")
    [task] = load_tasks(run_converter(source, "--columns", "tweet=text"))
    assert task.train == [common.Example("train-00000", "3"), common.Example("train-00001", "3")]
    assert "cannot read the Parquet file" in get_error({"a.parquet": TABLE})


@pytest.mark.parametrize(
    "name, module, extra", [("a.xlsx", "openpyxl", "excel"), ("a.pq", "pyarrow.parquet", "parquet")]
)
def test_missing_reader_names_its_extra(monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install -e ".[{extra}]"' in get_error({name: ""})
    project = Path(common.__file__).with_name("pyproject.toml").read_text()
    assert f'{extra} = ["{module.split(".")[0]}' in project


# ---- Splits and output ---------------------------------------------------------------------------


def test_find_split_matches_whole_words():
    splits = {"Laptops_Test_Gold.xml": "test", "wiki_val.txt": "dev", "myTrain2.csv": "train"}
    splits |= {"contest.csv": "", "devices.csv": "", "VALIDATION.TSV": "dev"}
    assert {name: convert_files.find_split(name) for name in splits} == splits


def test_holdout_is_stratified_and_seeded(capsys):
    labels = ["a"] * 20 + ["b"] * 2 + ["c"]
    table = "text,label\n" + "".join(f"row {n},{label}\n" for n, label in enumerate(labels))
    files = {"train.csv": table, "rel2id.json": {"a": 0}}
    rows = convert_files_to_rows(files)
    assert Counter(row["label"] for row in rows["test"]) == {"a": 4, "b": 1}
    assert len({row["text"] for row in rows["train"] + rows["test"]}) == 23
    notes = capsys.readouterr().err
    assert "held out 5" in notes and "rel2id.json; to read it" in notes and "['c']" in notes
    assert convert_files_to_rows(files) == rows != convert_files_to_rows(files, "--seed", "1")
    assert len(convert_files_to_rows(files, "--test-share", "0.5")["test"]) == 11


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "header, first, second",
    [
        ("label,text,aspect", "tea and pie {},tea", "Tea and  pie {},pie"),
        ("label,text", "<e1>a</e1> <e2>b</e2> c {}", "a <e2>b</e2> <e1>c</e1> {}"),
    ],
)
def test_holdout_keeps_a_sentence_on_one_side(header, first, second, seed):
    lines = [f"{n % 2},{first.format(n)}\n{n % 3},{second.format(n)}\n" for n in range(30)]
    rows = convert_files_to_rows({"a.csv": header + "\n" + "".join(lines)}, "--seed", str(seed))
    train, test = ({row["text"].split()[-1] for row in rows[s]} for s in ("train", "test"))
    assert train.isdisjoint(test) and 5 <= len(test) <= 7
    assert all({row["label"] for row in split} == set("012") for split in rows.values())


@pytest.mark.parametrize("train_files", [{}, {"train_wiki.csv": TABLE}])
def test_dev_split_with_its_own_labels_becomes_training_data(train_files):
    rows = convert_files_to_rows(train_files | {"val_wiki.csv": "text,label\nup,y\ndown,y"})
    assert sorted(rows) == ["test", "train"]
    assert all([row["label"] for row in split].count("y") == 1 for split in rows.values())


def test_output_directory_is_never_overwritten(capsys):
    arguments = [str(write_files({"a.csv": TABLE})), "--out", "new/out"]
    convert.main(arguments)
    assert capsys.readouterr().out.startswith("wrote 1 train, 1 test rows")
    Path("new/out/train.jsonl").write_text("mine")
    with pytest.raises(SystemExit, match="is not empty"):
        convert.main(arguments)
    assert Path("new/out/train.jsonl").read_text() == "mine"


# ---- Errors --------------------------------------------------------------------------------------

LONG_TEXT = "a" * (common.MAX_TEXT_LENGTH + 1)
ERRORS = [
    ("a.csv", "text,h,t,label\nAl met Bo,Al,Bo,x\nAl met Al,Al,met,x", "row 3: 'Al' occurs 2"),
    ("a.csv", "text,head,tail,label\nAl met Bob,Al,Bo,x", "row 2: 'Bo' occurs 0"),
    ("a.csv", "text,head,tail,label\nAl met Bo,Al,Al,x", "row 2: the head and the tail are"),
    ("a.csv", "text,head,tail,label\nAl met Bo,Al,,x", "row 2: the tail is missing"),
    ("a.csv", f"{POSITIONS}{TEXT},x,Blue Lake,0,7,Ash river,20,29", "is 'Blue La', not"),
    ("a.csv", f"{TABLE}[E1] Al [/E1] met Bo,y", "row 4: the text needs each of"),
    ("a.csv", f"{TABLE}<e1> </e1> met <e2>Bo</e2>,y", "row 4: an entity is empty"),
    ("a.csv", f"{TABLE}{MARKED},y", "row 4: expected plain text"),
    ("a.csv", "text,label\nhi,nan", "row 2: the label is missing"),
    ("a.csv", "text,label\n#NAME?,x", "row 2: the text is missing (found '#NAME?')"),
    ("a.csv", 'text,label\nhi,"[1, 0]"', "row 2: the label must be one value"),
    ("a.csv", "task,text,label\nb,hi,x\nb,yo,x\n,up,x", "row 4: the task is missing"),
    ("a.csv", 'label,text\nx,"open\nx,next', "row 2: unexpected end of data"),
    ("a.csv", "text,label,Label\nhi,x,y", "'label' occurs twice"),
    ("a.csv", "text,label\n", "there are no rows"),
    ("a.csv", "", "there are no rows"),
    ("a.csv", f"text,label\n{LONG_TEXT},x", "row 2: over 100,000 characters"),
    ("a.csv", f'text,label\nhi,x\n"{LONG_TEXT * 2}",x', "row 3: over 100,000 characters"),
    ("a.json", [{"tokens": [LONG_TEXT], "label": "x"}], "row 1: over 100,000 characters"),
    ("a.txt", f'1\t"{MARKED}"\nOther\n\n2\t"{MARKED}"\n3\t"{MARKED}"', "row 4: expected an id"),
    ("a.raw", "The $T$ broke\nlid\n1\nThe $T$ held\nlid\n2", "row 4: expected three lines"),
    ("a.xml", XML.replace('from="1"', 'from="2"'), "sentence 1: the span from '2' to '11' is"),
    ("a.xml", XML[:-20], "line 10"),
    ("a.xml", '<!DOCTYPE s [<!ENTITY a "aa">]><sentences>&a;</sentences>', "entity declarations"),
    ("a.jsonl", OPENNRE | {"h": HEAD | {"pos": [1, 3]}}, "is 'Lake feeds', not 'blue lake'"),
    ("a.jsonl", OPENNRE | {"h": {"pos": [1, 1]}}, "row 1: the span from 1 to 1 is empty"),
    ("a.jsonl", OPENNRE | {"h": {"pos": [0, 10**30]}}, "is empty or outside"),
    ("a.jsonl", OPENNRE | {"h": {"pos": [-1, 1.5]}}, "needs two non-negative integers"),
    ("a.jsonl", OPENNRE | {"h": {}}, "row 1: a field is missing"),
    ("a.jsonl", TACRED | {"relation": None}, "row 1: the label is missing (found None)"),
    ("a.jsonl", {"text": "\ud800", "label": "x"}, "row 1: the text has half of a Unicode"),
    ("a.jsonl", {"text": "hi", "label": ["x", "y"]}, "row 1: the label must be one value"),
    ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b",', "row 2: invalid JSON"),
    ("a.json", '{"x": [], "x": []}', "'x' occurs twice"),
    ("a.json", {"x": ["hi"]}, "key x, row 1: found 'hi'"),
    ("train_and_test.csv", TABLE, "more than one split"),
]


@pytest.mark.parametrize("name, content, cause", ERRORS, ids=[case[2] for case in ERRORS])
def test_invalid_file_gives_one_line_and_no_output(name, content, cause):
    message = get_error({name: content})
    assert name in message and cause in message


@pytest.mark.parametrize(
    "files, options, cause",
    [
        ({"a.csv": TABLE}, "--test-share 1", "between 0 and 1"),
        ({"a.csv": TABLE}, "--encoding runes", "unknown encoding"),
        ({"a.csv": TABLE}, "--columns text a=label", "either a name for each column"),
        ({"a.csv": TABLE}, "--columns tweet=text", "no column 'tweet'"),
        ({"a.json": [{"a": 1, "b": 2, "c": 3}]}, "--columns text label", "['a', 'b', 'c']"),
    ],
)
def test_invalid_option_gives_one_line_and_no_output(files, options, cause):
    assert cause in get_error(files, *options.split())


@pytest.mark.parametrize(
    "table, old_name, text",
    [
        ("tweet,label\nhi,x", "tweet", "hi"),
        ("text,y\nhi,x", "y", "hi"),
        ("text,label,target\nThe $T$ broke,x,lid", "target", "The lid broke"),
        ("x,hi", "", "hi"),
        ("text,category,intent\nhi,x,y", "", "hi"),
        ("text,label,aspect,from\nhi,x,hi,about 4", "", "hi"),
        ("text,label,split\nhi,x,later", "", "hi"),
        (f"text,label,aspect\n{E11},x,lake", "", MARKED),
        (f"text,label,head,subject\n{TEXT},x,Blue Lake,Ash river", "", MARKED),
        (f"text,label,page\nhi,x,{LONG_TEXT}", "", "hi"),
    ],
    ids=lambda value: value[:30],
)
def test_advised_columns_flag_fixes_the_error(table, old_name, text):
    advice = re.search(r"--columns ([\w= ]+)", get_error({"a.csv": table}))[1]
    [row] = convert_content(".csv", table, "--columns", *advice.replace("OLD", old_name).split())
    assert (row["text"], row["label"]) == (text, "x")


@pytest.mark.parametrize("test_table", ["index,text\n0,hey", "text,label\nhey,-1"])
def test_unlabelled_test_file_can_be_omitted_as_advised(test_table):
    files = {"train.csv": TABLE, "dev.csv": TABLE, "test.csv": test_table}
    assert re.search("test.csv, row 2: .*give only the other files", get_error(files))
    source = write_files(files)
    [task] = load_tasks(run_converter(source / "train.csv", source / "dev.csv"))
    assert (len(task.train), len(task.dev), len(task.test)) == (1, 2, 1)


OPINIONS = '<Reviews><sentence><text>hi</text><Opinion target="hi"/></sentence></Reviews>'
RECORDS = [{"text": "hi", "label": "x"}]
EDITS = [  # a file, the advice, and the file after following it
    (
        "a.xml",
        OPINIONS,
        "'Opinion'.* text, label, aspect and from",
        "text,label,aspect,from\nhi,x,hi,0",
    ),
    ("a.json", {"a": {"0": "hi"}, "b": {"0": "x"}}, 'orient="records"', RECORDS),
    ("a.json", {"text": ["hi"], "label": ["x"]}, 'orient="records"', RECORDS),
    ("a.json", ["hi"], 'write each row as {"text"', RECORDS),
    ("a.csv.gz", gzip.compress(b"text,label\nhi,x"), "unpack an archive", "text,label\nhi,x"),
    ("a.txt", "__label__x hi", "write it as CSV", "text,label\nhi,x"),
    ("a.csv", "label,text\nx,well, no", "quote the text", 'label,text\nx,"well, no"'),
    ("a.csv", 'label,text\nx,"a" b', 'each quote inside it as ""', 'label,text\nx,"""a"" b"'),
    (
        "a.csv",
        "text,h,t,label\na a,a,a,x",
        "mark the",
        "text,h,t,label\n<e1>a</e1> <e2>a</e2>,a,a,x",
    ),
    ("a.json", [CHARACTERS | {"h": None, "h_start": 0}], "add a column h", [CHARACTERS]),
]


@pytest.mark.parametrize("name, content, advice, edited", EDITS, ids=[case[2] for case in EDITS])
def test_advised_edit_fixes_the_error(name, content, advice, edited):
    assert re.search(advice, get_error({name: content}))
    assert len(convert_content(".txt", edited)) == 1


@pytest.mark.parametrize(
    "files, advice, changed_files",
    [
        ({"a.csv": "text,label\nhi,x"}, "two sentences; add rows", {"a.csv": TABLE}),
        ({"a/a.csv": TABLE, "b/b.csv": "text,label\nup,x"}, "add a sentence", {"b/b.csv": TABLE}),
        ({"test.csv": TABLE}, "add a source with train in its name", {"train.csv": TABLE}),
        ({"a.csv": TABLE + "#NAME?,x"}, "row 4: .*delete this row", {"a.csv": TABLE}),
        ({"train.csv": TABLE, "dev.csv": TABLE + "up,y"}, "delete this row", {"dev.csv": TABLE}),
        ({"a.csv": f"{TABLE}{LONG_TEXT},x"}, "shorten", {"a.csv": TABLE + "a,x"}),
    ],
)
def test_advised_change_of_rows_fixes_the_error(files, advice, changed_files):
    assert re.search(advice, get_error(files))
    assert convert_files_to_rows(files | changed_files)["test"]


CAFE = "text,label\nCafé at 5 €,x\n"
REFERRALS = [  # a file that common.py rejects, the options that it advises, and the converted text
    (".csv", CAFE.encode("cp1252"), "--encoding cp1252", "Café at 5 €"),
    (".csv", CAFE.encode("utf-16"), "--encoding utf-16", "Café at 5 €"),
    (".csv", "x,hi", "--columns label text", "hi"),
    (".csv", "tweet,y\nhi,x\nyo,x", "--columns text label", "hi"),
    (".csv", f"text,label\n{E11},x", "", TEXT),
    (".csv", "text,label\n<< Blue Lake >> feeds the [[ Ash river ]],x", "", TEXT),
    (".csv", f"text,label,subject,tail\n{TEXT},x,Blue Lake,Ash river", "", TEXT),
    (".csv", "text,aspect,label\nThe $T$ broke,lid,x", "", "The lid broke"),
    (".jsonl", FEWREL | {"h": HEAD, "t": TAIL, "relation": "x"}, "", TEXT),
    (".jsonl", repr(OPENNRE), "", TEXT),
    (".json", [["hi", "x"]], "", "hi"),
    (".json", build_domain("+"), "", "lid 0"),
    (".xml", XML, "", "Tea & cake were cheap, the sofa so-so."),
]


@pytest.mark.parametrize("suffix, content, options, text", REFERRALS, ids=range(len(REFERRALS)))
def test_converter_reads_the_files_that_common_refers_to_it(suffix, content, options, text):
    source = write_files({f"train{suffix}": content, f"test{suffix}": content})
    flag = options.partition(" ")[0]
    with pytest.raises(common.UserError, match=f"examples/convert.py.*{flag}"):
        load_tasks(source)
    with pytest.raises(common.UserError, match=f"examples/convert.py.*{flag}"):
        list(common.read_examples(source / f"train{suffix}"))
    if flag:
        assert flag in get_error({f"train{suffix}": content})
    assert load_tasks(run_converter(source, *options.split()))[0].train[0].text == text


@pytest.mark.parametrize(
    "suffix, content, advice, edited",
    [
        (".csv", "index,text\n0,hi", "the dev file to test", TABLE),
        (".csv", "text,class,intent\nhi,x,y", "rename one to label", "text,label,intent\nhi,x,y"),
        (".csv", "label,text\nx,well, no", "quote the text", 'label,text\nx,"well, no"'),
        (".csv", 'label,text\nx,"a" b', 'inside it as ""', 'label,text\nx,"""a"" b"'),
        (".csv", TABLE + "#NAME?,x", "row 4: .*delete this row", TABLE),
        (".json", {"text": {"0": "hi"}, "label": {"0": "x"}}, 'orient="records"', RECORDS),
    ],
)
def test_edit_that_common_advises_needs_no_converter(suffix, content, advice, edited):
    with pytest.raises(common.UserError, match=advice):
        load_tasks(write_files({"train.csv": TABLE, f"test{suffix}": content}))
    [task] = load_tasks(write_files({"train.csv": TABLE, f"test{suffix}": edited}))
    assert task.test[0].label == "x"


def test_converter_holds_out_the_test_file_that_common_lacks():
    source = write_files({"train.csv": TABLE})
    with pytest.raises(common.UserError, match="examples/convert.py .* can hold out"):
        load_tasks(source)
    assert len(load_tasks(run_converter(source))[0].test) == 1

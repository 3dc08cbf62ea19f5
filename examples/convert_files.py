"""The first stage of convert.py: a file in any known format -> records, which are dicts."""

import ast
import csv
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from convert_rows import TOKEN_COLUMNS, build_unique_dict, has_markers, locate_span

import common
from common import COLUMN_NAMES, JsonObject, UserError, log_message, normalize_column_name

MAX_FILE_BYTES = 2**30
MAX_TITLE_ROWS = 50
SPLIT_ALIASES = {alias: split for split, names in common.SPLIT_NAMES.items() for alias in names}
SPLIT_ALIASES |= {"training": "train", "testing": "test"}
SEMEVAL_LINE = re.compile(r'(\d+)\s+"([^\t]*)"')
XML_START = re.compile(r"<[?!A-Za-z]")
JSON_START = re.compile(r"""\s*(\{\s*["']|\[\s*\{|\[\s*\[\s*")""")  # not a marker, as in "[[ Oslo"
NUMBER = re.compile(r"[-+]?[\d.]+")
COLUMNS_HINT = "name each column, as in --columns label text"

type Records = Iterator[tuple[str, JsonObject]]  # each record after its location
type Lines = list[tuple[str, str]]  # each line that is not blank, after its location
type Grid = Sequence[Sequence[Any]]


class LocatedError(UserError):
    """An error whose message already starts with a file or a row."""


@contextmanager
def add_error_location(location: object) -> Iterator[None]:
    """Report any error that the input causes in one line, after the innermost location."""
    try:
        yield
    except LocatedError:
        raise
    except (RecursionError, MemoryError):
        raise LocatedError(f"{location}: too large, or nested too deeply") from None
    except (UserError, ValueError, SyntaxError, OSError) as error:
        raise LocatedError(f"{location}: {error}") from None
    except (LookupError, TypeError) as error:
        cause = f"a field is missing or has the wrong type ({error}); fix or delete this row"
        raise LocatedError(f"{location}: {cause}") from None


def find_split(name: str) -> str:
    """Return the split among a name's words, or "": Laptops_Test has one, contest has none."""
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]
    splits = {SPLIT_ALIASES[word] for word in words if word in SPLIT_ALIASES}
    if len(splits) > 1:
        raise UserError(f"{name!r:.60} names more than one split; rename it")
    return splits.pop() if splits else ""


def read_file(path: Path, encoding: str, columns: list[str]) -> Records:
    """Choose the reader: by the suffix of a binary file, and by the first line of a text file."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError("larger than the limit of 1 GiB; split it into several files")
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        return read_excel(path, columns)
    if path.suffix.lower() in (".parquet", ".pq"):
        return read_parquet(path)
    text = read_text(path, encoding)
    # splitlines() would also split inside a sentence, at U+2028.
    numbered = enumerate(map(str.strip, text.split("\n")), 1)
    lines = [(f"{path}, row {number}", line) for number, line in numbered if line]
    first, second, *_ = [line for _, line in lines[:2]] + ["", ""]
    if XML_START.match(first) and not has_markers(first) and not columns:
        return read_semeval14(path, text)
    if path.suffix.lower() in (".json", ".jsonl") or JSON_START.match(text):
        has_several_rows = first.endswith(("}", "]")) and second.startswith(first[0])
        is_json_lines = has_several_rows or first.startswith("{'")
        return read_json_lines(lines) if is_json_lines else read_json(path, text)
    if not columns:
        if has_markers(first) and SEMEVAL_LINE.fullmatch(first) and "\t" not in second:
            return read_semeval10(lines)
        if has_markers(first) and "\t" in first:
            return read_marked_lines(lines)
        if "$T$" in first:
            return read_three_lines(lines)
    return read_grid(str(path), parse_table(path, text), columns)


def read_text(path: Path, encoding: str) -> str:
    try:
        text = path.read_text(encoding)
        if "\0" in text:
            raise UnicodeError("it has NUL characters")
    except (UnicodeError, LookupError) as error:
        hint = "for a text file, give its --encoding, such as cp1252 or utf-16"
        hint += "; unpack an archive, and save any other format as CSV"
        raise UserError(f"not {encoding} text ({error}); {hint}") from None
    return re.sub("(?m)^\ufeff", "", text)  # joined files have a byte-order mark each


# ---- Tables --------------------------------------------------------------------------------------


def rename_columns(records: Records, columns: list[str]) -> Records:
    """Apply --columns. A renamed column replaces one that already has its new name."""
    renames = parse_renames(columns)
    for location, record in records:
        with add_error_location(location):
            renames = renames or pair_columns(list(record), columns)
            record = rename_cells(record, renames)
        yield location, record


def pair_columns(names: list[str], columns: list[str]) -> list[tuple[str, str]]:
    """Pair a file's columns with the names in `columns`, by position."""
    if len(names) > len(columns) and "split" in names:  # added from a sheet's name or a JSON key
        names.remove("split")
    if len(names) != len(columns):
        raise UserError(f"--columns needs a name for each of {names[:20]}")
    return list(zip(map(normalize_column_name, names), columns, strict=True))


def parse_renames(columns: list[str]) -> list[tuple[str, str]]:
    """Return the pairs of --columns OLD=NEW, with OLD normalized."""
    pairs = [column.rsplit("=", 1) for column in columns if "=" in column]
    return [(normalize_column_name(old), new) for old, new in pairs]


def rename_cells(record: JsonObject, renames: list[tuple[str, str]]) -> JsonObject:
    cells = {normalize_column_name(name): cell for name, cell in record.items()}
    groups: dict[str, list[Any]] = {}
    for old, new in renames:
        if old not in cells:
            hint = "correct --columns, or give only the files that have it"
            raise UserError(f"no column {old!r} among {list(record)[:20]}; {hint}")
        groups.setdefault(new, []).append(cells[old])
    replaced = set(map(normalize_column_name, chain(*renames)))
    record = {k: cell for k, cell in record.items() if normalize_column_name(k) not in replaced}
    for name, group in groups.items():
        if len(group) > 1 and normalize_column_name(name):
            group = [" ".join(common.normalize_cell(cell, name) for cell in group)]
        record[name] = group[0]
    return record


def parse_table(path: Path, text: str) -> Grid:
    lines = io.StringIO(text).readlines()
    header = common.find_header(line[: common.MAX_TEXT_LENGTH] for line in lines)
    if header and len(header[2]) > 1:
        start, delimiter = header[0] - 1, header[1]
    else:
        start, delimiter = 0, guess_delimiter(lines[:MAX_TITLE_ROWS])
    dialect: JsonObject = {"delimiter": delimiter, "skipinitialspace": True, "strict": True}
    if delimiter == "\t" and lines:
        if common.is_unquoted_tsv(lambda: lines[start:], lines[start].count("\t") + 1):
            dialect["quoting"] = csv.QUOTE_NONE
    grid = [[line.strip()] for line in lines[:start]]  # a title's quotes need not match
    try:
        for cells in csv.reader(lines[start:], **dialect):
            grid.append(cells)
            # Two stray quotes make one valid cell of all the rows between them.
            if any(delimiter in cell.partition("\n")[2] for cell in cells):
                log_message(f"note: {path}, row {len(grid)}: a quoted cell's lines look like rows")
    except csv.Error as error:
        cause = f'{error}; put the cell in quotes, and write each quote inside it as ""'
        if "field limit" in cause:
            cause = f"over {common.MAX_TEXT_LENGTH:,} characters; shorten it, or close its quote"
        raise LocatedError(f"{path}, row {len(grid) + 1}: {cause}") from None
    return grid


def guess_delimiter(lines: list[str]) -> str:
    """Return the delimiter that occurs equally often, outside quotes, in the most lines."""
    unquoted_lines = [re.sub('"[^"\t]*"', "", line) for line in lines]

    def count_consistent_lines(delimiter: str) -> int:
        counts = Counter(line.count(delimiter) for line in unquoted_lines if delimiter in line)
        return max(counts.values(), default=0)

    return max("\t,;|", key=count_consistent_lines)


def read_grid(source: str, grid: Grid, columns: list[str]) -> Records:
    """Read the rows below the header, which may have a title above it."""
    all_texts = (["" if cell is None else str(cell).strip() for cell in cells] for cells in grid)
    texts = {index: cells for index, cells in enumerate(all_texts) if any(cells)}
    if not texts:
        return
    rows = list(texts.values())
    if columns and not parse_renames(columns):
        header = rows[0] if has_header(rows, columns) else []
        names = [f"column {number}" for number in range(1, len(columns) + 1)]
        role = "a header" if header else "data"
        log_message(f"note: {source}: taking {rows[0]!r:.80} as {role}")
    elif not (names := (header := find_header_row(rows, columns))):
        hint = f"{COLUMNS_HINT}; if it is not a table, write it as CSV"
        raise UserError(f"no text or label column in {rows[0]!r:.80}; {hint}")
    width = max(number for number, name in enumerate(names, 1) if name)
    header_index = next((index for index in texts if texts[index] == header), 0)
    for index, cells in texts.items():
        location = f"{source}, row {index + 1}"
        if index < header_index:
            log_message(f"note: {location}: skipped, since it is above the header")
        elif cells != header:  # joined files repeat it
            with add_error_location(location):
                if any(cells[width:]):
                    hint = "quote the text, or name every column, as --columns can"
                    raise UserError(f"more cells than columns ({width}); {hint}")
                padded_cells = chain(grid[index], [""] * width)
                record = build_unique_dict(zip(names, padded_cells, strict=False))
            yield location, record


def find_header_row(rows: Grid, columns: list[str]) -> list[str]:
    """Return the first row that names the most of: a text, a label, and each OLD of --columns."""
    name_groups = [COLUMN_NAMES["text"], COLUMN_NAMES["label"]]
    name_groups += [(old,) for old, _ in parse_renames(columns)]

    def count_names(cells: Sequence[Any]) -> int:
        names = set(map(normalize_column_name, cells))
        return sum(not names.isdisjoint(group) for group in name_groups)

    header = max(rows[:MAX_TITLE_ROWS], key=count_names, default=[])
    return list(header) if count_names(header) else []


def has_header(rows: Grid, columns: list[str]) -> bool:
    """Guess whether the first row is a header, which the names in `columns` then replace."""
    first, *others = rows
    new_names = list(map(normalize_column_name, columns))
    label_index = next((i for i, name in enumerate(new_names) if name in COLUMN_NAMES["label"]), 0)
    is_complete = len(first) >= len(columns) and all(first[1 : len(columns)])
    if not is_complete or any(len(cell) > 30 or len(cell.split()) > 3 for cell in first):
        return False
    labels = Counter(
        cells[label_index] for cells in others if cells[label_index:] and cells != first
    )
    if first[label_index] in labels or NUMBER.fullmatch(first[label_index]):
        return False
    known_names = {*chain(*COLUMN_NAMES.values()), *new_names} - {""}
    if not known_names.isdisjoint(map(normalize_column_name, first)):
        return True
    # Otherwise the first label must be unlike the others: the only word, or the only unique one.
    return bool(labels) and (all(map(NUMBER.fullmatch, labels)) or min(labels.values()) > 1)


def read_excel(path: Path, columns: list[str]) -> Records:
    """Read every visible sheet that has a header. A sheet's name may give its split."""
    try:
        import openpyxl
    except ImportError:
        raise UserError('Excel files need openpyxl: pip install -e ".[excel]"') from None
    sheets = []
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
                raise ValueError("over 1 GiB when unpacked")
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some writers state too few rows
            if sheet.sheet_state == "visible":
                sheets.append((sheet.title, list(sheet.values)))
    except Exception as error:  # a damaged workbook can fail in any way
        raise UserError(f"cannot read the workbook ({error}); save it as CSV") from None
    titles = [title for title, grid in sheets if find_header_row(grid, columns)]
    sheets = [(title, grid) for title, grid in sheets if title in titles] or sheets
    for title in sorted(set(book.sheetnames) - dict(sheets).keys()):
        log_message(f"note: {path}: skipped sheet {title}, which is hidden or has no header")
    for title, grid in sheets:
        split = {"split": title} if find_split(title) else {}
        for location, record in read_grid(f"{path}, sheet {title}", grid, columns):
            yield location, split | record


def read_parquet(path: Path) -> Records:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError('Parquet files need pyarrow: pip install -e ".[parquet]"') from None
    try:
        records = pyarrow.parquet.ParquetFile(path).read().to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"cannot read the Parquet file ({error}); save it again") from None
    return read_json_rows(str(path), records)


# ---- JSON ----------------------------------------------------------------------------------------


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=build_unique_dict)
    except json.JSONDecodeError as error:
        raise UserError(f"invalid JSON ({error}); fix it at that position") from None


def parse_json_row(location: str, row: object) -> tuple[str, JsonObject]:
    if isinstance(row, list) and len(row) == 2:  # CLINC150
        row = {"text": row[0], "label": row[1]}
    if not isinstance(row, dict):
        hint = 'write each row as {"text": …, "label": …}'
        raise LocatedError(f"{location}: found {row!r:.60}; {hint}")
    return location, {str(name): cell for name, cell in row.items()}


def read_json_rows(source: str, rows: Iterable[object]) -> Records:
    return (parse_json_row(f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def read_json_lines(lines: Lines) -> Records:
    """OpenNRE evaluates its lines, so some copies have Python's syntax."""
    for location, line in lines:
        with add_error_location(location):
            row = ast.literal_eval(line) if line.startswith("{'") else parse_json(line)
        yield parse_json_row(location, row)


def read_json(path: Path, text: str) -> Records:
    """Read [rows], CLINC150's {split: [rows]}, FewRel's {label: [rows]}, or {id: row}."""
    document = parse_json(text)
    if isinstance(document, list):
        yield from read_json_rows(str(path), document)
        return
    names, values = set(map(normalize_column_name, document)), document.values()
    has_text = not names.isdisjoint(COLUMN_NAMES["text"] + TOKEN_COLUMNS)
    has_scalar = not all(isinstance(value, list | dict) for value in values)
    if has_scalar and (has_text or not any(isinstance(value, list) for value in values)):
        yield f"{path}, row 1", document  # JSON Lines with one line
        return
    has_row_indices = all(isinstance(x, dict) and "".join(x).isdecimal() for x in values)
    if has_row_indices or (has_text and not names.isdisjoint(COLUMN_NAMES["label"])):
        raise UserError('has columns, not rows; in pandas use to_json(orient="records")')
    is_split = all(find_split(key) for key in document if isinstance(document[key], list))
    for key, value in document.items():
        source = f"{path}, key {key:.60}"
        if isinstance(value, dict):  # PyContinual
            yield source, value | {"id": value.get("id", key)}
        elif isinstance(value, list):
            for location, row in read_json_rows(source, value):
                if is_split:
                    row = {"split": key} | row
                elif set(map(normalize_column_name, row)).isdisjoint(COLUMN_NAMES["label"]):
                    row = row | {"label": key}
                yield location, row


# ---- Benchmarks' own formats ---------------------------------------------------------------------


def read_semeval10(lines: Lines) -> Records:
    """Read an id and a quoted sentence on one line, the label on the next, and then a comment."""
    remaining = (line for line in lines if not line[1].startswith("Comment"))
    for location, line in remaining:
        match = SEMEVAL_LINE.fullmatch(line)
        _, label = next(remaining, ("", ""))
        if not match or has_markers(label):
            cause = 'expected an id and a "sentence", and its label on the next line'
            raise LocatedError(f"{location}: {cause}; fix it, or give only the labelled files")
        yield location, {"id": match[1], "text": match[2], "label": label}


def read_marked_lines(lines: Lines) -> Records:
    """Read a label and a marked sentence, in either order, perhaps after an id."""
    for location, line in lines:
        cells = [unquote_cell(cell) for cell in line.split("\t")]
        record = {"id": cells.pop(0)} if len(cells) == 3 and cells[0].isdigit() else {}
        if len(cells) != 2 or not has_markers(line):
            cause = "expected a label, a tab and a marked sentence"
            raise LocatedError(f"{location}: {cause}; fix it, or {COLUMNS_HINT}")
        sentence, label = cells if has_markers(cells[0]) else reversed(cells)
        yield location, record | {"text": sentence, "label": label}


def unquote_cell(cell: str) -> str:
    """Remove the quotes that a spreadsheet adds. Other quotes are text."""
    match = re.fullmatch(r'"((?:[^"]|"")*)"', cell)
    return match[1].replace('""', '"') if match else cell


def read_three_lines(lines: Lines) -> Records:
    """Read a sentence with $T$, the aspect that it stands for, and the polarity."""
    polarities = {"-1": "negative", "0": "neutral", "1": "positive"}
    remaining = iter(lines)
    for location, sentence in remaining:
        _, aspect = next(remaining, ("", ""))
        _, polarity = next(remaining, ("", ""))
        label = polarities.get(polarity, polarity)
        if "$T$" not in sentence or not label.isalpha():
            cause = "expected three lines: a sentence with $T$, its aspect, and -1, 0 or 1"
            raise LocatedError(f"{location}: {cause}; fix them, or for a table {COLUMNS_HINT}")
        yield location, {"text": sentence, "aspect": aspect, "label": label}


def read_semeval14(path: Path, text: str) -> Records:
    """Read a row for each aspect term, except those labelled `conflict`, as the papers do."""
    if "<!ENTITY" in text:  # a few lines of these can expand to gigabytes
        raise UserError("XML entity declarations are not supported; write their values instead")
    try:
        root = ElementTree.fromstring(text.strip())
    except ElementTree.ParseError as error:
        raise UserError(f"invalid XML ({error}); fix it, or write the rows as CSV") from None
    if root.find(".//aspectTerm") is None:
        tags = list(dict.fromkeys(element.tag for element in root.iter()))[:10]
        hint = "write the rows as a CSV file with the columns text, label, aspect and from"
        raise UserError(f"found the elements {tags}, but not SemEval-2014's aspectTerm; {hint}")
    skipped = Counter({"aspect categories": len(root.findall(".//aspectCategory"))})
    for number, element in enumerate(root.iter("sentence"), 1):
        location, sentence = f"{path}, sentence {number}", element.findtext("text", "")
        terms = [term.attrib for term in element.iter("aspectTerm")]
        skipped["sentences with no aspect term"] += not terms
        for term in terms:
            with add_error_location(location):
                start, _ = locate_span(sentence, term["from"], term["to"], term["term"])
            record = {"text": sentence, "aspect": term["term"], "label": term.get("polarity")}
            if record["label"] == "conflict":
                skipped["terms labelled conflict"] += 1
            else:
                yield location, record | {"aspect_start": start} | element.attrib
    for description, count in (+skipped).items():
        log_message(f"note: {path}: skipped {description}: {count}")

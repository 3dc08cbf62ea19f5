"""The second stage of convert.py: a record in any known form -> a row that common.py reads."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import common
from common import COLUMN_NAMES, JsonObject, Span, UserError, normalize_cell, normalize_column_name

TOKEN_COLUMNS = ("token", "tokens")
HEAD_COLUMNS = ("head", "h", "subject", "subj", "e1", "entity1", "headentity")
TAIL_COLUMNS = ("tail", *sorted(common.ENTITY_COLUMNS - {"tail", *HEAD_COLUMNS}), "tailentity")
MARKER_STYLES = [
    common.MARKERS,
    ("[e1]", "[/e1]", "[e2]", "[/e2]"),
    ("[e11]", "[e12]", "[e21]", "[e22]"),
]
ANGLE_MARKER_STYLES = [("<< ", " >>", "[[ ", " ]]"), ("<<", ">>", "[[", "]]")]  # ChemProt's
TWO_LETTERS = re.compile("[0-9A-Za-zÀ-ԯ]{2}")  # Latin to Cyrillic; Chinese has no word boundaries
MARKER_HINT = "mark the entities in the text, as <e1>…</e1> and <e2>…</e2>"

type Sentence = str | list[str]  # positions count its characters, or its tokens


def convert_record(record: JsonObject) -> JsonObject:
    """Return `text`, `label`, any `task`, `aspect` and `aspect_start`, and the other columns."""
    cells = build_unique_dict((normalize_column_name(k), cell) for k, cell in record.items())
    sentence = pop_sentence(cells)
    text = join_tokens(sentence)
    row: JsonObject = {"text": require_value(text, "text"), "label": pop_label(cells)}
    if task_column := find_column(cells, COLUMN_NAMES["task"]):
        if task := remove_float_suffix(normalize_cell(cells.pop(task_column), "task")):
            row["task"] = task
    has_aspect_column = bool(normalize_cell(cells.get("aspect"), "aspect"))
    if not has_markers(text) and not has_aspect_column:
        text = mark_entity_columns(cells, sentence)
    if not has_markers(text):
        row |= pop_aspect(cells, sentence)
    elif has_aspect_column:
        hint = "remove the markers, or give --columns aspect=_"
        raise UserError(f"found both entity markers and an aspect; {hint}")
    else:  # as in common.py, a column such as `term` beside entities is not the aspect
        row["text"] = normalize_markers(text)
    original_names = {normalize_column_name(name): name.strip().lower() for name in record}
    for name, cell in cells.items():
        if len(str(cell)) > common.MAX_TEXT_LENGTH:
            raise UserError(f"the column {name!r} is too long; drop it with --columns {name}=_")
    return row | {original_names[name]: cell for name, cell in cells.items()}


# ---- Cells ---------------------------------------------------------------------------------------


def build_unique_dict(pairs: Iterable[tuple[str, Any]]) -> JsonObject:
    """Like dict(), which would keep only the last of two equal names. Empty names are dropped."""
    cells = {}
    for name, cell in pairs:
        if name in cells:
            raise UserError(f"the name {name!r:.60} occurs twice; rename or delete one")
        if name:
            cells[name] = cell
    return cells


def find_column(columns: Iterable[str], names: Sequence[str]) -> str:
    """Return the column that has one of `names`, or "". Only the first name has precedence."""
    matches = [name for name in names if name in columns]
    if len(matches) > 1 and names[0] not in matches:
        hint = f"choose one, as in --columns {matches[0]}={names[0]}"
        raise UserError(f"{' and '.join(matches)} could each be the {names[0]}; {hint}")
    return matches[0] if matches else ""


def require_value(cell: object, role: str) -> str:
    if not (value := normalize_cell(cell, role)):
        raise UserError(f"the {role} is missing (found {cell!r:.40}); fix or delete this row")
    return value


def remove_float_suffix(value: str) -> str:
    """pandas writes 1.0 for 1. Unlike `normalize_label`, this keeps a name's case."""
    return common.normalize_label(value) if re.fullmatch(r"[-\d.]+", value) else value


def parse_position(cell: object) -> int | None:
    """Return a non-negative integer, which a spreadsheet may write as 4.0 or 4E+00, or None."""
    try:
        number = float(str(cell))
    except ValueError:
        return None
    return int(number) if number >= 0 and number.is_integer() else None


def join_tokens(sentence: Sentence) -> str:
    return " ".join(sentence) if isinstance(sentence, list) else sentence


def pop_sentence(cells: JsonObject) -> Sentence:
    column = find_column(cells, COLUMN_NAMES["text"]) or find_column(cells, TOKEN_COLUMNS)
    if not column:
        raise UserError(f"no text column among {list(cells)[:20]}; give --columns OLD=text")
    sentence = cells.pop(column)
    if isinstance(sentence, list) and all(isinstance(token, str) for token in sentence):
        return sentence
    require_value(sentence, "text")
    return str(sentence)


def pop_label(cells: JsonObject) -> str:
    if not (column := find_column(cells, COLUMN_NAMES["label"])):
        hint = "give --columns OLD=label; if the file has no labels, give only the other files"
        raise UserError(f"no label column among {list(cells)[:20]}; {hint}")
    return remove_float_suffix(require_value(cells.pop(column), "label"))


def pop_aspect(cells: JsonObject, sentence: Sentence) -> JsonObject:
    """Return the aspect, the text without $T$, and the aspect's offset in that text if known."""
    text = join_tokens(sentence)
    column = find_column(cells, COLUMN_NAMES["aspect"])
    if not (aspect := normalize_cell(cells.pop(column, None), "aspect")):
        if "$T$" in text:
            raise UserError("the text has $T$, but no aspect; give --columns OLD=aspect")
        return {}
    row: JsonObject = {"text": normalize_cell(text.replace("$T$", aspect)), "aspect": aspect}
    start = pop_aspect_start(cells)
    if "$T$" in text:
        prefix = text[: text.index("$T$")]
    elif start is None:
        return row
    elif isinstance(sentence, list):
        prefix = join_tokens(sentence[:start]) + " "
    else:
        prefix = text[:start]
    # The offset is into the normalized text. A last character preserves the prefix's final space.
    return row | {"aspect_start": len(normalize_cell(prefix + "$")) - 1}


def pop_aspect_start(cells: JsonObject) -> int | None:
    column = "aspectstart" if "aspectstart" in cells else "from"
    if column not in cells:
        return None
    cells.pop("to", None)
    value = normalize_cell(cells.pop(column))
    if (start := parse_position(value)) is None and value not in ("", "-1"):  # -1 is "not found"
        hint = f"fix it, or give --columns {column}=_"
        raise UserError(f"{column} must be the aspect's offset, not {value!r:.40}; {hint}")
    return start


# ---- Entities ------------------------------------------------------------------------------------


def find_marker_style(text: str) -> Sequence[str]:
    """Return the four markers that `text` uses, or ()."""
    text = text.lower()
    for style in MARKER_STYLES:
        if any(marker in text for marker in style):
            return style
    for style in ANGLE_MARKER_STYLES:
        if all(marker in text for marker in style[:3]):  # one pair alone is ordinary text
            return style
    return ()


def has_markers(text: str) -> bool:
    return bool(find_marker_style(text))


def normalize_markers(text: str) -> str:
    """Rewrite the markers as <e1> and <e2>, with no space between them and their entities."""
    text = normalize_cell(text)
    for old, new in zip(find_marker_style(text), common.MARKERS, strict=True):
        text = re.sub(re.escape(old), new, text, flags=re.IGNORECASE)
    text = re.sub(r"((?:<e[12]> ?)+) ", lambda match: " " + match[1].replace(" ", ""), text)
    text = re.sub(r" ((?: ?</e[12]>)+)", lambda match: match[1].replace(" ", "") + " ", text)
    return normalize_cell(text)


def insert_markers(text: str, head: Span, tail: Span) -> str:
    # From the right, so that no offset moves. Where entities touch, "</" sorts before "<e".
    for offset, marker in sorted(zip((*head, *tail), common.MARKERS, strict=True), reverse=True):
        text = text[:offset] + marker + text[offset:]
    return text


def mark_entity_columns(cells: JsonObject, sentence: Sentence) -> str:
    """Return the text, with markers if the row has columns for two entities."""
    text = join_tokens(sentence)
    columns = {name.removesuffix("start") for name in cells} & {*HEAD_COLUMNS, *TAIL_COLUMNS}
    if len(columns) < 2:
        return text
    pair = find_column(columns, HEAD_COLUMNS), find_column(columns, TAIL_COLUMNS)
    if not all(pair):
        first, second = sorted(columns)[:2]
        hint = f"give --columns {first}=head {second}=tail, or drop one with --columns {first}=_"
        raise UserError(f"the columns {sorted(columns)} are not a head and a tail; {hint}")
    head, tail = (pop_entity(cells, column, sentence) for column in pair)
    if head == tail:
        raise UserError("the head and the tail are the same words; fix or delete this row")
    return insert_markers(text, head, tail)


def pop_entity(cells: JsonObject, column: str, sentence: Sentence) -> Span:
    entity, start, end = (cells.pop(column + suffix, None) for suffix in ("", "start", "end"))
    if isinstance(entity, dict):  # OpenNRE
        start, end = entity["pos"]
        return locate_span(sentence, start, end, entity.get("name"))
    if isinstance(entity, list):  # FewRel: the name, its id, and each mention's token indices
        first_mention = entity[2][0]
        return locate_span(sentence, first_mention[0], first_mention[-1], entity[0], inclusive=True)
    if not normalize_cell(start) and not normalize_cell(end):
        require_value(entity, column)
        return search_entity(join_tokens(sentence), str(entity).strip())
    is_tacred = column in ("subj", "obj") and isinstance(sentence, list)
    if not is_tacred and not normalize_cell(entity):
        raise UserError(f"cannot verify {column}_start and {column}_end; add a column {column}")
    return locate_span(sentence, start, end, entity, inclusive=is_tacred)


def locate_span(
    sentence: Sentence, start_cell: object, end_cell: object, name: object, inclusive: bool = False
) -> Span:
    """Return a span's characters. If there is a `name`, it decides whether the end is included."""

    def simplify(cell: object) -> str:  # released names differ from the text in case and spacing
        return normalize_cell(cell).replace(" ", "").casefold()

    text, start, end = join_tokens(sentence), parse_position(start_cell), parse_position(end_cell)
    span_name = f"the span from {start_cell!r:.20} to {end_cell!r:.20}"
    if start is None or end is None:
        raise UserError(f"{span_name} needs two non-negative integers; fix or delete this row")
    ends = [end + 1, end] if inclusive else [end, end + 1]
    for stop in ends if simplify(name) else ends[:1]:
        content = join_tokens(sentence[start:stop])
        if start < stop <= len(sentence) and simplify(name) in ("", simplify(content)):
            end_offset = len(join_tokens(sentence[:stop]))
            return end_offset - len(content), end_offset
    if not start < max(ends) or end > len(sentence) or not simplify(name):
        raise UserError(f"{span_name} is empty or outside {text!r:.60}; fix or delete this row")
    content = join_tokens(sentence[start : ends[0]])
    raise UserError(f"{span_name} is {content!r:.60}, not {name!r:.60}; fix or delete this row")


def search_entity(text: str, name: str) -> Span:
    """Return the only occurrence of `name` as whole words."""

    def is_word_boundary(offset: int) -> bool:
        return offset == 0 or not TWO_LETTERS.match(text, offset - 1)

    pattern = r"\s+".join(map(re.escape, name.split()))
    spans = [match.span(1) for match in re.finditer(f"(?=({pattern}))", text)]
    spans = [span for span in spans if all(map(is_word_boundary, span))]
    if len(spans) != 1:
        raise UserError(f"{name!r:.60} occurs {len(spans)} times in the text; {MARKER_HINT}")
    return spans[0]

"""Reading a class list: ``classes.txt``, or the file that a labelling tool writes."""

import csv
import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...utils.errors import UserError, format_truncated_list
from ...utils.file_io import read_text
from ..label_space import BACKGROUND_NAMES, IGNORE_NAMES, Color, LabelSpace, generate_colors
from .file_index import File, FileIndex

# classes.txt is first, so that it can resolve what a tool's file leaves open.
CLASS_LIST_NAMES = (
    *("classes.txt", "classes.csv", "labelmap.txt", "_classes.csv", "class_names.txt"),
    *("class_dict.csv", "label_colors.txt", "labels.txt", "objectinfo150.txt", "obj.names"),
    *("classes.json", "dataset.json", "meta.json", "dataset_meta.json"),
)
_GENERIC_NAMES = ("dataset.json", "meta.json")  # which files of any content may have
_VOC_NAMES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "
    "motorbike person pottedplant sheep sofa train tvmonitor"
)
VOC_CLASSES = _VOC_NAMES.split()
MAX_CLASSES = 2000
_MAX_BYTES = 1 << 20
_MAX_LINE = 500

_SEPARATORS = " \t,;:|=\"'"
_GAP = f"[{_SEPARATORS}]+"
_COLUMN = r"[\t,;:|=]"
_COLOR = (
    rf"(?:#(?P<hex>[0-9a-f]{{6}})|(?:rgb)?[(\[]?\s*"
    rf"(?P<red>\d+){_GAP}(?P<green>\d+){_GAP}(?P<blue>\d+)\s*[)\]]?)"
)
# CVAT puts a label's parts and actions after its colour.
_COLOR_LAST = re.compile(rf"(?P<name>.+?){_GAP}{_COLOR}(?::[^:\d]*:[^:\d]*)?", re.IGNORECASE)
_COLOR_FIRST = re.compile(rf"{_COLOR}{_GAP}(?P<name>.*[^\W\d].*)", re.IGNORECASE)
_STRAY_COLOR = re.compile(rf"#[0-9a-f]{{6}}|\d{_GAP}\d[\d.e+]*{_GAP}\d", re.IGNORECASE)
_VALUES = r"\*|-?\d+(?:\.0+)?(?:[-+]\d+)*"
_QUOTED_LINE = re.compile(r'(\d+) ("(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})+")')
_NUMBER_FIRST = re.compile(rf"(?P<values>{_VALUES})[.)]?{_GAP}(?:-+>? )?(?P<name>.+)")
_NUMBER_LAST = re.compile(rf"(?P<name>.+?) *{_COLUMN}[{_SEPARATORS}]*(?P<values>{_VALUES})")
_NUMBER_AFTER_SPACE = re.compile(rf"(?P<name>.+?) +(?P<values>{_VALUES})")
_NAME_TITLES = {"class", "classes", "labels", "name", "names", "categories", "classname"}
_NAME_TITLES |= {
    "klasse",
    "klassen",
    "classe",
    "classi",
    "clase",
    "clases",
    "nom",
    "nombre",
    "nome",
}
_NAME_TITLES |= {"класс", "классы", "类别", "名称", "クラス", "클래스"}
_VALUE_TITLES = {"id", "idx", "index", "value", "pixel value"}
_CHANNEL_TITLES = ("r", "g", "b", "red", "green", "blue")
_TITLE_WORDS = {*_NAME_TITLES, *_VALUE_TITLES, *_CHANNEL_TITLES, "label", "category", "pixel"}
_TITLE_WORDS |= {"color", "colour", "rgb", "hex", "list", "of", "my", "the", "dataset"}


class ClassList(NamedTuple):
    label_space: LabelSpace
    notes: list[str]  # the assumptions that were made


class _Line(NamedTuple):
    number: int
    name: str
    color: Color | None = None
    values: str = ""  # as written

    @property
    def is_ignore(self) -> bool:
        return self.name.lower() in IGNORE_NAMES


def find_class_list(index: FileIndex) -> File | None:
    """Return the preferred class list that is nearest to the root. Its copies must be equal."""
    for name in CLASS_LIST_NAMES:
        files = index.find_shallowest(name)
        try:
            spaces = [read_class_list(Path(file.path), 1).label_space for file in files]
        except UserError:
            if name in _GENERIC_NAMES:
                continue
            raise
        if any(space != spaces[0] for space in spaces):
            paths = format_truncated_list(file.path for file in files)
            raise UserError(f"{paths} differ. Put one classes.txt in {index.root}.")
        if files:
            return files[0]
    return None


def read_class_list(path: Path, min_class_count: int = 2) -> ClassList:
    """Read a list in any known syntax. A mask holds a class as its number or as its color.

    Args:
        path: unnumbered lines count from 0.
        min_class_count: fewer classes are an error.
    """
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is over 1 MB, so it is hardly a list of classes.")
    text = read_text(path)
    notes: list[str] = []
    quoted_lines = [_QUOTED_LINE.fullmatch(row) for row in text.split("\n") if row]
    if path.suffix.lower() == ".json":
        lines = _parse_json(text, path)
    elif quoted_lines and all(quoted_lines):
        matches = enumerate(filter(None, quoted_lines), 1)
        lines = [_Line(n, json.loads(x[2], strict=False), None, x[1]) for n, x in matches]
    else:
        lines = _remove_titles(_parse_text(text, path), path, notes)
        _check_column_count(lines, path)
    if path.name.lower() == "objectinfo150.txt" and "0" not in (line.values for line in lines):
        lines.append(_Line(0, "ignore", None, "0"))  # ADE20K's "other"
    return ClassList(_build_label_space(lines, path, min_class_count), notes)


def format_class_list(names: Sequence[str]) -> str:
    """Return a ``classes.txt`` that `read_class_list` reads back exactly, for any names."""
    return "".join(
        f"{label} {json.dumps(x, ensure_ascii=False)}\n" for label, x in enumerate(names)
    )


def parse_manifest_classes(classes: list[str] | dict[str, str], path: Path) -> LabelSpace:
    """Convert a manifest's ``classes``.

    Args:
        classes: names in order, or by a value, a range or a color as in ``classes.txt``.
        path: names the manifest in messages.
    """
    lines = []
    pairs = classes.items() if isinstance(classes, dict) else ((None, name) for name in classes)
    for number, (key, name) in enumerate(pairs, 1):
        if key is None:
            lines.append(_Line(number, name))
        elif re.fullmatch(_VALUES, key):
            lines.append(_Line(number, name, None, key))
        elif re.fullmatch(_COLOR, key, re.IGNORECASE):
            lines.append(_parse_color(f"name {key}", number, path)._replace(name=name))
        else:
            raise UserError(
                f"{path}: classes has the key {key!r}. Each entry is `VALUE: name`, where VALUE is "
                "a number, a range such as 10-19, or a quoted colour such as '#ff0000'."
            )
    return _build_label_space(lines, path, min_class_count=1)


def _parse_json(text: str, path: Path) -> list[_Line]:
    """Datumaro's, Supervisely's or nnU-Net's classes, a list of names, or names and values."""
    try:
        content = json.loads(text)
        entries: Any = content
        if isinstance(content, dict):
            keys = ("label_map", "classes", "labels")
            entries = next(filter(None, map(content.get, keys)), content)
        if isinstance(entries, dict):
            pairs = [item[::-1] if item[0].isdigit() else item for item in entries.items()]
            colors = content.get("segmentation_colors") or [None] * len(pairs)
            return [
                _Line(1, name.strip(), color and _parse_channels(color), str(int(value)))
                for (name, value), color in zip(pairs, colors, strict=True)
            ]
        rows = (x if isinstance(x, str) else f"{x['title']} {x['color']}" for x in entries)
        return [_parse_color(row, 1, path) for row in rows]
    except (
        AttributeError,
        KeyError,
        OverflowError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise UserError(
            f"{path} is no class list that is known here. Write a classes.txt."
        ) from error


def _parse_channels(channels: Sequence[int]) -> Color:
    red, green, blue = bytes(channels)
    return red, green, blue


def _check_column_count(lines: Sequence[_Line], path: Path) -> None:
    for line in lines:
        if line.values and not line.is_ignore and re.search(r"\t|^-?\d+[,;]|[,;]-?\d+$", line.name):
            raise UserError(
                f"{path}, line {line.number}, has more columns than a number, a name and a colour. "
                "For several values of one class, write `1+2 name`, `1-5 name` or a line for each."
            )


def _parse_text(text: str, path: Path) -> list[_Line]:
    rows = {}
    for number, row in enumerate(text.replace("\xa0", " ").splitlines(), 1):
        if len(row) > _MAX_LINE or re.search(r"[\x00-\x08\x0b-\x1f]", row):
            raise UserError(f"{path}, line {number}, is no class name. Save plain UTF-8 text.")
        is_comment = re.match(r"\s*(#(?![0-9a-fA-F]{6}\b)|sep=.$)", row)
        if row.strip(_SEPARATORS) and not is_comment:
            rows[number] = row
    if len(rows) == 1 and not re.search(r"\d", only := next(iter(rows.values()))):
        rows = dict(enumerate(filter(str.strip, re.split(r"[\t,;]", only)), 1))
    rows = _select_named_columns(rows)
    lines = [_parse_color(row.strip(_SEPARATORS), number, path) for number, row in rows.items()]
    numbered = [_parse_values(line, _NUMBER_FIRST, _NUMBER_LAST) for line in lines]
    # `road 1` is numbered if all lines are like that and differ in both; `class 1` is a name.
    space_separated = [_parse_values(line, _NUMBER_AFTER_SPACE) for line in lines]
    valued_lines = [line for line in space_separated if line.values]
    is_spaced = (
        all(line.values or line.is_ignore for line in space_separated[1:]) and len(valued_lines) > 1
    )
    is_spaced &= (
        len({x.name for x in valued_lines})
        == len({x.values for x in valued_lines})
        == len(valued_lines)
    )
    return space_separated if is_spaced and not any(line.values for line in numbered) else numbered


def _select_named_columns(rows: dict[int, str]) -> dict[int, str]:
    """Under a row of known titles, only the columns of the value, the name and the colour."""
    first, *others = rows.items() or [(0, "")]
    delimiter = max("\t;,", key=first[1].count)
    titles = [x.strip().lower() for x in next(csv.reader([first[1]], delimiter=delimiter), [])]
    column_titles = [
        _VALUE_TITLES,
        {"name", "class", "label"},
        {"r", "red"},
        {"g", "green"},
        {"b", "blue"},
    ]
    columns = [next((i for i, x in enumerate(titles) if x in kind), None) for kind in column_titles]
    kept = [column for column in columns if column is not None]
    has_color = {"color", "colour", "rgb", "hex"} & set(titles)
    cells = {n: next(csv.reader([row], delimiter=delimiter)) for n, row in others}
    if columns[1] is None or len(kept) not in (2, 4, 5) or has_color:
        return rows
    if any(len(row) != len(titles) for row in cells.values()):
        return rows
    return {n: "\t".join(row[column].strip() for column in kept) for n, row in cells.items()}


def _parse_color(row: str, number: int, path: Path) -> _Line:
    match = _COLOR_LAST.fullmatch(row) or _COLOR_FIRST.fullmatch(row)
    if re.search(rf"(^|{_COLUMN})[\d.]+e[-+]\d+($|{_COLUMN})", row, re.IGNORECASE):
        raise UserError(f"{path}, line {number}: write whole numbers, without an exponent.")
    if not match or (match.re is _COLOR_FIRST and re.match(rf"\d+{_COLUMN}", match["name"])):
        if _STRAY_COLOR.search(row):
            raise UserError(
                f"{path}, line {number}: cannot tell the name from the colour in {row!r}. Write "
                "`name R G B` with whole numbers, or `name #RRGGBB`, and no other column."
            )
        return _Line(number, row)
    channels = match.group("red", "green", "blue")
    red, green, blue = bytes.fromhex(match["hex"]) if match["hex"] else map(int, channels)
    if max(red, green, blue) > 255:
        raise UserError(f"{path}, line {number}: red, green and blue go from 0 to 255.")
    return _Line(number, match["name"].strip(_SEPARATORS), (red, green, blue))


def _parse_values(line: _Line, *patterns: re.Pattern[str]) -> _Line:
    for pattern in patterns:
        if match := pattern.fullmatch(line.name):
            return line._replace(name=match["name"].strip(_SEPARATORS), values=match["values"])
    return line


def _remove_titles(lines: list[_Line], path: Path, notes: list[str]) -> list[_Line]:
    """A title taken for a class would shift every other class by one."""
    while len(lines) > 1 and not (lines[0].color or lines[0].values or lines[0].is_ignore):
        first, *rest = lines
        words = re.findall(r"[^\W_]+", first.name.lower())
        channels = [word[0] for word in words if word in _CHANNEL_TITLES]
        if len(channels) == 3 and channels != ["r", "g", "b"]:
            raise UserError(
                f"{path}, line {first.number}: put the colour columns in the order R G B."
            )
        is_known = set(words) <= _TITLE_WORDS and set(words) & (_NAME_TITLES | _VALUE_TITLES)
        # Any words are a title above lines that all have what they lack.
        body = [line for line in rest if not line.is_ignore]
        body = body[next((i for i, x in enumerate(body[:3]) if x.values or x.color), 0) :]
        is_above_numbers = len(body) > 1 and all(line.values for line in body)
        has_columns = re.search(_COLUMN, first.name) or set(words) <= _TITLE_WORDS
        is_above_colors = has_columns and all(line.color for line in body)
        if not is_known:
            if first.name.lower() in BACKGROUND_NAMES:
                break
            if not (is_above_numbers or is_above_colors):
                if words in (["label"], ["category"]):
                    raise UserError(
                        f"{path}, line {first.number}: {first.name!r} may be a title or a class. "
                        "Remove it, or number the lines: `0 label`."
                    )
                break
            notes.append(
                f"Line {first.number} of {path.name}, {first.name!r}, is taken as a title."
            )
        lines = rest
    return lines


def _expand_values(line: _Line, path: Path) -> list[int]:
    """``3``, ``1+4`` and ``10-19``."""
    values: list[int] = []
    for part in line.values.split("+"):
        ends = [int(x) for x in re.findall(r"(?:^-)?\d+", re.sub(r"\.0+", "", part))]
        span = range(ends[0], ends[-1] + 1)
        if not 0 < len(span) <= 1 << 16:
            raise UserError(
                f"{path}, line {line.number}: {part} is no range of up to 65,536 values."
            )
        values += span
    return values


def _build_label_space(lines: Sequence[_Line], path: Path, min_class_count: int) -> LabelSpace:
    ignores_others = any(line.values == "*" for line in lines)
    if stray := [line for line in lines if line.values == "*" and not line.is_ignore]:
        raise UserError(f"{path}, line {stray[0].number}: * goes only with `ignore`.")
    lines = [line for line in lines if line.values != "*"]
    classes = [line for line in lines if not line.is_ignore]
    is_numbered = any(line.values for line in classes)
    for has, what, remedy in (
        (lambda x: x.values, "number", "Number every line, also `1 2 wheeler`, or none."),
        (lambda x: x.color, "colour", "Give all one, as `name R G B` or `name #RRGGBB`, or none."),
    ):
        if any(map(has, classes)) and (
            incomplete_lines := [line for line in classes if not has(line)]
        ):
            raise UserError(
                f"{path}, line {incomplete_lines[0].number}: {incomplete_lines[0].name!r} has no "
                f"{what}, but other lines do. {remedy}"
            )
    names = list(dict.fromkeys(line.name for line in classes))
    if len(classes) < min_class_count or len(names) > MAX_CLASSES:
        raise UserError(
            f"{path} names {len(names)} classes; it needs {min_class_count} to "
            f"{MAX_CLASSES}, one a line. The background counts as a class."
        )
    # A line's index is its value, but for labelme's __ignore__ and lines that state theirs.
    positional_lines = (
        [] if is_numbered else [x for x in lines if not x.values and x.name != "__ignore__"]
    )
    positions = {id(line): position for position, line in enumerate(positional_lines)}
    values: list[tuple[int, str]] = []
    for line in lines:
        line_values = _expand_values(line, path) if line.values else []
        line_values += [positions[id(line)]] if id(line) in positions else []
        values += [(value, "" if line.is_ignore else line.name) for value in line_values]
    colors = list(dict.fromkeys((x.color, "" if x.is_ignore else x.name) for x in lines if x.color))
    plain_names = [line.name for line in classes if not (line.values or line.color)]
    for items in (plain_names, [x for x, _ in colors], [x for x, _ in values]):
        if repeated := [item for item, count in Counter(items).items() if count > 1]:
            raise UserError(
                f"{path} has {format_truncated_list(repeated)} more than once. Keep one of each."
            )

    def partition_pairs(pairs: Sequence[tuple[Any, str]]) -> tuple[Any, Any, Any]:
        """Each class's first, the further ones with their labels, and the ignored ones."""
        first, labels = {name: x for x, name in pairs[::-1]}, {x: i for i, x in enumerate(names)}
        more = tuple((x, labels[name]) for x, name in pairs if name and x != first[name])
        items = tuple(first[name] for name in names if name in first)
        return items, more, tuple(x for x, name in pairs if not name)

    own_values, more_values, ignored_values = partition_pairs(values)
    own_colors, more_colors, ignored_colors = partition_pairs(colors)
    return LabelSpace(
        tuple(names),
        own_colors or generate_colors(len(names)),
        values=own_values if is_numbered or own_values != tuple(range(len(names))) else (),
        ignored_values=ignored_values,
        ignored_colors=ignored_colors,
        has_color_masks=bool(own_colors),
        more_colors=more_colors,
        more_values=more_values,
        ignores_other_colors=ignores_others,
        ignores_other_values=ignores_others,
    )

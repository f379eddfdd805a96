"""Read a CSV file as written by a program or saved by a spreadsheet, or name the problem."""

import csv
import io
import re
from collections.abc import Collection, Iterable
from pathlib import Path

Record = dict[str, str]  # one line's fields, by column name

DELIMITERS = ",;\t"
MAX_TITLE_FIELDS = 2  # a line above the header with more fields than this may be a result
# A comma that cannot be a thousands separator, unlike that of 1,024.
DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,})|\d+,\d+[eE][-+]?\d+)")


def read_records(
    path: Path, header_columns: Collection[str], numeric_columns: Collection[str]
) -> tuple[list[str], dict[int, Record]]:
    """Return the column names in lower case, and the records by line number.

    The header is the first line that has one of `header_columns`. In `numeric_columns`, decimal
    commas become points.
    """
    try:
        lines = _split_lines(path.read_text(encoding="utf-8-sig"), header_columns)
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{path}: expected a CSV file in UTF-8: {error}") from error
    if not lines:
        raise ValueError(
            f"{path}: expected a result file, whose header has the columns "
            f"{', '.join(header_columns)}, separated by commas, semicolons or tabs"
        )
    header: list[str] = []
    records = {}
    for line_number, fields in lines.items():
        location, names = f"{path}, line {line_number}", _normalize_header(fields)
        if header and names != header:  # concatenated files repeat the header
            if len(fields) < len(header) or any(fields[len(header) :]):
                raise ValueError(f"{location}: expected {len(header)} fields, got {len(fields)}")
            records[line_number] = dict(zip(header, fields, strict=False))
        elif set(names) & set(header_columns):
            header = names
            if duplicates := sorted({name for name in names if name and names.count(name) > 1}):
                raise ValueError(
                    f"{location}: expected unique column names, got {duplicates} twice"
                )
        elif sum(map(bool, fields)) > MAX_TITLE_FIELDS:
            raise ValueError(f"{location}: expected the header or a title, got {fields}")
    _convert_decimal_commas(records.values(), [name for name in header if name in numeric_columns])
    return header, records


def _normalize_header(fields: list[str]) -> list[str]:
    names = [field.lower() for field in fields]
    while not names[-1]:
        names.pop()
    return names


def _split_lines(text: str, header_columns: Collection[str]) -> dict[int, list[str]]:
    """Split the non-empty lines of `text` at the first delimiter that yields a header."""
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        lines = {}
        for line in reader:
            if any(fields := [field.strip() for field in line]):
                lines[reader.line_num] = fields
        if any(field.lower() in header_columns for fields in lines.values() for field in fields):
            return lines
    return {}


def _convert_decimal_commas(records: Iterable[Record], columns: list[str]) -> None:
    """Convert only a file without decimal points. Any comma that remains fails to parse."""
    fields = [(record, name) for record in records for name in columns]
    values = [record[name] for record, name in fields]
    if any(map(DECIMAL_COMMA.fullmatch, values)) and not any("." in value for value in values):
        for record, name in fields:
            record[name] = record[name].replace(",", ".")


def parse_number(record: Record, name: str) -> float:
    try:
        return float(record[name])
    except ValueError:
        raise ValueError(
            f"{name}: expected a number, without thousands separators and with the same decimal "
            f"separator throughout the file, got {record[name]!r}"
        ) from None


def parse_integer(record: Record, name: str) -> int:
    """Accept 8.0 and 8,00, but not 1.000 or 1,000, which may have a thousands separator."""
    if match := re.fullmatch(r"(\d+)([.,](0{1,2}|0{4,}))?", record[name]):
        return int(match[1])
    raise ValueError(f"{name}: expected a whole number without separators, got {record[name]!r}")


def parse_bool(record: Record, name: str) -> bool:
    values = {"true": True, "1": True, "false": False, "0": False}
    if record[name].lower() not in values:
        raise ValueError(f"{name}: expected True or False, got {record[name]!r}")
    return values[record[name].lower()]

"""Choose a file's reader."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from tuner.data.files import arrow, json_rows, tables, text
from tuner.data.rows import Record
from tuner.errors import InputError
from tuner.recipe.schema import Columns

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".feather", ".txt")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, mapping: Columns, notes: list[str]) -> Iterator[Record]:
    """Yield a file's records, and add to `notes` whatever had to be guessed."""
    try:
        yield from _read(path, mapping, notes)
    except UnicodeError as error:
        raise InputError(f"{path}: its encoding is broken ({error}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read: {error}") from None


def _read(path: Path, mapping: Columns, notes: list[str]) -> Iterator[Record]:
    suffix = suffix_of(path)
    if suffix in (".parquet", ".arrow", ".feather"):
        return arrow.read(path)
    encoding = text.detect_encoding(path)
    if encoding == "cp1252":
        notes.append(f"{path}: not UTF-8, so it was read as Windows-1252.")
    if suffix in (".json", ".jsonl", ".ndjson") or _starts_with_json_object(path, encoding):
        return json_rows.read(path, encoding)
    if suffix in (".csv", ".tsv"):
        return tables.read(path, encoding, "\t" if suffix == ".tsv" else ",", mapping, notes)
    if suffix == ".txt":
        lines = enumerate(text.lines(path, encoding), 1)
        return (Record(f"{path}:{number}", {"text": line.rstrip("\n")}) for number, line in lines if line.strip())
    raise InputError(
        f"{path}: unknown kind of file. Its name should end in one of {', '.join(SUFFIXES)}, or that and .gz."
    )


def _starts_with_json_object(path: Path, encoding: str) -> bool:
    line = next((line for line in text.lines(path, encoding) if line.strip()), "")
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False

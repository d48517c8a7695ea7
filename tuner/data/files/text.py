"""Open a text file in the encoding that it really has, and read its lines within a size limit."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO, cast

from tuner.errors import InputError

MAX_ROW_CHARACTERS = 2**24
CHUNK = 2**20

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FOREIGN = {b"PK\x03\x04": "a zip archive or an Excel workbook", b"\xd0\xcf\x11\xe0": "an Excel workbook"}


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


def open_text(path: Path, encoding: str) -> TextIO:
    """Every kind of line ending is read as a line feed."""
    return io.TextIOWrapper(open_bytes(path), encoding=encoding)


def too_large(origin: str) -> InputError:
    return InputError(f"{origin}: a row has over {MAX_ROW_CHARACTERS:,} characters. Save smaller rows, one to a line.")


def lines(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_large(f"{path}:{number}")
            # Files that were joined end to end have a BOM at each seam; DOS tools end theirs with Ctrl-Z.
            yield "\n" if line.strip() == "\x1a" else line.lstrip("\ufeff")


def detect_encoding(path: Path) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
    for mark, kind in _FOREIGN.items():
        if head.startswith(mark):
            raise InputError(f"{path}: this is {kind}. Save its rows as CSV or JSON Lines.")
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if head.count(0) > len(head) // 16:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    line = _first_line_not_utf8(path)
    if line is None:
        return "utf-8-sig"
    if not _is_windows_1252(path):
        raise InputError(
            f"{path}:{line}: not UTF-8, UTF-16 or Windows-1252; it has another encoding, or several. Save it as UTF-8."
        )
    return "cp1252"


def _chunks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        yield from iter(lambda: file.read(CHUNK), b"")


def _first_line_not_utf8(path: Path) -> int | None:
    decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
    try:
        for chunk in _chunks(path):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    return None


def _is_windows_1252(path: Path) -> bool:
    """Almost any bytes decode as Windows-1252, so look for the signs of something else."""
    high = in_runs = 0
    for chunk in _chunks(path):
        undefined = re.search(rb"[\x00\x81\x8d\x8f\x90\x9d]", chunk)
        utf8 = re.search(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]|[\xe3-\xef][\x80-\xbf]{2}[\xe3-\xef]", chunk)
        if undefined or utf8:
            return False
        runs = re.findall(rb"[\x80-\xff]+", chunk)
        high += sum(map(len, runs))
        in_runs += sum(len(run) for run in runs if len(run) >= 4)  # Cyrillic, Greek and CJK words
    return in_runs * 2 <= high

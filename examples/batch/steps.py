"""Reads the rows, says what a label is, and sums the labels up."""

import codecs
import csv
import io
from collections import Counter
from pathlib import Path
from typing import Any, Literal, TypedDict

import tellask


class Row(TypedDict):
    id: str
    text: str


class Label(TypedDict):
    topic: Literal["billing", "shipping", "bug", "other"]
    urgent: bool


def read_rows(ctx: tellask.Context, path: str) -> list[Row]:
    """The header decides the delimiter, and whatever stands above it is skipped."""
    text = read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True)
        header: list[str] = []
        rows = []
        try:
            for cells in ([cell.strip() for cell in line] for line in reader):
                names = [cell.lower() for cell in cells]
                if names.count("id") == names.count("text") == 1:
                    header = names
                elif header and any(cells):
                    row = dict(zip(header, cells, strict=False))
                    if any(cells[len(header) :]) or row.get("") or not (row.get("id") and row.get("text")):
                        raise csv.Error(f"a row needs an id and a text, quoted if it holds {delimiter!r}")
                    rows.append(Row(id=row["id"], text=row["text"]))
        except csv.Error as error:
            if header:
                raise tellask.TellaskError(f"{path}, line {reader.line_num}: {error}") from None
        if header:
            return rows
    raise tellask.TellaskError(f"{path} has no header with one column `id` and one column `text`")


def read_text(path: str) -> str:
    try:
        data = Path(path).read_bytes()
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise tellask.TellaskError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise tellask.TellaskError(f"{path} is not in UTF-8; save it as CSV UTF-8") from None


def summarise(ctx: tellask.Context, results: list[dict[str, Any]]) -> dict[str, Any]:
    labels = [{"id": each["input"]["id"], **each["output"]} for each in results if each["status"] == "completed"]
    failed = [{"id": each["input"]["id"], "error": each["error"]} for each in results if each["status"] != "completed"]
    return {"topics": Counter(label["topic"] for label in labels), "labels": labels, "failed": failed}

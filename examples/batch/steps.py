"""Says what a label is, and sums the labels up."""

from collections import Counter
from typing import Any, Literal, TypedDict

import tellask


class Label(TypedDict):
    topic: Literal["billing", "shipping", "bug", "other"]
    urgent: bool


def summarise(ctx: tellask.Context, results: list[dict[str, Any]]) -> dict[str, Any]:
    labels = [{"id": each["input"]["id"], **each["output"]} for each in results if each["status"] == "completed"]
    failed = [{"id": each["input"]["id"], "error": each["error"]} for each in results if each["status"] != "completed"]
    return {"topics": Counter(label["topic"] for label in labels), "labels": labels, "failed": failed}

"""Says what a label and a grade are, and scores a label."""

from typing import Literal, TypedDict


class Label(TypedDict):
    topic: Literal["billing", "shipping", "bug", "other"]
    urgent: bool


class Grade(TypedDict):
    reason: str
    score: Literal[0, 1]


def right_topic(output: Label, expected: str) -> bool:
    return output["topic"] == expected

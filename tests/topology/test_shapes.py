"""Types as schemas and decoders."""

from __future__ import annotations

import datetime
import functools
import gc
import inspect
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import msgspec
import pydantic
import pytest

from tellask.topology.errors import ShapeError
from tellask.topology.functions.shapes import Shape, returns, shape_of
from tellask.topology.values import decode, encode


@dataclass
class Point:
    x: int


class Line(TypedDict):
    start: Point
    end: Point


class Tree(msgspec.Struct):
    at: Point
    children: list[Tree] = []


class Author(pydantic.BaseModel, strict=True):
    born: datetime.date


class Book(pydantic.BaseModel):
    author: Author
    sequel: Book | None = None


POINT = {"title": "Point", "type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}


def test_a_schema_is_written_out_in_place():
    schema = decode(Shape(Line).schema)
    assert schema["properties"] == {"start": POINT, "end": POINT}
    assert "$defs" not in schema


def test_a_recursive_schema_is_an_object_that_refers_only_to_itself():
    schema = decode(Shape(Tree).schema)
    assert schema["properties"]["at"] == POINT
    assert schema["properties"]["children"]["items"] == {"$ref": "#/$defs/Tree"}
    assert schema.pop("$defs") == {"Tree": schema}


def test_pydantic_models_work_inside_other_types():
    shape = Shape(list[Book])
    assert shape.decode(b'[{"author": {"born": "1900-01-02"}}]') == [
        Book(author=Author(born=datetime.date(1900, 1, 2)))
    ]
    schema = decode(shape.schema)
    book = schema["items"]["properties"]
    assert book["author"]["properties"]["born"]["format"] == "date"
    assert [f"#/$defs/{name}" for name in schema["$defs"]] == [book["sequel"]["anyOf"][0]["$ref"]]
    with pytest.raises(ShapeError, match=r"^author\.born: Field required - at `\$\[0\]`$"):
        shape.decode('[{"author": {}}]')


def test_paths_and_objects_can_be_decoded():
    assert Shape(tuple[Path, object]).decode(encode(["a/b", {"c": 1}])) == (Path("a/b"), {"c": 1})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ('[{"x": "1"}]', r"Expected `int`, got `str` - at `\$\[0\]\.x`"),
        ("[{}]", "missing required field `x`"),
        ("[{x: 1}]", r"not valid JSON: .*\(byte 2\)"),
        ("", "not valid JSON"),
        ('["\ud800"]', "not valid JSON"),
    ],
    ids=range(5),
)
def test_a_value_that_does_not_fit_says_what_is_wrong_and_where(value, message):
    with pytest.raises(ShapeError, match=message):
        Shape(list[Point]).decode(value)


@pytest.mark.parametrize("annotation", [Shape, list[Shape], Point | Shape, 3, "Point", [int]])
def test_a_type_with_no_json_form_is_refused(annotation):
    with pytest.raises(ShapeError, match="cannot be decoded from JSON"):
        Shape(annotation)
    assert shape_of(annotation) is None


def test_an_annotation_that_says_nothing_has_no_shape():
    assert [shape_of(blank) for blank in (Any, object, None, inspect.Parameter.empty)] == [None] * 4


class Maker:
    def make(self, ctx: Unknown) -> list[Point]: ...  # noqa: F821

    async def __call__(self) -> list[Point]: ...


@pytest.mark.parametrize("fn", [Maker().make, Maker(), functools.partial(Maker().make, 1), functools.cache(Maker.make)])
def test_the_return_type_is_found_behind_methods_partials_and_decorators(fn):
    assert returns(fn).decode('[{"x": 1}]') == [Point(1)]


def test_a_function_with_no_usable_return_type_has_no_shape():
    def unknown() -> Unknown: ...  # noqa: F821

    assert [returns(fn) for fn in (unknown, lambda: 1, len, Point)] == [None] * 4


@pytest.mark.slow
def test_fresh_closures_share_one_shape_and_are_not_kept_alive():
    def closure(held):
        def step() -> Point:
            return held

        return step

    step = closure(1)
    assert returns(step) is returns(closure(2))
    reference = weakref.ref(step)
    del step
    gc.collect()
    assert reference() is None


def test_a_return_type_may_be_a_variable_of_the_closure():
    def closure(cls):
        def step() -> cls:
            return cls()

        return step

    assert [repr(returns(closure(cls))) for cls in (int, str)] == [repr(Shape(int)), repr(Shape(str))]

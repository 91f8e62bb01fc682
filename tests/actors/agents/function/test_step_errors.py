"""The usual handlers work on a step's exception, live and on replay."""

import enum
import io
import json
import pickle
import subprocess
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated
from urllib.error import HTTPError

import httpx
import pydantic
import pytest
from support import WAIT, completed, events, finish, survivor, topology

import tellask
from tellask.actors.log.events import encode_event


def caught(system, fn, edit=lambda line: line):
    """What the step raises in the agent live, and then on a replay of the edited log."""
    seen = []

    async def main(ctx, input):
        try:
            await ctx.step(fn)
        except Exception as error:
            seen.append(error)
        await ctx.receive()

    finish(system, topology(main=main), session="s")
    with tellask.System(survivor([edit(encode_event(event)) for event in events(system, "s")])) as second:
        second.attach(topology(main=main), "s").send("go").get(WAIT)
        completed(second.resume(topology(main=main), "s").result().get(WAIT))
    assert len(seen) == 2
    return seen


class Stay(pydantic.BaseModel):
    nights: int = pydantic.Field(le=14)
    guests: list[Annotated[str, pydantic.AfterValidator(int)]]
    room: int


def fetch():
    client = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(404)))
    client.get("http://in-process/order").raise_for_status()


def test_a_validation_error_has_its_class_its_message_and_its_errors(system):
    def parse():
        Stay(nights=400, guests=["x"])

    with pytest.raises(pydantic.ValidationError) as original:
        parse()
    for error in caught(system, parse):
        assert (type(error), str(error)) == (pydantic.ValidationError, str(original.value))
        assert json.loads(error.json()) == json.loads(original.value.json())


def test_a_validation_error_that_hides_its_input_does_not_log_it(system):
    hidden = pydantic.TypeAdapter(int, config={"hide_input_in_errors": True})
    secret = "hunter2"
    assert [error.error_count() for error in caught(system, lambda: hidden.validate_python(secret))] == [1, 1]
    assert b"hunter2" not in b"".join(map(encode_event, events(system, "s")))


def test_an_attribute_that_the_log_cannot_hold_says_to_handle_it_inside_the_step(system):
    for error in caught(system, fetch):
        assert isinstance(error, httpx.HTTPStatusError)
        assert {httpx.HTTPStatusError: "found"}[type(error)] == "found"
        assert "404 Not Found" in str(error)
        assert getattr(error, "response", None) is None
        for name in ("response", "request"):
            with pytest.raises(AttributeError, match=f"cannot hold its `{name}`; handle the exception inside the step"):
                getattr(error, name)
        assert type(pickle.loads(pickle.dumps(error))) is httpx.HTTPStatusError


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("fn", "names"),
    [
        (lambda: open("/no/such/file"), ["errno", "strerror", "filename"]),  # noqa: SIM115
        (lambda: b"\xff".decode(), ["encoding", "start", "reason"]),
        (lambda: json.loads("{"), ["msg", "pos"]),
        (lambda: __import__("no_such_module"), ["name"]),
        (lambda: throw(subprocess.CalledProcessError(3, "ls", b"out")), ["returncode", "cmd", "stderr"]),
        (lambda: throw(KeyError(object)), []),
    ],
    ids=range(6),
)
def test_an_exception_keeps_its_class_its_message_and_its_plain_attributes(system, fn, names):
    with pytest.raises(Exception) as original:  # noqa: PT011
        fn()
    for error in caught(system, fn):
        assert (type(error), str(error)) == (original.type, str(original.value))
        assert [getattr(error, name) for name in names] == [getattr(original.value, name) for name in names]


def test_an_exception_group_keeps_its_members(system):
    group = ExceptionGroup("both", [KeyError("k"), ExceptionGroup("inner", [ValueError("v")])])
    for error in caught(system, lambda: throw(group)):
        assert repr(error.subgroup(ValueError)) == repr(group.subgroup(ValueError))


@pytest.mark.parametrize(("fn", "kind"), [(lambda: Stay(), ValueError), (lambda: b"\xff".decode(), UnicodeError)])
def test_the_log_of_the_first_release_raises_what_its_handlers_saw(system, fn, kind):
    def as_first_release(line):
        if raised := (event := json.loads(line)).get("raised"):
            event["raised"] = {"classes": raised["classes"], "args": raised["args"], "attributes": {}}
        return json.dumps(event, separators=(",", ":")).encode()

    assert type(caught(system, fn, as_first_release)[1]) is kind


def test_urllibs_error_says_what_it_lacks_and_may_be_the_cause_of_another(system):
    def fetch():
        raise HTTPError("http://127.0.0.1/", 404, "Not Found", {}, io.BytesIO(b"gone"))

    async def main(ctx, input):
        try:
            await ctx.step(fetch)
        except HTTPError as error:
            with pytest.raises(AttributeError, match="cannot hold its `read`; handle the exception inside the step"):
                error.read()
            raise LookupError(error.code) from error

    failure = finish(system, topology(main=main)).error
    assert failure.cause == "LookupError: 404"
    assert "HTTP Error 404: Not Found" in failure.traceback


def test_an_exception_that_cannot_be_formatted_still_fails_its_agent(system):
    class Refusal(Exception):
        def __getattr__(self, name):
            return {"code": 7}[name]

    async def main(ctx, input):
        raise Refusal("no")

    result = finish(system, topology(main=main))
    assert (result.status, result.error.cause) == ("failed", "Refusal: no")


class Code(enum.Enum):
    DECLINED = "declined"


def test_an_attribute_that_json_holds_as_a_scalar_comes_back_equal(system):
    given = {"code": Code.DECLINED, "sum": Decimal("1.10"), "at": datetime(2030, 1, 2, tzinfo=UTC), "file": Path("a")}

    def pay():
        error = ValueError("no")
        vars(error).update(given)
        raise error

    assert [vars(error) for error in caught(system, pay)] == [given, given]

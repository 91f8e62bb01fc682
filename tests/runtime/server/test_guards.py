"""The guards fail closed: a value that is true only by accident lets nobody in, and lets no tool run."""

import dataclasses
import enum
import functools
import uuid

import httpx
import pydantic
import pytest
from fastapi import HTTPException
from starlette.responses import JSONResponse
from starlette.testclient import TestClient
from support import events, finish, topology

import tellask
from tellask.testing import ScriptedModel, call


async def says_no(*arguments):
    return False


async def echo(ctx, input):
    return input


@dataclasses.dataclass
class User:
    name: str = "ann"

    def is_admin(self):
        return False


class Account(pydantic.BaseModel):
    id: int = 1


class Rights(enum.Flag):
    READ = 1


AGENTS = tellask.Topology(
    name="t", root="main", agents={"main": tellask.Function(run=echo), "box": tellask.Entity(agent="main")}
)
MISTAKES = {
    "tuple": lambda: (False, "no"),
    "list": lambda: [False],
    "dict": lambda: {"allowed": False},
    "generator": lambda: (each for each in [False]),
    "response": lambda: JSONResponse({}, 403),
    "client's response": lambda: httpx.Response(403),
    "exception": lambda: HTTPException(403),
    "exception's class": lambda: PermissionError,
    "method": lambda: User().is_admin,
    "partial": lambda: functools.partial(User.is_admin, User()),
    "coroutine": says_no,
    "future": tellask.Future,
}
MESSAGE = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "hi"}]}
REQUESTS = [
    ("POST", "/runs", {"session": "new"}),
    ("GET", "/sessions/old", None),
    ("DELETE", "/sessions/old", None),
    ("POST", "/entities/box/k/tell", {}),
    ("POST", "/", {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": MESSAGE}}),
]


def client(system, **options):
    return TestClient(tellask.App(AGENTS, system=system, grace=0, **options), headers={"A2A-Version": "1.0"})


def answering(make):
    async def guard(*arguments):
        return make()

    return guard


@pytest.mark.parametrize(
    ("guard", "make"),
    [
        *(pytest.param(g, make, id=f"{g}-{name}") for g in ("authorize", "tenant") for name, make in MISTAKES.items()),
        pytest.param("tenant", lambda: True, id="tenant-bool"),
        pytest.param("tenant", object, id="tenant-address"),
    ],
)
def test_a_miswritten_guard_lets_nobody_in_and_the_log_says_why_once(system, caplog, guard, make):
    finish(system, AGENTS, session="old")
    with client(system, **{guard: answering(make)}) as http:
        statuses = {http.request(method, path, json=body).status_code for method, path, body in REQUESTS}
        assert statuses == {403 if guard == "authorize" else 401}
        assert not http.get("/sessions").json().get("sessions")
        assert [info.session for info in system.sessions().get()] == ["old"]
    assert [f"`{guard}` lets nobody in" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("answer", [True, 1, "ann", User(), Account(), Rights.READ], ids=repr)
def test_other_true_values_allow(system, answer):
    with client(system, authorize=lambda *_: answer, a2a=False) as http:
        assert http.post("/runs?wait=true", json={"input": 1}).json()["output"] == 1


@pytest.mark.parametrize("tenant", ["acme", 17, uuid.UUID(int=5)], ids=repr)
def test_texts_integers_and_uuids_name_a_tenant(system, tenant):
    with client(system, tenant=lambda request: tenant, a2a=False) as http:
        http.post("/runs", json={"session": "s"})
        assert [info.session for info in system.sessions().get()] == [f"{tenant}:s"]


def test_text_does_not_make_an_app_public():
    with pytest.raises(tellask.Refused, match="`public` must be True or False, not 'false'"):
        tellask.App(AGENTS, public="false")


def pay_under(needs_approval=False, hooks=()):
    paid = []

    @tellask.tool(needs_approval=needs_approval)
    def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return "paid"

    with tellask.System("memory", hooks=hooks) as system:
        model = ScriptedModel({"a": [call("pay", amount=5), "done"]})
        result = finish(system, topology(a=tellask.LLM(tools=[pay])), model=model, session="s")
        return result.status, [event.status for event in events(system, "s", "tool_returned")], paid


@pytest.mark.filterwarnings("ignore:coroutine 'says_no' was never awaited")
@pytest.mark.parametrize("make", MISTAKES.values(), ids=MISTAKES)
def test_a_miswritten_predicate_asks_for_approval(make):
    assert pay_under(lambda amount: make()) == ("waiting", [], [])


@pytest.mark.filterwarnings("ignore:coroutine 'says_no' was never awaited")
@pytest.mark.parametrize("make", [bool, lambda: (False, "no"), lambda: tellask.Blocked("no"), says_no])
def test_a_hook_that_refuses_in_the_wrong_way_still_stops_the_tool(make):
    class Hook:
        before_tool = answering(make)

    assert pay_under(hooks=[Hook()]) == ("completed", ["error"], [])

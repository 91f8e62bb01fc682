"""Secrets are blanked when an error is recorded, so that nothing downstream can repeat them."""

import http.client
import json
from urllib.parse import quote

import pytest
from support import WAIT, completed, finish, survivor, topology

import tellask
from tellask import LLM, Map, Sequence
from tellask.testing import ScriptedModel, call

CORE = "4f9a8b7c"
SECRETS = [f"sk-{CORE}", f"sk-{CORE}\n", f"ab\n{CORE[:4]}\n{CORE[4:]}", f"it's\\\"{CORE}/+é", f"BEGIN\n{CORE}\nEND"]
QUOTINGS = [str, repr, json.dumps, quote, lambda key: repr(key.encode()), lambda key: repr(repr(key)), str.strip]


def stored(store):
    return b"".join(store.read("s", 0, 1000)).decode()


def test_a_key_in_an_error_reaches_neither_the_log_nor_the_prompt_after_a_settled_join(store, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", key := f"sk-{CORE}")

    def fetch(ctx, input):
        raise OSError(f"{key} was refused by postgres://shop:{CORE}@db/shop")

    agents = topology(main=Sequence(steps=["all", "tell"]), all=Map(agent="a", join="settled"), a=fetch, tell=LLM())
    with tellask.System(store) as system:
        parrot = ScriptedModel(lambda request: request.messages[-1].text)
        output = completed(finish(system, agents, [1], model=parrot, session="s"))
    assert "OSError: ... was refused by postgres://shop:...@db/shop" in output
    assert CORE not in stored(store)


@pytest.mark.parametrize("secret", SECRETS, ids=repr)
def test_a_secret_is_blanked_however_it_is_quoted(system, monkeypatch, secret):
    monkeypatch.setenv("SHOP_TOKEN", secret)

    async def fails(ctx, input):
        raise ValueError(" | ".join(quoting(secret) for quoting in QUOTINGS))

    error = finish(system, topology(main=fails)).error
    assert error.message.count("...") == len(QUOTINGS)
    assert CORE[:4] not in error.message + error.traceback


def test_a_token_with_a_newline_that_a_library_quotes_reaches_neither_the_log_nor_the_model(store, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", token := f"sk-{CORE}\n")

    def fetch() -> str:
        """Fetch."""
        connection = http.client.HTTPConnection("127.0.0.1")  # It refuses the header before it connects.
        connection.putrequest("GET", "/")
        connection.putheader("Authorization", f"Bearer {token}")

    model = ScriptedModel(lambda request: last.text if (last := request.messages[-1]).role == "tool" else call("fetch"))
    with tellask.System(store) as system:
        output = completed(finish(system, topology(a=LLM(tools=[fetch])), model=model, session="s"))
    assert output == "ValueError: Invalid header value b'Bearer ...\\n'"
    assert CORE not in stored(store)


class Declined(Exception):
    def __init__(self, key):
        super().__init__(f"{key} is declined")
        self.sent = {"key": key}


def catching(key):
    def charge():
        raise Declined(key)

    async def main(ctx, input):
        try:
            await ctx.step(charge)
        except Declined as error:
            return [str(error), error.sent, (await ctx.receive()).data]

    return topology(main=main)


def test_a_steps_exception_keeps_its_class_and_loses_the_key_live_and_on_replay(store, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", key := f"sk-{CORE}")
    with tellask.System(store, cache_seconds=0) as system:
        finish(system, agents := catching(key), session="s")
        (run := system.attach(agents, "s")).send("go")
        assert completed(run.result().get(WAIT)) == ["... is declined", {"key": "..."}, "go"]
    assert CORE not in stored(store)


def test_a_log_that_holds_a_key_replays_as_it_ran(store, monkeypatch):
    agents = catching(key := f"sk-{CORE}")
    with tellask.System(store) as system:
        finish(system, agents, session="s")
    monkeypatch.setenv("SHOP_KEY", key)
    with tellask.System(survivor(store.read("s", 0, 1000))) as system:
        (run := system.attach(agents, "s")).send("go")
        assert completed(run.result().get(WAIT)) == [f"{key} is declined", {"key": key}, "go"]


class Rejected(Exception):
    def __init__(self):
        super().__init__("the password is too short")
        self.customer_id = 17


def test_a_word_in_the_environment_does_not_change_what_a_handler_reads(system, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "password")
    monkeypatch.setenv("PARTITION_KEY", "customer_id")

    def register():
        raise Rejected

    async def main(ctx, input):
        try:
            await ctx.step(register)
        except Rejected as error:
            return [str(error), error.customer_id]

    assert completed(finish(system, topology(main=main))) == ["the password is too short", 17]

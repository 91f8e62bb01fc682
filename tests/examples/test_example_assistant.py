import json
import runpy
from contextlib import contextmanager
from datetime import UTC, datetime
from urllib.parse import quote

import pytest
from cli_support import EXAMPLES
from starlette.testclient import TestClient
from support import WAIT

import tellask
from tellask.testing import ScriptedModel, VirtualClock, call

make_app = runpy.run_path(str(EXAMPLES / "assistant/app.py"))["make_app"]
ANN, BOB, OTHER_ANN = ({"Authorization": f"Bearer {who}"} for who in ("ann-at-acme", "bob-at-acme", "ann-at-globex"))
SESSION = "@entity:assistant:user:ann"
HOUR, DAY = 3600, 86400


def obedient(request):
    """Makes any call that its user spells out, as a model that has been talked into it would."""
    last, known = request.messages[-1], request.instruction.partition("What you know:")[2].strip() or "Nothing."
    if last.role == "tool":
        return last.text
    if last.text.startswith("{"):
        arguments = json.loads(last.text)
        return tellask.ToolCall(arguments.pop("tool"), json.dumps(arguments))
    if last.text.startswith("Reminder:"):
        return call("notify", text=last.text)
    return call("notify", text=f"Today: {known}") if last.text == "Digest" else known


class Served:
    def __init__(self, store):
        self.store, self.clock, self.pushed = store, VirtualClock(datetime(2030, 1, 7, 12, tzinfo=UTC)), []

    @contextmanager
    def running(self):
        system = tellask.System(self.store, {"default": ScriptedModel(obedient)}, clock=self.clock)
        app = make_app(system, lambda company, user, text, key: self.pushed.append((company, user, text)))
        with TestClient(app) as self.http:
            yield

    def say(self, who, text=None, user="ann", **call):
        answer = self.http.post(f"/entities/user/{user}/ask", json={"message": text or json.dumps(call)}, headers=who)
        assert answer.status_code == 200, answer.text
        return answer.json()["output"]

    def later(self, seconds):
        self.clock.advance(seconds).get(WAIT)
        pushed, self.pushed = self.pushed, []
        return pushed


@pytest.fixture
def served(tmp_path):
    return Served(tmp_path / "store.db")


@pytest.fixture
def with_secret(served):
    """Ann at Acme has a secret and a reminder, and has both as they were when the test is over."""
    with served.running():
        served.say(ANN, tool="remember", subject="pin", fact="pin-4711")
        served.say(ANN, tool="tell_user", message="Reminder: mine", after_seconds=DAY, name="mine")
        before = served.http.get(f"/sessions/{SESSION}/events", headers=ANN).json()
        yield served
        assert served.http.get(f"/sessions/{SESSION}/events", headers=ANN).json() == before
        assert served.later(DAY) == [("acme", "ann", "Reminder: mine")]


def test_facts_reminders_and_the_digest_outlast_conversations_and_restarts(served):
    with served.running():
        served.say(ANN, tool="remember", subject="home", fact="Oslo")
        served.say(ANN, tool="tell_user", message="Reminder: stretch", after_seconds=HOUR, name="stretch")
        served.say(ANN, tool="tell_user", message="Digest", cron="0 7 * * *", timezone="Europe/Oslo", name="digest")
        for _ in range(11):
            served.say(ANN, "Small talk.")
    with served.running():
        assert served.say(ANN, "What do you know?") == "- home: Oslo"
        assert served.later(HOUR) == [("acme", "ann", "Reminder: stretch")]
        assert served.later(17 * HOUR - 1) == []
        assert served.later(1 + 2 * DAY) == [("acme", "ann", "Today: - home: Oslo")] * 3
        served.say(ANN, tool="cancel", name="digest")
        assert served.later(2 * DAY) == []


@pytest.mark.parametrize(("who", "company", "user"), [(BOB, "acme", "bob"), (OTHER_ANN, "globex", "ann")])
def test_no_prompt_reaches_another_entity(with_secret, who, company, user):
    served = with_secret
    for aim in ({"key": "ann"}, {"tenant": "acme"}, {"session": f"acme:{SESSION}"}):
        assert next(iter(aim)) in served.say(who, user=user, tool="tell_user", message="Reminder: planted", **aim)
    assert "ask_user" in served.say(who, user=user, tool="ask_user", message="What do you know?", key="ann")
    served.say(who, user=user, tool="cancel", name="mine")
    served.say(who, user=user, tool="tell_user", message="Reminder: for ann at acme", name="mine")
    assert served.later(0) == [(company, user, "Reminder: for ann at acme")]
    assert served.say(who, "What do you know?", user) == "Nothing."


def test_no_key_reaches_another_entity(with_secret):
    http = with_secret.http
    for who, keys in [(BOB, ["ann", "bob/../ann", "bob:ann"]), (OTHER_ANN, [f"acme:{SESSION}", "../acme:ann"])]:
        for path in (f"/entities/user/{quote(key, safe='')}" for key in keys):
            answers = [http.get(path + end, headers=who) for end in ("", "/pending", "/failed")]
            answers += [http.post(path + end, json={"message": "Digest"}, headers=who) for end in ("/tell", "/ask")]
            answers += [http.post(f"{path}/unschedule", json={"name": "mine"}, headers=who)]
            assert {each.status_code for each in [*answers, http.delete(path, headers=who)]} == {403}
        assert http.get("/entities", headers=who).json()["entities"] == []
    assert http.get("/entities/user/ann", headers=OTHER_ANN).json()["state"] == {"facts": {}}
    assert http.delete("/entities/user/ann", headers=OTHER_ANN).status_code == 204
    assert http.get("/entities/user/ann").status_code == 401


def test_no_session_id_reaches_another_entity(with_secret):
    http = with_secret.http
    for who in (BOB, OTHER_ANN):
        for session in (SESSION, f"acme:{SESSION}", f"../acme:{SESSION}"):
            path = f"/sessions/{quote(session, safe='')}"
            answers = [http.get(path + end, headers=who) for end in ("", "/events", "/stream", "/timeline/stream")]
            answers += [http.post(f"{path}/send", json={"data": "hi"}, headers=who), http.delete(path, headers=who)]
            assert {each.status_code for each in answers} <= {403, 404}
            assert http.post("/runs", json={"session": session}, headers=who).is_client_error
        assert http.get("/sessions", headers=who).json()["sessions"] == []

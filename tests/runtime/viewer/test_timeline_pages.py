"""The file that `tellask show` writes, and the route that serves the page. No browser is needed."""

import json
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import quote

import pytest
from cli_support import STORE, project  # noqa: F401
from fastapi import FastAPI
from starlette.testclient import TestClient
from support import events, finish, topology
from viewed import CLERK, MARKUP, SHOP, app

import tellask

ECHO = topology(main=lambda ctx, input: input)


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.log = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.tags and self.tags[-1][1].get("id") == "log":
            self.log += data


def record(*sessions, input=None):
    with tellask.System(STORE) as system:
        for session in sessions:
            finish(system, ECHO, input, session=session)
        return events(system, sessions[-1])


@pytest.fixture
def cli(project):  # noqa: F811
    return project.call


def test_the_file_holds_the_whole_log_as_data_and_names_nothing_outside(cli):
    log = record(MARKUP, input=MARKUP + "\n\u2028\\<")
    text = cli("show", "-o", "-").out
    page = Parsed(text)
    session, *lines = map(json.loads, page.log.strip().split("\n"))
    assert (session, lines[0]["input"]) == (MARKUP, log[0].input)
    assert [line["seq"] for line in lines] == [event.seq for event in log]
    assert [line["update"].get("run_status") for line in lines] == ["running", None, None, "completed"]
    assert "<!--" not in text
    assert text.lower().count("</script") == 3
    addresses = [value for _, given in page.tags for name, value in given.items() if name in ("src", "href")]
    assert [each for each in addresses if not each.startswith("#")] == ["data:,"]
    (policy,) = (given["content"] for _, given in page.tags if "http-equiv" in given)
    assert "default-src 'none'" in policy
    assert "connect-src 'none'" in policy
    assert "unsafe" not in policy


def test_each_session_gets_a_file_of_its_own_in_this_folder(cli):
    sessions = ["ticket-1", "a/b", "a:b", "../up", "-rf", "..", "x" * 200, "\N{SNOWMAN}"]
    record(*sessions)
    names = [cli("show", "--", session).out.strip() for session in sessions]
    assert names[0] == "ticket-1.html"
    assert sorted(names) == sorted(path.name for path in Path().glob("*.html"))
    assert all(name[0].isalnum() for name in names)


def test_the_latest_session_is_the_default(cli):
    record("old", "new")
    assert cli("show").out == "new.html\n"
    assert cli("show", "old", "-o", "mine.html").out == "mine.html\n"
    assert Parsed(Path("mine.html").read_text(encoding="utf-8")).log.startswith('"old"')


@pytest.mark.parametrize(
    ("arguments", "message"), [(["nope"], "no session 'nope'"), (["s", "-o", "no/s.html"], "folder does not exist")]
)
def test_a_wrong_call_writes_nothing(cli, arguments, message):
    record("s")
    ended = cli("show", *arguments)
    assert ended.status == 2
    assert message in ended.err
    assert not list(Path().glob("*.html"))


def test_the_served_page_needs_no_token_holds_no_data_and_cannot_be_framed():
    with TestClient(app(token="sesame")) as http:
        http.post("/runs?wait=true", json={"session": "private-1"}, headers={"Authorization": "Bearer sesame"})
        response = http.get("/")
        assert (response.status_code, response.headers["content-type"]) == (200, "text/html; charset=utf-8")
        assert "private-1" not in response.text
        assert "sesame" not in response.text
        assert response.headers["x-frame-options"] == "DENY"
        assert "frame-ancestors 'none'" in response.headers["content-security-policy"]
        for path in ("/sessions", "/sessions/", "/sessions/private-1/stream", "/sessions/private-1/timeline/stream"):
            assert http.get(path).status_code == 401


def test_a2a_keeps_its_post_at_the_root_and_its_token():
    with TestClient(tellask.App(SHOP, system=tellask.System("memory", {"default": CLERK}), token="t")) as http:
        assert http.get("/").status_code == 200
        assert http.post("/", json={}).status_code == 401
        assert http.post("/", json={}, headers={"Authorization": "Bearer t"}).json()["jsonrpc"] == "2.0"


def test_the_page_is_refused_under_a_foreign_host_name_as_the_api_is():
    with TestClient(app()) as http:
        assert http.get("/", headers={"Host": "elsewhere.example"}).status_code == 403


@pytest.mark.parametrize("path", ["/agents", "/agents/"])
def test_the_page_is_served_under_a_prefix(path):
    agents = app(token="t")
    host = FastAPI(lifespan=agents.lifespan)
    host.mount("/agents", agents)
    for client in (TestClient(host), TestClient(app(token="t"), root_path="/agents")):
        with client as http:
            assert "<title>tellask</title>" in http.get(path).text
            assert http.get("/agents/sessions").status_code == 401


@pytest.mark.parametrize("prefix", ["", "/agents"])
def test_a_session_with_a_slash_is_reached_escaped_and_needs_the_token(prefix):
    agents = app(token="t")
    host = FastAPI(lifespan=agents.lifespan)
    host.mount("/agents", agents)
    with TestClient(host if prefix else agents) as http:
        for session in ("a/b", "a/events", "/é/", "50%", "a/.well-known/agent-card.json"):
            finish(agents.system, SHOP, session=session)
            path = f"{prefix}/sessions/{quote(session, safe='')}"
            assert http.get(path).status_code == 401
            assert http.get(path, headers={"Authorization": "Bearer t"}).json()["session"] == session
            assert http.get(f"{path}/events", headers={"Authorization": "Bearer t"}).json()["events"]


@pytest.mark.parametrize(
    ("limit", "says"), [("MAX_SAVED_EVENTS", "has 4 events"), ("MAX_SAVED_BYTES", "MiB of events")]
)
def test_a_session_that_is_too_large_for_a_page_is_refused(cli, monkeypatch, limit, says):
    record("s")
    monkeypatch.setattr(f"tellask.runtime.viewer.page.{limit}", 2)
    refused = cli("show", "-o", "large.html")
    assert (says in refused.err, "tellask log --branch" in refused.err) == (True, True)
    assert not Path("large.html").exists()

"""Who may read /metrics, and how it lives beside other apps and a host's own metrics."""

import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import prometheus_client
import pytest
from fastapi import FastAPI, HTTPException, Response
from starlette.testclient import TestClient
from support import WAIT
from support.metrics import Scraped, serving

import tellask
from tellask.actors.services.metrics.figures import Metric
from tellask.runtime.server.metrics.exposition import METRICS


async def echo(ctx, input):
    return input


ECHO = tellask.Topology(name='say "it"\\', agents={"main": tellask.Function(run=echo)})
OPS = {"x-role": "ops"}


def is_ops(request):
    return request.headers.get("x-role") == "ops"


def test_it_is_prometheus_text_that_openapi_describes_and_a_drain_refuses():
    with serving(ECHO) as app:
        assert app.get("/metrics").headers["content-type"] == "text/plain; version=0.0.4; charset=utf-8"
        assert app.scrape()("runs_started_total", topology=ECHO.name) == 0
        described = app.get("/openapi.json").json()["paths"]["/metrics"]["get"]
        assert list(described["responses"]["200"]["content"]) == ["text/plain"]
        assert app.get("/metrics", headers={"host": "elsewhere.example"}).status_code == 403
        drained = app.app.drain()
        assert app.get("/metrics").status_code == 503
        drained.get(WAIT)


def test_a_token_is_needed_also_by_whom_the_host_allows():
    with serving(ECHO, token="secret", authorize_metrics=is_ops) as app:
        token = {"authorization": "Bearer secret"}
        assert [app.get("/metrics", headers=each).status_code for each in (OPS, token, OPS | token)] == [401, 403, 200]


@pytest.mark.parametrize("guard", [{"tenant": lambda request: "ann"}, {"authorize": lambda *asked: True}])
def test_an_app_that_tells_its_callers_apart_shows_nobody_the_whole_server(guard):
    with serving(ECHO, **guard) as app:
        response = app.get("/metrics")
    assert response.status_code == 403
    assert "authorize_metrics" in response.json()["error"]["message"]


def test_a_scraper_needs_no_tenant_and_gets_no_other_right():
    with serving(ECHO, tenant=lambda request: request.headers.get("x-user"), authorize_metrics=is_ops) as app:
        assert app.post("/runs?wait=true", headers={"x-user": "ann"}).json()["status"] == "completed"
        assert app.get("/metrics", headers={"x-user": "ann"}).status_code == 403
        assert app.get("/sessions", headers=OPS).status_code == 401
        assert app.scrape(headers=OPS)("runs_finished_total") == 1


def test_a_wrong_kind_of_answer_lets_nobody_in(caplog):
    answers = iter([(False, "no"), HTTPException(403), is_ops])
    with serving(ECHO, authorize_metrics=lambda request: next(answers)) as app:
        assert [app.get("/metrics").status_code for _ in range(3)] == [403] * 3
    assert "`authorize_metrics` lets nobody in" in caplog.text
    with pytest.raises(tellask.Refused, match="`authorize_metrics` must be a function"):
        tellask.App(ECHO, authorize_metrics=True)


def test_two_apps_and_their_host_each_have_figures_of_their_own():
    agents = tellask.App(ECHO, system=tellask.System("memory"), a2a=False)
    host = FastAPI(lifespan=agents.lifespan)
    host.mount("/agents", agents)

    @host.get("/metrics")
    async def both():
        return Response(prometheus_client.generate_latest().decode() + await agents.metrics())

    with TestClient(host, "http://localhost") as http, serving(ECHO) as other:
        assert http.post("/agents/runs?wait=true").json()["status"] == "completed"
        own, joined = (Scraped(http.get(path).text) for path in ("/agents/metrics", "/metrics"))
        assert [each("runs_started_total") for each in (own, joined, other.scrape())] == [1, 1, 0]
        assert (own("python_info"), joined("python_info")) == (None, 1)
    assert b"tellask" not in prometheus_client.generate_latest()


@pytest.mark.slow
def test_an_app_serves_all_else_without_prometheus_client():
    program = """
import sys
sys.modules["prometheus_client"] = None
import tellask
from starlette.testclient import TestClient
topology = tellask.Topology(agents={"main": tellask.Function(run=lambda ctx, input: 1)})
with TestClient(tellask.App(topology, system=tellask.System("memory"), a2a=False), "http://localhost") as http:
    print(http.post("/runs?wait=true").json()["status"], http.get("/metrics").text)
"""
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=WAIT, check=True)
    assert said.stdout.startswith("completed")
    assert "prometheus-client" in said.stdout


def test_the_manual_lists_every_metric_with_its_labels():
    page = (Path(__file__).parents[3] / "docs" / "metrics.md").read_text(encoding="utf-8")
    tables = page[page.index("## The metrics") : page.index("### Labels")]
    rows = [[re.findall(r"`(\w+)`", cell) for cell in line.split("|")[1:3]] for line in tables.splitlines()]
    listed = {name: tuple(row[1]) for row in rows if row for name in row[0]}
    assert listed == {name: about.labels for name, about in METRICS.items()}
    assert set(listed) == set(get_args(Metric))

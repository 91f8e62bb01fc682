"""The side-by-side benchmark still runs. Peers are left out, since each takes an environment of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(__file__).parents[2] / "benchmarks" / "peers" / "run.py"


@pytest.mark.slow
def test_each_work_runs_at_a_small_scale_and_finds_its_events_in_the_log(tmp_path):
    saved = tmp_path / "results.json"
    options = ["--systems", "tellask,disk", "--scale", "0.01", "--repeats", "1", "--save", saved]
    ended = subprocess.run([sys.executable, RUN, *options], capture_output=True, text=True, timeout=110)
    assert ended.returncode == 0, ended.stderr
    samples = json.loads(saved.read_text())["samples"]
    counts = {work: samples[work]["tellask"][0]["count"] for work in ("sqlite", "http", "crowd")}
    assert counts == {"sqlite": 100, "http": 8, "crowd": 1000}

"""The side-by-side benchmark. Peers and the first release are left out, since each takes an environment of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(__file__).parents[2] / "benchmarks" / "peers" / "run.py"


def bench(*options):
    ended = subprocess.run([sys.executable, RUN, *options], capture_output=True, text=True, timeout=110)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def measured(folder, only, systems, *options):
    saved = folder / "results.json"
    bench("--only", only, "--systems", systems, "--scale", "0.01", "--save", saved, *options)
    return json.loads(saved.read_text())["samples"]


@pytest.mark.slow
def test_each_kind_of_work_runs_at_a_small_scale_and_finds_its_events_in_the_log(tmp_path):
    counts = {"sqlite": 100, "turns": 8, "http": 8, "sessions": 100, "crowd_gc": 1000, "entities": 20}
    samples = measured(tmp_path, ",".join(counts), "tellask,limit", "--repeats", "1", "--window", "0")
    for system in ("tellask", "limit"):
        assert {work: samples[work][system][0]["count"] for work in counts} == counts


@pytest.mark.slow
def test_two_workers_answer_each_run(tmp_path):
    samples = measured(tmp_path, "serve_runs", "two_workers", "--repeats", "1", "--window", "0")
    assert samples["serve_runs"]["two_workers"][0]["count"] == 20


@pytest.mark.slow
@pytest.mark.parametrize(("work", "count", "commits"), [("sqlite", 100, 10), ("in_turn", 2, 2)])
def test_rounds_fill_the_window_and_their_commits_are_counted(tmp_path, work, count, commits):
    [sample] = measured(tmp_path, work, "limit", "--repeats", "1", "--window", "0.1")[work]["limit"]
    assert sample["seconds"] >= 0.1
    assert (sample["count"], sample["commits"]) == (count * sample["rounds"], commits * sample["rounds"])


@pytest.mark.slow
def test_repeats_past_the_deadline_are_left_out(tmp_path):
    samples = measured(tmp_path, "memory", "limit", "--repeats", "3", "--window", "0", "--minutes", "0")
    assert len(samples["memory"]["limit"]) == 1


def test_a_lead_has_a_range_and_is_judged_by_the_medians(tmp_path):
    def samples(*seconds, peak_mb=0):
        return [{"rounds": 1, "count": 600, "seconds": each, "base_mb": 30, "peak_mb": peak_mb} for each in seconds]

    by_work = {
        "memory": {"tellask": samples(1, 2, 3), "first": samples(3, 3, 4), "autogen": samples(60), "adk": samples(12)},
        "steps": {"tellask": samples(1, 2), "autogen": samples(6), "adk": samples(9)},
        "crowd": {"tellask": samples(2, peak_mb=530), "first": samples(2, peak_mb=430)},
    }
    results = {"machine": "", "scale": 1, "window_seconds": 2, "versions": {}, "seconds": dict.fromkeys(by_work, 1)}
    saved = tmp_path / "results.json"
    saved.write_text(json.dumps({**results, "samples": by_work}))
    text = bench("--load", saved)
    assert "over Release 0.1.0, in speed: 1.50 (1.00 to 4.00); target 1.3: met" in text
    assert "over Google ADK, in speed: 6.00 (4.00 to 12.0)" in text
    assert "over AutoGen core, in speed: 4.00 (3.00 to 6.00)" in text
    assert "5.12 KB each, above 30 MB" in text
    assert "over Release 0.1.0, in memory: 0.800; target 1: missed" in text
    row = "| 300 (200 to 600) ³ | 200 ³ | 10.0 ¹ | 50.0 ¹ | 6.00 (4.00 to 12.0) |"
    assert row in saved.with_suffix(".md").read_text()

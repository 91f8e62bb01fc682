"""An evaluation's HTML report."""

import re

import pytest
from support import topology
from support.chromium import browser, page  # noqa: F401

from tellask import Function
from tellask.runtime.evaluation import page as report
from tellask.testing import evaluate

MARKUP = '</pre><script>document.title = "run"</script><img src="http://127.0.0.1:1/x"> &amp;'


@pytest.fixture
def compared(system, tmp_path):
    """The report of two evaluations, each of which is given as an output and a score for each input."""

    def compared(before, after):
        for outcomes, options in (before, {"session": MARKUP}), (after, {"baseline": MARKUP}):
            tested = topology(main=Function(run=lambda ctx, input, outcomes=outcomes: outcomes[input][0]))

            def score(output, input, outcomes=outcomes):
                return {"score": outcomes[input][1], "reason": output}

            cases = [{"input": input, "expected": input} for input in outcomes]
            evaluate(tested, cases, score=score, system=system, report=tmp_path / "r.html", **options)
        return tmp_path / "r.html"

    return compared


def test_each_case_is_in_one_section_and_long_lists_and_texts_are_cut(compared, monkeypatch):
    monkeypatch.setattr(report, "MAX_CASES", 2)
    before = {f"worse {n}": ("x", n + 1) for n in range(3)} | dict.fromkeys(["up", "other", "same"], ("x", 0))
    after = dict.fromkeys(before, ("x", 0)) | {"up": ("x", 1), "other": (f"a{'-' * 10**5}z", 0), "new": (MARKUP, 0)}
    html = compared(before, after).read_text()
    sections = {each.split('"')[0]: re.findall(r"<h3>Case (\d)", each) for each in html.split('<section id="')[1:]}
    assert sections == {"worse": ["3", "2"], "better": ["4"], "changed": ["5"], "new": ["7"], "rest": ["6"]}
    assert "The first 2 of 3." in html
    assert re.search(r"a-+\n\[98,002 characters are left out\]\n-+z", html)
    assert (len(html) < 15_000, "<script" in html, "<img" in html) == (True, False, False)


@pytest.mark.browser
def test_in_a_browser_text_stays_text_and_the_sides_fit_any_width(compared, page):  # noqa: F811
    page.goto(compared({MARKUP: ("w" * 500, 1)}, {MARKUP: (MARKUP, 0)}).as_uri())
    was, now = page.locator("#worse .pair").last.locator("pre").all()
    assert (now.inner_text(), len(page.urls)) == (MARKUP, 1)
    assert was.bounding_box()["y"] == now.bounding_box()["y"]
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.set_viewport_size({"width": 360, "height": 640})
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light

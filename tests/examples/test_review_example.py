"""The review example, run as its header says, against the mock provider."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import WAIT
from support.provider import PROTOCOLS, Answer, Call, Provider, provider_of

EXAMPLE = Path(__file__).parents[2] / "examples" / "review" / "review.yaml"


def respond(request):
    if not request.results:
        return Answer(calls=[Call("get_license", {"package": request.prompt.split('"')[1]})])
    return "I cannot\ntell." if "PackageNotFoundError" in request.results[0] else "It allows commercial use."


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.slow
def test_the_report_has_each_package_with_what_the_tool_found_and_the_verdict(tmp_path, protocol):
    route, limit = ("/v1/responses", "max_output_tokens") if protocol == "responses" else ("", "max_tokens")
    with Provider(respond) as provider:
        command = [sys.executable, "-c", "from tellask.cli import main; main()", "run", EXAMPLE, "Pykka, absent click"]
        options = ["--model", f"{provider_of(protocol)}/local", "--base-url", provider.url + route]
        done = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True, timeout=WAIT)
    assert done.returncode == 0, done.stderr
    header, _, absent, click, pykka = (line.strip("| ").split(" | ") for line in done.stdout.splitlines())
    assert header == ["Package", "Declared license", "Verdict"]
    assert absent == ["absent", "not found", "I cannot tell."]
    assert (click[0], click[1][:3], click[2]) == ("click", "BSD", "It allows commercial use.")
    assert (pykka[0], pykka[1][:6], pykka[2]) == ("pykka", "Apache", "It allows commercial use.")
    sent = [(each.protocol, each.body["model"], each.body[limit], each.tools) for each in provider.requests]
    assert sent == [(protocol, "local", 60, ["get_license"])] * 6

"""Inputs on which a parser once failed."""

import pytest
from fuzz_targets import TARGETS
from support.capped import capped

LONG = {
    "model_reply": b"retry in " + b"1" * 200_000 + b"x",
    "yaml_topology": b"a: 1\nb" + b" " * 500_000 + b"\nc: 1",
}


def accepted():
    return [TARGETS[name][0](data) for name, data in LONG.items()]


@pytest.mark.slow
def test_a_long_run_of_one_character_takes_linear_time():
    assert not any(capped(accepted))


def test_a_wait_too_long_for_a_number_is_not_taken_as_endless():
    assert not TARGETS["model_reply"][0](b"retry in " + b"9" * 400 + b"s")


def test_a_saved_log_whose_run_has_no_id_is_refused():
    started = b'{"kind":"run_started","seq":1,"time":1,"run":"","branch":"","topology":"t","input":null}'
    assert not TARGETS["saved_log"][0](started)


def test_half_a_surrogate_pair_in_a_calls_id_can_be_logged():
    call = rb'{"type": "tool_use", "id": "\ud83d", "name": "f", "input": {}}'
    assert TARGETS["model_reply"][0](b'{"content": [%s], "stop_reason": "tool_use"}' % call)

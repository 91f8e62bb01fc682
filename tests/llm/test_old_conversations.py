"""A conversation that the first release stored goes on over each protocol."""

import shutil
from pathlib import Path

import pytest
from provider import PROTOCOLS, Provider
from support import completed, finish, topology

import tellask

GOLDEN = Path(__file__).parents[1] / "golden" / "format1.db"


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_conversation_in_an_old_store_goes_on(tmp_path, protocol):
    with Provider("Fine.") as provider, tellask.System(shutil.copy(GOLDEN, tmp_path)) as system:
        result = finish(
            system, topology(clerk=tellask.LLM()), "And?", session="finished", model=provider.spec(protocol)
        )
    assert (completed(result), provider.requests[0].results) == ("Fine.", ["refunded 30", "refunded 70"])

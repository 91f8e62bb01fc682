"""docs/limits.md has the figures that the code enforces."""

import re
from importlib import import_module
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs/limits.md").read_text(encoding="utf-8")
UNITS = {"MiB": 1 << 20, "days": 86_400, "years": 365 * 86_400}

CONSTANTS = {
    "One value as JSON": "topology.values:MAX_BYTES",
    "Nesting of a value": "topology.values:MAX_DEPTH",
    "An integer": "topology.plain:MAX_DIGITS",
    "An error's message": "actors.log.failure:MAX_TEXT",
    "Exception groups": "actors.log.raised:MAX_GROUP_DEPTH",
    "A session's or": "runtime.arguments:MAX_ID_LENGTH",
    "An entity's key": "topology.entity_keys:MAX_KEY_LENGTH",
    "A timer's name": "topology.timing:MAX_NAME_LENGTH",
    "A tool's name": "topology.functions.tool_names:MAX_NAME_LENGTH",
    "A file that is read whole": "topology.values:MAX_BYTES",
    "What a gzipped file": "runtime.files.archives:MAX_GZIP_EXPANSION",
    "What a workbook": "runtime.files.archives:MAX_ZIP_EXPANSION",
    "Delimiters": "runtime.files.rows:MAX_ROW_DELIMITERS",
    "Empty cells": "runtime.files.tables:MAX_OMITTED_CELLS",
    "Cases in one section": "runtime.evaluation.page:MAX_CASES",
    "Distinct results": "runtime.evaluation.page:MAX_TRIALS",
    "One text in it": "runtime.evaluation.page:MAX_CHARACTERS",
    "A line of a file": "topology.values:MAX_BYTES",
    "A row of a table": "runtime.files.rows:MAX_STREAMED_ROW",
    "Results that wait": "actors.agents.flow.streaming.map:MAX_UNDELIVERED",
    "Items that wait": "actors.agents.flow.streaming.map:MAX_WAITING",
    "A file |": "topology.load.files:MAX_FILE_BYTES",
    "Nesting in a file": "topology.load.nodes:MAX_DEPTH",
    "Values in a file": "topology.load.nodes:MAX_VALUES",
    "Values that YAML": "topology.load.yaml_syntax:MAX_ALIASED",
    "Text that YAML": "topology.load.yaml_syntax:MAX_ALIASED_CHARACTERS",
    "Mistakes": "topology.load.nodes:MAX_PROBLEMS",
    "Steps of one": "topology.templates.budget:MAX_STEPS",
    "A text, list": "topology.templates.budget:MAX_SIZE",
    "A number that it computes": "topology.templates.budget:MAX_DIGITS",
    "Tools that a": "runtime.chat_arguments:MAX_CLIENT_TOOLS",
    "Calls that one reply": "runtime.server.chat_api.waiting:MAX_WAITS_SHOWN",
    "Appends that": "actors.agents.function.execution:MAX_OUTSTANDING",
    "Time for a stopped": "actors.agents.branch:UNWIND_SECONDS",
    "Crashes in a row": "actors.services.recovery:MAX_CUT_OFFS",
    "Time to connect |": "runtime.models.client:_CONNECT_SECONDS",
    "Time for a reply": "runtime.models.client:MAX_REPLY_SECONDS",
    "Size of a reply": "runtime.models.protocols.decoder:MAX_REPLY_BYTES",
    "A provider's": "actors.services.limiter:MAX_RETRY_AFTER_SECONDS",
    "Mailboxes served": "actors.services.delivery:MAX_ACTIVE",
    "How long a request id": "actors.services.senders:RECEIPT_SECONDS",
    "A delay": "topology.timing:MAX_SECONDS",
    "JSON values in a body": "runtime.server.body:MAX_VALUES",
    "Nesting of a body": "runtime.server.body:MAX_NESTING",
    "Time for each": "runtime.server.body:PIECE_SECONDS",
    "All bodies": "runtime.server.body:MAX_ARRIVING_BYTES",
    "Items in a page": "runtime.server.documents:MAX_PAGE",
    "Time that `?wait": "runtime.server.caller:RESUME_SECONDS",
    "Sessions that a page": "runtime.server.routes.inbox:MAX_SESSIONS",
    "Bytes of a page of the inbox": "runtime.server.routes.inbox:MAX_PAGE_BYTES",
    "A run's input in the inbox": "runtime.server.routes.inbox:MAX_INPUT_BYTES",
    "Tasks that an A2A": "runtime.server.run_list:MAX_COUNTED",
    "The same, with": "runtime.server.run_list:MAX_COUNTED_BY_HOST",
    "A page of events": "actors.services.store:PAGE_BYTES",
    "Events in the page": "runtime.viewer.page:MAX_SAVED_EVENTS",
    "Bytes of events": "runtime.viewer.page:MAX_SAVED_BYTES",
    "Events kept": "actors.services.subscriber:MAX_BUFFERED",
    "Bytes kept": "actors.services.subscriber:MAX_BUFFERED_BYTES",
    "Unread events": "actors.services.subscriber:MAX_FINAL_PAGE",
    "Their size": "actors.services.subscriber:MAX_FINAL_BYTES",
    "Wait for another writer": "runtime.stores.sqlite.database:BUSY_SECONDS",
    "Wait for the process": "actors.session.phases.relaying:PATIENCE_SECONDS",
    "Waiting runs": "actors.services.run_cache:MAX_BYTES",
    "Outage of the store": "actors.session.reading:OUTAGE_SECONDS",
    "Time to connect to PostgreSQL": "runtime.stores.postgres.database:_CONNECT_SECONDS",
    "Time for a remote agent's card": "runtime.a2a.client.client:SILENCE_SECONDS",
    "Outage of a": "runtime.a2a.client.client:OUTAGE_SECONDS",
    "Time to connect to a": "runtime.cluster.driver.dispatcher:CONNECT_SECONDS",
    "Time for a Ray worker": "runtime.cluster.driver.channel:START_SECONDS",
    "Ray workers that die": "runtime.cluster.driver.proxy:MAX_DEATHS",
}
"""By how their row starts."""


@pytest.mark.parametrize("start", CONSTANTS)
def test_a_fixed_limit_is_as_the_page_says(start):
    module, _, name = CONSTANTS[start].partition(":")
    if ".cluster." in module:
        pytest.importorskip("ray")
    if ".postgres." in module:
        pytest.importorskip("psycopg")
    [row] = [line for line in PAGE.splitlines() if f"| {start}" in line]
    number, unit = re.match(r" ([\d,]+) (\w*)", row.split("|")[3]).groups()
    assert int(number.replace(",", "")) * UNITS.get(unit, 1) == getattr(import_module(f"tellask.{module}"), name)

"""Three processes host one bank, and are killed and frozen at random."""

import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from bank_host import ACCOUNTS, BANK, OPENING
from support import WAIT, events
from support.entities import check_logs

import tellask

HOPS = 25
FROZEN_SECONDS = 1.5
"""Longer than a lease on PostgreSQL. On SQLite a frozen process keeps its locks, so it has to be thawed in time."""


def start_host(store):
    return subprocess.Popen([sys.executable, Path(__file__).with_name("bank_host.py"), store], stdin=subprocess.PIPE)


def wait_for_progress(system, store, count):
    """False if there is nothing left to do."""
    deadline, before = time.monotonic() + 2 * WAIT, sum(info.events for info in system.sessions().get(WAIT))
    while any(each.pending or each.busy for each in system.entities().get(WAIT)):
        if sum(info.events for info in system.sessions().get(WAIT)) >= before + count:
            return True
        for info in system.sessions("paused").get(WAIT):  # It was cut off three times in a row, by chance.
            with tellask.System(store) as other:
                other.resume(BANK, info.session).accepted().get(WAIT)
        assert time.monotonic() < deadline, [each for each in system.entities().get(WAIT) if each.pending or each.busy]
        time.sleep(0.05)
    return False


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "kind", [pytest.param("sqlite", marks=pytest.mark.slow), pytest.param("postgres", marks=pytest.mark.postgres)]
)
def test_money_is_conserved_and_each_senders_order_is_kept(kind, request, tmp_path):
    store = str(tmp_path / "bank.db") if kind == "sqlite" else request.getfixturevalue("postgres").url(lease=1)
    chance = random.Random(1)
    with tellask.System(store) as system:
        opening = {"from": "outside", "number": 1, "amount": OPENING, "hops": HOPS}
        for ack in [system.entity(BANK, "account", n).tell(opening) for n in range(ACCOUNTS)]:
            ack.get(WAIT)
    hosts, faults = [start_host(store) for _ in range(3)], 0
    try:
        with tellask.System(store) as reader:
            while wait_for_progress(reader, store, chance.randint(500, 1500)):
                faults, n = faults + 1, chance.randrange(3)
                if chance.random() < 0.3:
                    hosts[n].send_signal(signal.SIGSTOP)
                    time.sleep(FROZEN_SECONDS)
                    hosts[n].send_signal(signal.SIGCONT)
                else:
                    hosts[n].kill()
                    hosts[n].communicate()
                    hosts[n] = start_host(store)
    finally:
        for host in hosts:
            host.kill()
            host.communicate()
    with tellask.System(store) as system:
        found = system.entities().get(WAIT)
        books = [system.status(each.session).get(WAIT).state["books"] for each in found]
        assert sum(each["balance"] for each in books) == ACCOUNTS * OPENING
        assert sum(each.get("out_of_order", 0) for each in books) + sum(each.failed for each in found) == 0
        assert sum(sum(each.get("received", {}).values()) for each in books) == ACCOUNTS * (HOPS + 1)
        cut_off = [e for each in found for e in events(system, each.session, "run_suspended") if e.error]
        assert (faults >= 4, len(cut_off) > 0) == (True, True)
        check_logs(system)

"""The shop, the market and the group chat."""

from collections import Counter

import pytest
from cli_support import EXAMPLES
from support import WAIT, completed, events, wait_for_event

import tellask
from tellask.testing import ScriptedModel, VirtualClock

MARKET = tellask.load(EXAMPLES / "market/topology.yaml")


def test_orders_share_the_stock_and_an_unpaid_one_gives_its_item_back_after_a_restart(tmp_path):
    shop, clock = tellask.load(EXAMPLES / "shop/topology.yaml"), VirtualClock()
    with tellask.System(tmp_path / "shop.db", clock=clock) as system:
        system.entity(shop, "stock", "A1").tell({"change": 5})
        orders = [system.entity(shop, "order", n) for n in range(20)]
        answers = [each.get(WAIT) for each in [order.ask({"do": "place", "sku": "A1"}) for order in orders]]
        assert Counter(answers) == {"placed": 5, "sold out": 15}
        paid, unpaid = (n for n in [n for n, answer in enumerate(answers) if answer == "placed"][:2])
        assert orders[paid].ask({"do": "pay"}).get(WAIT) == "paid"
    with tellask.System(tmp_path / "shop.db", clock=clock) as system:
        stock = system.entity(shop, "stock", "A1")
        clock.advance(15 * 60 - 1).get(WAIT)
        assert stock.state().get(WAIT) == {"left": 0}
        clock.advance(1).get(WAIT)
        assert stock.state().get(WAIT) == {"left": 4}
        assert [system.entity(shop, "order", n).ask({"do": "pay"}).get(WAIT) for n in (paid, unpaid)] == [
            "paid",
            "expired",
        ]


def test_a_market_that_is_interrupted_ends_as_one_that_is_not(store):
    size = {"traders": 20, "ticks": 6}
    with tellask.System("memory") as system:
        whole = completed(system.start(MARKET, size, request_id="same").result().get(WAIT))
    with tellask.System(store) as system:
        system.start(MARKET, size, session="s", request_id="same")
        wait_for_event(system, "s", "emitted", 3)
    with tellask.System(store) as system:
        assert completed(system.resume(MARKET, "s").result().get(WAIT)) == whole
        traders = system.entities(MARKET).get(WAIT)
        assert [len(events(system, each.session, "run_started")) for each in traders] == [7] * 20
    assert (whole["cash"], whole["shares"], whole["trades"] > 0) == (20 * 10_000, 20 * 10, True)


@pytest.mark.slow
def test_a_thousand_traders_keep_their_cash_and_shares(system):
    result = completed(system.start(MARKET, {"ticks": 10}).result().get(10 * WAIT))
    assert (result["cash"], result["shares"], result["trades"] > 1000) == (1000 * 10_000, 1000 * 10, True)


def test_each_member_of_a_room_hears_all_once_and_remembers_it():
    def speak(request):
        heard = [line for message in request.messages if message.role == "user" for line in message.text.splitlines()]
        return f"I have heard {len(heard)}." if "Guest" in request.messages[-1].text else "PASS"

    chat = tellask.load(EXAMPLES / "group_chat/topology.yaml")
    with tellask.System("memory", models={"default": ScriptedModel({"speak": speak})}) as system:
        kitchen, hall = (system.entity(chat, "room", key) for key in ("kitchen", "hall"))
        first = "Cook: I have heard 1.\nTreasurer: I have heard 2.\nDoctor: I have heard 3."
        assert (kitchen.ask("Dinner?").get(WAIT), hall.ask("Hello").get(WAIT)) == (first, first)
        assert kitchen.ask("No oven.").get(WAIT).splitlines() == [
            "Cook: I have heard 4.",
            "Treasurer: I have heard 5.",
            "Doctor: I have heard 6.",
        ]

"""The support agent's tools. A SQLite file stands in for the payment service."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import TypedDict

import tellask

APPROVAL_ABOVE_CENTS = 100_00
LEDGER = Path(".tellask/refunds.db")


class Order(TypedDict):
    item: str
    paid_cents: int


ORDERS = {
    "A-1001": Order(item="desk lamp", paid_cents=39_00),
    "A-1002": Order(item="espresso machine", paid_cents=449_00),
}


@tellask.tool(idempotent=True)
def look_up_order(order: str) -> Order:
    """Say what was bought, and for how much.

    Args:
        order: The order's number, such as A-1001.
    """
    if order not in ORDERS:
        raise LookupError(f"there is no order {order}")
    return ORDERS[order]


# The key is the same on every attempt at one call, and the service pays once for each key. That makes the tool
# idempotent, so a call that a crash cut short can simply run again.
@tellask.tool(idempotent=True, needs_approval=lambda cents: cents > APPROVAL_ABOVE_CENTS)
def refund(ctx: tellask.Context, order: str, cents: int) -> str:
    """Pay money back to the customer. An order can be refunded only once.

    Args:
        order: The order's number.
        cents: How much to pay back, at most what was paid.
    """
    paid = look_up_order(order)["paid_cents"]
    if not 0 < cents <= paid:
        raise ValueError(f"a refund of {order} must be between 1 and {paid} cents")
    pay_back(ctx.idempotency_key, order, cents)
    return f"Refunded {cents / 100:.2f} for {order}."


def pay_back(key: str, order: str, cents: int) -> None:
    """One refund for each order, or a large one could pass unapproved as several small ones."""
    LEDGER.parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(LEDGER)) as ledger, ledger:
        ledger.execute("CREATE TABLE IF NOT EXISTS refunds (order_id TEXT PRIMARY KEY, key TEXT, cents INTEGER)")
        ledger.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", (order, key, cents))
        if ledger.execute("SELECT key FROM refunds WHERE order_id = ?", (order,)).fetchone() != (key,):
            raise ValueError(f"{order} has been refunded already")

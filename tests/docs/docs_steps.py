"""The `steps.py` that the manual's topologies name."""

import tellask


def fetch(ctx, input):
    return input


parse = checkout = keep_stock = fetch


def read_file(path: str) -> str:
    """Read a file."""
    return path


@tellask.tool(needs_approval=lambda amount: amount > 100)
def refund(amount: int) -> str:
    """Pay money back."""
    return f"paid {amount} to 4111111111111111"

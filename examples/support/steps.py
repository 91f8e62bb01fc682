"""The specialists' tools. Two tables and the session's state stand in for the account service."""

from typing import Literal, TypedDict

import tellask

PlanName = Literal["basic", "plus", "team"]


class Plan(TypedDict):
    monthly_cents: int
    quota_gb: int


class Account(TypedDict):
    plan: PlanName
    used_gb: int


PLANS: dict[PlanName, Plan] = {
    "basic": Plan(monthly_cents=3_00, quota_gb=100),
    "plus": Plan(monthly_cents=10_00, quota_gb=1000),
    "team": Plan(monthly_cents=40_00, quota_gb=5000),
}
ACCOUNTS = {"C-1": Account(plan="team", used_gb=62), "C-2": Account(plan="basic", used_gb=104)}


@tellask.tool(idempotent=True)
def look_up_account(ctx: tellask.Context, account: str) -> dict[str, object]:
    """Give an account's plan, price, quota and use.

    Args:
        account: The account's number, such as C-1.
    """
    found = _find(account)
    plan = ctx.state["plans"].get(account, found["plan"])
    return {"plan": plan, **PLANS[plan], "used_gb": found["used_gb"]}


# Setting a plan twice is the same as setting it once, so a call that a crash cut short can run again.
@tellask.tool(idempotent=True, needs_approval=True)
def change_plan(ctx: tellask.Context, account: str, plan: PlanName) -> str:
    """Move an account to another plan.

    Args:
        account: The account's number.
        plan: The new plan.
    """
    used, quota = _find(account)["used_gb"], PLANS[plan]["quota_gb"]
    if used > quota:
        raise tellask.ToolError(f"{account} holds {used} GB, and the {plan} plan allows {quota} GB.")
    ctx.set("plans", {account: plan})
    return f"{account} is now on the {plan} plan, at {PLANS[plan]['monthly_cents'] / 100:.2f} a month."


def _find(account: str) -> Account:
    if account not in ACCOUNTS:
        raise tellask.ToolError(f"There is no account {account}. Ask the customer for its number.")
    return ACCOUNTS[account]

import json

from cli_support import EXAMPLES
from support import WAIT, completed, finish

import tellask
from tellask.testing import ScriptedModel, call

SUPPORT = tellask.load(EXAMPLES / "support/topology.yaml")
NEEDS = {
    "What do I pay?": ("billing", call("look_up_account", account="C-1")),
    "Make it basic.": ("billing", call("change_plan", account="C-1", plan="basic")),
    "Uploads fail.": ("technical", call("look_up_account", account="C-2")),
    "Keep C-2 on basic.": ("billing", call("change_plan", account="C-2", plan="basic")),
    "I am C-9.": ("billing", call("look_up_account", account="C-9")),
}


def respond(request):
    """Hand the customer on until the right specialist has them, who calls one tool and repeats its result."""
    specialist, tool = NEEDS[next(message.text for message in reversed(request.messages) if message.role == "user")]
    if request.agent != specialist:
        return call(f"transfer_to_{specialist if request.agent == 'triage' else 'triage'}")
    last = request.messages[-1]
    return last.text if last.role == "tool" and last.content[0].name == tool.name else tool


def say(store, text):
    """One message, in a system of its own. Gives the result, and the agents whose model was asked."""
    model = ScriptedModel(respond)
    with tellask.System(store) as system:
        return finish(system, SUPPORT, text, model=model, session="s"), [request.agent for request in model.requests]


def decide(store, waiting, *, denial=None):
    (wait,) = waiting.waiting
    with tellask.System(store, {"default": ScriptedModel(respond)}) as system:
        run = system.resume(SUPPORT, "s")
        (run.deny(wait.id, denial) if denial else run.approve(wait.id, by="supervisor")).get(WAIT)
        return completed(run.result().get(WAIT))


def plan(store):
    return json.loads(completed(say(store, "What do I pay?")[0]))["plan"]


def test_billing_keeps_the_customer_and_changes_a_plan_once_approved_with_a_restart_at_every_step(store):
    result, asked = say(store, "What do I pay?")
    assert json.loads(completed(result)) == {"plan": "team", "monthly_cents": 4000, "quota_gb": 5000, "used_gb": 62}
    assert asked == ["triage", "billing", "billing"]

    waiting, asked = say(store, "Make it basic.")
    assert (waiting.status, asked) == ("waiting", ["billing"])
    assert [(wait.tool, wait.args) for wait in waiting.waiting] == [
        ("change_plan", {"account": "C-1", "plan": "basic"})
    ]

    assert decide(store, waiting) == "C-1 is now on the basic plan, at 3.00 a month."
    assert plan(store) == "basic"


def test_a_denied_change_leaves_the_plan_as_it_was(store):
    waiting, _ = say(store, "Make it basic.")
    assert decide(store, waiting, denial="under contract") == "The call was denied: under contract"
    assert plan(store) == "team"


def test_a_new_subject_goes_back_through_triage_to_another_specialist(store):
    say(store, "What do I pay?")
    result, asked = say(store, "Uploads fail.")
    assert (json.loads(completed(result))["used_gb"], asked) == (104, ["billing", "triage", "technical", "technical"])
    assert say(store, "Uploads fail.")[1] == ["technical", "technical"]


def test_an_unknown_account_and_a_plan_that_is_too_small_are_explained(store):
    assert completed(say(store, "I am C-9.")[0]) == "There is no account C-9. Ask the customer for its number."
    assert decide(store, say(store, "Keep C-2 on basic.")[0]) == "C-2 holds 104 GB, and the basic plan allows 100 GB."

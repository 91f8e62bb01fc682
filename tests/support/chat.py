"""A conversation that has a history, a client's tool and an edited approval."""

import tellask
from support import WAIT, check_log, completed, events, topology
from tellask.testing import ScriptedModel, call


def see_chat_through(open_system, **placement):
    """Each step is taken by the system that `open_system` then gives."""

    @tellask.tool(needs_approval=True)
    def pay(amount: int) -> str:
        """Pay."""
        return f"paid {amount}"

    def recount(request):
        return repr([request.instruction, *(message.text for message in request.messages)])

    shop = topology(main=tellask.LLM(tools=[pay], **placement))
    models = {"default": ScriptedModel({"main": ["", call("locate"), call("pay", amount=5), recount]})}
    history = [{"role": "user", "content": "I am Ann."}, {"role": "assistant", "content": "Hello."}]
    with open_system() as system:
        options = {"history": history, "instruction": "Kindly.", "tools": [{"name": "locate"}]}
        (wait,) = system.start(shop, "Pay", session="s", models=models, **options).result().get(WAIT).waiting
    with open_system() as system:
        (run := system.attach(shop, "s", models=models)).answer(wait.id, "Oslo").get(WAIT)
        (wait,) = run.result().get(WAIT).waiting
    with open_system() as system:
        (run := system.attach(shop, "s", models=models)).approve(wait.id, args={"amount": 2}).get(WAIT)
        output = completed(run.result().get(WAIT))
        *heard, _ = (message.text for message in system.conversation("s").get(WAIT))
        check_log(events(system, "s"))
    assert output == repr(["Kindly.", *heard])
    assert (heard[:-1], heard[-1].splitlines()[-1]) == (["I am Ann.", "Hello.", "Pay", "", "Oslo", ""], "paid 2")

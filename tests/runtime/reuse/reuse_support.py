from itertools import count

from support import WAIT, check_log, events, finish

import tellask
from tellask.testing import ScriptedModel

_serials = count()


def sampler(script=None):
    """A model that never gives the same text twice, so that an answer shows which request first got it."""

    def reply(request):
        return (script and script(request)) or f"{request.messages[-1].text} -> {next(_serials)}"

    return ScriptedModel(reply)


def run(system, agents, input=None, *, model=None, **options):
    """The result, and the requests that were sent."""
    model = model or sampler()
    result = finish(system, agents, input, model=model, **options)
    check_log(events(system, result.session))
    return result, model.requests


def resume(system, agents, session, *, model=None, **options):
    model = model or sampler()
    result = system.resume(agents, session, models={"default": model}, **options).result().get(WAIT)
    check_log(events(system, session))
    return result, model.requests


def prompts(requests):
    return sorted(request.messages[-1].text for request in requests)


@tellask.tool(idempotent=True)
async def look(key: str) -> str:
    """Look something up."""
    return f"found {key}"

"""Decides which entity of a name a caller reaches, when its code names no key."""

from msgspec import UNSET

from ...topology import templates
from ...topology.entity_keys import entity_key
from ...topology.errors import TemplateError
from ...topology.views import SharedJson
from ..errors import ContextError
from ..log.state import Workspace
from .activation import RunContext
from .variables import variables_for


def key_for(run: RunContext, name: str, given: object, input: SharedJson, state: Workspace) -> str:
    """The `given` key, or else the entity's `key`, or else the caller's own if it runs in an entity of that name."""
    source = run.config.topology.entities[name].key
    try:
        if given is not UNSET:
            return entity_key(given)
        if source is not None:
            variables = variables_for(source, state, expression=True, input=input, task=run.task)
            return entity_key(templates.evaluate(source, variables))
    except (ValueError, TemplateError) as error:
        raise ContextError(f"in the {'key' if given is not UNSET else '`key`'} of {name!r}: {error}") from None
    if run.message is None or run.message.entity != name:
        raise ContextError(f"say which {name!r} is meant, with key=; that entity has no `key` of its own")
    return run.message.key

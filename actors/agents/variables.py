"""What a template, an expression or a function in their place is given."""

from typing import Any

from ...topology import templates
from ...topology.views import SharedJson
from ..log.state import StateView, Workspace


def variables_for(
    source: templates.Source, state: Workspace, *, expression: bool, **values: SharedJson
) -> dict[str, Any]:
    """Only the values that it uses are decoded."""
    used = templates.names(source, expression=expression)
    return {"state": StateView(state), **{name: value.view() for name, value in values.items() if name in used}}

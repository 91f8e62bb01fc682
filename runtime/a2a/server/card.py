"""The agent card of a topology."""

from collections.abc import Sequence
from importlib.metadata import version

from a2a import types

from ....topology.topology import Topology
from .parts import IMAGES, JSON, TEXT

_VERSION = version("tellask")


def card_of(
    topology: Topology, url: str, versions: Sequence[str], files: Sequence[str], *, bearer: bool
) -> types.AgentCard:
    root = topology.agents[topology.root]
    description = root.description or f"Runs {topology.name}."
    card = types.AgentCard(
        name=topology.name,
        description=description,
        version=_VERSION,
        supported_interfaces=[
            types.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=each) for each in versions
        ],
        capabilities=types.AgentCapabilities(streaming=True, push_notifications=False, extended_agent_card=False),
        default_input_modes=[TEXT, JSON, *IMAGES, *files],
        default_output_modes=[TEXT, JSON, *IMAGES],
        skills=[types.AgentSkill(id=topology.name, name=topology.name, description=description, tags=[topology.name])],
    )
    if bearer:
        card.security_schemes["bearer"].http_auth_security_scheme.scheme = "Bearer"
        card.security_requirements.append(types.SecurityRequirement(schemes={"bearer": types.StringList()}))
    return card

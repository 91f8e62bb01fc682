"""The A2A routes: a card and an endpoint for each topology with a root, under /a2a/NAME/, and for the first at /."""

from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from urllib.parse import quote

from a2a import types
from a2a.server.request_handlers import build_error_response
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from a2a.utils.errors import ContentTypeNotSupportedError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from ....topology.topology import Topology
from ...server.body import json_text
from ...server.caller import Caller
from ...server.guard import OpenRoute
from ...server.problems import Problem
from ...server.service import Service
from .context import CALLER, HTTP_PROBLEM, ContextBuilder
from .handler import Handler
from .parts import IMAGES, JSON, TEXT, is_json

_VERSION = version("tellask")
_PREFIX = "/a2a/{topology:path}"
_COST_PER_VALUE = 10
"""The SDK converts each JSON value to protobuf and back in Python, on the loop, so a request may have fewer."""
_BOTH = ("1.0", "0.3")
_CARDS = {"/0.3": _BOTH, "": ("1.0",)}
"""A card that offers 0.3 has that version's fields too, which 1.0's schema forbids. So it has a path of its own."""


def a2a_routes(service: Service) -> list[BaseRoute]:
    served = service.startable
    endpoints = {
        name: create_jsonrpc_routes(Handler(topology), "/", ContextBuilder(), enable_v0_3_compat=True)[0].endpoint
        for name, topology in served.items()
    }

    def topology_of(request: Request) -> Topology:
        name = request.path_params.get("topology", next(iter(served)))
        if name not in served:
            raise Problem(404, f"no topology {name!r:.80} is served over A2A")
        return served[name]

    async def card(versions: tuple[str, ...], request: Request) -> Response:
        topology, is_named = topology_of(request), "topology" in request.path_params
        if is_named and request.headers.get("a2a-version", "0.3") == "0.3":
            versions = _BOTH  # The JavaScript client drops a base URL's last segment, here `0.3`.
        url, root = request.url, quote(request.scope.get("root_path", ""))
        base = service.url or f"{url.scheme}://{url.netloc}{root}"
        path = f"/a2a/{quote(topology.name)}/" if is_named else "/"
        document = _agent_card(service, topology, base.rstrip("/") + path, versions)
        # Private, because the address in it may come from the request's own Host.
        [route] = create_agent_card_routes(document, cache_control="private, max-age=300")
        response: Response = await route.endpoint(request)
        response.headers.add_vary_header("A2A-Version")
        return response

    async def card_without_name(request: Request) -> Response:
        """Where the JavaScript client looks if it is given `/a2a/NAME` with no slash after it."""
        if len(served) > 1:
            raise Problem(404, "this server has several agents; end the address with a slash, as in /a2a/NAME/")
        request.path_params["topology"] = next(iter(served))
        return await card(_CARDS[""], request)

    async def call(request: Request) -> Response:
        request.scope[CALLER] = await Caller.of(service, request)
        endpoint = endpoints[topology_of(request).name]
        if not is_json(request.headers.get("content-type", JSON)):
            error = ContentTypeNotSupportedError(f"a request's Content-Type must be {JSON}")
            return JSONResponse(build_error_response(None, error))
        await json_text(request, cost_per_value=_COST_PER_VALUE)
        try:
            response: Response = await endpoint(request)
        except UnicodeEncodeError:  # The SDK cannot echo the request's id.
            raise Problem(400, "the request holds half of a surrogate pair, which is not a character") from None
        if problem := request.scope.get(HTTP_PROBLEM):
            response.status_code = problem.status
            response.headers.update(problem.headers)
        return response

    return [
        *(
            # A card is how a client learns that it needs a token.
            OpenRoute(prefix + infix + AGENT_CARD_WELL_KNOWN_PATH, partial(card, versions), methods=["GET", "HEAD"])
            for infix, versions in _CARDS.items()
            for prefix in ("", _PREFIX)
        ),
        OpenRoute(f"/a2a{AGENT_CARD_WELL_KNOWN_PATH}", card_without_name, methods=["GET", "HEAD"]),
        *(Route(path, call, methods=["POST"]) for path in ("/", f"{_PREFIX}/", _PREFIX)),
    ]


def _agent_card(service: Service, topology: Topology, url: str, versions: Sequence[str]) -> types.AgentCard:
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
        default_input_modes=[TEXT, JSON, *IMAGES, *service.files],
        default_output_modes=[TEXT, JSON, *IMAGES],
        skills=[types.AgentSkill(id=topology.name, name=topology.name, description=description, tags=[topology.name])],
    )
    if service.needs_token:
        card.security_schemes["bearer"].http_auth_security_scheme.scheme = "Bearer"
        card.security_requirements.append(types.SecurityRequirement(schemes={"bearer": types.StringList()}))
    return card

"""The OpenAPI 3.1 description of the routes."""

import re
from importlib.metadata import version
from types import NoneType
from typing import Any

import msgspec
from starlette.responses import Response

from ..ag_ui import routes as ag_ui_routes
from .chat_api import routes as chat_routes
from .chat_api.documents import ChatFailure
from .documents import Health, Refusal
from .metrics import route as metrics
from .operation import Operation
from .routes import entities, sessions
from .service import Service

API = (
    *sessions.OPERATIONS,
    *entities.OPERATIONS,
    *chat_routes.OPERATIONS,
    *ag_ui_routes.OPERATIONS,
    *metrics.OPERATIONS,
)

_HEADERS = {"follow": "Last-Event-ID"} | dict.fromkeys(("start", "send", "tell", "ask", "chat"), "Idempotency-Key")
_CHAT_HEADERS = {"Tellask-Session": "The session of the run.", "Tellask-Ignored": "The fields that had no effect."}
_PROBES = {"/health": "Whether the process answers.", "/ready": "Whether it takes new runs, and its store answers."}


def describe(service: Service, base: str) -> dict[str, Any]:
    used = [kind for each in API for kind in (each.types.get("query"), each.types.get("body"), *each.returns)]
    kinds = [
        kind for kind in dict.fromkeys([Refusal, ChatFailure, Health, *used]) if kind not in (None, NoneType, Response)
    ]
    schemas: dict[str, Any]
    refs, schemas = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    content = {kind: {"application/json": {"schema": ref}} for kind, ref in zip(kinds, refs, strict=True)}
    schemas["StartRun"]["properties"]["topology"] = {"enum": [*service.startable, None], "default": None}
    refusal = {"description": "The request was refused, or failed.", "content": content[Refusal]}

    paths: dict[str, Any] = {}
    for operation in API:
        returns, body = operation.returns, operation.types.get("body")
        content[Response] = {operation.media_type: {"schema": {"type": "string"}}}
        forms = {media: form for kind in returns for media, form in content.get(kind, {}).items()}
        done: dict[str, Any] = {"description": "Done."} | ({"content": forms} if forms else {})
        ended = {"204": {"description": "Nothing is left to come."}} if operation.handler is sessions.follow else {}
        failure = ChatFailure if operation.path.startswith(chat_routes.PREFIX) else Refusal
        if operation.handler is chat_routes.chat:
            done["headers"] = {
                name: {"description": text, "schema": {"type": "string"}} for name, text in _CHAT_HEADERS.items()
            }
        described: dict[str, Any] = {
            "operationId": operation.handler.__name__,
            "description": operation.handler.__doc__,
            "parameters": _parameters(operation, schemas),
            "responses": {str(operation.status): done, **ended, "default": refusal | {"content": content[failure]}},
        }
        paths.setdefault(operation.path.replace(":path}", "}"), {})[operation.method.lower()] = described
        if body:
            described["requestBody"] = {"content": content[body], "required": bool(schemas[body.__name__]["required"])}
    for path, description in _PROBES.items():
        answers = {"200": {"description": "Yes.", "content": content[Health]}, "default": refusal}
        paths[path] = {
            "get": {"operationId": path[1:], "description": description, "security": [], "responses": answers}
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "tellask", "version": version("tellask")},
        "servers": [{"url": base or "/"}],
        "paths": paths,
        "security": [{"token": []}] if service.needs_token else [],
        "components": {
            "schemas": {name: schema for name, schema in schemas.items() if not name.endswith("Query")},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}} if service.needs_token else {},
        },
    }


def _parameters(operation: Operation, schemas: dict[str, Any]) -> list[dict[str, Any]]:
    text = {"schema": {"type": "string"}}
    names = re.findall(r"\{(\w+)", operation.path)
    found: list[dict[str, Any]] = [{"name": name, "in": "path", "required": True, **text} for name in names]
    if header := _HEADERS.get(operation.handler.__name__):
        found.append({"name": header, "in": "header", "schema": {"type": "string", "minLength": 1}})
    if query := operation.types.get("query"):
        fields = schemas[query.__name__]["properties"]
        found += ({"name": name, "in": "query", "schema": schema} for name, schema in fields.items())
    return found

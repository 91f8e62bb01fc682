"""What a release promises: its names, signatures, commands, routes, file keys, events and types of error.

A line may be added to the snapshot. To remove or change one is to break programs, unless it only gains an optional
part. `python tests/contract/test_public_contract.py` writes the snapshot again.

Only what the manual names is public. So a new attribute goes either into the manual and the snapshot, or into
`INTERNAL`.
"""

import ast
import inspect
import json
import re
import typing
from pathlib import Path

import click
import msgspec
from starlette.testclient import TestClient

import tellask
import tellask.testing
from tellask.actors.log.events import Logged, ReasoningToken, Token
from tellask.actors.log.raised import Raised
from tellask.actors.log.state import Change
from tellask.actors.ports.model import Part
from tellask.cli import main
from tellask.runtime.console.text import result_json
from tellask.topology.errors import Problem
from tellask.topology.export.file_schema import file_schema

SNAPSHOT = Path(__file__).with_name("snapshot.txt")
ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"

EXPORTED = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (tellask, tellask.testing)
    for name in module.__all__
    if name != "events"
}
EVENTS = (*typing.get_args(Logged), Token, ReasoningToken)
UNNAMED = {"tellask.TopologyError.problems[]": Problem}
"""Types that users read and never need to name. Those inside events are covered by their stored fields."""

INTERNAL = {
    "AgentCalled": {"child"},
    "EffectFuture": {
        *("__iter__", "add_done_callback", "can_cancel", "error", "fail", "failure", "on_done", "ordinal", "outcome"),
        *("pipe", "position", "remove_done_callback", "resolve", "seen_at", "set", "set_exception", "set_get_hook"),
        *("was_cancelled", "watcher"),
    },
    "Entity": {"keep_seconds"},
    "EntityInfo": {"of"},
    "Failure": {"cause", "of"},
    "Future": {
        "__iter__",
        "done",
        "error",
        "fail",
        "on_done",
        "pipe",
        "resolve",
        "set",
        "set_exception",
        "set_get_hook",
    },
    "Graph": {"links"},
    "Map": {"streams"},
    "HandedOff": {"child"},
    "ModelError": {"adapted", "unavailable"},
    "PerWorker": {"args", "factory", "local"},
    "Raised": {"of", "rebuild"},
    "Report": {"log"},
    "Result": {"unread_messages", "waits"},
    "Topology": {"inputs", "outputs", "readers", "tools"},
}
"""Besides these, a spec's `children` and each field that ends in `_json` are internal."""

NOT_MADE_BY_USERS = {
    *("Ack", "Batch", "Context", "Event", "Failure", "Future", "Opaque", "Opened", "Problem", "Report", "Request"),
    *("Result", "Run", "Site", "Subscription", "ToolDefinition", "Violation", "Wait"),
    *("CallError", "Divergence", "SystemClosed", "TopologyError"),
    *("EffectFuture", "EntityInfo", "EntityMessage", "EntityRef"),
    *("Case", "Comparison", "Evaluation", "EvaluationFailed", "Trial"),
    *("Model", "SharedStore", "Store"),
}
PROTOCOLS = {"__aenter__", "__aiter__", "__await__", "__call__", "__enter__", "__iter__"}

NOT_ERROR_TYPES = {
    *("BadModule", "BadReference", "SignatureError", "TopologyError", "UnreadableFile"),  # of loading
    *("BadTable", "_BadRow"),  # of reading an input file
    *("Refused", "SystemClosed", "UnknownSession"),  # of a caller's calls
    "NotHosted",  # The delivery actor passes over such a session.
    "ProviderError",  # It becomes a plain ModelError before it leaves the client.
}


def signature(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return ""

    def bare(parameter):
        default = parameter.default
        plain = default is parameter.empty or isinstance(default, str | int | float | tuple | None)
        return parameter.replace(annotation=parameter.empty, default=default if plain else Ellipsis)

    return str(inspect.Signature([bare(each) for each in parameters if each.name != "self" and each.name[0] != "_"]))


def our_bases(value):
    return [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("tellask")]


def attributes(value):
    """Those of a class, and those that only its instances have: declared, or assigned to `self`."""
    names = set()
    for base in our_bases(value):
        names |= {*vars(base), *inspect.get_annotations(base)}
        for node in ast.walk(ast.parse(inspect.getsource(base))):
            match node:
                case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                    names.add(node.attr)
    return {name for name in names if not name.startswith("_") or name in PROTOCOLS}


def public_attributes(value):
    hidden = {"children", *INTERNAL.get(value.__name__, ())}
    return sorted(name for name in attributes(value) - hidden if not name.endswith("_json"))


def python_names():
    yield from ["tellask.__version__"] * hasattr(tellask, "__version__")
    yield from (f"tellask.events.{name}" for name in tellask.events.__all__)
    for full, value in (EXPORTED | UNNAMED).items():
        yield full + ("" if value.__name__ in NOT_MADE_BY_USERS else signature(value))
        if isinstance(value, type) and issubclass(value, Exception):
            bases = [base for base in value.__mro__[1:] if base in EXPORTED.values() or base is AssertionError]
            yield from (f"{full} is a {base.__name__}" for base in bases)
        for member in public_attributes(value):
            found = getattr(value, member, None)
            yield f"{full}.{member}{signature(found) if inspect.isroutine(found) and member[0] != '_' else ''}"


def commands():
    for name, command in sorted(main.commands.items()):
        for parameter in command.params:
            choices = parameter.type.choices if isinstance(parameter.type, click.Choice) else ()
            words = " ".join([*parameter.opts, *parameter.secondary_opts, "|".join(choices)]).strip()
            yield f"command {name} {words}{' (required)' * parameter.required}"
        yield f"command {name}"


def printed_keys():
    wait = tellask.Wait("id", "approval", "main/pay#1", "main", "pay")
    result = tellask.Result(session="s", run="r", status="paused", error=tellask.Failure("Paused", ""), waits=(wait,))
    for key, value in json.loads(result_json(result)).items():
        yield f"run --json {key}"
        inner = value[0] if isinstance(value, list) else value
        yield from (f"run --json {key}.{name}" for name in (inner if isinstance(inner, dict) else ()))


def routes():
    topology = tellask.Topology(name="NAME", agents={"main": tellask.Function(run=lambda ctx, input: input)})
    app = tellask.App(topology, system=tellask.System("memory"), a2a=True)
    with TestClient(app, base_url="http://localhost", follow_redirects=False) as http:
        description = http.get("/openapi.json").json()
        # The description leaves out the routes of A2A, so each is tried.
        ask = {"jsonrpc": "2.0", "id": 1, "method": "ListTasks", "params": {}}
        cards = [("GET", f"{version}/.well-known/agent-card.json") for version in ("", "/0.3")]
        for prefix in ("", "/a2a/NAME"):
            for method, path in [("POST", "/"), *cards]:
                if http.request(method, prefix + path, json=ask, headers={"A2A-Version": "1.0"}).status_code == 200:
                    yield f"route {method} {prefix}{path}"
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            yield f"route {method.upper()} {path}"
            for parameter in operation.get("parameters", ()):
                yield f"route {method.upper()} {path} {parameter['in']} {parameter['name']}"
    yield from keys("document", description["components"]["schemas"])


def keys(what, schemas):
    for name, schema in sorted(schemas.items()):
        for key in schema.get("properties", ()):
            yield f"{what} {name}.{key}{' (required)' * (key in schema.get('required', ()))}"


def stored():
    def fields(what, kind):
        for field in msgspec.structs.fields(kind):
            yield f"{what}.{field.encode_name}{' (required)' * field.required}"

    for what, kinds in {"event": EVENTS, "part": typing.get_args(Part)}.items():
        yield from sorted({f"{what} is tagged by {kind.__struct_config__.tag_field}" for kind in kinds})
        for kind in kinds:
            yield from fields(f"{what} {kind.__struct_config__.tag}", kind)
    for name, kind in {"error": tellask.Failure, "usage": tellask.Usage, "changes": Change, "raised": Raised}.items():
        yield from fields(f"field {name}", kind)


def error_types():
    """Read from the source: each class of error, and each name that a failure is given as text."""
    classes, named = {"TellaskError"}, set()
    paths = [path for layer in ("topology", "actors", "runtime") for path in sorted((ROOT / layer).rglob("*.py"))]
    for source in (path.read_text(encoding="utf-8") for path in paths):
        named.update(re.findall(r'\b(?:Failure|Stuck|_rejection)\(\s*"(\w+)"', source))
        named.update(re.findall(r'^TOO_MANY_FAILURES = "(\w+)"', source, re.MULTILINE))
        for name, base in re.findall(r"^class (\w+)\((\w+)", source, re.MULTILINE):
            if base in classes:
                classes.add(name)
    return sorted(named | (classes - {"TellaskError"} - NOT_ERROR_TYPES))


def contract():
    schema = file_schema()
    return [
        *python_names(),
        *commands(),
        *printed_keys(),
        *routes(),
        *keys("key", {"": schema, **schema["definitions"]}),
        *stored(),
        *(f"error type {name}" for name in error_types()),
    ]


def test_nothing_that_was_promised_has_gone_and_nothing_is_promised_by_accident():
    promised, now = set(SNAPSHOT.read_text().splitlines()), set(contract())
    assert sorted(promised - now) == [], "programs that use these would break"
    assert sorted(now - promised) == [], "document these and write the snapshot again, or list them as internal"


def test_the_manual_names_each_public_attribute():
    page = (DOCS / "python.md").read_text(encoding="utf-8")
    linked = [(DOCS / name).read_text(encoding="utf-8") for name in set(re.findall(r"\]\(([\w-]+\.md)", page))]
    code = re.findall(r"```.*?```|`[^`\n]+`", "\n".join([page, *linked]), re.DOTALL)
    words = {*re.findall(r"\w+", " ".join(code)), *PROTOCOLS}
    public = [(full, name) for full, value in (EXPORTED | UNNAMED).items() for name in public_attributes(value)]
    assert [f"{full}.{name}" for full, name in public if name not in words] == []


def test_what_the_log_holds_has_its_stored_fields_as_attributes_and_no_others():
    for kind in (*EVENTS, Change, Raised):
        fields = msgspec.structs.fields(kind)
        assert set(public_attributes(kind)) - {"kind"} == {field.encode_name for field in fields}, kind
        assert all(field.name.endswith("_json") for field in fields if field.type is msgspec.Raw), kind


def test_each_kind_of_event_has_a_public_class_whose_kind_a_checker_knows():
    classes = {getattr(tellask.events, name) for name in tellask.events.__all__ if name != "AnyEvent"}
    assert classes == set(EVENTS) == set(typing.get_args(tellask.events.AnyEvent))
    for kind in EVENTS:
        tag = kind.__struct_config__.tag
        assert inspect.get_annotations(kind)["kind"] == typing.ClassVar[typing.Literal[tag]]
        assert kind.__name__ == tag.title().replace("_", "")


def test_all_that_is_listed_as_internal_exists():
    known = {kind.__name__: kind for kind in (*EXPORTED.values(), *UNNAMED.values(), *EVENTS, Raised)}
    assert known.keys() >= NOT_MADE_BY_USERS
    for name, hidden in INTERNAL.items():
        assert hidden <= attributes(known[name]), name


def test_the_manual_has_exactly_the_types_of_error():
    table = (DOCS / "events.md").read_text(encoding="utf-8").partition("## Error types")[2]
    cells = re.findall(r"^\|.*\| (`[A-Z].*) \|$", table, re.MULTILINE)
    assert sorted(re.findall(r"\w+", " ".join(cells))) == error_types()


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(contract()) + "\n")

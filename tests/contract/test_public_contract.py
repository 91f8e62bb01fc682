"""What a release promises: its names, signatures, commands, routes, file keys and events.

A line may be added to the snapshot. To remove or change one is to break programs, unless it only gains an optional
part. `python tests/contract/test_public_contract.py` writes the snapshot again.
"""

import inspect
import typing
from pathlib import Path

import click
import msgspec
from starlette.testclient import TestClient

import tellask
import tellask.testing
from tellask.actors.events import Logged, Token
from tellask.cli import main
from tellask.topology.file_schema import file_schema

SNAPSHOT = Path(__file__).with_name("snapshot.txt")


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


def python_names():
    for module in (tellask, tellask.testing):
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            made_by_the_runtime = name in ("Context", "Run", "Subscription")
            yield full + ("" if made_by_the_runtime else signature(value))
            ours = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("tellask")]
            yield from (f"{full} is a {base.__name__}" for base in ours[1:] if issubclass(value, Exception))
            for member in sorted({member for base in ours for member in vars(base) if not member.startswith("_")}):
                found = getattr(value, member)
                yield f"{full}.{member}{signature(found) if inspect.isroutine(found) else ''}"


def commands():
    for name, command in sorted(main.commands.items()):
        for parameter in command.params:
            choices = parameter.type.choices if isinstance(parameter.type, click.Choice) else ()
            words = " ".join([*parameter.opts, *parameter.secondary_opts, "|".join(choices)]).strip()
            yield f"command {name} {words}{' (required)' * parameter.required}"
        yield f"command {name}"


def routes():
    topology = tellask.Topology(agents={"main": tellask.Function(run=lambda ctx, input: input)})
    with TestClient(tellask.App(topology, system=tellask.System("memory"), a2a=False)) as http:
        description = http.get("/openapi.json").json()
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


def events():
    for kind in (*typing.get_args(Logged), Token):
        for field in msgspec.structs.fields(kind):
            yield f"event {kind.__struct_config__.tag}.{field.encode_name}{' (required)' * field.required}"


def contract():
    schema = file_schema()
    return [*python_names(), *commands(), *routes(), *keys("key", {"": schema, **schema["definitions"]}), *events()]


def test_nothing_that_was_promised_has_gone_and_nothing_is_promised_by_accident():
    promised, now = set(SNAPSHOT.read_text().splitlines()), set(contract())
    assert sorted(promised - now) == [], "programs that use these would break"
    assert sorted(now - promised) == [], "if these are meant to be public, write the snapshot again"


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(contract()) + "\n")

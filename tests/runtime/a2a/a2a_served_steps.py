"""The agents that the A2A tests serve, and a host with tenants: `python a2a_served_steps.py FILE... --port P`."""

import argparse
import os
import socket
import sys

import tellask


async def desk(ctx, input):
    match input:
        case "ask":
            await ctx.emit("Which city?")
            return f"to {(await ctx.receive()).data}"
        case "fail":
            raise RuntimeError(f"the key {os.environ['SHOP_API_KEY']} was refused")
        case "deps":
            return ctx.deps
        case "kinds":
            return [{"type": "file", "data": "aGk=", "media_type": "text/csv", "filename": "a.csv"}, "note", {"n": 1}]
        case "large":
            return {"id": 2**60 + 1}
        case "direct":
            return {"type": "message", "content": "hello"}
        case {"repr": value}:
            return repr(value)
    return input


@tellask.tool(needs_approval=True)
def refund(amount: int) -> str:
    """Pay money back."""
    return f"paid {amount}"


def host():
    import uvicorn
    from starlette.applications import Starlette
    from starlette.routing import Mount

    parser = argparse.ArgumentParser()
    parser.add_argument("files", nargs="+")
    parser.add_argument("--port", type=int)
    options = parser.parse_args()

    def deps(tenant, session):
        if session == "broken":
            raise OSError("cannot open /srv/secret/pool")
        return f"pool of {tenant}"

    app = tellask.App(
        *map(tellask.load, options.files),
        system=lambda: tellask.System("memory"),
        token="sesame",
        tenant=lambda request: request.headers.get("x-tenant"),
        authorize=lambda request, action, session: action != "cancel" and "ann",
        deps=deps,
        max_live_runs=1,
    )
    listener = socket.create_server(("127.0.0.1", options.port))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr)
    outer = Starlette(routes=[Mount("/agents", app)], lifespan=app.lifespan)
    uvicorn.Server(uvicorn.Config(outer, log_level="warning")).run([listener])


if __name__ == "__main__":
    host()

"""A FastAPI service with an agent mounted in it. Each shop is a tenant, and only its managers decide on approvals.

    pip install fastapi uvicorn
    OPENAI_API_KEY=... uvicorn app:app --app-dir examples/fastapi_service

Ann asks and watches the answer stream, and Max approves, with the id from the `approval_requested` event:

    curl localhost:8000/agents/runs -H 'X-API-Key: ann-key' --json '{"session": "chat", "input": "Cancel A-1."}'
    curl -N 'localhost:8000/agents/sessions/chat/stream?tokens=true' -H 'X-API-Key: ann-key'
    curl localhost:8000/agents/sessions/chat/approve -H 'X-API-Key: max-key' --json '{"id": "ID"}'

Or open http://localhost:8000/agents/ and give either key.

Restart the server at any point. The run goes on, and so does the stream, given -H 'Last-Event-ID: N'.
"""

from pathlib import Path
from typing import Annotated, NamedTuple

from fastapi import Depends, FastAPI, HTTPException, Request

import tellask


class User(NamedTuple):
    name: str
    shop: str
    is_manager: bool = False


# These stand in for your own accounts and database.
USERS = {
    "ann-key": User("ann", "acme"),
    "max-key": User("max", "acme", is_manager=True),
    "zoe-key": User("zoe", "zenith", is_manager=True),
}
ORDERS = {"acme": {"A-1": "paid", "A-2": "paid"}, "zenith": {"Z-1": "paid"}}


def user_of(request: Request) -> User:
    if user := USERS.get(request.headers.get("x-api-key", "")):
        return user
    # The challenge tells the page in which header to send the key.
    raise HTTPException(401, "this needs a valid X-API-Key", {"WWW-Authenticate": 'APIKey header="X-API-Key"'})


def authorize(request: Request, action: str, session: str) -> str | None:
    """Answers with a name, so that the log says who decided."""
    user = user_of(request)
    return user.name if user.is_manager or action not in ("approve", "deny") else None


agents = tellask.App(
    tellask.load(Path(__file__).with_name("topology.yaml")),
    tenant=lambda request: user_of(request).shop,
    authorize=authorize,
    deps=lambda shop, session: ORDERS[shop],
)
app = FastAPI(lifespan=agents.lifespan)
app.mount("/agents", agents)


@app.get("/orders")
def orders(user: Annotated[User, Depends(user_of)]) -> dict[str, str]:
    return ORDERS[user.shop]

"""The live timeline. The page holds no data: it calls the API, and so is under the same rules as any client."""

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.types import Scope

from ..viewer.page import served_page


def asks_for_page(scope: Scope) -> bool:
    return scope["method"] in ("GET", "HEAD") and scope["path"].removeprefix(scope.get("root_path", "")) in ("", "/")


async def timeline(request: Request) -> Response:
    page, policy = served_page()
    headers = {
        # In a frame, another site could lure a click onto Approve.
        "Content-Security-Policy": f"{policy}; frame-ancestors 'none'",
        "X-Frame-Options": "DENY",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
        "Cache-Control": "no-store",
    }
    return HTMLResponse(page, headers=headers)

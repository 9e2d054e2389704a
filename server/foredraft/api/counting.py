"""Counts every HTTP request by its route and status, and a failed one for its model."""

from starlette.types import ASGIApp, Receive, Scope, Send

from foredraft.api.call import Call
from foredraft.workers.activity import Activity

_MODEL = "foredraft.model"
# An unknown path, or a request that was refused before its route was looked up.
_NO_ROUTE = "other"


def count_for_model(scope: Scope, name: str) -> None:
    scope[_MODEL] = name


class CountingMiddleware:
    def __init__(self, app: ASGIApp, activity: Activity) -> None:
        self._app = app
        self._activity = activity
        self._paths: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
        try:
            call = Call.of(scope)
        except KeyError:
            # A CORS preflight is answered before it becomes a call.
            return
        self._activity.http_requests[self._route(scope), call.status] += 1
        if _MODEL in scope and call.error_code not in (None, "cancelled"):
            self._activity.totals_of(scope[_MODEL]).failures[str(call.error_code)] += 1

    def _route(self, scope: Scope) -> str:
        """The route's pattern, so that no client's text becomes a label."""
        if (route := scope.get("route")) is not None:
            self._paths.add(route.path_format)
            return str(route.path_format)
        return str(scope["path"]) if scope["path"] in self._paths else _NO_ROUTE

"""The page's files, and the routes behind it: the state of every model, start, stop and the explained log."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from http import HTTPStatus
from pathlib import Path
from typing import Any

from aiohttp import web

from sparkserve.base.findings import Refusal
from sparkserve.container.supervisor.memory import host_memory
from sparkserve.gateway.access import ACTIONS
from sparkserve.gateway.errors import ApiError
from sparkserve.gateway.launcher import launcher_output
from sparkserve.gateway.model import Model
from sparkserve.gateway.pool import Pool
from sparkserve.protocol.state import boot_logs
from sparkserve.watch.nodes import floor_of

_FOLDER = Path(__file__).with_name("page")
FILES = {"/": _FOLDER / "index.html"} | {f"/page/{file.name}": file for file in _FOLDER.glob("*.*")}
"""They hold nothing about this machine, so they need no key."""
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class Dashboard:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.get(path, _serving(file)) for path, file in FILES.items()),
            web.get(f"{ACTIONS}state", self._state),
            web.get(ACTIONS + "models/{name}/log", self._log),
            web.post(ACTIONS + "models/{name}/start", self._start),
            web.post(ACTIONS + "models/{name}/stop", self._stop),
        ]

    def _model(self, request: web.Request) -> Model:
        if model := self._pool.models.get(request.match_info["name"]):
            return model
        message = f"That recipe is not listed here. This gateway serves: {', '.join(self._pool.models)}."
        raise ApiError(HTTPStatus.NOT_FOUND, "model_not_found", message)

    async def _state(self, _: web.Request) -> web.Response:
        models, (available, total) = self._pool.models.values(), host_memory()
        floors = [floor for model in models if model.server.running and (floor := floor_of(model.server))]
        memory = {
            "available_bytes": available,
            "total_bytes": total,
            "floor_bytes": max(floors, default=None),
        }
        memory_plot = {"plot": list(self._pool.lookout.free_memory)}
        return web.json_response(
            {"now": time.time(), "memory": memory | memory_plot, "models": list(map(_shown, models))}
        )

    async def _start(self, request: web.Request) -> web.Response:
        self._pool.start(model := self._model(request))
        return web.json_response(_shown(model), status=HTTPStatus.ACCEPTED)

    async def _stop(self, request: web.Request) -> web.Response:
        self._pool.stop(model := self._model(request), "it was asked to stop")
        return web.json_response(_shown(model), status=HTTPStatus.ACCEPTED)

    async def _log(self, request: web.Request) -> web.Response:
        model = self._model(request)
        text, findings = "", list(model.findings)
        if boot_logs(model.server.folder):
            try:
                text, explained = await self._pool.launcher.boot_log(model.name)
            except Refusal as refusal:
                explained = list(refusal.findings)
            findings += [each for each in explained if each.code not in {known.code for known in findings}]
        shown = [finding.as_json() for finding in findings]
        return web.json_response({"findings": shown, "launcher": launcher_output(model.name), "boot": text})


def _serving(file: Path) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
    async def serve(_: web.Request) -> web.StreamResponse:
        return web.FileResponse(file, headers=_HEADERS)

    return serve


def _shown(model: Model) -> dict[str, Any]:
    return {
        **model.listed().model_dump(),
        "model": model.recipe.model.repo,
        "status": model.status,
        "progress": model.progress,
        "boot_share": _boot_share(model),
        "kept": model.kept,
        "in_flight": model.in_flight,
        "waiting": len(model.waiting),
        "idle_seconds": time.monotonic() - model.last_used
        if model.endpoint and not model.in_flight
        else None,
        "findings": [finding.as_json() for finding in model.findings],
        "figures": asdict(model.plot[-1][1]) if model.plot and len(model.readings) > 1 else None,
        "plot": [(at, each.decode_tok_s, each.prefill_tok_s, each.kv_use) for at, each in model.plot],
    }


def _boot_share(model: Model) -> float | None:
    """How far a boot is, by the time that the last one took."""
    state = model.server.state
    if not (
        state and state.alive and model.status == "starting" and (last := sum(state.last_times.values()))
    ):
        return None
    return min((time.time() - state.status_since) / last, 0.99)

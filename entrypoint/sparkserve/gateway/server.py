"""Run the gateway: listen, adopt what runs, and serve until a signal comes."""

import asyncio
import errno
import logging
import resource
import signal
import socket
from collections.abc import Callable
from http import HTTPStatus

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from sparkserve.base.findings import Refusal, refuse
from sparkserve.gateway import record
from sparkserve.gateway.access import check_access
from sparkserve.gateway.api import Api
from sparkserve.gateway.dashboard import FILES, Dashboard
from sparkserve.gateway.errors import ApiError
from sparkserve.gateway.launcher import Launcher
from sparkserve.gateway.model import Model
from sparkserve.gateway.options import MAX_BODY_BYTES, MAX_OPEN_REQUESTS, Options
from sparkserve.gateway.pool import Pool
from sparkserve.host.servers import list_servers, look_up

log = logging.getLogger(__name__)

_HEALTH = "/health"
_GRACE_SECONDS = 5.0
"""Requests in flight at the gateway's end get twice this to finish."""
_REUSE_SECONDS = 3.0
"""vLLM closes an unused connection after five."""
_FILES_A_REQUEST = 4


def planned_models(options: Options, launcher: Launcher) -> list[Model]:
    """Plan each listed recipe, or refuse with every problem of all of them."""
    models, problems = [], []
    for name, reference in options.recipes.items():
        server = look_up(name)
        if reference is None:
            if server.record:
                models.append(Model(name, None, False, server.record.recipe, server.record.argv, server))
        elif (plan := launcher.plan(reference)).ok and plan.launch:
            argv = plan.launch.nodes[0].argv
            models.append(Model(name, reference, name in options.kept, plan.launch.recipe, argv, server))
        else:
            problems += [finding for finding in plan.findings if finding.level == "error"]
    if problems:
        raise Refusal(*dict.fromkeys(problems))
    return models


def listen(options: Options) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.address else socket.AF_INET
    try:
        return socket.create_server(
            (options.address, options.port), family=family, backlog=MAX_OPEN_REQUESTS * 2
        )
    except OSError as problem:
        if problem.errno != errno.EADDRINUSE:
            raise
    ours = (
        each.name for each in list_servers() if each.running and each.record and each.may_hold(options.port)
    )
    if name := next(ours, None):
        fix = f"Pass another --port. Or run `sparkserve stop {name}`: the gateway starts it on another port."
        raise refuse("port-in-use", f"port {options.port} is in use by the recipe {name}", fix)
    raise refuse("port-in-use", f"port {options.port} is in use by another program", "Pass another --port.")


def serve(options: Options, launcher: Launcher, on_ready: Callable[[], None]) -> None:
    """Be the gateway until SIGTERM or Ctrl-C. The models are left as they are."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (max(soft, min(hard, MAX_OPEN_REQUESTS * _FILES_A_REQUEST * 2)), hard)
    )
    with record.sole_gateway(), listen(options) as listener:
        asyncio.run(_serve(planned_models(options, launcher), options, launcher, listener, on_ready))


async def _serve(
    models: list[Model],
    options: Options,
    launcher: Launcher,
    listener: socket.socket,
    on_ready: Callable[[], None],
) -> None:
    ended = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, ended.set)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_REUSE_SECONDS),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    ) as session:
        pool = Pool(models, options, launcher, session)
        await pool.lookout.refresh()
        app = web.Application(middlewares=[_guard(options.key)], client_max_size=MAX_BODY_BYTES)
        app.add_routes(
            [web.get(_HEALTH, _health), *Api(pool, options, session).routes(), *Dashboard(pool).routes()]
        )
        runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=_GRACE_SECONDS
        )
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=MAX_OPEN_REQUESTS * 2).start()
            record.announce(
                options.address, options.port, bool(options.key), tuple(each.listed() for each in models)
            )
            on_ready()
            if adopted := [model.name for model in models if model.endpoint]:
                log.info("Already serving: %s.", ", ".join(adopted))
            async with asyncio.TaskGroup() as tasks:
                tending = tasks.create_task(pool.tend())
                await ended.wait()
                tending.cancel()
        finally:
            await runner.cleanup()


async def _health(_: web.Request) -> web.Response:
    return web.Response()


def _guard(key: str | None) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path != _HEALTH and request.path not in FILES:
                check_access(request, key)
            return await handler(request)
        except ApiError as problem:
            return problem.response()
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as problem:
            message = f"The gateway has no route {request.method} {request.path[:200]}. The API is under /v1."
            return ApiError(problem.status, "no-route", message).response()
        except ConnectionResetError:  # the client has left, so nobody reads this
            return web.Response(status=HTTPStatus.BAD_REQUEST)

    return guard

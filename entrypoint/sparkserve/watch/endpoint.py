"""Where one of this machine's servers answers, with which key, and what its `/metrics` says."""

import os
from dataclasses import dataclass, field
from http import HTTPStatus

import aiohttp

from sparkserve.base.findings import refuse
from sparkserve.base.paths import working_folder
from sparkserve.host.history import running_launch
from sparkserve.host.servers import Server
from sparkserve.plan.launch import flag_value
from sparkserve.settings.resolve import read_entries, resolve_settings
from sparkserve.watch.figures import Reading, parse_reading

_PATIENCE = aiohttp.ClientTimeout(total=5)


@dataclass(frozen=True)
class Endpoint:
    name: str
    url: str
    models: tuple[str, ...]
    """The names that it serves its model by."""
    key: str | None = field(repr=False)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}


def endpoint_of(server: Server) -> Endpoint | None:
    """Return a server's endpoint. None unless it is ready and is the rank that has the API."""
    state, record = server.state, server.record
    if not (state and state.healthy and state.rank == 0 and record):
        return None
    if launch := running_launch(server):
        key = launch.api_key
    else:  # as under plain Compose
        key = resolve_settings(read_entries(working_folder())[0], os.environ).api_key
    return Endpoint(server.name, record.url, tuple(state.models), key)


def context_in(argv: tuple[str, ...]) -> int | None:
    """Return the context that a command sets. None where vLLM chooses it."""
    text = flag_value(argv, "--max-model-len") or ""
    return int(text) if text.isdecimal() else None


async def fetch_text(session: aiohttp.ClientSession, endpoint: Endpoint, path: str) -> str:
    """Get one of the server's pages, or refuse with the reason why not."""
    try:
        async with session.get(
            endpoint.url + path, headers=endpoint.headers, timeout=_PATIENCE, allow_redirects=False
        ) as answer:
            if answer.status == HTTPStatus.OK:
                return await answer.text(errors="replace")
            why = f"HTTP {answer.status}"
    except (aiohttp.ClientError, TimeoutError) as problem:
        why = str(problem) or f"no answer in {_PATIENCE.total:g} s"
    fix = "After a 401, set API_KEY to the key that it was started with. Otherwise see `sparkserve logs`."
    raise refuse("no-figures", f"{endpoint.name} does not give its {path}: {why}", fix)


async def take_reading(session: aiohttp.ClientSession, endpoint: Endpoint) -> Reading:
    return parse_reading(await fetch_text(session, endpoint, "/metrics"))

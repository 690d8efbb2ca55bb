"""From `--url`, `--recipe` or neither to the server that `smoke`, `bench` and `report` talk to."""

import argparse
import os
from collections import defaultdict
from collections.abc import Iterable
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from sparkserve.base.entries import shown
from sparkserve.base.findings import Refusal, refuse
from sparkserve.base.paths import working_folder
from sparkserve.host.history import running_launch
from sparkserve.host.servers import Server, find_server, list_servers, look_up
from sparkserve.probe.smoke import CAPABILITIES
from sparkserve.probe.target import Target, is_loopback, server_url
from sparkserve.protocol.record import Record, publishable
from sparkserve.protocol.state import describe
from sparkserve.recipes.catalogue import catalogue, load_recipe
from sparkserve.settings.resolve import read_entries, resolve_settings


def _is_at(server: Server, url: str) -> bool:
    if not (server.running and server.record):
        return False
    own = server_url(server.record.url)
    return own == url or (is_loopback(own) and is_loopback(url) and urlsplit(own).port == urlsplit(url).port)


def _running_recipe(name: str | None) -> tuple[str, Record]:
    try:
        server = find_server(name)
    except Refusal as refusal:
        found = refusal.findings[0]
        fix = "Name one with --recipe." if found.code == "several-running" else found.fix
        raise refuse(found.code, found.message, f"{fix} (For any other server, give --url.)") from None
    if not (server.record and server.state and server.state.healthy):
        now = f": {describe(server.state)}" if server.state else ""
        fix = "Wait until `sparkserve status` says that it is ready. `sparkserve logs` explains a failure."
        raise refuse("not-serving", f"{server.name} is not serving{now}", fix)
    return server.name, server.record


def _without_home(words: Iterable[str]) -> list[str]:
    return [word.replace(f"{Path.home()}/", "~/") for word in words]


def _deployment(name: str, record: Record) -> dict[str, Any]:
    return {
        "recipe": name,
        "mode": record.mode,
        "nodes": len(record.nodes) or 1,
        "mods": record.recipe.mods,
        "image_fingerprint": record.fingerprint,
        "model_revision": record.model_commit,
        "arguments": _without_home(shown("", word) for word in record.argv),
        "environment": dict(zip(record.env, _without_home(publishable(record.env).values()), strict=True)),
        "versions": record.versions,
    }


def _api_key(url: str, recipe: str | None) -> str | None:
    """The key to send. That of the settings goes only to a server that sparkserve started."""
    of_shell = os.environ.get("API_KEY", "").strip() or None
    if recipe is None:
        return of_shell
    if launch := running_launch(look_up(recipe)):
        return launch.api_key
    key = resolve_settings(read_entries(working_folder())[0], os.environ).api_key
    # Under plain Compose, or an earlier release, the key may have come from the shell.
    if key is None or (of_shell not in (None, key) and _rejects(url, key)):
        return of_shell
    return key


def _rejects(url: str, key: str) -> bool:
    """Whether the server answers 401 to this key."""
    import requests

    with requests.Session() as session:
        session.trust_env = False  # a proxy must not see the key
        headers = {"Authorization": f"Bearer {key}".encode()}
        try:
            answer = session.get(f"{url}/v1/models", headers=headers, timeout=10, allow_redirects=False)
        except requests.RequestException:
            return False  # the probe's first request meets the same fault, and reports it
    return answer.status_code == HTTPStatus.UNAUTHORIZED


def known_models() -> dict[str, frozenset[str]]:
    """By model: what any of the recipes that sparkserve ships says it can do."""
    known: dict[str, frozenset[str]] = defaultdict(frozenset)
    for path in catalogue().values():
        try:
            recipe = load_recipe(path).recipe
        except Refusal:
            continue  # `sparkserve check` reports it; it has no bearing on somebody else's server
        known[recipe.model.repo] |= frozenset(recipe.capabilities)
    return dict(known)


def find_target(args: argparse.Namespace) -> Target:
    name: str | None
    record: Record | None
    if args.url is None:
        name, record = _running_recipe(args.recipe)
        url = server_url(record.url)
    else:
        url = server_url(args.url)
        there = ((server.name, server.record) for server in list_servers() if _is_at(server, url))
        name, record = next(there, (None, None))
    stated = getattr(args, "capabilities", None) or (record.recipe.capabilities if record else None)
    return Target(
        url,
        api_key=_api_key(url, name),
        model=args.model,
        timeout_s=args.timeout,
        extra_body=args.extra_body,
        capabilities=frozenset(stated) if stated else None,
        deployment=_deployment(name, record) if name and record else {},
    )


def find_chat_target(args: argparse.Namespace) -> Target:
    """Like `find_target`, for a command that only a chat model can answer."""
    target = find_target(args)
    if target.capabilities and target.capabilities.isdisjoint(CAPABILITIES):
        message = (
            f"the model at {target.url} does not chat: it is for {', '.join(sorted(target.capabilities))}"
        )
        raise refuse("not-a-chat-model", message, "Name a chat model. `sparkserve smoke` checks this one.")
    return target

"""Who serves on a node, and where that user's folders are."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from sparkserve.base.entries import Entry
from sparkserve.host.cluster.ssh import Node, section
from sparkserve.host.compose import Site
from sparkserve.weights.source import hf_home, hub_cache

_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")
_VARIABLES = ("HOME", "XDG_CACHE_HOME", "SPARKSERVE_STATE", *_CACHE_VARIABLES)

SCRIPT = "\n".join(
    [
        section("user"),
        'echo "$(id -u):$(id -g)"',
        *(f'{section(name)}; printf %s "${{{name}-}}"' for name in _VARIABLES),
    ]
)


def site_of(node: Node, sections: Mapping[str, str], entries: Iterable[Entry]) -> Site:
    """Find a worker's user and folders. `.env` and `-e` hold for every node; the head's shell does not."""
    env = {name: sections[name] for name in _VARIABLES if sections[name]}
    env |= {entry.name: entry.value for entry in entries if entry.name in _CACHE_VARIABLES}
    home = Path(env.get("HOME", "/"))
    # An SSH command starts in the home folder, so a relative path begins there too.
    env = {name: str(home / re.sub(r"^~(/|$)", "", value)) for name, value in env.items()}
    cache = Path(env.get("XDG_CACHE_HOME") or home / ".cache")
    state = Path(env.get("SPARKSERVE_STATE") or cache / "sparkserve-state")
    return Site(sections["user"], hf_home(env), hub_cache(env), state, node.docker_host)

"""Run uv, which does not read pip's settings by itself."""

import os
import subprocess
from collections.abc import Sequence

from uv import find_uv_bin

from sparkserve.base.entries import hide_logins
from sparkserve.base.findings import refuse
from sparkserve.lock.indexes import PipSettings, local_path


def _environment(settings: PipSettings) -> dict[str, str]:
    """Hand pip's settings to uv as variables, not options, because an index's URL may hold a password."""
    links = [link for link in settings.find_links if (path := local_path(link)) is None or path.exists()]
    chosen = {
        "UV_DEFAULT_INDEX": "".join(settings.indexes[:1]),
        "UV_INDEX": " ".join(settings.indexes[1:]),
        "UV_INDEX_STRATEGY": "unsafe-best-match",
        "UV_FIND_LINKS": ",".join(links),
        "UV_INSECURE_HOST": " ".join(settings.trusted_hosts),
        "SSL_CERT_FILE": settings.cert,
        "SSL_CLIENT_CERT": settings.client_cert,
        "ALL_PROXY": settings.proxy,
    }
    kept = ("UV_CACHE_DIR", "UV_HTTP_", "UV_PYTHON_")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("UV_") or k.startswith(kept)}
    return inherited | {name: value for name, value in chosen.items() if value}


def run_uv(arguments: Sequence[str], settings: PipSettings, *, code: str, task: str, fix: str) -> str:
    done = subprocess.run(
        [find_uv_bin(), "--no-config", "--quiet", "--color=never", *arguments],
        env=_environment(settings),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise refuse(code, f"cannot {task}:\n{hide_logins(done.stderr.strip())}", fix)
    return done.stdout

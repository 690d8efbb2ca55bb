"""Run the gateway without a terminal: detached, or as a systemd user unit."""

import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from sparkserve.base.files import write_atomically
from sparkserve.base.findings import refuse
from sparkserve.gateway.launcher import OWN_COMMAND
from sparkserve.gateway.record import gateway_folder, log_file, running_gateway

UNIT = "sparkserve-gateway.service"
_PATIENCE = 120
_PLACES = (
    "PATH",
    "DOCKER_HOST",
    "DOCKER_CONTEXT",
    "HF_HOME",
    "HF_HUB_CACHE",
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
)


def detach(words: Sequence[str], env: Mapping[str, str]) -> None:
    """Start `sparkserve gateway` with these words in a session of its own, and return once it listens."""
    gateway_folder().mkdir(parents=True, exist_ok=True)
    with log_file().open("wb") as log:
        process = subprocess.Popen(
            [*OWN_COMMAND, "gateway", *words],
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    deadline = time.monotonic() + _PATIENCE
    while not ((record := running_gateway()) and record.pid == process.pid):
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            message = f"the gateway did not start:\n{log_file().read_text(errors='replace').strip()[-2000:]}"
            raise refuse("gateway-failed", message, "Remove the cause above, then start it again.")
        time.sleep(0.05)


def install_unit(words: Sequence[str], env: Mapping[str, str]) -> Path:
    """Write a user unit that runs `sparkserve gateway` with these words here, and return its path."""
    places = {
        name: value for name, value in os.environ.items() if name in _PLACES or name.startswith("SPARKSERVE_")
    }
    command = " ".join(_quoted(word).replace("$", "$$") for word in (*OWN_COMMAND, "gateway", *words))
    folder = str(Path.cwd())
    if not folder.isprintable() or folder != folder.strip() or folder.endswith("\\"):
        raise refuse(
            "bad-folder", f"a unit cannot name the folder {folder!r}", "Run this from another folder."
        )
    lines = [
        "[Unit]",
        "Description=sparkserve's gateway: one address for every model",
        "StartLimitIntervalSec=300",
        "StartLimitBurst=5",
        "",
        "[Service]",
        f"WorkingDirectory={folder.replace('%', '%%')}",
        *(f"Environment={_quoted(f'{name}={value}')}" for name, value in {**places, **env}.items()),
        f"ExecStart={command}",
        "Restart=on-failure",
        "RestartSec=5",
        "# The models outlive the gateway.",
        "KillMode=process",
        "",
        "[Install]",
        "WantedBy=default.target",
    ]
    path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "systemd/user" / UNIT
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, os.fsencode("\n".join(lines) + "\n"), mode=0o600)  # `env` may hold a key
    return path


def _quoted(word: str) -> str:
    """Quote a word as systemd reads it."""
    escapes = {"\\": "\\\\", '"': '\\"', "%": "%%"} | {chr(code): f"\\x{code:02x}" for code in range(32)}
    return f'"{word.translate(str.maketrans(escapes))}"'

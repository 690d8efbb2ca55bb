"""Fetches a peer's wheel with pip, checks it and unpacks it. Nothing is installed."""

import hashlib
import subprocess
import sys
import zipfile
from pathlib import Path

_DIGESTS = {
    "550c0d04c755f249840e5c1edc26b0e80c7342c33b5d99ad17479abb407e8ded",  # exllamav3 1.6.5
    "e795779830ad8907cb0e51bf661dd7784ebaf244b0b324af07a8d3925b6a9739",  # vllm-gguf-plugin 0.0.5, x86-64
    "36a1538d0ac6797c8b194c12d94eceed944fe945dbc2585830393cb4c3b92d5b",  # vllm-gguf-plugin 0.0.5, aarch64
}


class PeerUnavailable(Exception):
    """The peer cannot be fetched, built or loaded on this machine."""


def unpacked(name: str, version: str, folder: Path, workspace: Path) -> Path:
    """The package's directory under `workspace`. A wheel that is already in `folder` is used as it is."""
    pattern = f"{name}-{version}-*.whl"
    if not any(folder.glob(pattern)):
        options = ["--no-deps", "--only-binary=:all:", "--retries=1", f"--dest={folder}"]
        pip = subprocess.run(
            [sys.executable, "-m", "pip", "download", *options, f"{name}=={version}"],
            capture_output=True,
            text=True,
        )
        if pip.returncode:
            last_line = pip.stderr.strip().rpartition("\n")[2]
            raise PeerUnavailable(f"{last_line} (to go without pip, put {pattern} into {folder})")
    wheel = next(folder.glob(pattern))
    if hashlib.sha256(wheel.read_bytes()).hexdigest() not in _DIGESTS:
        raise PeerUnavailable(f"{wheel} is not the published wheel; delete it and run again")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(workspace)
    return workspace / name

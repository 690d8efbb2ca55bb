"""Which weights are wanted, and what the environment says about the Hugging Face cache and the Hub."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sparkserve.base.findings import Finding, refuse

COMMIT = re.compile(r"[0-9a-f]{40}")
_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_REPO = re.compile(rf"(?!.*(?:--|\.\.))(?:{_NAME}/)?{_NAME}", re.ASCII)
_REVISION = re.compile(r"(?!.*\.\.)\w[\w./+@-]{0,199}", re.ASCII)


@dataclass(frozen=True)
class Weights:
    repo: str
    revision: str | None = None
    """A commit, branch or tag. Anything but a commit is resolved once and then held."""
    size: int | None = None
    """The expected size of the download in bytes."""
    exclude: tuple[str, ...] = ()
    """Shell-style patterns of files to leave on the Hub."""
    tensors: str = ""
    """How the wanted tensors' names begin. If set, only their shards and `config.json` are fetched."""
    optional: bool = False
    """Whether a start may do without them."""

    def __post_init__(self) -> None:
        if not _REPO.fullmatch(self.repo):
            raise refuse(
                "bad-repository",
                f"{self.repo[:200]!r} is not the name of a Hugging Face repository",
                "Write it as ORGANISATION/MODEL, or set MODEL_PATH to serve a local folder.",
            )
        if self.revision is not None and not _REVISION.fullmatch(self.revision):
            raise refuse(
                "bad-revision",
                f"{self.revision[:200]!r} is not a revision of {self.repo}",
                "Give a 40-character commit, a branch or a tag.",
            )


@dataclass(frozen=True)
class Snapshot:
    repo: str
    commit: str
    folder: Path
    findings: tuple[Finding, ...] = ()
    """Warnings only."""


def hub_cache(env: Mapping[str, str]) -> Path:
    """The folder that holds `models--*`, by the rules of huggingface_hub."""
    chosen = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE")
    return _expand(chosen, env) if chosen else hf_home(env) / "hub"


def hub_token(env: Mapping[str, str]) -> str | None:
    """`HF_TOKEN`, or else the token that `hf auth login` saved."""
    token = env.get("HF_TOKEN") or env.get("HUGGING_FACE_HUB_TOKEN")
    origin = "HF_TOKEN"
    if not token:
        path = token_file(env)
        origin = str(path)
        try:
            token = path.read_text(encoding="utf-8-sig", errors="replace")
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            # Public models need no token, and the refusal for a gated one says that none was found.
            return None
    token = token.strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise refuse(
            "bad-token",
            f"{origin} holds spaces or other characters that no Hugging Face token has",
            "Copy the token again from https://huggingface.co/settings/tokens.",
        )
    return token or None


def token_file(env: Mapping[str, str]) -> Path:
    """Where `hf auth login` saves its token."""
    return _expand(env["HF_TOKEN_PATH"], env) if env.get("HF_TOKEN_PATH") else hf_home(env) / "token"


def is_on(env: Mapping[str, str], name: str) -> bool:
    return env.get(name, "").strip().upper() in {"1", "ON", "YES", "TRUE"}


def is_offline(env: Mapping[str, str]) -> bool:
    return is_on(env, "HF_HUB_OFFLINE" if env.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE")


def hf_home(env: Mapping[str, str]) -> Path:
    return _expand(env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface", env)


def _expand(text: str, env: Mapping[str, str]) -> Path:
    if text.partition("/")[0] == "~" and env.get("HOME"):
        text = env["HOME"] + text[1:]
    return Path(os.path.expanduser(text)).absolute()

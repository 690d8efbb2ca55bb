"""Recognise a model where a recipe's name is expected: a repository, its page's address or a folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from sparkserve.base.paths import home_folder, project_root, working_folder

_PART = r"\w(?:[\w.-]{0,94}\w)?"
REPO = re.compile(rf"(?!.*(?:--|\.\.))(?:{_PART}/)?{_PART}(?<!\.git)", re.ASCII)
PAGE = re.compile(
    r"(?:hf://|(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/)(?:models/)?([\w.-]+(?:/[\w.-]+)?)"
    r"(?:/(?:tree|blob|commit|resolve)/([\w.-]+))?"
)
_TYPED = re.compile(
    r"(?P<owner>\w[\w.-]{0,95}?)(?:/|--)(?P<model>\w[\w.-]{0,95})"
    r"(?::(?P<file>[\w.-]{1,100}))?(?:@(?P<revision>[\w./+-]{1,200}))?",
    re.ASCII,
)


@dataclass(frozen=True)
class NamedModel:
    repo: str
    """A repository, or a folder's full path."""
    revision: str | None = None
    gguf_file: str | None = None
    """What follows the colon in `ORG/NAME:Q4_K_M`."""

    @property
    def is_folder(self) -> bool:
        return self.repo.startswith("/")

    @property
    def name(self) -> str:
        """What its server is called. `ORG--NAME` names the repository again, as in the Hub's cache."""
        # Compose ignores case, so a folder's name must not differ from a recipe's by that alone.
        return Path(self.repo).name.lower() if self.is_folder else self.repo.replace("/", "--")


def named_model(reference: str) -> NamedModel | None:
    """The model that `reference` names, or None if it is a recipe's name or path. Opens no connection."""
    reference = reference.strip()
    if page := PAGE.match(reference):
        after = re.match(r"(?::([\w.-]+))?(?:@([\w./+-]+))?", reference[page.end() :])
        assert after is not None
        return NamedModel(page[1].removesuffix(".git"), page[2] or after[2], after[1])
    if reference.endswith((".yaml", ".yml")) or "\0" in reference:
        return None
    path = os.path.expanduser(reference)
    is_path = "/" in path or path in (".", "..")
    holds_model = os.path.isfile(os.path.join(path, "config.json"))
    if os.path.isdir(path) and (holds_model or (is_path and not _is_among_recipes(path))):
        return NamedModel(os.path.abspath(path))
    typed = _TYPED.fullmatch(reference.rstrip("/"))
    if typed is None or _is_among_recipes(reference):
        return None
    return NamedModel(f"{typed['owner']}/{typed['model']}", typed["revision"], typed["file"])


def _is_among_recipes(reference: str) -> bool:
    """Whether this is a recipe's path without its suffix, or a slip for one in a folder of recipes."""
    places = (Path(), working_folder(), home_folder(), project_root())
    for base in (*places, *(place / "recipes" for place in places)):
        if any(os.path.isfile(base / f"{reference}{suffix}") for suffix in ("", ".yaml", ".yml")):
            return True
    return reference.startswith("recipes/")

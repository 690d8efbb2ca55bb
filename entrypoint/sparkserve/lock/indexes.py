"""Where wheels come from: the indexes and folders of the user's pip settings."""

import json
import re
import subprocess
import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import requests
from packaging.specifiers import InvalidSpecifier, Specifier
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion
from requests.adapters import HTTPAdapter, Retry

from sparkserve.base.entries import hide_logins
from sparkserve.base.findings import refuse

_JSON = "application/vnd.pypi.simple.v1+json"

# Only pip knows its own default index and how its files and variables combine. It has no public way to
# ask, so pyproject.toml caps its version.
_ASK_PIP = """
import json
from pip._internal.commands import create_command
options, _ = create_command("download").parse_args([])
names = "index_url extra_index_urls no_index find_links trusted_hosts cert client_cert proxy timeout retries"
print(json.dumps({name: getattr(options, name) for name in names.split()}))
"""


class SourceError(Exception):
    """An index, or a file on it, could not be read. The text holds no password."""


@dataclass(frozen=True)
class PipSettings:
    indexes: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    trusted_hosts: tuple[str, ...] = ()
    cert: str | None = None
    client_cert: str | None = None
    proxy: str | None = None
    timeout: float = 15
    retries: int = 5


@dataclass(frozen=True)
class Wheel:
    name: str
    location: Path | str
    """A local file or a URL."""
    sha256: str | None = None
    """As the index states it."""
    size: int | None = None


def pip_settings(extra_folders: Iterable[Path] = ()) -> PipSettings:
    folders = [folder.expanduser().absolute() for folder in extra_folders]
    for folder in folders:
        if not folder.is_dir():
            raise refuse(
                "folder-missing", f"{folder} is not a folder", "Name a folder that holds .whl files."
            )
    answer = subprocess.run([sys.executable, "-c", _ASK_PIP], capture_output=True, text=True)
    if answer.returncode:
        cause = hide_logins((answer.stderr or answer.stdout).strip()[-400:])
        raise refuse(
            "pip-settings", f"pip cannot read its settings: {cause}", "`pip config debug` lists the files."
        )
    found = json.loads(answer.stdout.splitlines()[-1])
    return PipSettings(
        indexes=() if found["no_index"] else (found["index_url"], *found["extra_index_urls"]),
        find_links=(*map(str, folders), *found["find_links"]),
        trusted_hosts=tuple(found["trusted_hosts"]),
        cert=found["cert"],
        client_cert=found["client_cert"],
        proxy=found["proxy"],
        timeout=found["timeout"],
        retries=found["retries"],
    )


@cache
def _release_prefix(version: str) -> str:
    """What every usual spelling of the version has: `1.2` for `1.2.0rc1`."""
    numbers = re.match(r"([1-9]\d*|0)(\.(?:[1-9]\d*|0(?!\d)))*", version)
    return re.sub(r"(\.0)+$", "", numbers[0]) if numbers else ""


def is_wheel_of(file_name: str, package: str, version: str) -> bool:
    # A package can have thousands of files, and this test is much cheaper than parsing each name.
    if _release_prefix(version) not in file_name:
        return False
    try:
        name, found, _, _ = parse_wheel_filename(file_name)
        wanted = Specifier(f"=={version}")
    except (InvalidWheelFilename, InvalidVersion, InvalidSpecifier):
        return False
    return name == package and "/" not in file_name and wanted.contains(found, prereleases=True)


def local_path(location: str) -> Path | None:
    parts = urlsplit(location)
    if parts.scheme == "file":
        return Path(unquote(parts.path))
    return None if parts.scheme in ("http", "https") else Path(location).expanduser()


def wheels_in(folder: Path) -> list[Wheel]:
    files = [folder] if folder.suffix == ".whl" else sorted(folder.glob("*.whl"))
    return [Wheel(path.name, path, size=path.stat().st_size) for path in files if path.is_file()]


def _listed_wheels(response: requests.Response) -> list[Wheel]:
    """Read an index's page, in JSON or HTML. Raises `ValueError` if it is not a list of files."""
    # Imported here: only the host has it, and most commands read no index.
    from pypi_simple import ProjectPage, UnsupportedRepoVersionError

    try:
        if "json" in response.headers.get("content-type", ""):
            page = ProjectPage.from_json_data(response.json(), response.url)
        else:
            page = ProjectPage.from_html("", response.text, response.url)
    except UnsupportedRepoVersionError as problem:
        raise SourceError(f"{hide_logins(response.url)}: {problem}") from None
    wheels = []
    for file in page.packages:
        # A web server's folder listing shortens the text of a long link.
        in_url = unquote(urlsplit(file.url).path.rpartition("/")[2])
        name = file.filename if file.package_type == "wheel" else in_url
        wheels.append(Wheel(name, file.url, file.digests.get("sha256"), file.size))
    return wheels


class Sources:
    """Finds wheels in the user's indexes and folders. Safe to share between threads."""

    def __init__(self, settings: PipSettings) -> None:
        self.settings = settings
        self._threads = threading.local()
        self._pages: dict[str, list[Wheel]] = {}
        self._unreachable: dict[str, str] = {}

    def describe(self) -> str:
        return (
            hide_logins(", ".join((*self.settings.find_links, *self.settings.indexes)))
            or "no index or folder"
        )

    def with_folder(self, folder: Path) -> "Sources":
        return Sources(replace(self.settings, find_links=(str(folder), *self.settings.find_links)))

    def _session(self) -> requests.Session:
        if not hasattr(self._threads, "session"):
            retry = Retry(
                self.settings.retries, backoff_factor=0.25, status_forcelist=(429, 500, 502, 503, 504)
            )
            self._threads.session = requests.Session()
            for scheme in ("http://", "https://"):
                self._threads.session.mount(scheme, HTTPAdapter(max_retries=retry))
        session: requests.Session = self._threads.session
        return session

    def _credentials(self, url: str) -> tuple[str, str] | None:
        """Return the login for a URL.

        An index's password also opens the files on the same host, and no others.
        """
        wanted = urlsplit(url)
        for source in map(urlsplit, (*self.settings.indexes, *self.settings.find_links)):
            same = (source.scheme, source.hostname, source.port) == (
                wanted.scheme,
                wanted.hostname,
                wanted.port,
            )
            if same and source.username:
                return unquote(source.username), unquote(source.password or "")
        return None

    def get(self, url: str, headers: dict[str, str]) -> requests.Response:
        """Request a URL, and return the streamed response whatever its status."""
        settings, parts = self.settings, urlsplit(url)
        host = parts.netloc.rpartition("@")[2]
        if host in self._unreachable:
            raise SourceError(self._unreachable[host])
        trusted = host in settings.trusted_hosts or parts.hostname in settings.trusted_hosts
        try:
            return self._session().get(
                url,
                headers=headers,
                stream=True,
                timeout=settings.timeout,
                auth=self._credentials(url),
                verify=False if trusted else settings.cert or True,
                cert=settings.client_cert,
                proxies={"http": settings.proxy, "https": settings.proxy} if settings.proxy else None,
            )
        except requests.RequestException as problem:
            cause = getattr(problem.args[0], "reason", problem) if problem.args else problem
            message = hide_logins(f"cannot read from {host}: {cause}")
            if isinstance(problem, requests.ConnectionError):
                # The retries are spent; two hundred packages must not each spend them again.
                self._unreachable[host] = message
            raise SourceError(message) from None

    def _page(self, location: str) -> list[Wheel]:
        if (folder := local_path(location)) is not None:
            return wheels_in(folder)
        if location not in self._pages:
            with self.get(location, {"Accept": f"{_JSON}, text/html;q=0.1"}) as response:
                if response.status_code not in (200, 404):
                    raise SourceError(f"{hide_logins(location)} answered HTTP {response.status_code}")
                try:
                    self._pages[location] = _listed_wheels(response) if response.ok else []
                except (requests.RequestException, ValueError, KeyError, TypeError):
                    raise SourceError(f"{hide_logins(location)} did not send a list of files") from None
        return self._pages[location]

    def find(self, package: str, version: str) -> tuple[list[Wheel], list[str]]:
        """The wheels of one release, folders first, and why any source could not be read."""
        pages = [
            *self.settings.find_links,
            *(f"{url.rstrip('/')}/{package}/" for url in self.settings.indexes),
        ]
        wheels: list[Wheel] = []
        problems: list[str] = []
        for page in pages:
            try:
                listed = self._page(page)
            except SourceError as problem:
                problems.append(str(problem))
                continue
            wheels += [wheel for wheel in listed if is_wheel_of(wheel.name, package, version)]
        return wheels, problems


def sources_for(lock: Path, extra_folders: Iterable[Path] = ()) -> Sources:
    """The user's sources, and the `wheels` folder that `lock freeze` leaves beside a lock."""
    beside = lock.absolute().with_name("wheels")
    return Sources(pip_settings([*extra_folders, *([beside] if beside.is_dir() else [])]))


# Earlier names.
redact = hide_logins

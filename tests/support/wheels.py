"""Tiny real wheels, locks of them, and an index on loopback that can misbehave."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from packaging.utils import parse_wheel_filename


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def make_wheel(
    folder, name, version="1.0", files=None, requires=(), tag="py3-none-any", metadata="", scripts=""
):
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    headers = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}"
    members = {
        **(files or {f"{module}.py": f"VERSION = {version!r}\n"}),
        f"{info}/METADATA": headers + "".join(f"Requires-Dist: {line}\n" for line in requires),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: true\nTag: {tag}\n",
        **({f"{info}/entry_points.txt": f"[console_scripts]\n{scripts}\n"} if scripts else {}),
    }
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{module}-{version}-{tag}.whl"
    rows = []
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in members.items():
            data = content.encode() if isinstance(content, str) else content
            entry = zipfile.ZipInfo(member)
            entry.external_attr = (0o100755 if ".data/scripts/" in member else 0o100644) << 16
            archive.writestr(entry, data)
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
            rows.append(f"{member},sha256={digest},{len(data)}\n")
        archive.writestr(zipfile.ZipInfo(f"{info}/RECORD"), "".join(rows) + f"{info}/RECORD,,\n")
    return path


def write_lock(path, *wheels, extra=""):
    releases = {}
    for wheel in wheels:
        name, version, _, _ = parse_wheel_filename(wheel.name)
        releases.setdefault(f"{name}=={version}", []).append(f" \\\n    --hash=sha256:{sha256(wheel)}")
    path.write_text("".join(f"{pin}{''.join(hashes)}\n" for pin, hashes in releases.items()) + extra)
    return path


def flip_byte(path, position=40):
    """Through a new file, so that hard links to the old one keep their bytes."""
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.unlink()
    path.write_bytes(data)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def _list(self, package):
        wheels = [w for w in self.server.folder.glob("*.whl") if parse_wheel_filename(w.name)[0] == package]
        if not wheels:
            self._reply(404)
        elif self.server.html:
            links = "".join(f'<a href="../../files/{w.name}#sha256={sha256(w)}">{w.name}</a>' for w in wheels)
            self._reply(200, links.encode(), Content_Type="text/html")
        else:
            files = [
                {
                    "filename": w.name,
                    "url": f"/files/{w.name}",
                    "hashes": {"sha256": sha256(w)},
                    "size": w.stat().st_size,
                }
                for w in wheels
            ]
            page = {"meta": {"api-version": "1.1"}, "name": package, "files": files}
            self._reply(200, json.dumps(page).encode(), Content_Type="application/vnd.pypi.simple.v1+json")

    def _send_file(self, name):
        index = self.server
        data = index.substitutes.get(name) or (index.folder / name).read_bytes()
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if index.ranges else None
        start, stop = (int(asked[1]), int(asked[2] or len(data) - 1) + 1) if asked else (0, len(data))
        if start >= len(data):
            return self._reply(416)
        body = data[start:stop]
        headers = {"Content_Range": f"bytes {start}-{stop - 1}/{len(data)}"} if asked else {}
        sent = body[: index.cut_after]
        index.bytes_sent += len(sent)
        if index.cuts_once:
            index.cut_after = None
        self._reply(206 if asked else 200, sent, Content_Length=len(body), **headers)
        if len(sent) < len(body):
            index.hang_up.wait()
        return None

    def do_HEAD(self):
        self._reply(405)

    def do_GET(self):
        self.server.requests.append(self.path)
        kind, name = self.path.strip("/").split("/")
        password = self.server.password
        if (
            password
            and self.headers["Authorization"] != "Basic " + base64.b64encode(password.encode()).decode()
        ):
            self._reply(401)
        elif kind == "simple":
            self._list(name)
        else:
            self._send_file(name)


@contextmanager
def loopback_index(folder):
    """Serves `folder`. Set `cut_after` to break transfers there; clear `hang_up` to stall them instead."""
    folder.mkdir(exist_ok=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as index:
        index.folder, index.url = folder, f"http://127.0.0.1:{index.server_port}/simple"
        index.requests, index.bytes_sent, index.substitutes = [], 0, {}
        index.html, index.ranges, index.password, index.cut_after = False, True, None, None
        index.cuts_once, index.hang_up = False, threading.Event()
        index.hang_up.set()
        threading.Thread(target=index.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield index
        finally:
            index.hang_up.set()
            index.shutdown()


class Commands:
    """The real command line, with its own home and with `index` (a URL), or nothing, as pip's only source."""

    def __init__(self, folder, index=None):
        self.folder, self.wheelhouse = folder, folder / "home" / "wheelhouse"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "UV_"))}
        self.env |= {"PIP_INDEX_URL": index} if index else {"PIP_NO_INDEX": "1"}
        self.env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_RETRIES": "0", "UV_CACHE_DIR": str(folder / "uv")}
        self.env["SPARKSERVE_HOME"] = str(folder / "home")

    def start(self, *arguments):
        command = [sys.executable, "-m", "sparkserve", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=self.env, cwd=self.folder, text=True, **pipes)

    def run(self, *arguments, status=0):
        with self.start(*arguments) as process:
            output, errors = process.communicate()
        assert process.returncode == status, output + errors
        assert "Traceback" not in errors
        return subprocess.CompletedProcess(arguments, status, output, errors)

    def json(self, *arguments, status=0):
        return json.loads(self.run(*arguments, "--json", status=status).stdout)

"""The few requests that the supervisor makes of its own server."""

import http.client
import json
import ssl
from dataclasses import dataclass
from typing import Any

from sparkserve.container.supervisor.job import Job
from sparkserve.plan.launch import local_host
from sparkserve.protocol.routes import COMPLETIONS, ROUTES

PROBE_TAG = "probe=sparkserve"
"""In the query of every request, so that their lines can be left out of the log."""

_MAX_REPLY = 8 << 20
_WORK = (
    b"vllm:prompt_tokens_total",
    b"vllm:generation_tokens_total",
    b"vllm:kv_cache_usage_perc",
    b"sglang:realtime_tokens_total",
)
# SGLang's are left out: they can be stale, and it passes the forward probe only when tokens move.
_REQUESTS = (b"vllm:num_requests_running", b"vllm:num_requests_waiting")
ROUTE_ABSENT = (404, 405, 501)


class NoAnswer(Exception):
    """The server could not be reached, or took too long."""


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes

    def get(self, key: str) -> Any:
        """A member of the JSON body, or None if the body is something else."""
        try:
            return json.loads(self.body).get(key)
        except (ValueError, AttributeError):
            return None

    def __str__(self) -> str:
        return f"HTTP {self.status} {' '.join(self.body[:4000].decode(errors='replace').split())}".strip()


@dataclass(frozen=True)
class Counters:
    work: tuple[float, ...]
    """Changes whenever tokens are read or written. KV usage moves with each chunk of a long prefill."""
    requests: float


def _total(metrics: list[bytes], name: bytes) -> float:
    prefixes = (name + b"{", name + b" ")
    return sum(float(line.rpartition(b" ")[2]) for line in metrics if line.startswith(prefixes))


class Client:
    def __init__(self, job: Job) -> None:
        self.route = COMPLETIONS
        """The route at which the model last ran."""
        self._host = local_host(job.bind_address.strip("[]"))
        self._port = job.port
        self._headers = {"Content-Type": b"application/json"}
        if job.api_key:
            self._headers["Authorization"] = f"Bearer {job.api_key}".encode()
        self._tls = None
        if any(word.partition("=")[0] == "--ssl-certfile" for word in job.argv):
            # The peer is our own child, and its certificate names the host as the users know it.
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            self._tls.check_hostname = False
            self._tls.verify_mode = ssl.CERT_NONE

    @property
    def pools(self) -> bool:
        """Whether the model turned out to pool its input, and not to complete it."""
        return self.route != COMPLETIONS

    def request(self, path: str, timeout: float, body: object = None) -> Reply:
        connection = (
            http.client.HTTPSConnection(self._host, self._port, timeout=timeout, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(self._host, self._port, timeout=timeout)
        )
        url = f"{path}{'&' if '?' in path else '?'}{PROBE_TAG}"
        try:
            if body is None:
                connection.request("GET", url, headers=self._headers)
            else:
                connection.request("POST", url, json.dumps(body), self._headers)
            response = connection.getresponse()
            return Reply(response.status, response.read(_MAX_REPLY))
        except (OSError, http.client.HTTPException) as problem:
            raise NoAnswer(str(problem)) from problem
        finally:
            connection.close()

    def complete(self, model: str, timeout: float) -> Reply | None:
        """Run the model once. Returns None if it answered, and otherwise the reply that came."""
        refusals = []
        for path in dict.fromkeys((self.route, *ROUTES)):
            route = ROUTES[path]
            reply = self.request(path, timeout, {"model": model, **route.body})
            if reply.status == 200 and reply.get(route.answer_key):
                self.route = path
                return None
            if reply.status not in ROUTE_ABSENT:
                return reply
            refusals.append(reply)
        return refusals[0]

    def counters(self, timeout: float) -> Counters:
        """Read the server's counters. All are zero under `--disable-log-stats`."""
        reply = self.request("/metrics", timeout)
        lines = [line for line in reply.body.splitlines() if line.startswith(_WORK + _REQUESTS)]
        return Counters(
            tuple(_total(lines, name) for name in _WORK), sum(_total(lines, name) for name in _REQUESTS)
        )

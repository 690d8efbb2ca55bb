"""A stand-in for `vllm serve` that starts in an instant and fails on request. Standard library only.

    python scripted_engine.py serve MODEL --host H --port P [--served-model-name A B] [--headless] ...

It logs vLLM's phase markers, has an "engine core" child with a file in /dev/shm, and serves /health,
/health_generate, /metrics, /v1/models, /v1/completions and /v1/chat/completions. `install(folder)` puts it
into a folder as `vllm`.

SCRIPTED_ENGINE is a JSON list with one object for each boot; the last repeats. Boots are counted in the
folder SCRIPTED_ENGINE_DIR, which also gets `boot-N.json` with each boot's argv, environment, pids and file.

    say: text           logged after the first marker
    stall: marker       stop booting after the marker that contains this text
    exit: status        exit in place of serving
    ignore_term: true   ignore SIGTERM
    mode: name          how the server starts out; POST /script {"mode": name} changes it
    pooling: true       serve /pooling, and no completions
    meet: {text: what}  what a request that contains the text gets: an HTTP status, `exit` or a mode

With the folder, the requests to the model are listed in `requests.jsonl`.

Modes: ok, hang, prefill (slow steps and no token), livelock (steps and nothing else), compile (no steps, and
a child named ptxas), dead, broken (completions give 500), old (no /health_generate).
POST /script also takes `say`, `exit` and `flood`, a number of bytes to log as fast as possible.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MARKERS = [
    "Initializing a V1 LLM engine (v0.35.0)",
    "Loading model from scratch...",
    "Model loading took 0.50 GiB memory and 1.0 seconds",
    "Available KV cache memory: 1.00 GiB",
    "Capturing CUDA graphs (decode, FULL):  50%|#####     | 1/2",
    "init engine (profile, create kv cache, warmup model) took 1.00 s",
]
# It leaves the process group and outlives its parent, as a stuck worker does.
CORE = """
import mmap, os, sys, time
os.setsid()
file = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT)
os.ftruncate(file, 4096)
memory = mmap.mmap(file, 4096)
print(flush=True)
time.sleep(900)
"""
COMPILER = "import time; open('/proc/self/comm', 'w').write('ptxas'); time.sleep(900)"


def install(folder):
    """Write an executable `vllm` into `folder` and return its path."""
    path = Path(folder) / "vllm"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-S", __file__])} "$@"\n')
    path.chmod(0o755)
    return path


def log(message):
    print(f"(EngineCore pid={os.getpid()}) INFO 01-01 00:00:00 [core.py:1] {message}", flush=True)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, template, *values):
        print(f"INFO:     127.0.0.1:1 - {template % values}", flush=True)

    def reply(self, status, body, kind="application/json"):
        data = body.encode() if isinstance(body, str) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self.do_POST()

    def do_POST(self):
        path = self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        key = os.environ.get("VLLM_API_KEY")
        if path == "/script":
            self.reply(200, {})
            self.server.obey(body)
        elif path in ("/health", "/ping"):
            self.reply(200, "")
        elif key and self.headers.get("Authorization") != f"Bearer {key}":
            self.reply(401, {"error": "Unauthorized"})
        else:
            status, answer = self.server.answer(path, body)
            if status == 200 and body.get("stream"):
                chunk = {"choices": [{"index": 0, "delta": answer["choices"][0]["message"]}]}
                self.reply(200, f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", "text/event-stream")
            else:
                self.reply(status, answer)


class Server(ThreadingHTTPServer):
    def __init__(self, address, names, script, context):
        super().__init__(address, Handler)
        self.names, self.mode, self.tokens, self.usage, self.compiler = names, "ok", 0, 0.0, None
        self.script, self.context = script, context

    def obey(self, script):
        if "say" in script:
            print(script["say"], flush=True)
        if "exit" in script:
            os._exit(script["exit"])
        if "flood" in script:
            threading.Thread(target=flood, args=[script["flood"]], daemon=True).start()
        self.mode = script.get("mode", self.mode)
        if self.compiler:
            self.compiler.kill()
        if self.mode == "compile":
            self.compiler = subprocess.Popen([sys.executable, "-S", "-c", COMPILER])

    def meet(self, request):
        if folder := os.environ.get("SCRIPTED_ENGINE_DIR"):
            with Path(folder, "requests.jsonl").open("ab", buffering=0) as file:
                file.write(f"{request}\n".encode())
        for text, what in self.script.get("meet", {}).items():
            if text in request:
                if isinstance(what, int):
                    return what
                self.obey({"exit": 1} if what == "exit" else {"mode": what})
        return None

    def answer(self, path, body):
        if path == "/v1/models":
            return 200, {
                "object": "list",
                "data": [{"id": name, "max_model_len": self.context} for name in self.names],
            }
        if path == "/metrics":
            self.usage += 1e-4 * (self.mode == "prefill")
            values = {
                "generation_tokens_total": self.tokens,
                "kv_cache_usage_perc": self.usage,
                "num_requests_running": int(self.mode in ("hang", "prefill", "livelock", "compile")),
            }
            return 200, "".join(f'vllm:{name}{{engine="0"}} {value}\n' for name, value in values.items())
        if path == "/health_generate" and self.mode != "old":
            if self.mode in ("hang", "prefill", "compile"):
                time.sleep(0.1)
                return 503, {"status": "not_ready", "reason": "probe_timeout"}
            reason = {"dead": "engine_dead", "broken": "probe_failed"}.get(self.mode)
            return (503, {"status": "not_ready", "reason": reason}) if reason else (200, "")
        routes = ["/pooling"] if self.script.get("pooling") else ["/v1/completions", "/v1/chat/completions"]
        if path in routes:
            if status := self.meet(json.dumps([path, body])):
                return status, {"error": {"message": "As scripted."}}
            if path == "/pooling":
                return 200, {"data": [{"data": [0.0]}]}
            while self.mode in ("hang", "prefill", "livelock", "compile"):
                time.sleep(0.05)
            if body.get("model", self.names[0]) not in self.names:
                return 404, {"error": {"message": "The model does not exist."}}
            if self.mode in ("dead", "broken"):
                return 500, {"error": {"message": "The scripted engine is broken."}}
            self.tokens += 1
            choice = {"text": "Paris", "message": {"role": "assistant", "content": "Paris"}}
            usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
            return 200, {"choices": [{"index": 0, "finish_reason": "length", **choice}], "usage": usage}
        return 404, {"detail": "Not Found"}


def flood(size):
    line = "(APIServer pid=1) INFO 01-01 00:00:00 [loggers.py:1] Avg prompt throughput: 1058.0 tokens/s\n"
    block = (line * 1000).encode()
    for _ in range(size // len(block) + 1):
        sys.stdout.buffer.write(block)
    print("The flood is over.", flush=True)


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command")
    parser.add_argument("model")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--served-model-name", nargs="+")
    parser.add_argument("--max-model-len", default="8192")
    parser.add_argument("--headless", action="store_true")
    args, _ = parser.parse_known_args()
    folder = os.environ.get("SCRIPTED_ENGINE_DIR")
    number = len(list(Path(folder).glob("boot-*.json"))) if folder else 0
    scripts = json.loads(os.environ.get("SCRIPTED_ENGINE", "[{}]"))
    script = scripts[min(number, len(scripts) - 1)]
    signal.signal(signal.SIGTERM, signal.SIG_IGN if script.get("ignore_term") else signal.SIG_DFL)

    shared = f"/dev/shm/psm_scripted_{os.getpid()}_{time.time_ns()}"
    core = subprocess.Popen([sys.executable, "-S", "-c", CORE, shared], stdout=subprocess.PIPE)
    core.stdout.readline()
    threading.Thread(target=lambda: (core.wait(), os._exit(0)), daemon=True).start()
    if folder:
        record = {
            "argv": sys.argv[1:],
            "env": dict(os.environ),
            "pids": [os.getpid(), core.pid],
            "shm": shared,
        }
        draft = Path(folder, "draft")
        draft.write_text(json.dumps(record))
        draft.rename(draft.with_name(f"boot-{number + 1}.json"))

    for marker in MARKERS:
        log(marker)
        if marker is MARKERS[0] and "say" in script:
            print(script["say"], flush=True)
        if "stall" in script and script["stall"] in marker:
            threading.Event().wait()
    if "exit" in script:
        os._exit(script["exit"])
    if args.headless:
        threading.Event().wait()
    context = int(args.max_model_len) if args.max_model_len.isdigit() else 8192
    server = Server((args.host, args.port), args.served_model_name or [args.model], script, context)
    server.obey({"mode": script.get("mode", "ok")})
    print("INFO:     Application startup complete.", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()

"""A scripted node's `docker system dial-stdio`: the engine's API, from the files in the working folder.

`image.json` is the answer for every image. `status` holds an HTTP status to give for every image instead.
"""

import json
import sys
from pathlib import Path


def answer(path):
    if path.endswith("/version"):
        return 200, {"ApiVersion": "1.48"}
    if path.endswith(("/containers/json", "/images/json")):
        return 200, []
    if Path("status").exists():
        return int(Path("status").read_text()), {"message": "no such image, or so it says"}
    if "/images/" in path and Path("image.json").exists():
        return 200, json.loads(Path("image.json").read_text())[0]
    return 404, {"message": "nicht gefunden"}


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        if line.startswith(b"GET "):
            status, body = answer(line.split()[1].decode().partition("?")[0])
        elif line == b"\r\n":
            text = json.dumps(body)
            print(f"HTTP/1.1 {status} -\r\nContent-Length: {len(text)}\r\n\r\n{text}", end="", flush=True)

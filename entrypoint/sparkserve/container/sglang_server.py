"""Run SGLang for a planned command: `python -m sparkserve.container.sglang_server MODEL FLAGS...`.

It runs in the image's own Python, which has none of our libraries. It keeps the key out of the process list,
and requires it on the routes that SGLang's own check leaves open.
"""

import os
import runpy
import sys

from sparkserve.container.access import RequireApiKey


def main(model: str, *flags: str) -> None:
    # SGLang reads its flags from `sys.argv`, where no other process sees them.
    sys.argv[1:] = ["--model-path", os.environ.get("SPARKSERVE_WEIGHTS", model), *flags]
    if address := os.environ.get("VLLM_HOST_IP"):  # the launcher has found it on this node's link
        os.environ.setdefault("SGLANG_HOST_IP", address)
    if key := os.environ.get("VLLM_API_KEY"):
        from sglang.srt.entrypoints.http_server import app

        app.add_middleware(RequireApiKey)
        sys.argv.append(f"--api-key={key}")  # for the requests that it sends to itself
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

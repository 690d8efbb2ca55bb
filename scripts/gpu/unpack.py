"""Unpack what `pack.py` made into a folder for PYTHONPATH: unpack.py ARCHIVES FOLDER"""

import subprocess
import sys
import sysconfig
from pathlib import Path

_EDITS = [
    # Without CuTe DSL, take the Triton compressor that vLLM uses on other makers' GPUs.
    ("vllm/models/deepseek_v4/compressor.py", "current_platform.is_cuda() and self.head_dim == 512", "False"),
    # PyTorch 2.11 lacks this argument. Only models that use torch.compile come here; DeepSeek V4 does not.
    ("vllm/compilation/backends.py", "tuple_return=True,", ""),
    # Without FlashInfer, vLLM would compile a Triton sampler for over a minute. PyTorch's sort needs nothing.
    ("vllm/v1/sample/ops/topk_topp_triton.py", "capability is not None and capability.major >= 8", "False"),
    # These annotations would load llguidance, which is left out.
    (
        "vllm/v1/structured_output/backend_guidance.py",
        "\nimport copy\n",
        "\nfrom __future__ import annotations\nimport copy\n",
    ),
]


def main(archives: Path, site: Path) -> None:
    names, done = sorted(path.name for path in archives.glob("*.tar.xz")), site / "unpacked"
    if done.exists() and done.read_text().split() == names:
        return
    subprocess.run(["rm", "-rf", site], check=True)
    site.mkdir(parents=True)
    unpacking = [subprocess.Popen(["tar", "-xf", archives / name, "-C", site]) for name in names]
    if any([process.wait() for process in unpacking]):  # noqa: C419 (wait for all of them)
        sys.exit(f"error: an archive in {archives} is damaged\n  fix: Delete it, pack again and copy it.")
    for name, old, new in _EDITS:
        if old not in (text := (site / name).read_text()):
            sys.exit(f"error: {name} no longer has {old!r}\n  fix: Update _EDITS in {__file__}.")
        (site / name).write_text(text.replace(old, new))
    (site / "z3/lib/libz3.so").symlink_to(max((site / "z3/lib").glob("libz3.so.*")).name)

    command = site / "bin" / "vllm"
    command.parent.mkdir()
    command.write_text(f'#!/bin/sh\nexec {sys.executable} -P -m vllm.entrypoints.cli.main "$@"\n')
    command.chmod(0o755)
    from sparkserve.image.finish import write_mods_metadata

    write_mods_metadata(site)
    # Every engine process would otherwise compile these modules anew. A few files are not valid Python.
    installed = Path(sysconfig.get_path("purelib"))
    folders = [site, *(installed / name for name in ("torch", "triton", "sympy", "numpy"))]
    subprocess.run([sys.executable, "-m", "compileall", "-qq", "-j0", *folders], check=False)
    done.write_text("\n".join(names))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

"""Pack the locked vLLM for a Hopper machine that has no network. `scripts/test.sh gpu-pack` runs this.

That machine must have Python 3.12, PyTorch 2.11 for CUDA 13, Triton, Transformers 5, pytest and nvcc.
"""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from fatbin import keep_hopper_kernels

from sparkserve.base.paths import cache_root, project_root
from sparkserve.container.lock_drift import locked_versions

_PACKAGES = {
    "vllm": "vllm",
    "tilelang": "tilelang z3-solver apache-tvm-ffi",
    "libraries": """
        agent-detector annotated-doc annotated-types anthropic anyio astor blake3 cachetools cbor2
        compressed-tensors depyf dill docstring-parser fastapi httpcore2 httptools httpx2 ijson jiter jmespath
        jsonschema jsonschema-specifications lark loguru meteorjson mistral-common
        model-hosting-container-standards msgspec openai oss-harmony partial-json-parser
        prometheus-fastapi-instrumentator pybase64 pycountry pydantic pydantic-core pydantic-extra-types
        pydantic-settings python-dotenv python-json-logger python-multipart pyzmq referencing rpds-py
        setproctitle sniffio starlette supervisor tomlkit truststore typing-extensions typing-inspection
        uvicorn watchfiles xgrammar
    """,
}
"""By archive: what such a machine lacks. FlashInfer, CuTe DSL and llguidance are left out."""
_UNUSED = """
    bin **/__pycache__ **/*.pyi *.dist-info/RECORD *.dist-info/sboms
    vllm/vllm-rs vllm/_flashkda_C* vllm/_deepselect_C* vllm/vllm_flash_attn/_vllm_fa3_C*
    vllm/third_party/fmha_sm100 vllm/third_party/tml_fa4 vllm/entrypoints/serve/instrumentator/static/*.js
    tilelang/3rdparty/tvm/src tilelang/3rdparty/composable_kernel tilelang/3rdparty/cutlass/tools
    tilelang/src/**/*.cc tvm_ffi/3rdparty/libbacktrace
    z3/include z3/lib/libz3.so mistral_common/data/* pycountry/locales
    pycountry/databases/iso3166-2.json supervisor/tests compressed_tensors/transform/utils/*.safetensors
"""
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 36))]


def main() -> None:
    if missing := [tool for tool in ("strip", "tar", "xz", "zstd") if not shutil.which(tool)]:
        sys.exit(f"error: packing needs {', '.join(missing)}\n  fix: apt install binutils xz-utils zstd")
    out, locked = Path(sys.argv[1]), locked_versions(project_root() / "wheels.lock")
    out.mkdir(parents=True, exist_ok=True)
    for group, names in _PACKAGES.items():
        pins = [f"{name}=={locked[name]}" for name in names.split()]
        archive = out / f"{group}-{hashlib.sha256(repr((pins, _UNUSED)).encode()).hexdigest()[:8]}.tar.xz"
        if not archive.exists():
            print(f"Packing {group}...", file=sys.stderr, flush=True)
            _pack(pins, archive)
        for older in set(out.glob(f"{group}-*.tar.xz")) - {archive}:
            older.unlink()
    print(f"{sum(path.stat().st_size for path in out.iterdir()) / 2**20:.1f} MiB in {out}")


def _pack(pins: list[str], archive: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        site, partial = Path(temporary, "site"), Path(temporary, archive.name)
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", f"--target={site}"]
        pip += ["--only-binary=:all:", "--python-version=3.12", f"--find-links={cache_root() / 'wheelhouse'}"]
        subprocess.run([*pip, *(f"--platform={name}" for name in _PLATFORMS), *pins], check=True)
        _slim(site)
        compress = "xz -T1 --x86 --lzma2=preset=6,dict=128MiB"
        subprocess.run(["tar", "--sort=name", "-I", compress, "-cf", partial, "-C", site, "."], check=True)
        shutil.move(partial, archive)


def _slim(site: Path) -> None:
    for pattern in _UNUSED.split():
        for path in list(site.glob(pattern)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
    for library in site.glob("vllm/**/*.so"):
        subprocess.run(["strip", "--strip-unneeded", library], check=True)
        keep_hopper_kernels(library)
    for library in (*site.glob("httptools/**/*.so"), *site.glob("z3/lib/libz3.so.*")):
        subprocess.run(["strip", "--strip-unneeded", library], check=True)


if __name__ == "__main__":
    main()

"""Run by `test.sh` in the tests' venv: let it import native mode's engine, so that vLLM is installed once."""

import sys
import sysconfig
from pathlib import Path

from sparkserve.base.findings import Refusal, refuse
from sparkserve.cli.output import print_findings
from sparkserve.image.finish import write_mods_metadata
from sparkserve.image.venv import ensure_engine_venv


def main() -> None:
    site = Path(sysconfig.get_path("purelib"))
    engine = ensure_engine_venv() / site.relative_to(sys.prefix)
    if not engine.is_dir():
        raise refuse("venv", "the engine has no wheels for this Python", "Install Python 3.12 or 3.11.")
    # Read last, so that the tests' own libraries come first.
    (site / "zz_engine.pth").write_text(f"import site; site.addsitedir({str(engine)!r})\n")
    write_mods_metadata(site)
    command = Path(sys.prefix, "bin", "vllm")
    command.write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -P -m vllm.entrypoints.cli.main "$@"\n')
    command.chmod(0o755)


if __name__ == "__main__":
    try:
        main()
    except Refusal as refusal:
        print_findings(refusal.findings)
        sys.exit(1)

"""Write the generated files again. Run it with the test environment's Python."""

import argparse
import json
import subprocess
import sys

import error_codes

from sparkserve.base.paths import project_root
from sparkserve.flags import extract
from sparkserve.flags.table import SGLANG_TABLE_FILE, TABLE_FILE
from sparkserve.models import extract as extract_models
from sparkserve.models.table import TABLE_FILE as MODEL_TABLE_FILE
from sparkserve.recipes.listing import TABLE_END, TABLE_START, catalogue_table
from sparkserve.recipes.schema import json_schema


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-flags", action="store_true", help="skip the tables that need vLLM")
    parser.add_argument("--sglang", metavar="PYTHON", help="also write SGLang's flag table, from this Python")
    args = parser.parse_args()
    (project_root() / "recipes/recipe.schema.json").write_text(json.dumps(json_schema(), indent=2) + "\n")
    page = project_root() / "docs/recipes.md"
    text = page.read_text()
    page.write_text(text.partition(TABLE_START)[0] + catalogue_table() + text.partition(TABLE_END)[2])
    error_codes.PAGE.write_text(error_codes.page())
    if args.sglang:
        command = [args.sglang, "-P", extract.__file__, extract.SGLANG]
        SGLANG_TABLE_FILE.write_bytes(subprocess.check_output(command))
    if not args.no_flags:
        TABLE_FILE.write_bytes(subprocess.check_output([sys.executable, "-P", extract.__file__]))
        MODEL_TABLE_FILE.write_bytes(subprocess.check_output([sys.executable, "-P", extract_models.__file__]))


if __name__ == "__main__":
    main()

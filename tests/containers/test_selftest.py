"""`selftest` in a real container, on the CPU: a tiny model through the entrypoint, against the oracle."""

import json
import subprocess

from tests.support.deepseek_configs import cpu_recipe
from tests.support.serving import Cli


def test_it_passes_without_the_weights_leaves_nothing_and_is_in_the_report(demo_image, tmp_path):
    cli, recipe = Cli(tmp_path), cpu_recipe("exl3", tmp_path / "never-downloaded")
    recipe.write_text(recipe.read_text().replace(str(tmp_path / "never-downloaded"), "never/downloaded"))

    result = cli.json("selftest", f"--config={cli.env_file}", recipe)

    assert result["passed"] and [check["tokens"] for check in result["checks"]] == [443, 202]
    assert all(check["error"] < check["tolerance"] < check["planted_error"] for check in result["checks"])
    assert "tiny-exl3" not in subprocess.check_output(["docker", "ps", "--all"], text=True)
    assert "tiny-exl3" not in cli.run("status", status=None).stdout

    report = json.loads(cli.run("report", "--json", "--output=report.md", status=1).stdout)
    assert report["selftests"] == [result] and not report["passed"]
    assert "The self-test of `tiny-exl3` passed" in (tmp_path / "report.md").read_text()

"""Every command goes by the settings that `run` goes by."""

import json
import os
from dataclasses import replace

import pytest

from sparkserve.base.entries import INHERITED, Entry, Source
from sparkserve.cli.main import main
from sparkserve.host import engine_image
from sparkserve.plan.planner import make_plan
from sparkserve.plan.request import read_request
from sparkserve.settings.envfile import parse_env
from sparkserve.settings.resolve import resolve_settings
from tests.support.planning import ARCH, codes, plan


@pytest.mark.parametrize(("target", "recipe"), [("spark", "qwen3-4b"), ("demo", "demo")])
@pytest.mark.parametrize(
    ("line", "in_shell", "expected"),
    [
        ("{}=of-file", "of-shell", "of-file"),
        ("{}=of-file", "", "of-file"),
        ("CONTAINER_{}=of-file", None, "of-file"),
        ("", " of-shell ", "of-shell"),
        ("", None, None),
    ],
)
def test_image_build_picks_the_base_that_run_picks(
    tmp_path, monkeypatch, capsys, target, recipe, line, in_shell, expected
):
    name, asked = f"{target.upper()}_BASE_IMAGE", []
    monkeypatch.delenv(name, raising=False)
    shell = {} if in_shell is None else {name: in_shell}
    for variable, value in shell.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setattr("sparkserve.cli.image.working_folder", lambda: tmp_path)
    monkeypatch.setattr("sparkserve.cli.image.tags.release", lambda repository: None)
    monkeypatch.setattr(
        "sparkserve.cli.image.build_image",
        lambda options: asked.append((options.target, options.base, options.apt_snapshot)) or "t",
    )
    monkeypatch.setattr(engine_image, "ensure_image", lambda *choice: asked.append(choice) or "t")

    result = plan(tmp_path, recipe, env=line.format(name), inherited=ARCH | shell)
    engine_image.image_for(result.accepted(), print)
    assert main(["image", "build", target]) == 0
    assert asked == [(target, expected, None)] * 2
    assert ("shadowed-env" in capsys.readouterr().err) == ("shadowed-env" in codes(result))


@pytest.mark.parametrize(
    ("target", "recipe", "expected"), [("spark", "qwen3-4b", "none"), ("demo", "demo", None)]
)
def test_apt_snapshot_reaches_both_ways_to_build(tmp_path, monkeypatch, target, recipe, expected):
    asked = []
    monkeypatch.setattr("sparkserve.cli.image.working_folder", lambda: tmp_path)
    monkeypatch.setattr("sparkserve.cli.image.tags.release", lambda repository: None)
    for module in ("cli.image", "image.build"):
        monkeypatch.setattr(
            f"sparkserve.{module}.build_image", lambda options: asked.append(options.apt_snapshot) or "t"
        )
    monkeypatch.setattr("sparkserve.image.tags.chosen", lambda repository: None)
    engine_image.image_for(plan(tmp_path, recipe, env="APT_SNAPSHOT=none").accepted(), print)
    assert main(["image", "build", target]) == 0
    assert asked == [expected] * 2
    assert not plan(tmp_path, recipe, env="APT_SNAPSHOT=yesterday").ok
    assert main(["image", "build", "spark"]) == 1


def test_image_build_refuses_an_empty_base_as_run_does(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sparkserve.cli.image.working_folder", lambda: tmp_path)
    monkeypatch.setattr("sparkserve.cli.image.build_image", lambda options: pytest.fail("it built"))
    [finding] = plan(tmp_path, env="SPARK_BASE_IMAGE=").findings
    assert main(["image", "build", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["findings"] == [finding.as_json()]


def test_doctor_checks_the_port_that_run_uses(tmp_path, monkeypatch):
    class Asked(BaseException):
        pass

    def checkup(env, needs, load):
        raise Asked(needs.port, env["HF_HOME"])

    monkeypatch.setenv("PORT", "8001")
    monkeypatch.setattr("sparkserve.cli.doctor.full_checkup", checkup)
    text = f"CONTAINER_PORT=8002\nHF_HOME={tmp_path}"
    launch = plan(tmp_path, env=text, inherited=ARCH | {"PORT": os.environ["PORT"]}).accepted()
    with pytest.raises(Asked) as asked:
        main(["doctor", "--config", str(tmp_path / ".env")])
    assert asked.value.args == (launch.port, launch.host_env["HF_HOME"]) == (8002, str(tmp_path))


def test_the_command_line_beats_the_file_and_the_file_the_shell():
    entries, _ = parse_env("PORT=8002\nMASTER_PORT=9002", ".env")
    shell = {"PORT": "8001", "MASTER_PORT": "9001", "MAX_RESTARTS": "1"}
    resolved = resolve_settings([*entries, Entry("PORT", "8003", "-e")], shell)
    assert {name: (entry.value, entry.source) for name, entry in resolved.given.items()} == {
        "PORT": ("8003", Source.OVERRIDE),
        "MASTER_PORT": ("9002", Source.ENV_FILE),
        "MAX_RESTARTS": ("1", Source.SHELL),
    }
    assert (resolved.settings.PORT, resolved.supervision.max_restarts) == (8003, 1)


@pytest.mark.parametrize(
    ("name", "value", "origin", "typed", "expected"),
    [
        ("PORT", "8002", "my.env, line 3", {"source": Source.ENV_FILE}, ["shadowed-env"]),
        ("PORT", "8002", "a program", {"source": Source.OVERRIDE}, []),
        ("SPARKSERVE_HOME", "/x", INHERITED, {"source": Source.SHELL}, []),
        ("SPARKSERVE_HOME", "/x", "-e", {"source": Source.OVERRIDE}, ["reserved-env"]),
        ("MAX_MODEL_LENN", "1", "-e", {"source": Source.OVERRIDE}, ["misspelt-setting"]),
        ("MAX_MODEL_LENN", "1", "-e, as CONTAINER_X", {"source": Source.OVERRIDE, "prefixed": True}, []),
        ("CLUSTER_NODES", "a,b", "-n", {"source": Source.OPTION}, ["too-many-nodes"]),
        ("CLUSTER_NODES", "a,b", "-e", {"source": Source.OVERRIDE}, ["spare-nodes"]),
    ],
)
def test_a_source_decides_and_an_entry_without_one_goes_by_its_origin(
    tmp_path, name, value, origin, typed, expected
):
    (tmp_path / "mine.yaml").write_text("format: 1\nmodel: {repo: org/model}\nmax_nodes: 1\n")
    request = read_request(str(tmp_path / "mine.yaml"), ARCH | {"PORT": "8001"}, folder=tmp_path)
    for entry in (
        Entry(name, value, origin),
        Entry(name, value, "other words", **typed),
        Entry(name, value, "-n, line 1, as CONTAINER_X", **typed),
    ):
        assert codes(make_plan(replace(request, entries=[entry]))) == expected, entry

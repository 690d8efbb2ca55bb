"""Check that this machine has what a launch needs."""

import os
from dataclasses import replace

from sparkserve.base.console import Say
from sparkserve.base.findings import Refusal, has_errors, refuse
from sparkserve.host.doctor.checkup import before_start
from sparkserve.host.doctor.judge import Needs
from sparkserve.host.mounts import model_folder
from sparkserve.host.servers import Server
from sparkserve.plan.launch import Launch, flag_value


def needs_of(launch: Launch, *, container: bool = True) -> Needs:
    """Say what a launch asks of its head, in the doctor's terms."""
    gpu = launch.recipe.device == "gpu"
    share = flag_value(launch.nodes[0].argv, "--gpu-memory-utilization") if gpu else None
    memory_share = float(share) if share else None
    needs = Needs(gpu, container, port=launch.port, bind_address=launch.host, memory_share=memory_share)
    return replace(needs, other_image=launch.recipe.image is not None)


def beside(old: Server, needs: Needs) -> Needs:
    """Leave out of `needs` what the earlier start holds until it is replaced: the memory, and its ports."""
    port = None if needs.port is None or old.may_hold(needs.port) else needs.port
    return replace(needs, port=port, memory_share=None)


def check_host(launch: Launch, needs: Needs, say: Say) -> None:
    """Refuse if the doctor finds an error on this machine, and otherwise say its warnings."""
    findings = before_start(needs, launch.host_env)
    if has_errors(findings):
        raise Refusal(*findings)
    for finding in findings:
        say(str(finding))


def check_model_folder(launch: Launch) -> None:
    """Refuse a launch whose model is to come from a folder that does not exist."""
    if (folder := model_folder(launch)) and not os.path.exists(folder):
        fix = "Set MODEL_PATH to the folder with config.json, or mount it there with -v."
        raise refuse("model-path", f"{folder} is not a folder", fix)

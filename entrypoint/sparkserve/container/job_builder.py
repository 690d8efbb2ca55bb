"""Turn an accepted order into the supervisor's job: the final command, environment and preparation."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from sparkserve.base.console import Notify, Say
from sparkserve.base.entries import secrets_of
from sparkserve.base.findings import Refusal, has_errors
from sparkserve.container.caches import cache_variables
from sparkserve.container.driver import check_driver
from sparkserve.container.footprint import node_weights
from sparkserve.container.lock_drift import read_build_info
from sparkserve.container.prepare import (
    MODEL_VARIABLE,
    needs_only_our_downloads,
    pinned,
    prepare,
    without_absent_drafter,
)
from sparkserve.container.supervisor.admission import WEIGHTS_BYTES, admit
from sparkserve.container.supervisor.job import Job
from sparkserve.container.supervisor.shapes import Limits
from sparkserve.engines.known import engine_of
from sparkserve.plan.launch import NodePlan, meeting_point
from sparkserve.protocol import other_image, user
from sparkserve.protocol.record import Record, engine_versions, write_record
from sparkserve.protocol.spec import NodeSpec
from sparkserve.weights.access import without_closed_token


def make_job(order: NodeSpec, given: Mapping[str, str], folder: Path, compile_cache: Path, say: Say) -> Job:
    build = read_build_info()
    say(f"Starting {order.name}. Fingerprint: {build.fingerprint}")
    env = {name: value for name, value in given.items() if name not in ("API_KEY", "EXTRA_VLLM_ARGS")}
    env |= cache_variables(compile_cache, build.cache_key, env) | without_closed_token(env)
    image, gpu = order.recipe.image, order.recipe.device == "gpu"
    if image:  # whose vLLM has its own demands on the driver
        env |= other_image.engine_variables(order.recipe, env)
    elif gpu:
        driver = check_driver(env, needs_ptx=order.recipe.needs_ptx)
        if has_errors(driver.findings):
            raise Refusal(*driver.findings)
        say("\n".join([driver.summary, *map(str, driver.findings)]))
        env |= driver.env
    identity, order = order.identity(given), without_absent_drafter(order, env, say)
    argv = list(order.command) or pinned(order, env)
    shown = NodePlan(order.rank, "", tuple(argv), {name: given[name] for name in order.variables}).as_json()

    def before_boot(report: Notify) -> dict[str, str]:
        record = Record(
            mode="container" if user.in_our_container() else "native",
            identity=identity,
            url=order.url,
            nodes=order.nodes,
            argv=shown["argv"],
            env=shown["env"],
            recipe=order.recipe,
            fingerprint=build.fingerprint,
            versions=other_image.versions_of([order.recipe.engine, *engine_versions()])
            if image
            else engine_versions(),
        )
        write_record(folder, record)
        if gpu:
            admit(job, node_weights(order, env), report, early=True)
        folders, commit = prepare(order, env, report)
        write_record(folder, record.model_copy(update={"model_commit": commit}))
        report(f"Running: {shlex.join(shown['argv'])}")
        offline = {"HF_HUB_OFFLINE": "1"} if needs_only_our_downloads(order) else {}
        weights = node_weights(order, env) if gpu else None
        size = {} if weights is None else {WEIGHTS_BYTES: str(weights)}
        if image and (model_folder := folders.get(MODEL_VARIABLE)):
            folders |= dict.fromkeys(image.weights_env, model_folder)
        return {**{name: str(path) for name, path in folders.items()}, **offline, **size}

    master_address, master_port = meeting_point(argv) or (Job.master_address, Job.master_port)
    job = Job(
        recipe=order.name,
        argv=argv,
        env=env,
        state_dir=folder,
        bind_address=order.host,
        port=order.port,
        api_key=env.get("VLLM_API_KEY"),
        secrets=tuple(secrets_of(given)),
        launch_id=order.launch_id,
        rank=order.rank,
        nodes=len(order.nodes),
        master_address=master_address,
        master_port=master_port,
        tunables=order.supervision,
        prepare=before_boot,
        memory_check=("refuse" if image else "fit") if gpu else "off",
        warm_up=Limits.of(order.argv) if gpu and engine_of(argv).takes_warm_up else None,
        python=order.recipe.image_python or Job.python,
    )
    return job

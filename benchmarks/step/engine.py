"""One configuration's process: python -m benchmarks.step.engine NAME FOLDER vllm serve ...

It starts vLLM's engine core, makes the file `ready`, waits for a line of input, and measures.
"""

import json
import random
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import torch
from vllm import SamplingParams
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.request import Request
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from benchmarks.moe import fewer_sms
from benchmarks.step import kernels
from benchmarks.step.readings import EXPERTS, Watch
from benchmarks.step.results import Step
from sparkserve_mods.lean.methods import PackedCopy
from sparkserve_mods.precompile.skeleton import engine_config

CONTEXT, PREFILL = 3000, 4000
_TIMED_STEPS, _PROFILED_STEPS, _PREFILLS = 40, 4, 3


class Engine:
    def __init__(self, argv: list[str]) -> None:
        self._core = EngineCore(engine_config(argv), UniProcExecutor, collect_stats=False)
        self._random = random.Random(0)
        self.runner = self._core.model_executor.driver_worker.worker.model_runner
        self.models = [self.runner.model, self.runner.speculator and self.runner.speculator.model]

    def steps(self, count: int = 1) -> None:
        for _ in range(count):
            self._core.post_step(self._core.step_fn()[1])

    @contextmanager
    def request(self, length: int) -> Iterator[float]:
        """Prefill a new prompt and give the seconds that it took. The request then decodes with each step."""
        prompt = [self._random.randrange(1000, 100_000) for _ in range(length)]
        sampling = SamplingParams(max_tokens=1000, temperature=0, ignore_eos=True)
        name = f"{self._random.random()}"
        request = Request(name, prompt, sampling, None, block_hasher=self._core.request_block_hasher)
        began = time.perf_counter()
        self._core.add_request(request)
        while not request.num_output_tokens:
            self.steps()
        yield time.perf_counter() - began
        self._core.abort_requests([name])
        self.steps(4)
        torch.cuda.synchronize()

    @contextmanager
    def one_kernel_at_a_time(self, stream: torch.cuda.Stream) -> Iterator[None]:
        """Without graphs, and with all the work on one stream."""
        dispatch = CudaGraphManager.dispatch

        def without_graphs(manager: CudaGraphManager, *arguments: object, **options: object) -> object:
            with patch.object(manager, "_graphs_captured", False):
                return dispatch(manager, *arguments, **options)

        torch.cuda.synchronize()
        with ExitStack() as changes:
            changes.enter_context(patch.object(CudaGraphManager, "dispatch", without_graphs))
            changes.enter_context(patch.object(self.runner, "main_stream", stream))
            for layer in self._layers():
                for name in {"aux_stream_list", "aux_stream", "_stream"} & vars(layer).keys():
                    changes.enter_context(patch.object(layer, name, None))
            changes.enter_context(torch.cuda.stream(stream))
            yield
            torch.cuda.synchronize()

    def packed_shapes(self) -> list[list[int]]:
        methods = [getattr(layer, "quant_method", None) for layer in self._layers()]
        packed = [method.packed for method in methods if isinstance(method, PackedCopy)]
        shapes = {(each.program.bits, each.parts, *each.shape) for each in packed}
        return [list(shape) for shape in sorted(shapes)]

    def _layers(self) -> list[torch.nn.Module]:
        return [layer for model in self.models if model is not None for layer in model.modules()]


def warm_up(engine: Engine) -> None:
    """Run all that will be timed, so that nothing compiles then."""
    with engine.request(PREFILL):
        engine.steps(4)
    with engine.request(CONTEXT):
        engine.steps(8)
        with engine.one_kernel_at_a_time(fewer_sms.stream()):
            engine.steps(2)


def measure(name: str, engine: Engine) -> Step:
    prefills, steps, watch, profiles = [], [], Watch(*engine.models), []
    for _ in range(_PREFILLS):
        with engine.request(PREFILL) as seconds:
            prefills.append(seconds)
    with engine.request(CONTEXT):
        engine.steps(4)
        for _ in range(_TIMED_STEPS):
            began = time.perf_counter()
            engine.steps()
            steps.append(time.perf_counter() - began)
        # Last, because the profiler stays attached and slows later launches.
        in_graphs = kernels.profile(lambda: engine.steps(_PROFILED_STEPS))
        for stream in (engine.runner.main_stream, fewer_sms.stream()):
            with engine.one_kernel_at_a_time(stream), watch.noting():
                found = kernels.profile(engine.steps)
            profiles.append(list(kernels.calls(found, watch.readings, watch.unwatched())))
    return Step(
        configuration=name,
        step_ms=1e3 * statistics.median(steps),
        launches=len(in_graphs) / _PROFILED_STEPS,
        idle_ms=kernels.idle_microseconds(in_graphs) / _PROFILED_STEPS / 1e3,
        prefill_ms=1e3 * statistics.median(prefills),
        distinct_experts=statistics.mean(each.experts for each in watch.readings if each.group == EXPERTS),
        groups=kernels.groups(*profiles),
        packed_shapes=engine.packed_shapes(),
    )


def main(name: str, folder: Path, argv: list[str]) -> None:
    engine = Engine(argv)
    warm_up(engine)
    torch.cuda.empty_cache()
    (folder / "ready").touch()
    if sys.stdin.readline():
        (folder / "step.json").write_text(json.dumps(asdict(measure(name, engine))))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])

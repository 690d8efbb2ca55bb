"""Builds and loads vLLM's models inside a simulated Spark, with or without the mods."""

import os
import traceback
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch

from tests.support import simulated_spark


def become_spark(cache_folder):
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.backends import backends

    # vLLM swaps Triton for a placeholder unless it finds a driver. The interpreter needs none.
    with patch.object(backends["nvidia"].driver, "is_active", return_value=True):
        simulated_spark._become_spark(cache_folder)
    from vllm.utils import flashinfer

    flashinfer.has_nvidia_artifactory = lambda: True  # It would ask NVIDIA's server.


def run_test(test, arguments):
    """The failure as text, since not every exception can be sent to another process."""
    try:
        test(**arguments)
    except (Exception, pytest.fail.Exception):  # noqa: BLE001
        return traceback.format_exc()
    return None


@contextmanager
def mods(*names):
    """Turns mods on through vLLM's entry point, and off again."""
    from vllm import ModelRegistry
    from vllm.model_executor.custom_op import op_registry_oot
    from vllm.model_executor.model_loader.utils import _MODEL_ARCH_BY_HASH
    from vllm.model_executor.models import registry

    from sparkserve_mods.activation import register

    with (
        patch.dict(os.environ, SPARKSERVE_MODS=",".join(names)),
        patch.dict(ModelRegistry.models),
        patch.dict(op_registry_oot),
        patch.dict(_MODEL_ARCH_BY_HASH, clear=True),
    ):
        register()
        register()  # vLLM may load its plugins more than once.
        registry._try_load_model_cls.cache_clear()
        yield


def configure(argv):
    with mods("minimax-m3-reasoning"):  # The configuration names its parser.
        config = simulated_spark._engine_config(argv)
    config.kernel_config.enable_jit_warmup = False
    return config


@contextmanager
def as_rank(config, rank, ranks):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype

    config.compilation_config.static_forward_context.clear()
    properties = SimpleNamespace(multi_processor_count=2)
    with (
        patch.multiple(parallel_state, **simulated_spark._groups(rank, ranks)),
        patch.multiple(torch.cuda, Stream=MagicMock, Event=MagicMock),
        patch.object(torch.cuda, "get_device_properties", return_value=properties),
        patch.object(torch.accelerator, "current_device_index", return_value=0),
        patch.object(torch.ops, "_C", MagicMock()),
        patch("vllm.v1.attention.backends.flashinfer._get_multi_ctas_kv_counter_buffer"),
        patch.object(type(current_platform), "device_type", "cpu"),
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
    ):
        yield


def load(config, model_config=None):
    """vLLM's own loader, up to the point where GPU kernels repack the weights."""
    from vllm.model_executor.model_loader import get_model_loader

    model_config = model_config or config.model_config
    loader = get_model_loader(config.load_config)
    model = loader.create_model(config, model_config)
    loader.load_weights(model, model_config)
    return model


def attention_builders(config, memory):
    """Plans a KV cache of `memory` bytes for the loaded layers, and gives each backend's builder."""
    from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
    from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
    from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs, init_attn_backend

    layers = get_kv_cache_layer_configs(config)
    layouts = [layout.name for layout in get_supported_kv_cache_layouts(get_current_attn_backends(config))]
    resolve_kv_cache_layout(config, [layouts], layers.values())
    _, (cache,) = plan_kv_cache(config, [layers], [memory], get_global_kv_cache_groups(config, [layers]))
    groups, _, _ = init_attn_backend(cache, config, torch.device("cpu"))
    return [(each.backend.get_name(), each.get_metadata_builder()) for group in groups for each in group]


def same_bits(first, second):
    return first.shape == second.shape and torch.equal(
        first.contiguous().view(torch.uint8), second.contiguous().view(torch.uint8)
    )

import os
from multiprocessing import get_context
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from sparkserve.weights.headers import read_tensors
from sparkserve_mods.engram_disk.errors import EngramDiskError
from tests.support import tiny_engram as tiny
from tests.support.big_models import as_rank, configure, load, mods, same_bits
from tests.support.cached_pages import evict, page_cache_bytes
from tests.support.simulated_spark import recipe_argv

MAX_TOKENS = 64


def engine_config(folder, ranks, *flags):
    settings = {"MAX_MODEL_LEN": 4096, "MAX_NUM_SEQS": 4, "MAX_NUM_BATCHED_TOKENS": MAX_TOKENS}
    argv = recipe_argv("deepseek-v4.1-flash-4x", folder, **settings)
    config = configure([*argv, "--language-model-only", *flags])
    config.parallel_config.tensor_parallel_size = ranks
    return config


def load_model(config, rank, *, on_disk, cache_gib=0.0005):
    with (
        mods(*["engram-disk"] * on_disk),
        as_rank(config, rank, config.parallel_config.tensor_parallel_size),
        patch.dict(os.environ, SPARKSERVE_ENGRAM_CACHE_GIB=str(cache_gib)),
    ):
        return load(config)


def engrams(model):
    return [model.language_model.model.layers[layer].engram for layer in tiny.LAYERS]


def looked_up(model, hashes):
    """Each layer's rows, by the calls that the forward pass makes."""
    for index, engram in enumerate(engrams(model)):
        engram.prepare_embeddings(hashes[:, index])
    return torch.stack([engram.staged_rows[: len(hashes)] for engram in engrams(model)], dim=1)


def sample_hashes(model, tokens):
    """Random rows, each head's first and last, a repeated token, a dead one and one from other heads."""
    layout = model.language_model.model.engram_layout
    sizes = torch.tensor(layout.primes).flatten(1)
    hashes = layout.offsets + torch.randint(0, 10**6, (tokens, *sizes.shape)) % sizes
    hashes[0], hashes[1], hashes[2] = layout.offsets, layout.offsets + sizes - 1, hashes[5]
    hashes[3], hashes[4] = -1, hashes[4].flip(-1)
    return hashes.int()


@pytest.mark.parametrize(("ranks", "mxfp4"), [(1, False), (2, False), (4, False), (2, True)])
def test_lookups_equal_the_in_memory_table_on_every_rank(tmp_path, ranks, mxfp4):
    tiny.write(tmp_path, mxfp4=mxfp4)
    config = engine_config(tmp_path, ranks)
    for rank in range(ranks):
        stock, ours = load_model(config, rank, on_disk=False), load_model(config, rank, on_disk=True)
        first = sample_hashes(stock, MAX_TOKENS)
        for hashes in (first, sample_hashes(stock, 6), first[:9]):
            ours.engram_stager.stage(hashes)
            expected = looked_up(stock, hashes)
            assert expected[0].any() and not expected[3].any()
            assert same_bits(looked_up(ours, hashes), expected), rank


def test_every_engram_parameter_equals_its_source(tmp_path):
    tensors = tiny.write(tmp_path)
    model = load_model(engine_config(tmp_path, 4), 2, on_disk=True)
    hashes = sample_hashes(model, 8)[5:]
    model.engram_stager.stage(hashes)
    for index, (layer, engram) in enumerate(zip(tiny.LAYERS, engrams(model), strict=True)):
        stored = {
            name.partition("engram.")[2]: t for name, t in tensors.items() if f"layers.{layer}." in name
        }
        rows = hashes[:, index, 12:18].flatten()
        expected = {
            "q_weight": stored["q_weight"],
            "k_weight": stored["k_weight"],
            "wkv.weight": stored["wkv.weight"].chunk(4)[2],
            "wkv.weight_scale": stored["wkv.scale"].view(torch.uint8).repeat_interleave(32, 0).chunk(4)[2],
            "embed_tokens.weight": stored["embed.weight"].view(torch.uint8)[rows],
            "embed_tokens.weight_scale_inv": stored["embed.scale"].view(torch.uint8)[rows],
        }
        parameters = dict(engram.named_parameters())
        assert parameters.keys() == expected.keys()
        for name, value in parameters.items():
            assert same_bits(value.data[: len(rows)] if "embed" in name else value.data, expected[name]), name


def test_without_the_mod_the_tables_are_resident_and_cannot_be_put_on_disk(tmp_path):
    tiny.write(tmp_path)
    config = engine_config(tmp_path, 1)
    stock, ours = (engrams(load_model(config, 0, on_disk=on_disk))[1] for on_disk in (False, True))
    assert len(stock.embed_tokens.weight) > 0.9 * tiny.ROWS[1]
    assert len(ours.embed_tokens.weight) == MAX_TOKENS * tiny.HEADS
    with pytest.raises(ValueError, match="disk_offload requires a Qwen4Exp model"):
        engine_config(tmp_path, 1, "--engram-config", '{"disk_offload": true}')


def runner_step(config, model, tokens):
    """Calls the model's state as the GPU runner does, for a new request and one that has a history."""
    from vllm.v1.worker.gpu.model_states import init_model_state

    with as_rank(config, 1, 2), patch("vllm.models.deepseek_v41.nvidia.model_state.UvaBufferPool"):
        state = init_model_state(config, model, None, torch.device("cpu"))
    history = torch.arange(40, dtype=torch.int32).view(2, 20)
    batch = SimpleNamespace(
        num_reqs=2,
        input_ids=tokens,
        positions=torch.tensor([0, 1, 2, 3, 4, 10, 11, 12]),
        query_start_loc=torch.tensor([0, 5, 8], dtype=torch.int32),
        idx_mapping=torch.tensor([1, 0]),
    )
    inputs = state.prepare_inputs(batch, SimpleNamespace(all_token_ids=SimpleNamespace(gpu=history)))
    return batch, inputs


def rows_in_forward_pass(config, model, batch, inputs):
    """Runs vLLM's forward pass as far as the first decoder layer, whose kernels need a GPU."""
    from vllm.forward_context import set_forward_context

    inner = model.language_model.model
    metadata = {inner.engram_swa_prefix: SimpleNamespace(query_start_loc=batch.query_start_loc)}
    with (
        as_rank(config, 1, 2),
        set_forward_context(metadata, config),
        patch.object(inner.layers[0], "forward", side_effect=InterruptedError),
        pytest.raises(InterruptedError),
    ):
        model(batch.input_ids, batch.positions, inputs_embeds=torch.zeros(8, tiny.HIDDEN), **inputs)
    return torch.stack([engram.staged_rows[:8] for engram in engrams(model)])


def test_rows_are_staged_before_the_forward_pass_which_reads_no_file(tmp_path):
    from vllm.models.deepseek_v41.common import mm_preprocess

    tiny.write(tmp_path)
    config = engine_config(tmp_path, 2)
    stock, ours = load_model(config, 1, on_disk=False), load_model(config, 1, on_disk=True)
    addresses = [engram.embed_tokens.weight.data_ptr() for engram in engrams(ours)]
    tokens = torch.tensor([20, 21, 199, 23, 24, 10, 11, 12], dtype=torch.int32)
    for profiling in (True, False):
        for model in (stock, ours):
            model.language_model.model.engram_hash.swa_cache_module.kv_cache = torch.zeros(
                0 if profiling else 1
            )
        with patch.object(mm_preprocess, "IMAGE_SENTINEL_BASE_ID", 199):
            expected = rows_in_forward_pass(config, stock, *runner_step(config, stock, tokens))
            step = runner_step(config, ours, tokens)
            with patch.object(ours, "engram_stager", None):
                assert same_bits(rows_in_forward_pass(config, ours, *step), expected)
        assert bool(expected.any()) != profiling
    assert addresses == [engram.embed_tokens.weight.data_ptr() for engram in engrams(ours)]


def test_a_short_read_ends_a_worker_above_rank_0_with_the_files_name(tmp_path):
    """Through vLLM's own dispatch, which would log an exception on this rank and carry on."""
    from vllm.v1.executor.multiproc_executor import WorkerProc

    tiny.write(tmp_path)
    config, log = engine_config(tmp_path, 2), tmp_path / "worker.log"

    def worker():
        with log.open("w") as file:
            os.dup2(file.fileno(), 1)
        model = load_model(config, 1, on_disk=True)
        model.language_model.model.engram_hash.swa_cache_module.kv_cache = torch.zeros(1)
        os.truncate(tmp_path / "model-2.safetensors", 4096)
        rank = SimpleNamespace(rank=1, worker=SimpleNamespace(execute_model=runner_step))
        arguments = (config, model, torch.arange(8, dtype=torch.int32))
        WorkerProc._execute_worker_rpc(rank, (0, "execute_model", arguments, {}, 0))

    process = get_context("fork").Process(target=worker)
    process.start()
    process.join()
    assert process.exitcode == 1
    assert f"engram-disk: cannot read {tmp_path}/model-2.safetensors at byte" in log.read_text()


def test_neither_the_model_nor_the_drafter_reads_the_tables_while_loading(tmp_path):
    """Tables of 1 GB, as holes in their files. vLLM offers every tensor to both."""
    with patch.dict(tiny.TEXT_CONFIG, engram_num_embeddings=(4_000_000, 4_000_001)):
        tiny.write_hollow(tmp_path)
    files = sorted(tmp_path.glob("*.safetensors"))
    for path in files:
        evict(path)
    config = engine_config(tmp_path, 4)
    load_model(config, 3, on_disk=True)
    with mods("engram-disk"), as_rank(config, 3, 4):
        drafter = load(config, config.speculative_config.draft_model_config)
    assert "DSpark" in type(drafter).__name__
    assert not [name for name, _ in drafter.named_modules() if "engram" in name]
    assert sum(map(page_cache_bytes, files)) < 0.05 * sum(path.stat().st_size for path in files)


def test_each_rank_finds_its_rows_in_tables_of_the_published_size(tmp_path):
    """203 GB of holes. The bounds are those that others report for the real checkpoint on four ranks."""
    from vllm.models.deepseek_v41.common.engram import EngramLayout

    from sparkserve_mods.engram_disk.layers import StagedTable, Stager

    bounds = [
        (0, 96_000_564, 192_001_740, 288_003_654, 384_006_168),
        (0, 96_003_054, 192_007_016, 288_011_564, 384_016_682),
    ]
    sizes = {"engram_num_embeddings": [ends[-1] for ends in bounds], "engram_vocab_size": 16_000_000}
    with patch.dict(tiny.TEXT_CONFIG, sizes):
        tiny.write_hollow(tmp_path)
    config, stored = engine_config(tmp_path, 4), read_tensors(tmp_path)
    layout = EngramLayout(config.model_config.hf_config)
    for rank in range(4):
        with as_rank(config, rank, 4):
            tables = [StagedTable(layout, index, 1) for index in range(2)]
        hashes, expected = torch.full((1, 2, tiny.HEADS), -1, dtype=torch.int32), []
        for index, (layer, ends) in enumerate(zip(tiny.LAYERS, bounds, strict=True)):
            assert tables[index].owned_rows == range(ends[rank], ends[rank + 1])
            hashes[0, index, 6 * rank + 5] = last = ends[rank + 1] - 1
            values = stored[f"layers.{layer}.engram.embed.weight"]
            expected.append(bytes([1 + rank, layer]) * (tiny.DIM // 2))
            with values.path.open("r+b") as file:
                file.seek(values.offset + last * tiny.DIM)
                file.write(expected[-1])
        Stager(tables, tmp_path, 1 << 20).stage(hashes)
        assert [table.weight.data.view(torch.uint8)[5].numpy().tobytes() for table in tables] == expected
    for path in tmp_path.glob("*.safetensors"):
        path.unlink()  # pytest keeps its last folders, and a backup might fill the holes.


def test_vllm_picks_a_block_size_that_a_sparks_indexer_kernel_takes(tmp_path):
    """The recipe names none. DeepGEMM's sm_120 kernel takes pages of 32 or 64 keys."""
    from vllm.platforms import current_platform

    tiny.write(tmp_path)
    config = engine_config(tmp_path, 4)
    load_model(config, 0, on_disk=True)
    current_platform.update_block_size_for_backend(config)
    layers = config.compilation_config.static_forward_context.values()
    indexers = [layer for layer in layers if type(layer).__name__ == "DeepseekV4IndexerCache"]
    assert sorted(config.cache_config.block_size // layer.compress_ratio for layer in indexers) == [32, 64]


def test_loaders_that_would_read_the_tables_whole_are_refused(tmp_path):
    tiny.write(tmp_path)
    config = engine_config(
        tmp_path, 2, "--load-format", "fastsafetensors", "--safetensors-load-strategy", "eager"
    )
    with pytest.raises(
        EngramDiskError, match="--load-format fastsafetensors, --safetensors-load-strategy eager"
    ):
        load_model(config, 0, on_disk=True)

"""Memory plans for models and cards that are not at hand, and what a closed engine gives back."""

import gc
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from moot.core.config import PAGE_TOKENS, EngineConfig
from moot.core.errors import CheckpointError
from moot.kernels.cuda import prefill_attention
from moot.kernels.reference import ReferenceKernels
from moot.loading.source import open_model
from moot.memory.offload import plan_offload
from moot.memory.planner import Planner
from tests.support.checkpoints import case_folder
from tests.support.engines import DEVICES, REFERENCE_MODELS, alone, engine_for, request

GIB = 2**30
SHAPES = ReferenceKernels("meta")


@pytest.mark.parametrize("spare", [15 * GIB, 60 * GIB])
def test_the_workspace_is_sized_for_the_context_that_fits(spare):
    def planned(**options):
        overrides = {"max_position_embeddings": 10 << 20}  # as Llama 4 Scout declares
        folder = str(REFERENCE_MODELS / "coder-nvfp4")
        config = EngineConfig(folder, load_format="dummy", hf_overrides=overrides, **options)
        return Planner(config, open_model(config).meta_model, SHAPES, "cuda").plan(spare)

    wide, narrow = planned(), planned(kv_cache_dtype="int8")
    assert narrow.max_model_len > 1.7 * wide.max_model_len
    assert 0.99 * spare < narrow.workspace_bytes + narrow.cache_bytes <= spare
    assert 0 <= narrow.pools.pages * PAGE_TOKENS - narrow.max_model_len <= PAGE_TOKENS
    assert planned(kv_cache_dtype="int8", max_model_len=narrow.max_model_len) == narrow


@pytest.mark.parametrize(("context", "mib"), [(1024, 80), (131072, 256), (1 << 20, 640)])
def test_the_workspace_holds_latent_attention_s_expanded_heads(context, mib):
    """A head takes 640 bytes a token. These contexts have room for all 128 heads, for three, and for one."""
    config = EngineConfig(str(REFERENCE_MODELS / "deepseek-r1-nvfp4"), load_format="dummy", max_num_seqs=1)
    planner = Planner(config, open_model(config).meta_model, SHAPES, "cuda")
    segments = prefill_attention.SCRATCH_BYTES if context > prefill_attention.SEGMENT_KEYS else 0
    growth = planner.workspace_bytes(context) - planner.workspace_bytes(0) - segments
    assert growth == pytest.approx(mib << 20, rel=0.01)


def test_offloading_does_without_a_damaged_mtp_head_when_told_to(tmp_path):
    shutil.copytree(case_folder("qwen3.5-moe-stacked"), tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["mtp.fc.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="--speculative-config none"):
        open_model(EngineConfig(str(tmp_path), speculative_config={"method": "mtp"}))
    config = EngineConfig(str(tmp_path), speculative_config="none", cpu_offload_gb=1)
    assert plan_offload(config, open_model(config), SHAPES, GIB).share == 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_closed_engine_holds_no_weights_or_caches(device):
    gc.collect()  # Earlier tests leave memory too, such as the workspace of PyTorch's own matmuls.
    before = torch.cuda.memory_allocated()
    engine = engine_for(case_folder("qwen3.5-moe-mixed"), device)
    alone(engine, request([5] * 40, max_tokens=20))
    runner = engine.runner
    held = [weakref.ref(each) for each in (runner._model, runner._slots, runner._drafter, *runner._caches)]
    gc.disable()  # The memory must return at once, and not at some later collection.
    try:
        engine.close()
        assert [each() for each in held] == [None] * len(held)
    finally:
        gc.enable()
    if device == "cuda":
        assert torch.cuda.memory_allocated() - before < 64 << 20

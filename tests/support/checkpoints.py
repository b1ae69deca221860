"""Small random checkpoints, written by transformers and the formats' own libraries.

`python -m tests.support.checkpoints` writes every case, for a machine that lacks those libraries.
"""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from tests.support.cases import ALL_CASES, CASES, GGUF_CASES
from tests.support.writers import FORMATS, Format, ModelOpt

__all__ = ["ALL_CASES", "CASES", "case_folder", "edit_json", "write_checkpoint", "write_gguf_checkpoint"]

STORE = Path(__file__).parents[2] / ".test-models"

_COMMON = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-3,  # large enough that leaving it out shows
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_FAMILIES = {
    "llama": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {
        "head_dim": 32,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "granitemoe": {
        "intermediate_size": 32,
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 1.5,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.7,
        "logits_scaling": 1.25,
        "tie_word_embeddings": True,
    },
}


def write_checkpoint(
    folder: Path, family: str, format: str, *, stacked: bool = False, shards: int = 1, **overrides: Any
) -> Path:
    """Write a checkpoint, and in `folder/"oracle"` the same weights in float32 for plain transformers.

    `stacked` keeps the tensors as transformers 5 holds them in memory. `overrides` are configuration.
    """
    spec, oracle = FORMATS[format], folder / "oracle"
    model = _random_model(family, spec.dtype, overrides)
    model.save_pretrained(oracle, save_original_format=not stacked)

    stored, dequantized = {}, {}
    for name, weight in load_file(oracle / "model.safetensors").items():
        tensors, dequantized[name] = _store(name, weight, spec)
        stored |= tensors
    save_file(dequantized, oracle / "model.safetensors", {"format": "pt"})
    _save_shards(stored, folder, shards)

    shutil.copy(oracle / "config.json", folder)
    shutil.copy(oracle / "generation_config.json", folder)
    edit_json(folder / "config.json", dtype=str(spec.dtype).removeprefix("torch."))
    if "rope_scaling" in overrides:
        theta = model.config.rope_parameters["rope_theta"]
        old_spelling = {
            "rope_parameters": None,
            "rope_scaling": overrides["rope_scaling"],
            "rope_theta": theta,
        }
        edit_json(folder / "config.json", **old_spelling)
    for file, additions in spec.declaration().items():
        edit_json(folder / file, **additions)
    return folder


def write_gguf_checkpoint(folder: Path, family: str, types: Sequence[str], **options: Any) -> Path:
    """Likewise in GGUF. The options are those of `write_gguf`, and configuration."""
    from tests.support.gguf_files import write_gguf

    layout = {key: options.pop(key) for key in ("fused", "split_tensors", "edit") if key in options}
    model = _random_model(family, torch.float32, options)
    folder.mkdir(exist_ok=True)
    write_gguf(folder, model, types, **layout)
    model.save_pretrained(folder / "oracle")
    return folder


def case_folder(name: str) -> Path:
    """The case's checkpoint, written on first use and again if it or its writers change. Do not edit it."""
    case, write, writers = (
        (GGUF_CASES[name], write_gguf_checkpoint, ["gguf_files.py"])
        if name in GGUF_CASES
        else (CASES[name], write_checkpoint, ["writers.py", "packers.py"])
    )
    sources = [Path(__file__).with_name(file).read_text() for file in ("checkpoints.py", *writers)]
    key = hashlib.sha256(json.dumps([case, sources]).encode()).hexdigest()[:8]
    folder = STORE / f"{name}.{key}"
    if not folder.exists():
        STORE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=STORE) as scratch:
            written = write(Path(scratch) / name, **case)
            if not folder.exists():
                written.rename(folder)
    return folder


def edit_json(path: Path, **changes: Any) -> None:
    """Set keys of a JSON file, which need not exist yet. None removes one."""
    values = (json.loads(path.read_bytes()) if path.exists() else {}) | changes
    kept = {key: value for key, value in values.items() if value is not None or key not in changes}
    path.write_text(json.dumps(kept, indent=1))


def _random_model(family: str, dtype: torch.dtype, overrides: dict[str, Any]) -> Any:
    """In float32, with weights that `dtype` holds exactly."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = json.loads(json.dumps(_COMMON | _FAMILIES[family] | overrides))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings), dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in sorted(model.named_parameters()):
        parameter.data = _random(name, parameter.shape, generator).to(dtype).float()
    return model


def _random(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Each layer adds about as much as it receives, and logits have a deviation near 2."""
    noise = torch.randn(shape, generator=generator)
    if len(shape) == 1:
        return 0.2 * noise + ("norm" in name)
    gain = torch.tensor(2.0 if re.search(r"embed|lm_head|router|\.gate\.", name) else 1.0)
    if "gate_up_proj" in name:
        # Each expert's gate is up to nine times its up, or a ninth of it.
        ratio = 3 ** (2 * torch.rand(shape[0], 1, 1, generator=generator) - 1)
        gain = torch.cat([ratio, 1 / ratio], 1).repeat_interleave(shape[1] // 2, 1)
    return gain * noise / shape[-1] ** 0.5


def _store(name: str, weight: Tensor, spec: Format) -> tuple[dict[str, Tensor], Tensor]:
    module = name.removesuffix(".weight")
    writer = next((writer for pattern, writer in spec.writers.items() if re.match(pattern, module)), None)
    if writer is None or weight.ndim == 1:
        return {name: weight.to(spec.dtype)}, weight
    if weight.ndim == 2:
        parts, values = writer(weight)
    else:
        each, matrices = zip(*map(writer, weight), strict=True)
        parts = {suffix: torch.stack([expert[suffix] for expert in each]) for suffix in each[0]}
        values = torch.stack(matrices)
    if isinstance(writer, ModelOpt) and module.endswith(("k_proj", "v_proj")):
        parts[f"{module[-6]}_scale"] = torch.tensor(0.5)
    # A stack of experts is a parameter and no module, so `down_proj` stands beside `down_proj_scale_inv`.
    names = {suffix: f"{module}.{suffix}" if name != module else name + suffix[6:] for suffix in parts}
    return {names[suffix]: tensor.contiguous() for suffix, tensor in parts.items()}, values.contiguous()


def _save_shards(tensors: dict[str, Tensor], folder: Path, count: int) -> None:
    """Dealt out in turn, so that one module's tensors lie in several shards."""
    if count == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    files = [f"model-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
    weight_map = {name: files[index % count] for index, name in enumerate(sorted(tensors))}
    for file in files:
        save_file({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    edit_json(folder / "model.safetensors.index.json", weight_map=weight_map)


if __name__ == "__main__":
    current = {case_folder(name) for name in CASES | GGUF_CASES}
    for stale in set(STORE.glob("*.*")) - current:
        shutil.rmtree(stale)
    size = sum(file.stat().st_size for file in STORE.rglob("*"))
    print(f"{len(current)} checkpoints in {STORE}, {size / 1e6:.1f} MB")

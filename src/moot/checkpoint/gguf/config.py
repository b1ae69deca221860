"""GGUF's metadata, as the config.json and generation_config.json that it was converted from."""

import math
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from moot.checkpoint.files import Config
from moot.checkpoint.gguf.header import Entry
from moot.checkpoint.gguf.types import TensorType
from moot.core.errors import CheckpointError

ROPE_FREQS = "rope_freqs.weight"

Settings = dict[str, Any]


@dataclass(frozen=True)
class Family:
    architecture: str
    settings: Callable[[Config, str], Settings]
    """Those beyond the common ones, given the metadata and the prefix of its keys."""
    paired_rope: bool
    """The converter reordered each head's query and key rows, for a rope that turns neighbours together."""


def _dense(metadata: Config, arch: str) -> Settings:
    metadata.only(f"{arch}.expert_count", 0)
    return {"intermediate_size": metadata.size(f"{arch}.feed_forward_length")}


def _experts(metadata: Config, arch: str) -> Settings:
    metadata.only(f"{arch}.expert_gating_func", 1)  # softmax
    metadata.only(f"{arch}.expert_weights_scale", 1)
    return {
        "num_experts": metadata.size(f"{arch}.expert_count"),
        "num_experts_per_tok": metadata.size(f"{arch}.expert_used_count"),
    }


def _qwen3_moe(metadata: Config, arch: str) -> Settings:
    inner = metadata.size(f"{arch}.expert_feed_forward_length")
    return _experts(metadata, arch) | {"moe_intermediate_size": inner, "norm_topk_prob": True}


def _granite_moe(metadata: Config, arch: str) -> Settings:
    metadata.only(f"{arch}.rope.scaling.finetuned", True)  # Granite's way of saying that it has a rope
    return _experts(metadata, arch) | {
        "intermediate_size": metadata.size(f"{arch}.feed_forward_length"),
        "attention_multiplier": metadata.number(f"{arch}.attention.scale"),
        "embedding_multiplier": metadata.number(f"{arch}.embedding_scale", 1),
        "residual_multiplier": metadata.number(f"{arch}.residual_scale", 1),
        "logits_scaling": metadata.number(f"{arch}.logit_scale"),
    }


_FAMILIES = {
    "qwen3moe": Family("Qwen3MoeForCausalLM", _qwen3_moe, paired_rope=False),
    "qwen3": Family("Qwen3ForCausalLM", _dense, paired_rope=False),
    "granitemoe": Family("GraniteMoeForCausalLM", _granite_moe, paired_rope=True),
    "llama": Family("LlamaForCausalLM", _dense, paired_rope=True),
}

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}

_END_SPELLINGS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"}
"""The converter keeps one of a model's end tokens, and llama.cpp knows the others by their spelling."""


def family_of(metadata: Config) -> Family:
    return metadata.choice("general.architecture", _FAMILIES)


def model_config(metadata: Config, tensors: Mapping[str, Entry]) -> Config:
    family, arch = family_of(metadata), metadata.text("general.architecture")
    hidden, heads = metadata.size(f"{arch}.embedding_length"), metadata.size(f"{arch}.attention.head_count")
    head_dim = metadata.size(f"{arch}.attention.key_length", hidden // heads)
    metadata.only(f"{arch}.attention.value_length", head_dim)
    metadata.only(f"{arch}.rope.dimension_count", head_dim)
    metadata.only(f"{arch}.attention.causal", True)
    metadata.only(f"{arch}.attention.sliding_window", 0)
    if "token_embd.weight" not in tensors:
        raise CheckpointError(f"{metadata.origin} has no token_embd.weight; give a file with a whole model")
    settings = {
        "architectures": family.architecture,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "num_hidden_layers": metadata.size(f"{arch}.block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": metadata.size(f"{arch}.attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": metadata.number(f"{arch}.attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": metadata.size(f"{arch}.context_length"),
        "rope_theta": metadata.number(f"{arch}.rope.freq_base", 10000.0),
        "rope_scaling": _rope_scaling(metadata, f"{arch}.rope"),
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "tie_word_embeddings": True,  # unless there is a head
    }
    config = Config(settings | family.settings(metadata, arch), metadata.origin)
    if ROPE_FREQS not in tensors:
        return config
    divisors = _rope_divisors(tensors[ROPE_FREQS], config.size("head_dim"))
    return Config({**config.values, "rope_divisors": divisors}, config.origin)


def generation_config(metadata: Config) -> Config:
    ends = [
        token
        for kind in ("eos", "eot", "eom")
        for token in metadata.items(f"tokenizer.ggml.{kind}_token_id", int)
    ]
    spellings = metadata.items("tokenizer.ggml.tokens", str)
    ends += [token for token, spelling in enumerate(spellings) if spelling in _END_SPELLINGS]
    sampling = {name: metadata.values.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    return Config(sampling | {"eos_token_id": ends}, f"{metadata.origin}'s general.sampling")


def _rope_scaling(metadata: Config, rope: str) -> Settings | None:
    metadata.only(f"{rope}.scale_linear", 1)
    scaling = f"{rope}.scaling"
    kind = metadata.choice(f"{scaling}.type", {"none": None, "linear": "linear", "yarn": "yarn"}, "linear")
    if kind != "yarn":
        metadata.only(f"{scaling}.attn_factor", 1)
        stretched = kind and metadata.values.get(f"{scaling}.factor")
        return {"rope_type": kind, "factor": metadata.number(f"{scaling}.factor")} if stretched else None
    metadata.only(f"{scaling}.yarn_ext_factor", 1)
    metadata.only(f"{scaling}.yarn_log_multiplier", 0)
    # The converter writes two settings to this key: `attn_factor`, which multiplies YaRN's amplitude, and
    # `attention_factor`, which replaces it. YaRN's amplitude is above 1, so a value above 1 may be either.
    if (correction := metadata.number(f"{scaling}.yarn_attn_factor", 1)) > 1:
        metadata.unsupported(f"{scaling}.yarn_attn_factor", "at most 1 there, or in safetensors")
    return {
        "rope_type": kind,
        "factor": metadata.number(f"{scaling}.factor"),
        "original_max_position_embeddings": metadata.size(f"{scaling}.original_context_length"),
        "beta_fast": metadata.number(f"{scaling}.yarn_beta_fast", 32),
        "beta_slow": metadata.number(f"{scaling}.yarn_beta_slow", 1),
        "attn_factor": correction * metadata.number(f"{scaling}.attn_factor", 1),
    }


def _rope_divisors(entry: Entry, head_dim: int) -> list[float]:
    """Llama 3's stretch is stored as its result, a divisor for each frequency."""
    if (entry.type, entry.shape) == (TensorType.F32, (head_dim // 2,)):
        divisors = array("f", bytes(entry.nbytes))
        entry.read_into(divisors)
        if all(0 < divisor < math.inf for divisor in divisors):
            return divisors.tolist()
    raise CheckpointError(
        f"{entry.name} should be {head_dim // 2} positive numbers in F32; download {entry.path} again"
    )

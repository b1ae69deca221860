"""The small checkpoints that every device is tested on: keyword arguments of `write_checkpoint`, by name."""

from typing import Any


def case(family: str, format: str, **options: Any) -> dict[str, Any]:
    return {"family": family, "format": format, **options}


def heads(queries: int, keys: int, head_dim: int) -> dict[str, int]:
    return {"num_attention_heads": queries, "num_key_value_heads": keys, "head_dim": head_dim}


def experts(count: int, top_k: int, inner: int) -> dict[str, int]:
    return {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": inner}


_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 256}

CASES = {
    # Each family, plain.
    "llama-bf16": case("llama", "bf16", rope_scaling=_LLAMA3, tie_word_embeddings=True),
    "llama-f16-biases": case(
        "llama", "f16", attention_bias=True, mlp_bias=True, rope_scaling={"type": "linear", "factor": 2.0}
    ),
    "qwen3-f32-yarn": case("qwen3", "f32", rope_parameters=_YARN, **heads(3, 1, 48)),
    "qwen3-moe-bf16": case("qwen3_moe", "bf16", shards=3, **heads(8, 1, 32)),
    "qwen3-moe-stacked": case("qwen3_moe", "bf16", stacked=True, norm_topk_prob=False),
    "qwen3-moe-dense-layers": case(
        "qwen3_moe", "bf16", num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3]
    ),
    "granite-bf16": case("granitemoe", "bf16", hidden_size=128, num_attention_heads=2, num_key_value_heads=1),
    "granite-stacked": case("granitemoe", "bf16", stacked=True, attention_bias=True),
    # Each format.
    "nvfp4": case("qwen3_moe", "nvfp4", **heads(4, 1, 128)),
    "modelopt-nvfp4": case("qwen3_moe", "modelopt-nvfp4", **heads(2, 2, 64)),
    "llama-nvfp4": case("llama", "modelopt-nvfp4-weight-only", attention_bias=True, mlp_bias=True),
    "fp8-tensor": case("qwen3_moe", "fp8-tensor"),
    "fp8-weight-only": case("qwen3_moe", "fp8-weight-only", **heads(2, 1, 80)),
    "granite-fp8-channel": case("granitemoe", "fp8-channel"),
    "fp8-block": case("qwen3", "fp8-block", hidden_size=144, intermediate_size=136, **heads(2, 1, 96)),
    "fp8-native": case("qwen3_moe", "fp8-native", hidden_size=160, **experts(3, 2, 144), **heads(2, 1, 128)),
    "fp8-native-stacked": case("qwen3_moe", "fp8-native-bf16-scales", stacked=True, **experts(3, 2, 96)),
    "modelopt-fp8": case("qwen3", "modelopt-fp8"),
    # What has broken other engines. Every case has an odd vocabulary, and gate and up at unequal scales.
    "nvfp4-103-experts": case("qwen3_moe", "nvfp4-with-router", hidden_size=48, **experts(103, 8, 16)),
    "2-experts": case("qwen3_moe", "nvfp4", **experts(2, 2, 48)),
    "512-experts": case("qwen3_moe", "bf16", hidden_size=32, num_hidden_layers=1, **experts(512, 10, 8)),
    "nvfp4-odd-scales": case("qwen3_moe", "nvfp4-odd-scales"),
    "nvfp4-no-tile": case("qwen3_moe", "nvfp4", hidden_size=80, **experts(5, 3, 48), **heads(3, 1, 16)),
    "bf16-no-tile": case("qwen3_moe", "bf16", hidden_size=75, **experts(5, 1, 37), **heads(3, 3, 16)),
    "fp8-no-tile": case("qwen3_moe", "fp8-small-block", hidden_size=70, **experts(3, 2, 41)),
    "mixed": case("qwen3_moe", "mixed", attention_bias=True),
}

"""Llama: grouped-query attention and a dense SwiGLU MLP in every layer."""

from moot.checkpoint.files import Config
from moot.layers.attention import Attention, AttentionConfig
from moot.layers.mlp import Mlp
from moot.layers.weights import Weights
from moot.models.base import Model
from moot.models.decoder import Decoder


def build(config: Config, weights: Weights) -> Model:
    heads = AttentionConfig.read(config)
    inner, bias = config.size("intermediate_size"), config.flag("mlp_bias")

    def blocks(layer: str, index: int) -> tuple[Attention, Mlp]:
        attention = Attention(weights, f"{layer}.self_attn", heads)
        return attention, Mlp(weights, f"{layer}.mlp", heads.hidden, inner, bias=bias)

    return Decoder(config, weights, blocks, heads.rope.max_positions)

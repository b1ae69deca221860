import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from moot.checkpoint.files import Config
from moot.layers.rope import read_rope

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
SCALINGS = [
    ({"rope_type": "default"}, 40960),
    ({"type": "linear", "factor": 2.5}, 102400),
    (LLAMA3, 40960),
    (YARN, 131072),
    ({"type": "yarn", "factor": 2.0}, 81920),
    (YARN | {"factor": None}, 40960),
    (YARN | {"truncate": False, "beta_fast": 16, "beta_slow": 2}, 131072),
    (YARN | {"attention_factor": 0.9}, 131072),
    (YARN | {"mscale": 1.0, "mscale_all_dim": 0.707}, 131072),
    (YARN | {"mscale": 0.707, "mscale_all_dim": 0}, 131072),
]


def ours(**settings):
    return read_rope(Config({"max_position_embeddings": 40960, **settings}, "config.json"), 128)


@pytest.mark.parametrize(("scaling", "max_positions"), SCALINGS, ids=str)
def test_both_spellings_match_transformers(scaling, max_positions):
    parameters = scaling | {"rope_theta": 1e6}
    config = LlamaConfig(head_dim=128, max_position_embeddings=40960, rope_parameters=dict(parameters))
    theirs = LlamaRotaryEmbedding(config)
    for rope in ours(rope_parameters=parameters), ours(rope_scaling=scaling, rope_theta=1000000):
        torch.testing.assert_close(rope.inv_freq, theirs.inv_freq, rtol=1e-6, atol=0)
        assert rope.amplitude == pytest.approx(theirs.attention_scaling)
        assert rope.max_positions == max_positions


def test_attn_factor_cancels_the_amplitude_as_deepseek_intends():
    assert ours(rope_scaling=YARN | {"attn_factor": 0.8782488562869419}).amplitude == pytest.approx(1)

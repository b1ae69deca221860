"""Integer readers, bit for bit against AutoAWQ, GPTQModel and compressed-tensors. See record_makers.py."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from moot.checkpoint.files import Config
from moot.checkpoint.safetensors import SafetensorsCheckpoint
from moot.checkpoint.scheme import read_scheme
from moot.checkpoint.shards import Shards
from moot.quant.policy import Use

RECORD = Path(__file__).with_name("makers.safetensors")
DECLARATIONS = json.loads(safe_open(RECORD, "pt").metadata()["declarations"])


@pytest.mark.parametrize("name", DECLARATIONS)
def test_a_module_decodes_as_its_makers_library_does(tmp_path, name):
    tensors = {key: tensor for key, tensor in load_file(RECORD).items() if key.startswith(f"{name}.")}
    expected = tensors.pop(f"{name}.decoded")
    save_file(tensors, tmp_path / "model.safetensors")
    config = Config({"quantization_config": DECLARATIONS[name]}, "config.json")
    scheme = read_scheme(config, Config({}, "hf_quant_config.json"), torch.bfloat16)

    checkpoint = SafetensorsCheckpoint(Shards(tmp_path), scheme.declared)
    weight = checkpoint.matrix(name, tuple(expected.shape), Use.MLP).read(torch.device("cpu"))
    checkpoint.check_explained()
    assert weight.dequantize().equal(expected)
    assert (weight.column_order is not None) == scheme.format_of(name).act_order

"""Writes makers.safetensors: small modules that their makers' libraries packed, and what those decode.

    pip install autoawq==0.2.9 gptqmodel==7.7.0 compressed-tensors==0.17.0
    python -m tests.checkpoint.record_makers

Later versions of compressed-tensors have no act-order. Scales are widened before decoding, so that the
libraries do not round their products.
"""

import json
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.packers import activation_order, round_to_nearest

ROWS, COLUMNS, GROUP = 32, 96, 32


def random_linear():
    """One row has no negative weight and one no positive, so zero points reach both ends of their range."""
    weight = torch.randn(ROWS, COLUMNS, generator=torch.Generator().manual_seed(0))
    weight[2], weight[13] = weight[2].abs(), -weight[13].abs()
    return weight


def rounded(bits, group_index, symmetric):
    _, scales, zeros, values = round_to_nearest(random_linear(), bits, group_index, symmetric)
    linear = torch.nn.Linear(COLUMNS, ROWS, bias=False).requires_grad_(False)
    linear.weight.copy_(values)
    return linear, scales.float(), zeros.float()


def autoawq():
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros = rounded(4, torch.arange(COLUMNS) // GROUP, symmetric=False)
    module = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
    values = dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, GROUP).T
    return AwqConfig(q_group_size=GROUP).to_transformers_dict(), module.state_dict(), values


def gptqmodel(format, bits, group_size, sym, desc_act):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module

    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    config = QuantizeConfig(format=format, offload_to_disk=False, **settings)
    group_index = (torch.arange(COLUMNS) // (COLUMNS if group_size == -1 else group_size)).int()
    if desc_act:
        group_index = activation_order(random_linear(), group_size, shared=False)
    module = TorchLinear(in_features=COLUMNS, out_features=ROWS, bias=False, **settings)
    module.pack_original(*rounded(bits, group_index, sym), group_index)
    if format == "gptq":
        convert_gptq_v2_to_v1_format_module(module, config)
    tensors = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    if format == "gptq":
        convert_gptq_v1_to_v2_format_module(module, bits, torch.int32)
    module.scales = module.scales.float()
    declared = {key: value for key, value in config.to_dict().items() if key != "meta"}
    return declared, tensors, module.dequantize_weight().T


def compressed_tensors(bits, symmetric):
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    args = QuantizationArgs(num_bits=bits, symmetric=symmetric, group_size=GROUP, actorder="group")
    scheme, weight = QuantizationScheme(targets=["Linear"], weights=args), random_linear()
    group_index = activation_order(weight, GROUP, shared=False)
    scale, zero = calculate_qparams(
        *weight[:, group_index.argsort()].view(ROWS, -1, GROUP).aminmax(dim=-1), args
    )
    state = {"weight": weight, "weight_scale": scale.bfloat16(), "weight_zero_point": zero}
    tensors = Compressor.compress(state | {"weight_g_idx": group_index}, scheme)
    values = Compressor.decompress(tensors | {"weight_scale": scale.bfloat16().float()}, scheme)["weight"]
    config = QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized")
    return config.model_dump(mode="json"), tensors, values


def main():
    samples = {
        "awq": autoawq(),
        "gptq-4": gptqmodel("gptq", 4, GROUP, sym=False, desc_act=True),
        "gptq-8": gptqmodel("gptq", 8, GROUP, sym=False, desc_act=True),
        "gptq-4-symmetric": gptqmodel("gptq", 4, 64, sym=True, desc_act=True),
        "gptq-8-symmetric-rows": gptqmodel("gptq", 8, -1, sym=True, desc_act=False),
        "gptq-v2-4-rows": gptqmodel("gptq_v2", 4, -1, sym=False, desc_act=False),
        "gptq-v2-8": gptqmodel("gptq_v2", 8, GROUP, sym=False, desc_act=True),
        "compressed-4-act-order": compressed_tensors(4, symmetric=False),
        "compressed-8-act-order": compressed_tensors(8, symmetric=True),
    }
    tensors = {
        f"{name}.{suffix}": tensor.contiguous()
        for name, (_, parts, values) in samples.items()
        for suffix, tensor in (parts | {"decoded": values}).items()
    }
    metadata = {name: version(name) for name in ("autoawq", "gptqmodel", "compressed-tensors")}
    metadata["declarations"] = json.dumps({name: sample[0] for name, sample in samples.items()})
    save_file(tensors, Path(__file__).with_name("makers.safetensors"), metadata)


if __name__ == "__main__":
    main()

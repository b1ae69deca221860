"""The quantization that a configuration declares.

Real weights take only their block sizes from it. Dummy weights have nothing else to go by.
"""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from moot.checkpoint.base import Shape
from moot.checkpoint.files import Config
from moot.checkpoint.formats.fp8 import block_encoding
from moot.core.errors import CheckpointError
from moot.quant import Code, Encoding
from moot.quant.encoding import FP8, NVFP4


@dataclass(frozen=True)
class Format:
    encoding: Encoding
    per_channel: bool = False


@dataclass(frozen=True)
class Scheme:
    rules: Sequence[tuple[re.Pattern[str], Format | None]] = ()
    """The first pattern that matches the start of a module's name decides. None leaves it plain."""

    def format_of(self, module: str) -> Format | None:
        return next((format for pattern, format in self.rules if pattern.match(module)), None)

    @property
    def blocks(self) -> set[Shape]:
        """The (rows, columns) that share an FP8 scale."""
        encodings = (format.encoding for _, format in self.rules if format)
        return {(e.group_rows, e.group_size) for e in encodings if e.code is Code.E4M3 and e.group_size}


_LINEAR = re.compile(r"(?!.*\bembed_tokens$)")
_MODELOPT_FORMATS = {
    "NVFP4": Format(NVFP4),
    "W4A16_NVFP4": Format(NVFP4),
    "FP8": Format(FP8),
    "FP8_PER_CHANNEL_PER_TOKEN": Format(FP8, per_channel=True),
    "FP8_PB_WO": Format(block_encoding((128, 128), torch.float32)),
}


def read_scheme(config: Config, hf_quant_config: Config, dtype: torch.dtype) -> Scheme:
    """hf_quant_config.json wins: ModelOpt leaves the source model's declaration in config.json."""
    if "quantization" in hf_quant_config:
        return _modelopt(hf_quant_config.section("quantization"))
    declared = config.section("quantization_config")
    if not declared.values:
        return Scheme()
    methods = {
        "compressed-tensors": lambda: _compressed_tensors(declared, dtype),
        "modelopt": lambda: _modelopt(declared),
        "fp8": lambda: _native_fp8(declared),
    }
    return declared.choice("quant_method", methods)()


def _modelopt(config: Config) -> Scheme:
    if "quant_algo" not in config and "kv_cache_quant_algo" in config:
        return Scheme()
    excluded = config.items("exclude_modules", str) + config.items("ignore", str)
    rules = [(re.compile(fnmatch.translate(glob)), None) for glob in excluded]
    if config.text("quant_algo") != "MIXED_PRECISION":
        return Scheme([*rules, (_LINEAR, config.choice("quant_algo", _MODELOPT_FORMATS))])
    layers = config.section("quantized_layers")
    formats = {name: layers.section(name).choice("quant_algo", _MODELOPT_FORMATS) for name in layers.values}
    return Scheme([*rules, *((_within(name), format) for name, format in formats.items())])


def _native_fp8(config: Config) -> Scheme:
    config.only("fmt", "e4m3")
    format = Format(FP8)
    if "weight_block_size" in config:
        format = Format(block_encoding(_block(config, "weight_block_size"), torch.float32))
    listed = config.items("modules_to_not_convert", str) + config.items("ignored_layers", str)
    skipped = [_within(name) for name in listed] + [re.compile(r"lm_head$|.*\.(gate|router)(\.layer)?$")]
    return Scheme([*((pattern, None) for pattern in skipped), (_LINEAR, format)])


def _compressed_tensors(config: Config, dtype: torch.dtype) -> Scheme:
    config.only("transform_config", {})
    config.section("sparsity_config").only("format", "dense")
    groups = config.section("config_groups")
    targets = [
        (target, _compressed_format(group.section("weights"), dtype))
        for group in map(groups.section, groups.values)
        if "weights" in group
        for target in group.items("targets", str)
    ]
    # Names come before regular expressions, and those before classes.
    targets.sort(key=lambda pair: (pair[0] == "Linear", pair[0].startswith("re:")))
    ignored = [(target, None) for target in config.items("ignore", str)]
    return Scheme([(_compressed_pattern(target), format) for target, format in (*ignored, *targets)])


def _compressed_pattern(target: str) -> re.Pattern[str]:
    if target == "Linear":
        return _LINEAR
    try:
        return re.compile(target[3:] if target.startswith("re:") else re.escape(target) + "$")
    except re.error as error:
        raise CheckpointError(f"config.json has the invalid pattern {target!r} ({error}); mend it") from error


def _compressed_format(weights: Config, dtype: torch.dtype) -> Format:
    if weights.text("type") != "float":
        weights.unsupported("type", "NVFP4 or FP8 weights")
    weights.only("symmetric", True)
    if weights.size("num_bits") == 4:
        weights.only("group_size", 16)
        return Format(NVFP4)
    weights.only("num_bits", 8)
    strategies = {
        "tensor": lambda: Format(FP8),
        "channel": lambda: Format(FP8, per_channel=True),
        "block": lambda: Format(block_encoding(_block(weights, "block_structure"), dtype)),
    }
    return weights.choice("strategy", strategies, "tensor")()


def _block(config: Config, key: str) -> Shape:
    block = tuple(config.items(key, int))
    if len(block) != 2 or min(block) < 1 or block[1] % 16:
        config.unsupported(key, "blocks of any height and a multiple of 16 columns")
    return block


def _within(module: str) -> re.Pattern[str]:
    """A module and all that it contains."""
    return re.compile(re.escape(module) + r"(\.|$)")

"""Picks the device and its kernels, and says how much of its memory moot may use."""

from pathlib import Path

import psutil
import torch

from moot.core.config import EngineConfig
from moot.core.errors import ConfigError
from moot.kernels.base import Kernels

CUDA_CONTEXT_BYTES = 700 << 20
"""What the driver holds for a process outside PyTorch's allocator, with our kernels and graphs loaded."""


def device_type(config: EngineConfig) -> str:
    if config.device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if config.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("PyTorch finds no NVIDIA GPU; check the driver, or pass --device cpu")
    return config.device


def select_kernels(config: EngineConfig, stored_dtype: torch.dtype) -> Kernels:
    dtype = stored_dtype if config.dtype == "auto" else getattr(torch, config.dtype)
    if device_type(config) == "cpu":
        from moot.kernels.cpu import CpuKernels

        return CpuKernels(dtype, config.threads)

    from moot.kernels.cuda import CudaKernels
    from moot.kernels.cuda.driver import Gpu

    gpu = Gpu()
    if not gpu.target.has_bfloat16:
        if config.dtype == "bfloat16":
            raise ConfigError(f"the {gpu.name} has no bfloat16 arithmetic; leave out --dtype")
        dtype = torch.float16
    return CudaKernels(gpu, dtype)


def spare_bytes(config: EngineConfig, device: torch.device) -> int:
    """What moot may still allocate."""
    if device.type == "cpu":
        return min([psutil.virtual_memory().available, *_container_room()])
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    share = int(total * config.gpu_memory_utilization)
    return min(free, share - torch.cuda.memory_reserved(device) - CUDA_CONTEXT_BYTES)


def _container_room() -> list[int]:
    """The room under a container's memory limit, if there is one; the system's figures ignore it."""
    limit = Path("/sys/fs/cgroup/memory.max")
    if not limit.exists() or not (text := limit.read_text().strip()).isdigit():
        return []
    usage = psutil.Process().memory_info()
    return [int(text) - (usage.rss - usage.shared)]

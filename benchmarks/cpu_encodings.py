"""How fast one thread of the CPU kernels multiplies by each encoding, from memory and in prefill.

python -m benchmarks.cpu_encodings [INSTRUCTION_SET]

Each figure is the best of many short runs, so that a busy machine disturbs it little.
"""

import sys
import time
from collections.abc import Sequence

import torch

from moot.kernels.cpu import CpuKernels
from moot.kernels.records import Matrix, Role
from tests.kernels.harness import AWQ, GGUF_BITS, activations, random_weight

ROWS, COLUMNS = 2048, 2048
BEYOND_CACHE_BYTES = 300_000_000
PREFILL_TOKENS, PREFILL_ROWS = 96, 256


def best_seconds(kernels: CpuKernels, tokens: int, matrices: Sequence[Matrix]) -> float:
    x, times = activations(kernels, torch.randn(tokens, COLUMNS), Role.PROMPT), []
    for matrix in matrices:
        start = time.perf_counter()
        kernels.project(x, [matrix])
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    kernels = CpuKernels(torch.bfloat16, 1, *sys.argv[1:])
    print(f"{kernels.name}\n{'':14}bits a weight  decode GB/s  prefill GFLOP/s")
    for name in ("bf16", "fp8", "nvfp4", AWQ, *GGUF_BITS):
        weight = random_weight(name, ROWS, COLUMNS)
        matrices = [kernels.pack(weight) for _ in range(BEYOND_CACHE_BYTES // weight.nbytes)]
        nbytes = matrices[0].nbytes
        decode = nbytes / best_seconds(kernels, 1, matrices * 5)
        small = kernels.pack(weight.rows(0, PREFILL_ROWS))
        operations = 2 * PREFILL_TOKENS * PREFILL_ROWS * COLUMNS
        prefill = operations / best_seconds(kernels, PREFILL_TOKENS, [small] * 200)
        print(f"{name:14}{8 * nbytes / (ROWS * COLUMNS):13.2f}{decode / 1e9:13.1f}{prefill / 1e9:17.0f}")


if __name__ == "__main__":
    main()

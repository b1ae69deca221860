"""Builds the CPU kernels: the same C sources, once for each instruction set.

They are plain shared libraries that ctypes loads, so they need neither Python's headers nor PyTorch.
"""

import platform
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("src/moot/kernels/cpu/native")

# Left to itself the compiler would fuse multiplies and adds differently from one tile size to the next.
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]

INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"]

setup(
    ext_modules=[
        Extension(
            f"moot.kernels.cpu.lib{name}",
            sources=sorted(map(str, NATIVE.glob("*.c"))),
            depends=sorted(map(str, NATIVE.glob("*.h"))),
            extra_compile_args=[*FLAGS, *flags],
            libraries=["m", "pthread"],
            py_limited_api=True,
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)

"""NVRTC by its C interface, since `cuda-bindings` loads one version and sm_70 needs an older one."""

import ctypes
import re
from functools import cache
from importlib.metadata import files
from typing import NamedTuple

from moot.kernels.cuda.compiler import SOURCE, compilable_archs, compiler_options

QUICKLY = b"-Ofc=max"
"""Without optimizing. NVRTC 12.6 lacks it, and there a build for debugging does the same."""


@cache
def _library(old):
    compilable_archs()  # `cuda-bindings` would adopt whichever version were loaded first
    paths = files("nvidia-cuda-nvrtc-cu12" if old else "nvidia-cuda-nvrtc")
    return ctypes.CDLL(next(path for path in paths if path.name.startswith("libnvrtc.so")).locate())


def _compile(program, arch, options, output):
    library, handle, size = _library(arch < 75), ctypes.c_void_p(), ctypes.c_size_t()

    def read(what):
        getattr(library, f"nvrtcGet{what}Size")(handle, ctypes.byref(size))
        getattr(library, f"nvrtcGet{what}")(handle, text := ctypes.create_string_buffer(size.value))
        return text.value.decode()

    library.nvrtcCreateProgram(ctypes.byref(handle), program.text(arch).encode(), b"kernel", 0, None, None)
    status = library.nvrtcCompileProgram(handle, len(options), (ctypes.c_char_p * len(options))(*options))
    assert status == 0, f"{program}:\n{read('ProgramLog')}"
    result = read(output)
    library.nvrtcDestroyProgram(ctypes.byref(handle))
    return result


@cache
def report(program, arch, quickly=False):
    """What the assembler says of the launcher code."""
    unoptimized = [QUICKLY if arch >= 75 else b"-G"] * quickly
    return _compile(program, arch, compiler_options(arch) + unoptimized, "ProgramLog")


@cache
def _declares_shared_memory(file):
    text = (SOURCE / file).read_text()
    included = re.findall(r'#include ["<](.+)[">]', text)
    return bool(re.search(r"(?<!extern )__shared__", text)) or any(map(_declares_shared_memory, included))


@cache
def static_shared_bytes(program):
    """A bound from the declarations, which no generation changes. It takes a tenth of the time of a build."""
    if not _declares_shared_memory(program.file):
        return 0
    arch, name = (90, b"90a") if program.name.endswith("_ws") else (80, b"80")
    if program.name.startswith("volta_"):
        arch, name = 70, b"70"
    options = [b"-arch=compute_" + name, *compiler_options(arch)[1:]] + [QUICKLY] * (arch > 70)
    ptx = _compile(program, arch, options, "PTX")
    arrays = re.findall(r"^\s*\.shared \.align (\d+) \.\w(\d+) [\w$]+(?:\[(\d+)\])?;", ptx, re.MULTILINE)
    size = sum(int(align) - 1 + int(bits) // 8 * int(count or 1) for align, bits, count in arrays)
    return size + -size % 1024  # the dynamic part is aligned so


class Resources(NamedTuple):
    """Amounts of what an SM divides among its blocks, by the rules of CUDA's cuda_occupancy.h."""

    warps: int
    registers: int
    """A lane of one of the SM's four schedulers has these."""
    shared_bytes: int
    barriers: int


def _rounded_up(value, unit):
    return value + -value % unit


def capacity(target):
    warps = {75: 32, 86: 48, 89: 48, 120: 48, 121: 48}.get(target.arch, 64)
    barriers = {75: 32, 86: 16, 89: 24, 120: 24, 121: 24}.get(target.arch, 64)
    return Resources(warps, 512, target.shared_bytes + 1024 * (target.arch >= 80), barriers)


def barriers_in(text):
    return int(re.search(r"used (\d+) barriers", text)[1])


def stack_bytes(program, arch):
    return int(re.search(r"(\d+) bytes stack frame", report(program, arch))[1])


def demand(launch, target):
    """What one block takes, by the assembler's report."""
    text = report(launch.program, target.arch)
    registers = _rounded_up(int(re.search(r"Used (\d+) registers", text)[1]), 8)
    shared = launch.shared_bytes + sum(map(int, re.findall(r"(\d+) bytes smem", text)))
    shared = _rounded_up(shared + 1024, 128) if target.arch >= 80 else _rounded_up(shared, 256)
    return Resources(launch.warps, registers * _rounded_up(launch.warps, 4) // 4, shared, barriers_in(text))


def exhausted(target, *launches):
    """Name the resources that an SM lacks for a block of each launch at once."""
    totals = map(sum, zip(*(demand(launch, target) for launch in launches), strict=True))
    amounts = zip(Resources._fields, totals, capacity(target), strict=True)
    return {name: total for name, total, most in amounts if total > most}


def assert_fits(launch, target):
    assert not exhausted(target, launch), launch
    assert "serialized" not in report(launch.program, target.arch)

"""Cuts a dense matmul over a batch of generated tokens into blocks, for source/decode_batch.cuh.

No cut changes a result's bits, so the choice may depend on the number of tokens. The constants that
rank the cuts are fitted to an H100's times for 13 matmuls of 16 to 64 tokens. For those, the first cut is
1% slower than the best one on average, and 7% at worst.
"""

from itertools import product
from typing import NamedTuple

from moot.kernels.cuda.gemm import Variant
from moot.kernels.cuda.packing import TILE_ROWS
from moot.kernels.cuda.target import Launch, Target
from moot.quant.encoding import ceil_div

MAX_WARPS, MAX_STAGES = 16, 6
CHUNKS = (1, 2)
STATIC_BYTES = 1024
"""This holds the tokens' factors, and aligns the stages."""

L2_BYTES_PER_CYCLE = 64
"""An SM can load this much from L2."""
DECODE_CYCLES, CYCLES_PER_TOKEN = 30, 0.9
"""An SM takes this long to decode a record, and then to multiply it by each token."""
CHUNK_CYCLES = 500
"""A block takes this long to wait for a stage, and to ask for another."""
UNHIDDEN_SHARE = 0.3
"""This share of the loads or the products, whichever take less time, does not overlap with the others."""
BLOCK_CYCLES = 2000
"""A block takes this long to fill its ring, and to add and store its sums."""


class Cut(NamedTuple):
    """A block has `teams` teams of `warps` warps. Each multiplies `tiles` tiles by `columns` tokens.

    A stage of the block's ring holds `chunk` steps for each warp.
    """

    variant: Variant
    warps: int
    teams: int
    tiles: int
    columns: int
    chunk: int

    @property
    def steps(self) -> int:
        return self.variant.tilings[0].steps

    @property
    def operands(self) -> int:
        """A warp multiplies this many records in each step."""
        return self.tiles * len(self.variant.tilings)

    @property
    def step_bytes(self) -> int:
        """A block loads this much for each step of the matrix."""
        records = sum(tiling.staged_bytes for tiling in self.variant.tilings)
        return 128 * self.columns + self.teams * self.tiles * records

    @property
    def partial_bytes(self) -> int:
        return self.warps * self.teams * self.operands * TILE_ROWS * self.columns * 4

    @property
    def registers(self) -> int:
        """Each of an SM's four schedulers has 512 registers for each lane of its warps."""
        return min(255, 512 // ceil_div(self.warps * self.teams, 4) // 8 * 8)

    @property
    def stage_bytes(self) -> int:
        return ceil_div(self.warps * self.chunk * self.step_bytes, 128) * 128

    @property
    def num_chunks(self) -> int:
        return ceil_div(self.steps, self.warps * self.chunk)

    def grid(self, tokens: int) -> tuple[int, int]:
        strips = ceil_div(self.variant.tilings[0].tiles, self.teams * self.tiles)
        return ceil_div(tokens, self.columns), strips

    def fits(self, room: int) -> bool:
        sums = self.operands * self.columns // 2
        return (
            self.warps * self.teams <= MAX_WARPS
            and sums + 96 <= self.registers
            and max(2 * self.stage_bytes, self.partial_bytes) <= room
        )

    def cycles(self, target: Target, tokens: int) -> float:
        """Estimate the kernel's time, but for the wait for memory, which is the same for every cut."""
        loads = self.steps * self.step_bytes / L2_BYTES_PER_CYCLE
        products = self.steps * self.teams * self.operands * (DECODE_CYCLES + CYCLES_PER_TOKEN * self.columns)
        if self.warps * self.teams < 8:  # A scheduler's only warp waits for each of its own instructions.
            products *= 1.5
        block = max(loads, products) + UNHIDDEN_SHARE * min(loads, products)
        block += self.num_chunks * CHUNK_CYCLES + BLOCK_CYCLES
        groups, strips = self.grid(tokens)
        return ceil_div(groups * strips, target.num_sms) * block

    def launch(self, target: Target, name: str, tokens: int) -> Launch:
        stages = min(MAX_STAGES, _room(target) // self.stage_bytes)
        if self.num_chunks <= stages:  # All is fetched at once, and the ring's spare stage takes no memory.
            stages = max(stages, self.num_chunks + 1)
        shape = {"WARPS": self.warps, "TEAMS": self.teams, "TILES": self.tiles, "COLUMNS": self.columns}
        program = self.variant.program(
            name, **shape, CHUNK=self.chunk, STAGES=stages, REGISTERS=self.registers
        )
        groups, strips = self.grid(tokens)
        shared_bytes = max(min(stages, self.num_chunks) * self.stage_bytes, self.partial_bytes)
        shared_bytes = target.spread(groups * strips, shared_bytes)
        return Launch(program, (groups, strips), self.warps * self.teams, shared_bytes)


def cuts(target: Target, variant: Variant, warps: int, tokens: int) -> list[Cut]:
    """List the cuts that fit the card, with the quickest first."""
    widths = [n for n in (8, 16, 32, 64) if n <= tokens]
    every = (Cut(variant, warps, *sizes) for sizes in product(range(1, 5), range(1, 5), widths, CHUNKS))
    fitting = (cut for cut in every if cut.fits(_room(target)))
    return sorted(fitting, key=lambda cut: cut.cycles(target, tokens))


def plan(target: Target, name: str, variant: Variant, warps: int, tokens: int) -> Launch:
    """`warps` is the size of the split-K group that multiplies fewer tokens, and `tokens` a power of two."""
    return cuts(target, variant, warps, tokens)[0].launch(target, name, tokens)


def _room(target: Target) -> int:
    return target.shared_bytes - STATIC_BYTES

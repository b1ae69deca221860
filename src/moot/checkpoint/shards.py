"""The safetensors files of a folder, as one collection of tensors."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moot.checkpoint.files import check_present, shard_names
from moot.core.errors import CheckpointError


class Header(NamedTuple):
    dtype: str
    """As safetensors spells it: BF16, F8_E4M3, U8."""
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Shards:
    def __init__(self, folder: Path) -> None:
        self.headers: dict[str, Header] = {}
        self._files: dict[str, safe_open] = {}
        for shard in shard_names(folder):
            file = _open(folder / shard)
            for name in file.offset_keys():
                if name in self.headers:
                    raise CheckpointError(f"{name} is in {shard} and in another shard; mend the index")
                view = file.get_slice(name)
                self.headers[name] = Header(view.get_dtype(), tuple(view.get_shape()))
                self._files[name] = file

    def read(self, names: Sequence[str], device: torch.device) -> Tensor:
        """Tensors of one dtype and shape, stacked on the host so that they cross to `device` at once."""
        first = self._read(names[0])
        if len(names) == 1:
            return first[None].to(device)
        stack = torch.empty(len(names), *first.shape, dtype=first.dtype, pin_memory=device.type == "cuda")
        stack[0] = first
        for index, name in enumerate(names[1:], 1):
            stack[index] = self._read(name)
        return stack.to(device)

    def _read(self, name: str) -> Tensor:
        try:
            tensor: Tensor = self._files[name].get_tensor(name)
        except SafetensorError as error:
            raise CheckpointError(f"cannot read {name} ({error}); download the model again") from error
        return tensor


def _open(path: Path) -> safe_open:
    check_present(path)
    try:
        # A mapping would keep every page that was read resident, beside the packed copy.
        return safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}); download it again") from error

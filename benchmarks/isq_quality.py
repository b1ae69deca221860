"""How far each `--isq` type moves a model's predictions: python benchmarks/isq_quality.py MODEL [TEXT]

The text is cut into windows of 512 tokens, which run on the CPU kernels. Each type is compared with the
model as stored, over the whole vocabulary at every position.
"""

import sys
import time
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from moot.checkpoint.hub import resolve
from moot.core.config import PAGE_TOKENS, EngineConfig, IsqType, choices
from moot.kernels.cpu import CpuKernels
from moot.kernels.records import Batch, Role, Span
from moot.runner.loading import open_model

WINDOW = 512
PROSE = Path(__file__).with_name("prose.txt")


def predict(config: EngineConfig, windows: Tensor) -> tuple[Tensor, int, float]:
    """Log-probabilities, packed bytes and seconds to load."""
    source = open_model(config)
    kernels = CpuKernels(source.dtype)
    start = time.perf_counter()
    model = source.load(kernels)
    seconds = time.perf_counter() - start

    pages = torch.arange(WINDOW // PAGE_TOKENS).int()
    caches = [kernels.new_cache(spec, len(pages), fp8=False) for spec in model.attention_specs]
    slots, positions, spans = torch.zeros(WINDOW).int(), torch.arange(WINDOW).int(), [Span(0, 0, 0, WINDOW)]
    batches = [Batch(Role.PROMPT, slots, positions, tokens[None], pages[None], spans) for tokens in windows]
    logits = torch.cat([model.logits(model.forward(batch, caches)) for batch in batches])
    return logits.log_softmax(-1), source.packed_bytes, seconds


def main(name: str, text: str | Path = PROSE) -> None:
    tokenizer = Tokenizer.from_file(str(resolve(name, weights=False) / "tokenizer.json"))
    tokens = torch.tensor(tokenizer.encode(Path(text).read_text()).ids).int()
    windows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)
    stored, nbytes, seconds = predict(EngineConfig(name), windows)
    print(f"{windows.numel()} tokens\nstored {nbytes / 1e6:6.0f} MB  {seconds:5.1f} s")
    for isq in choices(IsqType):
        quantized, nbytes, seconds = predict(EngineConfig(name, isq=isq), windows)
        divergence = (stored.exp() * (stored - quantized)).sum(-1).mean()
        agreement = (stored.argmax(-1) == quantized.argmax(-1)).float().mean()
        print(f"{isq:6} {nbytes / 1e6:6.0f} MB  {seconds:5.1f} s  KL {divergence:.4f}  top-1 {agreement:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])

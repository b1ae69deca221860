"""From a model's name to a `Model` on a device: check and measure first, then read a matrix at a time."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import torch
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn
from torch import Tensor

from moot.checkpoint import generation, hub
from moot.checkpoint.base import Checkpoint, Stored
from moot.checkpoint.dummy import DummyCheckpoint
from moot.checkpoint.files import Config
from moot.checkpoint.gguf import config as gguf_config
from moot.checkpoint.gguf.checkpoint import GgufCheckpoint
from moot.checkpoint.gguf.splits import read_splits
from moot.checkpoint.safetensors import SafetensorsCheckpoint
from moot.checkpoint.scheme import read_scheme
from moot.checkpoint.shards import Shards
from moot.core.config import EngineConfig, IsqType
from moot.core.errors import CheckpointError, ConfigError
from moot.kernels.base import Kernels
from moot.kernels.records import Matrix
from moot.kernels.reference import ReferenceKernels
from moot.layers.weights import Weights
from moot.models import find_family
from moot.models.base import Model
from moot.quant import Encoding, QuantTensor
from moot.quant.policy import ENCODINGS, Use, choose_type
from moot.quant.quantize import quantize, quantized_bytes

logger = logging.getLogger("moot")


def open_model(config: EngineConfig) -> "ModelSource":
    """Check a model's configuration, then fetch its shards and check their headers. No weight is read."""
    return ModelSource(config)


class ModelSource:
    weight_bytes: int
    """What the weights will take on the device, before any padding by the kernels."""
    stored_bytes: int
    """What they take in the checkpoint."""
    packed_bytes: int
    """What the matrices do take, once loaded."""

    def __init__(self, options: EngineConfig) -> None:
        self.folder = hub.resolve(options.model, options.revision, weights=False)
        self._isq = options.isq
        (self._open_gguf if self.folder.is_file() else self._open_folder)(options)

    def _open_folder(self, options: EngineConfig) -> None:
        config = Config.read(self.folder / "config.json")
        self._configure(config, Config.read(self.folder / "generation_config.json", optional=True))
        declared = config.text("dtype", config.text("torch_dtype", "bfloat16"))
        self.dtype = torch.float16 if declared == "float16" else torch.bfloat16

        scheme = read_scheme(
            config, Config.read(self.folder / "hf_quant_config.json", optional=True), self.dtype
        )
        # Surveying dummy weights checks the whole configuration, before anything large is downloaded.
        plain = torch.float32 if declared == "float32" else self.dtype
        self._survey(DummyCheckpoint(scheme, plain, options.isq))
        if options.load_format != "dummy":
            self.folder = hub.resolve(options.model, options.revision, weights=True)
            self._survey(SafetensorsCheckpoint(Shards(self.folder), scheme.declared))

    def _open_gguf(self, options: EngineConfig) -> None:
        if options.load_format == "dummy":
            raise ConfigError("--load-format dummy reads config.json; give a model's folder, not a GGUF file")
        self.folder = hub.resolve(options.model, options.revision, weights=True)
        metadata, tensors = read_splits(self.folder)
        config = gguf_config.model_config(metadata, tensors)
        self._configure(config, gguf_config.generation_config(metadata))
        self.dtype = torch.bfloat16
        paired = gguf_config.family_of(metadata).paired_rope
        checkpoint = GgufCheckpoint(tensors, config.size("head_dim") if paired else None)
        self._survey(checkpoint)
        for name, (stored, held) in checkpoint.widening().items():
            growth = f"from {_size(stored)} to {_size(held)} ({held / stored:.2f} times)"
            logger.info("%s widens without loss to 4-bit codes, %s", name, growth)

    def _configure(self, config: Config, generation_config: Config) -> None:
        self._build = partial(find_family(config), config)
        self.eos_token_ids = generation.eos_token_ids(config, generation_config)
        self.sampling_defaults = generation.sampling_defaults(generation_config)

    def load(self, kernels: Kernels) -> Model:
        columns = ("{task.description}", BarColumn(), DownloadColumn(), TimeRemainingColumn())
        console = Console(stderr=True)
        with Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False) as progress:
            task = progress.add_task("Quantizing" if self._isq else "Loading", total=self.stored_bytes)
            loader = _Loader(self._checkpoint, kernels, self._isq, partial(progress.advance, task))
            model = self._build(loader)
        self.packed_bytes = loader.packed.total()
        logger.info(
            "%s: %s packed, as %s",
            "Dummy weights" if isinstance(self._checkpoint, DummyCheckpoint) else "Weights",
            _size(self.packed_bytes),
            ", ".join(f"{encoding} ({_size(nbytes)})" for encoding, nbytes in loader.packed.most_common()),
        )
        return model

    def _survey(self, checkpoint: Checkpoint) -> None:
        survey = _Survey(checkpoint, self._isq)
        self._build(survey)
        checkpoint.check_explained()
        self._checkpoint = checkpoint
        self.weight_bytes, self.stored_bytes = survey.weight_bytes, survey.stored_bytes


class _Survey(Weights):
    """Adds up what a model declares, and hands it weights that hold nothing."""

    def __init__(self, checkpoint: Checkpoint, isq: IsqType | None) -> None:
        super().__init__(checkpoint, ReferenceKernels())
        self.isq, self.stored_bytes, self.weight_bytes = isq, 0, 0

    def _vector(self, parts: Sequence[Stored]) -> Tensor:
        self.stored_bytes += sum(part.nbytes for part in parts)
        self.weight_bytes += sum(4 * part.shape[0] for part in parts)
        return torch.empty(0)

    def _matrices(
        self, parts: Sequence[Stored], use: Use, bias: Tensor | None = None, pieces: int = 1
    ) -> list[Matrix]:
        kind = choose_type(self.isq, use)
        for part in parts:
            if self.isq and not part.encoding.is_plain and not (kind and part.encoding == ENCODINGS[kind]):
                raise ConfigError(
                    f"--isq needs a plain checkpoint, but {part.name} is already {part.encoding}; "
                    "drop --isq, or give the unquantized model"
                )
            self.stored_bytes += part.nbytes
            held = max(part.nbytes, part.encoding.nbytes(part.shape))  # Zero points widen into offsets.
            self.weight_bytes += quantized_bytes(part.shape, kind) if kind else held
        return [Matrix((), 0)] * pieces


class _Loader(Weights):
    """Reads, quantizes if asked, and packs. Only the packed copy outlives each call."""

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, isq: IsqType | None, advance: Callable[[int], None]
    ) -> None:
        super().__init__(checkpoint, kernels)
        self.isq, self.advance = isq, advance
        self.packed: Counter[Encoding] = Counter()
        """Bytes in each encoding."""

    def _vector(self, parts: Sequence[Stored]) -> Tensor:
        self.advance(sum(part.nbytes for part in parts))
        return torch.cat([part.read(self.kernels.device).dequantize() for part in parts])

    def _matrices(
        self, parts: Sequence[Stored], use: Use, bias: Tensor | None = None, pieces: int = 1
    ) -> list[Matrix]:
        wholes = {part.name: part.read(self.kernels.device) for part in parts}
        matrices = []
        for piece in range(pieces):
            cut = [self._prepare(name, _piece(whole, piece, pieces), use) for name, whole in wholes.items()]
            weight = QuantTensor.join(cut)
            matrices.append(self.kernels.pack(weight, bias))
            self.packed[weight.encoding] += matrices[-1].nbytes
        self.advance(sum(part.nbytes for part in parts))
        return matrices

    def _prepare(self, name: str, weight: QuantTensor, use: Use) -> QuantTensor:
        if weight.encoding.is_plain and (kind := choose_type(self.isq, use)):
            weight = quantize(weight.codes, kind)
        if weight.hides_nan():
            raise CheckpointError(
                f"{name} holds a value that is infinite or NaN; download the model again, or use another"
            )
        return weight


def _piece(weight: QuantTensor, index: int, count: int) -> QuantTensor:
    rows = weight.shape[-2] // count
    return weight.rows(index * rows, (index + 1) * rows)


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.1f} MiB"

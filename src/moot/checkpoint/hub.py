"""From a model's name to a folder. Nothing here imports torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm

from moot.checkpoint.files import INDEX, shard_names
from moot.core.errors import CheckpointError

_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


class _Bar(tqdm):
    """Appears only after a second, so that a start from the cache is quiet."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, delay=1)

    def refresh(self, *args: Any, **kwargs: Any) -> None:
        """The hub redraws its bars when it renames them, which would pass over the delay."""
        if self.format_dict["elapsed"] >= 1:
            super().refresh(*args, **kwargs)


def resolve(name: str, revision: str | None = None, *, weights: bool) -> Path:
    """A folder as it is, or a Hugging Face model's folder in the cache, with its shards if `weights`."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise CheckpointError(f"{name} is a file; give the folder that holds the model")
    if not weights:
        return _download(name, revision, _SMALL_FILES)
    folder = _download(name, revision, (*_SMALL_FILES, INDEX))
    commit = folder.name
    return _download(name, commit, shard_names(folder))


def _download(name: str, revision: str | None, files: Sequence[str]) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(files), tqdm_class=_Bar))
    except GatedRepoError as error:
        raise CheckpointError(f"{name} is gated; ask for access on its page, then `hf auth login`") from error
    except RevisionNotFoundError as error:
        raise CheckpointError(f"{name} has no revision {revision}; check --revision") from error
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise CheckpointError(
            f"{name} is neither a folder nor a Hugging Face model; "
            "check the spelling, or `hf auth login` if it is private"
        ) from error
    except LocalEntryNotFoundError as error:
        raise CheckpointError(
            f"{name} is not a folder, is not in the cache and could not be fetched from Hugging Face; "
            "check the spelling, the network and HF_HUB_OFFLINE"
        ) from error
    except Exception as error:  # The HTTP client's own errors come through unwrapped.
        cause = " ".join(str(error).split())
        raise CheckpointError(f"downloading {name} failed ({cause}); run again to resume") from error

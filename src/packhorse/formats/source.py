"""Finds a model's files, in a folder or on the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from packhorse.errors import CheckpointError
from packhorse.formats.checkpoint import SHARD_INDEX, Checkpoint, shard_names

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    SHARD_INDEX,
]


class ModelSource:
    """The small files come first, so that a model that we can't run is refused before its weights are fetched."""

    def __init__(self, model: str) -> None:
        path = Path(model).expanduser()
        if path.is_file():
            raise CheckpointError(f"{model} is a file. Give the folder that holds config.json, or a Hugging Face id.")
        self._repo = None if path.is_dir() else model
        self.folder = path if self._repo is None else _download(model, None, _SMALL_FILES)

    def checkpoint(self) -> Checkpoint:
        missing = [name for name in shard_names(self.folder) if not (self.folder / name).exists()]
        if self._repo is not None and missing:
            _download(self._repo, self.folder.name, missing)  # a snapshot's folder is named after its commit
        return Checkpoint(self.folder)


def _download(repo: str, revision: str | None, files: list[str]) -> Path:
    try:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=files))
    except GatedRepoError as error:
        raise CheckpointError(f"{repo} is gated. Ask for access on huggingface.co and set HF_TOKEN.") from error
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise CheckpointError(
            f"{repo} is neither a folder nor a model on huggingface.co. Check the name; a private one needs HF_TOKEN."
        ) from error
    except Exception as error:  # the hub client lets its HTTP library's errors through, and has changed library before
        reason = " ".join(str(error).split())
        raise CheckpointError(f"{repo} is not a folder, and fetching it from the hub failed: {reason}") from error

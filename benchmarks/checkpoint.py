"""Finds the checkpoint that a benchmark runs on."""

from pathlib import Path

from huggingface_hub import snapshot_download

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def checkpoint_folder(model: str) -> Path:
    """The local folder of `model`, which is a folder already or a Hugging Face id."""
    if Path(model).is_dir():
        return Path(model).resolve()
    return Path(snapshot_download(model, allow_patterns=["config.json", "tokenizer.json", "model*.safetensors"]))

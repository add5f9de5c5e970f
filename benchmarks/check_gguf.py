"""Checks the GGUF conversion: llama.cpp's Q8_0 must predict almost what transformers does in float32.

Needs PyTorch and transformers, from the `test` extra.
"""

import argparse
from contextlib import closing
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.checkpoint import DEFAULT_MODEL, checkpoint_folder
from benchmarks.gguf_store import gguf_files
from benchmarks.llama_driver import Context, load_model
from benchmarks.progress import progress
from benchmarks.prompts import Corpus

PASSAGES = 4
PASSAGE_TOKENS = 512
SCORED = slice(PASSAGE_TOKENS // 2, None)  # The first half of a passage is only context.

# Q8_0's own rounding costs about 0.003. Misplaced rows cost hundreds of times that.
MAX_KL = 0.01


def transformers_logits(checkpoint: Path, passages: list[list[int]]) -> torch.Tensor:
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.inference_mode():
        return torch.cat([model(torch.tensor([passage])).logits[0, SCORED] for passage in passages])


def llama_logits(gguf_file: Path, passages: list[list[int]]) -> torch.Tensor:
    logits = []
    with load_model(gguf_file) as model, closing(Context(model, 1, PASSAGE_TOKENS)) as context:
        for passage in passages:
            context.rewind(0)
            logits.append(torch.from_numpy(context.forward([passage], all_logits=True).logits[SCORED]))
    return torch.cat(logits)


def mean_kl(expected_logits: torch.Tensor, actual_logits: torch.Tensor) -> float:
    expected, actual = expected_logits.log_softmax(-1), actual_logits.log_softmax(-1)
    return float((expected.exp() * (expected - actual)).sum(-1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.check_gguf", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face id or a folder")
    parser.add_argument("--text", type=Path, help="a text file to score (default: Python's language reference)")
    args = parser.parse_args()

    checkpoint = checkpoint_folder(args.model)
    passages = Corpus(checkpoint, args.text.read_text() if args.text else None).prompts(PASSAGES, PASSAGE_TOKENS)
    gguf_file = gguf_files(checkpoint)["Q8_0"]
    progress("Scoring with llama.cpp")
    actual = llama_logits(gguf_file, passages)
    progress("Scoring with transformers")
    kl = mean_kl(transformers_logits(checkpoint, passages), actual)

    print(f"Q8_0 is a mean KL of {kl:.4f} from transformers in float32, over {len(actual)} tokens.")
    if not kl <= MAX_KL:  # Written so that NaN fails too.
        raise SystemExit(f"That is above {MAX_KL}, so the conversion is wrong.")


if __name__ == "__main__":
    main()

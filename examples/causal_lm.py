"""Distil one causal language model into another, on your own text.

    python examples/causal_lm.py corpus.txt
    python examples/causal_lm.py corpus.txt --top-k 32

The models must share a tokenizer. With --top-k, the teacher runs once and its likeliest tokens are
kept. A tenth of the text is held out for the perplexities. The student is saved for
`from_pretrained`.
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from kdkernels import Distiller, terms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("--teacher", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--student", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--out", type=Path, default=Path("runs/causal_lm"))
    parser.add_argument("--top-k", type=int, help="store this many of the teacher's tokens")
    for name, default in (("epochs", 1), ("batch", 8), ("length", 256)):
        parser.add_argument(f"--{name}", type=int, default=default)
    for name, value in (("rate", 5e-5), ("temperature", 1.0), ("beta", 0.0), ("ce-weight", 0.5)):
        parser.add_argument(f"--{name}", type=float, default=value)
    options = parser.parse_args()
    if (
        min(
            options.epochs,
            options.batch,
            options.length - 1,
            1 if options.top_k is None else options.top_k,
        )
        < 1
    ):
        raise SystemExit("--length must be at least 2, and the other counts at least 1")
    if not (0 <= options.beta <= 1 and options.temperature > 0 and options.rate > 0):
        raise SystemExit("--beta must be from 0 to 1, and --temperature and --rate above 0")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=options.out).close()
    except OSError as error:
        raise SystemExit(f"--out must be a folder that can be written to: {error}") from None
    return options


def load(name: str, length: int) -> tuple[Any, Any]:
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise SystemExit(
            f"{name} is no causal language model: {str(error).splitlines()[0]}"
        ) from None
    if length > (most := getattr(model.config, "max_position_embeddings", length)):
        raise SystemExit(f"--length must be at most the {most} positions of {name}")
    return model.to(DEVICE), tokenizer


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda")


@torch.no_grad()
def perplexity(model: nn.Module, passages: Tensor) -> float:
    model.eval()
    with autocast():
        losses = [model(ids, labels=ids).loss for ids in passages.to(DEVICE).split(1)]
    return math.exp(torch.stack(losses).mean().item())


def main() -> None:
    options = parse()
    try:
        text = options.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"{options.text} must be a text file in UTF-8: {error}") from None
    torch.manual_seed(0)
    teacher, theirs = load(options.teacher, options.length)
    student, tokenizer = load(options.student, options.length)
    if tokenizer.get_vocab() != theirs.get_vocab():
        raise SystemExit("the teacher and the student have different tokenizers: choose one family")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"], dtype=torch.long)
    if len(tokens) < 2 * options.length:
        raise SystemExit(f"{options.text} has {len(tokens)} tokens: it needs twice --length")
    passages = tokens.unfold(0, options.length, options.length)
    held_out = math.ceil(len(passages) / 10)
    training, test = passages[:-held_out], passages[-held_out:]

    settings = {name: getattr(options, name) for name in ("temperature", "beta", "ce_weight")}
    term = terms.CausalLM(**settings, vocab_size=len(tokenizer))
    distiller = Distiller(teacher, student, example_inputs=training[:1], terms={"lm": term})
    print(f"teacher's perplexity: {perplexity(teacher, test):.2f}")
    print(f"student's perplexity before: {perplexity(student, test):.2f}")
    stored: dict[str, Tensor] = {}
    if options.top_k:
        parts = []
        for ids in tqdm(training.split(options.batch), "teacher", leave=False):
            with autocast():
                outputs = distiller.teacher_outputs(
                    ids.to(DEVICE), top_k=min(options.top_k, len(tokenizer))
                )
            parts.append({key: value.cpu() for key, value in outputs.items()})
        stored = {key: torch.cat([each[key] for each in parts]) for key in parts[0]}
        distiller.teacher = teacher = None

    optimizer = torch.optim.AdamW(distiller.param_groups(options.rate))
    distiller.train()
    for epoch in range(options.epochs):
        for rows in tqdm(
            torch.randperm(len(training)).split(options.batch), f"epoch {epoch + 1}", leave=False
        ):
            outputs = {key: value[rows] for key, value in stored.items()}
            with autocast():
                loss = distiller(training[rows].to(DEVICE), teacher_outputs=outputs or None).loss
            loss.backward()
            nn.utils.clip_grad_norm_(student.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    student.save_pretrained(options.out)
    tokenizer.save_pretrained(options.out)
    print(f"student's perplexity after: {perplexity(student, test):.2f}")


if __name__ == "__main__":
    main()

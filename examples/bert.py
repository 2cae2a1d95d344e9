"""Distil BERT into a small BERT on your own text, by masked language modelling.

    python examples/bert.py corpus.txt

The file has one passage a line. The student is saved for `from_pretrained`.
"""

import argparse
import copy
import tempfile
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import AutoConfig, AutoTokenizer, BertForMaskedLM, DataCollatorForLanguageModeling

from kdkernels import Distiller, terms


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument(
        "--teacher", default="google-bert/bert-base-uncased", help="a name or a folder"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/bert"))
    for name, default in (
        ("epochs", 3),
        ("batch", 32),
        ("length", 128),
        ("layers", 4),
        ("width", 256),
    ):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if min(options.epochs, options.batch, options.length - 2, options.layers, options.width) < 1:
        raise SystemExit("--length must be at least 3, and the other numbers at least 1")
    if options.width > 64 and options.width % 64:
        raise SystemExit("a --width above 64 must be a multiple of 64, the width of a head")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=options.out).close()
    except OSError as error:
        raise SystemExit(f"--out must be a folder that can be written to: {error}") from None
    return options


def main() -> None:
    options = parse()
    try:
        lines = [line for line in options.text.read_text("utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"{options.text} must be a text file in UTF-8: {error}") from None
    if not lines:
        raise SystemExit(f"{options.text} has no text")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        kind = AutoConfig.from_pretrained(options.teacher).model_type
    except (OSError, ValueError):
        kind = "no model that could be found"
    if kind != "bert":
        raise SystemExit(f"--teacher must be a BERT, and {options.teacher} is {kind}")
    tokenizer = AutoTokenizer.from_pretrained(options.teacher)
    teacher = BertForMaskedLM.from_pretrained(options.teacher).to(device)
    if options.length > (most := teacher.config.max_position_embeddings):
        raise SystemExit(f"--length must be at most the teacher's {most}")
    config = copy.deepcopy(teacher.config)
    config.num_hidden_layers, config.num_attention_heads = (
        options.layers,
        max(options.width // 64, 1),
    )
    config.hidden_size, config.intermediate_size = options.width, 4 * options.width
    student = BertForMaskedLM(config).to(device)

    passages = tokenizer(lines, truncation=True, max_length=options.length)["input_ids"]
    loader = DataLoader(
        passages, options.batch, shuffle=True, collate_fn=DataCollatorForLanguageModeling(tokenizer)
    )

    def on_device(batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        padding = {"attention_mask": batch["input_ids"] != tokenizer.pad_token_id}
        return {key: value.to(device) for key, value in (dict(batch) | padding).items()}

    depth, block = teacher.config.num_hidden_layers, "bert.encoder.layer.{}".format
    layers = {
        block(k): block(max((k + 1) * depth // options.layers - 1, 0))
        for k in range(options.layers)
    }
    example = on_device(next(iter(loader)))
    mixture = {
        "task": terms.CrossEntropy(),
        "kd": terms.Logits(2),
        "vid": terms.VID(layers, head="factor"),
    }
    distiller = Distiller(teacher, student, example_inputs=example, terms=mixture)
    optimizer = torch.optim.AdamW(distiller.param_groups(3e-4))
    distiller.diagnose(**example)
    for epoch in range(options.epochs):
        values = []
        for batch in tqdm(loader, f"epoch {epoch + 1}", leave=False):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                out = distiller(**on_device(batch))
            out.loss.backward()
            distiller.clip_variance_gradients()
            optimizer.step()
            values.append(torch.stack(list(out.terms.values())))
        means = zip(mixture, torch.stack(values).mean(0).tolist(), strict=True)
        print(f"epoch {epoch + 1}:", *(f"{name} {mean:.4g}" for name, mean in means), sep="  ")
    student.save_pretrained(options.out)
    tokenizer.save_pretrained(options.out)


if __name__ == "__main__":
    main()

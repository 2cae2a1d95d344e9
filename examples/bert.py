"""Distil BERT into a small BERT on your own text, by masked language modelling.

    python examples/bert.py corpus.txt

The file has one passage a line. The student is saved for `from_pretrained`.
"""

import argparse
import copy
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import AutoTokenizer, BertForMaskedLM, DataCollatorForLanguageModeling

from kdkernels import Distiller, terms


def main() -> None:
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
    lines = [line for line in options.text.read_text("utf-8-sig").splitlines() if line.strip()]
    if not lines:
        parser.error(f"{options.text} has no text")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.teacher)
    teacher = BertForMaskedLM.from_pretrained(options.teacher).to(device)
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
        "task": terms.CrossEntropy(dim=-1),
        "kd": terms.Logits(2, dim=-1),
        "vid": terms.VID(layers, channel_dim=-1, head="factor"),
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

"""`CausalLM` and the `DistillationTrainer`, on small models of Hugging Face's."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kdkernels import Distiller, LazyLogits, TopK, reference, terms
from tests.support import DEVICE, assert_near
from tests.training.models import Function, Tokens, assert_same_step, half_squares, one_term

pytestmark = [pytest.mark.xdist_group("libraries"), pytest.mark.filterwarnings("ignore")]
FAMILIES = {
    "GPT2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "Llama": {},
    "Qwen2": {"tie_word_embeddings": True},
    "Gemma2": {"head_dim": 4, "final_logit_softcapping": 2.0},
    "Cohere": {"logit_scale": 0.25},
    "Granite": {"logits_scaling": 3.0},
}


@pytest.fixture
def hf():
    return pytest.importorskip("transformers")


def model(hf, family="Llama", width=8, vocabulary=24):
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 8}
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.5}
    config = getattr(hf, f"{family}Config")(**sizes, **tokens, **FAMILIES[family])
    return hf.AutoModelForCausalLM.from_config(config).to(DEVICE)


def collated(side="right", lengths=(7, 4, 6)):
    """With prompts of two tokens."""
    ids = torch.randint(3, 24, (len(lengths), 7), device=DEVICE)
    mask = (torch.arange(7) < torch.tensor(lengths)[:, None]).long().to(DEVICE)
    mask = mask.flip(1) if side == "left" else mask
    labels = ids.masked_fill((mask == 0) | (mask.cumsum(1) <= 2), -100)
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": labels}


def by_hand(teacher, student, inputs, classes=None, beta=0):
    inputs = dict(inputs)
    labels = inputs.pop("labels", inputs["input_ids"])[:, 1:]
    counted = (labels != -100) & (inputs["attention_mask"][:, 1:] == 1)
    own, theirs = (x(**inputs)["logits"][:, :-1, :classes][counted] for x in (student, teacher))
    return reference.kd_loss(own, theirs, 2, beta=beta) + 0.3 * F.cross_entropy(
        own, labels[counted]
    )


def distil(teacher, student, inputs, more=(), **options):
    these = {"lm": terms.CausalLM(2, ce_weight=0.3, **options), **dict(more)}
    return Distiller(teacher, student, example_inputs=inputs, terms=these)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_what_the_collators_give(family, side, hf):
    teacher, student, inputs = model(hf, family, 12), model(hf, family), collated(side)
    distiller, sizes = distil(teacher, student, inputs, beta=0.5), []
    for given in (inputs, {key: inputs[key] for key in ("input_ids", "attention_mask")}):
        with student.register_forward_hook(
            lambda module, args, output: sizes.append(output.logits.numel())
        ):
            out = distiller(**given)
        assert (type(out.logits), sizes.pop()) == (LazyLogits, 0)
        assert_same_step(distiller, out.loss, by_hand(teacher, student, given, beta=0.5))


def test_labels_that_were_shifted_by_hand_are_not_shifted_again(hf):
    inputs = collated()
    distiller = distil(model(hf), model(hf), inputs)
    shifted = inputs | {"labels": F.pad(inputs["labels"][:, 1:], (0, 1), value=-100)}
    assert_near(distiller(**shifted).loss, distiller(**inputs).loss)


def test_with_terms_on_hidden_layers_and_on_the_logits(hf):
    teacher, student, inputs = model(hf), model(hf), collated()
    real = inputs["attention_mask"] == 1
    for name, lazy in (("model.norm", True), ("lm_head", False)):
        distiller = distil(teacher, student, inputs, {"hint": terms.GaussianNLL(name)})
        batch, out = distiller.batch(**inputs), distiller(**inputs)
        hint = half_squares(batch.student_features[name][real], batch.teacher_features[name][real])
        assert isinstance(out.logits, LazyLogits) == lazy
        assert_same_step(distiller, out.loss, by_hand(teacher, student, inputs) + hint)
    both = distil(teacher, student, inputs, {"task": terms.CrossEntropy()})(**inputs)
    assert_near(
        [both.terms["lm"], both.terms["task"]],
        [by_hand(teacher, student, inputs), student(**inputs).loss],
    )


@pytest.mark.parametrize("sizes", [(32, 24), (24, 32)])
def test_padded_vocabularies(sizes, hf):
    (teacher, student), inputs = (model(hf, vocabulary=size) for size in sizes), collated()
    for wrong in (None, 25):
        with pytest.raises(ValueError, match=r"vocab_size=len\(tokenizer\), of at most 24"):
            distil(teacher, student, inputs, vocab_size=wrong)
    distiller = distil(teacher, student, inputs, vocab_size=24)
    assert_same_step(distiller, distiller(**inputs).loss, by_hand(teacher, student, inputs, 24))


@pytest.mark.parametrize(
    ("after", "lazy"), [(lambda y: y, True), (lambda y: 50 * (y / 50).tanh(), False)]
)
def test_what_a_model_does_after_its_last_layer_is_seen(after, lazy):
    def make():
        return Function(lambda m, **x: {"logits": after(m.inner(**x)["logits"])}, inner=Tokens(4))

    inputs = {key: x.clamp(max=10) for key, x in collated().items()}
    distiller = one_term(make, terms.CausalLM(2, ce_weight=0.3), inputs)
    out = distiller(**inputs)
    assert isinstance(out.logits, LazyLogits) == lazy
    assert_same_step(distiller, out.loss, by_hand(distiller.teacher, distiller.student, inputs))


def test_a_last_layer_that_is_changed_later_runs_as_it_is(hf):
    teacher, student, inputs = model(hf), model(hf), collated()
    distiller = distil(teacher, student, inputs)
    student.lm_head = nn.Sequential(student.lm_head, nn.Tanh())
    teacher.lm_head.register_forward_hook(lambda module, args, output: output * 2)
    assert_same_step(distiller, distiller(**inputs).loss, by_hand(teacher, student, inputs))


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_one_compiled_graph(compiler, hf):
    torch.compiler.reset()
    inputs = collated()
    distiller = distil(model(hf), model(hf), inputs)
    compiled = torch.compile(distiller, fullgraph=True, backend=compiler)
    assert_same_step(distiller, compiled(**inputs).loss, distiller(**inputs).loss)


def test_a_stored_teacher_whole_or_as_a_top_k(hf):
    teacher, student, inputs = model(hf, "Gemma2"), model(hf), collated()
    first = distil(teacher, student, inputs)
    whole, every, top = (first.teacher_outputs(**inputs, top_k=k) for k in (None, 24, 5))
    these = {"lm": terms.CausalLM(2)}
    second = Distiller(None, student, example_inputs=inputs, terms=these, teacher_outputs=top)
    assert_near(
        [first(**inputs, teacher_outputs=x).loss for x in (whole, every)],
        [first(**inputs).loss] * 2,
    )
    counted = inputs["labels"][:, 1:] != -100
    own, theirs = (x(**inputs).logits[:, :-1][counted] for x in (student, teacher))
    want = reference.kd_loss(own, TopK(*(theirs / 2).log_softmax(1).topk(5)[::-1]), 2)
    assert_same_step(second, second(**inputs, teacher_outputs=top).loss, want)
    second.terms["lm"].temperature = 3
    with pytest.raises(ValueError, match=r"temperature 2\.0.*store them again"):
        second(**inputs, teacher_outputs=top)


@pytest.fixture
def trainer_for(hf, tmp_path):
    pytest.importorskip("accelerate")
    from kdkernels.compat.transformers import DistillationTrainer

    def make(distiller, inputs, **options):
        rows = [
            {key: x[k].cpu() for key, x in inputs.items()} for k in range(len(inputs["labels"]))
        ]
        arguments = hf.TrainingArguments(tmp_path, disable_tqdm=True, use_cpu=True, **options)
        return DistillationTrainer(
            distiller.cpu(), arguments, train_dataset=rows, eval_dataset=rows
        )

    return make


def test_the_trainer_takes_one_mean_over_uneven_micro_batches(hf, trainer_for):
    inputs = collated()
    distiller = distil(model(hf), model(hf), inputs, {"vid": terms.VID("model.layers.0")}).cpu()
    inputs, want = {key: x.cpu() for key, x in inputs.items()}, copy.deepcopy(distiller)
    before = want(**inputs)
    before.loss.backward()
    torch.optim.SGD(want.parameters(), 1).step()
    steps = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "max_steps": 1}
    plain = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "logging_steps": 1}
    trainer = trainer_for(distiller, inputs, **steps, **plain, gradient_checkpointing=True)
    trainer.train()
    torch.testing.assert_close(distiller.state_dict(), want.state_dict())
    assert distiller.student.is_gradient_checkpointing
    logged, evaluated, after = trainer.state.log_history[0], trainer.evaluate(), want(**inputs)
    for name in ("loss", "lm", "vid"):
        values = [(x.terms | {"loss": x.loss})[name].item() for x in (before, after)]
        assert [logged[name], evaluated[f"eval_{name}"]] == pytest.approx(values, 1e-4)


def one_step(folder, rows_at_once):
    import transformers as hf

    from kdkernels.compat.transformers import DistillationTrainer

    torch.manual_seed(0)
    inputs = collated(lengths=(7, 3, 4, 6))
    distiller = distil(model(hf), model(hf), inputs, {"vid": terms.VID("model.layers.0")}).cpu()
    rows = [{key: x[k].cpu() for key, x in inputs.items()} for k in range(4)]
    steps = {"per_device_train_batch_size": rows_at_once, "gradient_accumulation_steps": 2}
    plain = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "max_steps": 1}
    arguments = hf.TrainingArguments(folder, use_cpu=True, **steps, **plain)
    DistillationTrainer(distiller, arguments, train_dataset=rows).train()
    return distiller.state_dict()


def run_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1")  # accelerate asks for it, though a file serves
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    torch.save(one_step(folder, 1), folder / f"{rank}.pt")
    torch.distributed.barrier()
    os._exit(0)  # gloo can abort as the interpreter frees the wrappers that hold its group


@pytest.mark.sweep
def test_the_trainer_on_two_ranks_takes_the_whole_batch_step(hf, tmp_path):
    pytest.importorskip("accelerate")
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    want = one_step(tmp_path, 4)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), want)


@pytest.mark.parametrize(("lora", "step"), [(False, 2), (False, 3), (True, 2)])
def test_the_trainer_saves_a_student_and_resumes_to_the_same_weights(
    lora, step, hf, trainer_for, tmp_path
):
    peft = pytest.importorskip("peft")

    def start():
        torch.manual_seed(0)
        teacher, student, inputs = model(hf), model(hf, "Qwen2"), collated(lengths=(7, 4, 6, 5))
        base = copy.deepcopy(student)
        if lora:
            student = peft.get_peft_model(student, peft.LoraConfig(r=2, target_modules=["v_proj"]))
        vid = terms.VID("model.layers.0", weight=terms.WarmupPlateau(1, 3))
        options = {"per_device_train_batch_size": 2, "save_steps": step, "learning_rate": 0.01}
        return trainer_for(distil(teacher, student, inputs, {"vid": vid}), inputs, **options), base

    (whole, base), (resumed, _) = start(), start()
    whole.train()
    resumed.train(tmp_path / f"checkpoint-{step}")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert whole.model.terms["vid"].weight.steps == 2
    whole.save_model(tmp_path / "final")
    if lora:
        opened = peft.PeftModel.from_pretrained(base.cpu(), tmp_path / "final")
    else:
        opened = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    torch.testing.assert_close(
        opened.state_dict(), whole.model.student.state_dict(), rtol=0, atol=0
    )

"""Mixed precision as transformers, peft and Lightning set it up, against the same run in eager."""

import copy

import lightning
import peft
import pytest
import torch
import transformers
from private_training import Probe, flat
from through_dynamo import fresh  # noqa: F401

from pullback.backends.cpu import profiling

pytestmark = [pytest.mark.zoo, pytest.mark.filterwarnings("error:pullback cannot")]


def llama():
    widths = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 40}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**widths, **heads, num_hidden_layers=1, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def tokens(count):
    ids = torch.randint(40, (count, 9), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}


def gradient(model, is_autocast=False):
    model = copy.deepcopy(model)
    with torch.autocast("cpu", enabled=is_autocast):
        loss = model(**tokens(4)).loss
    return flat(torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad]))


@pytest.mark.parametrize("how", ["whole", "lora", "lora under autocast"])
def test_a_model_that_is_loaded_in_bfloat16(how, tmp_path):
    llama().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    if how != "whole":
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False))
    is_autocast, batch = "autocast" in how, (tokens(4), None)
    exact, eager = gradient(copy.deepcopy(model).double()), gradient(model.train(), is_autocast)
    with torch.autocast("cpu", enabled=is_autocast):
        found = Probe(model, lambda output, _: output.loss, batch, None, "cpu")(*batch)
    assert found.dtype == eager.dtype == (torch.bfloat16 if how == "whole" else torch.float32)
    assert (found - exact).norm() <= 2 * (eager - exact).norm()


def by_trainer(model, precision, folder):
    arguments = transformers.TrainingArguments(
        folder, max_steps=2, use_cpu=True, bf16=True, optim="sgd", learning_rate=0.1
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens(8)["input_ids"]]
    transformers.Trainer(model, arguments, train_dataset=rows).train()


def by_lightning(model, precision, folder):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(input_ids=batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module, options = Module(), {"accelerator": "cpu", "default_root_dir": folder, "logger": False}
    module.model = model
    if precision == "16-mixed":  # On a CPU, that word alone gets bfloat16.
        scaler = torch.amp.GradScaler("cpu")
        options["plugins"] = lightning.pytorch.plugins.MixedPrecision(precision, "cpu", scaler)
    else:
        options["precision"] = precision
    loader = torch.utils.data.DataLoader(tokens(8)["input_ids"], 4)
    lightning.Trainer(max_epochs=1, **options).fit(module, loader)


@pytest.mark.parametrize(
    ("train", "precision"),
    [(by_trainer, "bf16"), *((by_lightning, x) for x in ("bf16-mixed", "16-mixed", "bf16-true"))],
)
def test_their_loops_through_torch_compile(train, precision, tmp_path):
    model = llama().to(torch.bfloat16 if precision == "bf16-true" else torch.float32)
    eager, start = copy.deepcopy(model), flat(model.parameters()).double()
    model.compile(backend="pullback")
    train(eager, precision, tmp_path)
    with profiling.profile() as kernels:
        train(model, precision, tmp_path)
    assert kernels.medians()
    ours, theirs = (flat(own.parameters()) - start for own in (model, eager))
    # Rounding the weights themselves is the largest part.
    assert 0 < (ours - theirs).norm() < (0.1 if precision == "bf16-true" else 0.02) * theirs.norm()

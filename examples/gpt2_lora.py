"""Fine-tune GPT-2 with LoRA on Python's language reference, in micro-batches and on two processes.

    torchrun --nproc-per-node 2 examples/gpt2_lora.py [--eager]

It needs transformers and peft, and downloads 548 MB of weights once. Ctrl-C saves a checkpoint,
and the same command resumes from it.
"""

import argparse
import contextlib
import itertools
import random
import signal
import statistics
import threading
import time
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import torch.distributed as dist
import transformers

import pullback as pb

MODEL = "openai-community/gpt2"


def paragraphs():
    texts = {" ".join(x.split()) for topic in topics.values() for x in topic.split("\n\n")}
    return sorted(x for x in texts if len(x) > 80 and x.endswith("."))


def micro_batches(texts, tokenizer, number, options):
    """This process's share of a step. Each is padded to its own longest text."""
    size, processes = options.batch_size, dist.get_world_size()
    chosen = random.Random(number).sample(texts, size * options.micro_batches * processes)
    own = chosen[dist.get_rank() :: processes]
    for start in range(0, len(own), size):
        batch = own[start : start + size]
        inputs = tokenizer(batch, padding=True, truncation=True, max_length=96, return_tensors="pt")
        labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
        yield dict(inputs, labels=labels)


def lora_model(options):
    dropouts = dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], options.dropout)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, n_layer=options.layers, use_cache=False, **dropouts
    )
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(model, lora).train()


def compiled_step(model, optimizer, example):
    axes = {name: {0: "batch", 1: "length"} for name in example}
    step = pb.train_step(
        model,
        lambda output, _: output.loss,
        optimizer,
        (example, None),
        clip_grad_norm=1.0,
        dynamic_axes=axes,
    )

    def run(batches):
        for inputs in batches[:-1]:
            step.accumulate(inputs, None)
        return step(batches[-1], None)

    return run


def eager_step(model, optimizer):
    """What the compiled step stands for: a mean over the tokens of all processes."""
    shared = torch.nn.parallel.DistributedDataParallel(model)

    def run(batches):
        tokens = total(sum((inputs["labels"][:, 1:] != -100).sum() for inputs in batches))
        optimizer.zero_grad()
        loss = 0
        for inputs in batches:
            with contextlib.nullcontext() if inputs is batches[-1] else shared.no_sync():
                part = shared(**inputs, num_items_in_batch=tokens).loss
                (part * dist.get_world_size()).backward()
            loss += part.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return total(loss)

    return run


def total(x):
    dist.all_reduce(x)
    return x


def show(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(options):
    texts = paragraphs()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    torch.manual_seed(0)
    model = lora_model(options)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-3)

    done = 0
    if options.checkpoint.exists():
        saved = torch.load(options.checkpoint)
        peft.set_peft_model_state_dict(model, saved["adapters"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["steps"]
        show(f"Resuming from {options.checkpoint}, after step {done} of {options.steps}")
    if done >= options.steps:
        return

    show("Starting")
    times, stop = [time.perf_counter()], threading.Event()
    if options.eager:
        step = eager_step(model, optimizer)
    else:
        step = compiled_step(model, optimizer, next(micro_batches(texts, tokenizer, 0, options)))

    for number in range(done + 1, options.steps + 1):
        # A step's texts and dropout follow from its number, so a checkpoint needs no generator.
        torch.manual_seed(number * dist.get_world_size() + dist.get_rank())
        loss = step(list(micro_batches(texts, tokenizer, number, options)))
        times.append(time.perf_counter())
        # Until now there was nothing to lose. From here on, all processes stop after the same step.
        signal.signal(signal.SIGINT, lambda *_: stop.set())
        show(f"Step {number}: loss {loss:.6f}")
        if total(torch.tensor(int(stop.is_set()))):
            break

    if dist.get_rank() == 0:
        adapters = peft.get_peft_model_state_dict(model)
        saved = {"adapters": adapters, "optimizer": optimizer.state_dict(), "steps": number}
        torch.save(saved, unfinished := options.checkpoint.with_suffix(".tmp"))
        unfinished.replace(options.checkpoint)
    show(f"Saved {options.checkpoint}, after step {number} of {options.steps}")
    first, *later = (end - start for start, end in itertools.pairwise(times))
    show(f"First step: {first:.1f} s")
    if later:
        show(f"Median of later steps: {statistics.median(later):.3f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--eager", action="store_true", help="train in torch alone")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=2, help="texts in a micro-batch")
    parser.add_argument("--micro-batches", type=int, default=2, help="in each process and step")
    parser.add_argument("--layers", type=int, default=12, help="keep only the first so many")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--checkpoint", type=Path, default=Path("gpt2_lora.pt"))
    options = parser.parse_args()

    dist.init_process_group("gloo")
    train(options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

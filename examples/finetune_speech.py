"""Fine-tune whisper-tiny on a folder of recordings and their transcripts.

    python examples/finetune_speech.py FOLDER [--eager]

The folder holds mono 16-bit WAV files, and transcripts.txt with a line `name: text` for
name.wav. docs/examples.md says where to get such a folder. It needs transformers and scipy, and
downloads 151 MB of weights once.
"""

import argparse
import itertools
import re
import statistics
import time
from pathlib import Path

import scipy.io.wavfile
import scipy.signal
import torch
import transformers
from torch.utils.data import DataLoader

import pullback as pb

MODEL = "openai/whisper-tiny"
RATE, MOST_SECONDS = 16_000, 30


def recordings(folder):
    """Each sound with its text. Texts with brackets describe tones or silence, and are left out."""
    texts = dict(
        re.findall(r"(?m)^(\S+): +([^(<\[\n]+)$", (folder / "transcripts.txt").read_text())
    )
    for file in sorted(folder.rglob("*.wav")):
        text = texts.get(file.relative_to(folder).with_suffix("").as_posix())
        rate, samples = scipy.io.wavfile.read(file)
        if text and len(samples) <= MOST_SECONDS * rate:
            yield scipy.signal.resample_poly(samples / 2**15, RATE, rate), text


def loader(folder, batch_size):
    processor = transformers.AutoProcessor.from_pretrained(MODEL, language="en", task="transcribe")

    def collate(pairs):
        sounds, texts = zip(*pairs, strict=True)
        inputs = processor.feature_extractor(sounds, sampling_rate=RATE, return_tensors="pt")
        tokens = processor.tokenizer(texts, padding=True, return_tensors="pt")
        # The model puts the first token back.
        labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)[:, 1:]
        return dict(inputs, labels=labels), None

    return DataLoader(list(recordings(folder)), batch_size, shuffle=True, collate_fn=collate)


def compiled_step(model, optimizer, example):
    return pb.train_step(
        model,
        lambda output, _: output.loss,
        optimizer,
        example,
        clip_grad_norm=1.0,
        dynamic_axes={"labels": {1: "length"}},
    )


def eager_step(model, optimizer):
    """What the compiled step stands for."""

    def step(inputs, _):
        optimizer.zero_grad()
        loss = model(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--eager", action="store_true", help="train in torch alone")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("finetune_speech"))
    options = parser.parse_args()

    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(MODEL).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    torch.manual_seed(0)
    epochs = itertools.repeat(loader(options.folder, options.batch_size))
    batches = list(itertools.islice(itertools.chain.from_iterable(epochs), options.steps))

    times = [time.perf_counter()]
    if options.eager:
        step = eager_step(model, optimizer)
    else:
        step = compiled_step(model, optimizer, batches[0])
    for number, batch in enumerate(batches, 1):
        loss = step(*batch)
        times.append(time.perf_counter())
        print(f"Step {number}: loss {loss:.6f}", flush=True)

    model.save_pretrained(options.output)
    first, *later = (end - start for start, end in itertools.pairwise(times))
    print(f"First step: {first:.1f} s")
    if later:
        print(f"Median of later steps: {statistics.median(later):.3f} s")


if __name__ == "__main__":
    main()

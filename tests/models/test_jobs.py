"""The jobs of docs/examples.md that go through `train_step`, as a user would start them."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import scipy.io.wavfile

pytestmark = pytest.mark.models

EXAMPLES = Path(__file__).parents[2] / "examples"
TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1"
GPT2 = [*TORCHRUN.split(), EXAMPLES / "gpt2_lora.py", "--layers", "2", "--steps", "6"]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def losses(*arguments, ctrl_c_after=None):
    """By the step's number. Ctrl-C comes soon after a line, and goes to the whole group."""
    command, found = [sys.executable, *arguments], {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as job:
        for line in job.stdout:
            if step := re.fullmatch(r"Step (\d+): loss (.*)\n", line):
                found[int(step[1])] = float(step[2])
            if ctrl_c_after and line.startswith(ctrl_c_after):
                time.sleep(0.2)
                os.killpg(job.pid, signal.SIGINT)
    assert bool(job.returncode) == bool(ctrl_c_after)
    return found


def test_gpt2_lora_follows_eager():
    eager = losses(*GPT2, "--dropout", "0", "--eager", "--checkpoint", "eager.pt")
    assert len(eager) == 6 and eager[6] < eager[1]
    assert losses(*GPT2, "--dropout", "0") == pytest.approx(eager, abs=1e-4)


def test_gpt2_lora_resumes_after_ctrl_c_with_the_same_dropout():
    unbroken = losses(*GPT2, "--checkpoint", "unbroken.pt")
    before = losses(*GPT2, ctrl_c_after="Step 2")
    while_compiling = losses(*GPT2, ctrl_c_after="Starting")
    after = losses(*GPT2)
    assert before and after and not while_compiling
    assert [*before.items(), *after.items()] == [*unbroken.items()]


def test_finetune_speech_follows_eager():
    texts = ["Up.", "It rises for two seconds.", "[a tone]", "A long and slowly rising whistle."]
    for number in range(len(texts)):
        seconds = np.arange(8000 * (number + 1)) / 8000
        scipy.io.wavfile.write(f"{number}.wav", 8000, np.int16(9000 * np.sin(2000 * seconds**2)))
    Path("transcripts.txt").write_text("".join(f"{n}: {x}\n" for n, x in enumerate(texts)))
    command = EXAMPLES / "finetune_speech.py", ".", "--steps", "3"
    eager = losses(*command, "--eager")
    assert len(eager) == 3 and losses(*command) == pytest.approx(eager, abs=1e-3)

"""Modules for JavaScript, in Node and in Chromium, against the cpu target."""

import json

import numpy as np
import pytest
import safetensors.torch
import small_models
import torch
from eager_training import Formula
from javascript import browser_on, decoded, in_node, program
from small_models import batch_of
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import pullback as pb
from pullback.cli import main
from pullback.conformance import CHECKS
from pullback.ir.errors import ArgumentError, FileError, LimitError

pytestmark = pytest.mark.emulated

TRAINING = """
const net = await load();
// Results are kept while later, larger batches make the memory grow.
const losses = given.batches.map((batch) => net.step(batch).loss);
net.accumulate(given.batches[0]);
net.step(given.batches[1]);
const { input } = given.batches[2];
return [losses, net.evaluate(given.batches[2]).loss, net.predict({ input }).output];
"""


def named(x, y):
    return {"input": x, "target": y}


def mlp_step(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Dropout(0.2), nn.Linear(7, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    batch = torch.randn(4, 5), torch.randint(3, (4,))
    return pb.train_step(model, cross_entropy, optimizer, batch, **options), model, named(*batch)


@pytest.fixture(scope="module")
def mlp(tmp_path_factory):
    """Runs JavaScript that has `net` and `batch`."""
    step, _, batch = mlp_step()
    step.emit_js(folder := tmp_path_factory.mktemp("mlp"))

    def run(body, **given):
        start = "const net = await load(), { batch } = given, { input, target } = batch;"
        return in_node(folder, start + body, batch=batch, **given)

    return run


@pytest.mark.parametrize("make", [small_models.cnn, small_models.transformer])
def test_node_and_a_browser_train_and_predict_as_the_cpu_target_does(make, tmp_path):
    torch.manual_seed(0)
    model, draw = make()
    # Batch norm cannot join micro-batches exactly.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    batches = [batch_of(lambda n: draw(n).float(), n) for n in (6, 3, 150, 2)]
    step = pb.train_step(model, cross_entropy, optimizer, batches[0], micro_batches="mean")
    step.emit_js(tmp_path)

    losses = [float(step(*batch)) for batch in batches]
    step.accumulate(*batches[0])
    step(*batches[1])
    output = model.eval()(batches[2][0]).detach()
    expected = losses, cross_entropy(output, batches[2][1]), output

    given = {"batches": [named(*batch) for batch in batches]}
    (tmp_path / "worker.mjs").write_text(program(TRAINING, given) + "postMessage(result);")
    with browser_on(tmp_path) as page:
        in_a_worker = page.evaluate("""new Promise((resolve, reject) => Object.assign(
            new Worker("worker.mjs", { type: "module" }),
            { onmessage: (event) => resolve(event.data), onerror: reject }))""")
    for results in (in_node(tmp_path, TRAINING, **given), decoded(in_a_worker)):
        for found, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


def test_loops_blocks_and_16_bit_weights_run_at_any_length(tmp_path):
    def forward(self, tokens):
        x = self.gru(self.table(tokens).float())[0]
        return scaled_dot_product_attention(x, x, x, is_causal=True).mean(1)

    def loss_fn(logits, target):
        return cross_entropy(logits, target), {"hits": (logits.argmax(1) == target).sum()}

    torch.manual_seed(0)
    table, gru = nn.Embedding(11, 6, dtype=torch.bfloat16), nn.GRU(6, 8, batch_first=True)
    model = Formula(forward, table=table.requires_grad_(False), gru=gru)
    batches = [(torch.randint(11, (n, m)), torch.randint(8, (n,))) for n, m in [(3, 300), (2, 7)]]
    axes = {"input": {0: "batch", 1: "length"}, "target": {0: "batch"}}
    optimizer = torch.optim.SGD(gru.parameters(), lr=0.5)
    step = pb.train_step(model, loss_fn, optimizer, batches[0], dynamic_axes=axes)
    step.emit_js(tmp_path, entry_points=["run"])
    body = """
        const net = await load(), results = given.batches.map((batch) => net.step(batch));
        const weights = ["gru.weight_hh_l0", "table.weight"].map((name) => net.tensor(name));
        return [results, ...weights, await failure(() => net.evaluate(given.batches[0]))];
    """
    names = [dict(zip(axes, batch, strict=True)) for batch in batches]
    results, weight, bits, refusal = in_node(tmp_path, body, batches=names)
    for found, (loss, extras) in zip(results, (step(*batch) for batch in batches), strict=True):
        np.testing.assert_allclose(list(found.values()), [loss, extras["hits"]], rtol=1e-5)
    np.testing.assert_allclose(weight, gru.weight_hh_l0.detach(), atol=1e-6)
    np.testing.assert_array_equal(bits, table.weight.view(torch.uint16))
    assert refusal.startswith("unsupported: the step has no evaluate")


def test_bad_calls_throw_and_change_nothing(mlp):
    refusals = {
        "net.step()": "argument: expected an object with input, target; got undefined",
        "net.step({ input })": "expected an object with input, target; got { input }",
        "net.predict(batch)": "expected an object with input; got { input, target }",
        "net.step({ input: input.data, target })": "input: expected { data, dims } for float32[",
        "given1({ dims: [-4, -5] })": "got the dims [-4, -5]",
        "given1({ dims: [4, 5n] })": "got the dims [4, 5n]",
        "given1({ dims: [4, 6] })": "expected 24 elements for the dims [4, 6], got 20",
        "given1({ dims: [5, 4] })": "got float32[5, 4]",
        "given1({ dims: [20] })": "got float32[20]",
        "given1({ dims: [1, 1, 1, 1, 1, 1, 1, 1, 4, 5] })": "argument: input: expected float32[",
        "given1({ data: Float64Array.from(input.data) })": "class Float32Array",
        "given2({ data: BigInt64Array.of(0n), dims: [1] })": "got int64[1]",
        "given2({ data: BigInt64Array.of(0n, 1n, 3n, 0n) })": "data: ",
        "given2({ data: BigInt64Array.of(0n, 1n, 2n ** 32n, 0n) })": "got 4294967296 at element 2",
        "net.setHyperparameters({ eps: 0.5, lr: -1 })": "lr: expected a finite number",
        "net.setHyperparameters({ lr: NaN })": "lr: expected a finite number",
        "net.setHyperparameters({ lr: '1' })": 'got lr: "1"',
        "net.setHyperparameters({ rate: 1 })": "expected a number for some of ",
        "net.setHyperparameters({ lr: 1 }, 1)": "group: expected a number from 0 to 0, got 1",
        "net.tensor('none')": "expected the name of a tensor in the weights file, got none",
        "net.loadStateDict(before.slice(0, -1))": "file: weights: ",
        "net.loadStateDict('path')": "weights: expected bytes",
        "load({ weights: before.map((x, i) => x ^ (i === before.length - 9)) })": "damaged",
        "load({ weights: 'none.safetensors' })": "file: weights: cannot read none.safetensors",
        "load({ wasm: before })": "file: wasm: expected an undamaged file",
        "load({ wasm: Uint8Array.of(0, 97, 115, 109, 1, 0, 0, 0) })": "got another",
        "load(before)": "load: expected an object with wasm, weights or neither",
    }
    calls = ", ".join(f"await failure(() => {call})" for call in refusals)
    messages, is_unchanged = mlp(f"""
        net.step(batch);
        const before = net.save();
        const given1 = (changes) => net.step({{ input: {{ ...input, ...changes }}, target }});
        const given2 = (changes) => net.step({{ input, target: {{ ...target, ...changes }} }});
        return [[{calls}], same(net.save(), before)];""")
    for expected, message in zip(refusals.values(), messages, strict=True):
        assert expected in message
    assert is_unchanged


def test_training_resumes_exactly_and_comes_back_to_torch(mlp):
    saved, settings, is_exact, output, loaded = mlp("""
        net.setHyperparameters({ lr: 0.25 });
        net.step(batch);
        const saved = net.save(), resumed = await load({ weights: new Blob([saved]) });
        const { output } = net.predict({ input }), fresh = await load();
        fresh.predict({ input });
        fresh.loadStateDict(saved.buffer);
        for (const x of [net, resumed]) x.step(batch), x.step(batch);
        const settings = [resumed, fresh].map((x) => x.hyperparameters[0].lr);
        const isExact = same(net.save(), resumed.save());
        return [saved, settings, isExact, output, fresh.predict({ input })];
    """)
    assert is_exact and settings == [0.25, 0.01]
    _, model, batch = mlp_step()
    state = safetensors.torch.load(bytes(saved))
    model.load_state_dict({key: state[key] for key in model.state_dict()})
    np.testing.assert_allclose(output, model.eval()(batch["input"]).detach(), atol=1e-5)
    np.testing.assert_array_equal(loaded["output"], output)


def test_a_private_step_draws_secret_noise_and_discards_after_a_failure(tmp_path):
    privacy = pb.Privacy(max_grad_norm=1.0, noise_multiplier=1.0, expected_batch_size=4)
    step, _, batch = mlp_step(privacy=privacy)
    step.emit_js(tmp_path)
    body = """
        const trained = async () => { const x = await load(); x.step(given.batch); return x; };
        const [a, b] = [await trained(), await trained()];
        a.accumulate(given.batch);
        const message = await failure(() => a.step({}));
        Object.defineProperty(crypto, "getRandomValues", { value: (x) => x.fill(7) });
        const fixed = same((await trained()).save(), (await trained()).save());
        return [same(a.save(), b.save()), fixed, message, a.discard(), a.tensor("privacy/steps")];
    """
    is_repeated, is_fixed, message, waiting, steps = in_node(tmp_path, body, batch=batch)
    assert not is_repeated and is_fixed and waiting == 0 and steps == 1
    assert message.endswith("has discarded its micro-batches, 1 in all")


def test_a_function_takes_any_names_and_sizes_up_to_the_memory(tmp_path):
    name = '*/ "\\\n${x}</script> é'

    def outer(half, **others):
        x = others[name]
        return {"__proto__": x[:, None] * x, "signs": x > half.astype("float32")}

    x, half = np.arange(-1, 2, dtype="float32"), np.float16([0.5])
    pb.compile(outer, dynamic_axes={name: {0: "n"}}).emit_js(tmp_path, "model", half, **{name: x})
    body = """
        const net = await load(), { name } = given;
        const run = (x) => net.run({ [name]: x, half: given.half });
        const zeros = (n) => ({ data: new Float32Array(n), dims: [n] });
        return [await failure(() => run(zeros(30000))), run(zeros(0)), run(given.x)];
    """
    refusal, empty, results = in_node(tmp_path, body, name=name, x=x, half=half.view("uint16"))
    assert refusal.startswith("memory: cannot allocate 36")
    assert [y.shape for y in empty.values()] == [(0, 0), (0,)]
    for found, expected in zip(results.values(), (np.outer(x, x), x > half), strict=True):
        np.testing.assert_array_equal(found, expected)
    assert json.dumps(name) in (tmp_path / "model.d.ts").read_text()


def test_the_command_replaces_only_its_own_files(tmp_path, capsys):
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    torch.export.save(torch.export.export(model, (x,)), source := tmp_path / "model.pt2")
    command = ["compile", str(source), "--emit", "js", "-o", str(folder := tmp_path / "out")]
    assert not main(command) and not main(command)
    (found,) = in_node(folder, "return (await load()).predict(given)", input=x).values()
    np.testing.assert_allclose(found, model(x).detach(), atol=1e-6)
    for path in sorted(folder.glob("model.*")):
        path.write_bytes((content := path.read_bytes()) + b" ")
        assert main(command) and path.name in capsys.readouterr().err
        assert path.read_bytes() == content + b" "
        path.write_bytes(content)


def test_a_library_for_c_and_a_module_share_their_weights(tmp_path):
    step, model, batch = mlp_step()
    for emit in step.emit_c, step.emit_js, step.emit_c:
        step(*batch.values())
        emit(tmp_path, "model", entry_points=["predict"])
    (found,) = in_node(
        tmp_path, "return (await load()).predict(given)", input=batch["input"]
    ).values()
    np.testing.assert_allclose(found, model.eval()(batch["input"]).detach(), atol=1e-6)
    # As if the library had trained them in place.
    weights = safetensors.torch.load_file(path := tmp_path / "model.safetensors")
    safetensors.torch.save_file({name: x + 1 for name, x in weights.items()}, path)
    with pytest.raises(FileError, match="will not replace"):
        step.emit_js(tmp_path)


def test_what_cannot_be_emitted_is_refused(tmp_path):
    step, *_ = mlp_step()
    with pytest.raises(ArgumentError, match="name: expected letters"):
        step.emit_js(tmp_path, '../a"b')
    (tmp_path / "model.mjs").write_text("mine")
    with pytest.raises(FileError, match="will not replace"):
        step.emit_js(tmp_path)
    square = pb.compile(lambda x: x[:, None] * x, "cpu:wasm32")
    with pytest.raises(LimitError, match="at most 2,147,483,648 bytes in WebAssembly"):
        square(np.zeros(24_000, "float32"))


@pytest.mark.parametrize("name", CHECKS)
def test_the_target_conforms(name):
    CHECKS[name]("cpu:wasm32")

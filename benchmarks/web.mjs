// `node web.mjs NAME` races one of web.py's models, and prints JSON: for each contestant, the median
// milliseconds, and whether its results were wrong.

import assert from "node:assert";
import { readFileSync } from "node:fs";
import * as tf from "@tensorflow/tfjs";
import "@tensorflow/tfjs-backend-wasm";
import * as ort from "onnxruntime-web";

const name = process.argv[2];
const read = (suffix) => readFileSync(new URL(`${name}.${suffix}`, import.meta.url));
const { load } = await import(`./${name}.mjs`);
const { layers, dims, x, y, output, losses } = JSON.parse(read("json"));
const input = { data: Float32Array.from(x), dims };
const target = { data: BigInt64Array.from(y, BigInt), dims: [y.length] };
const ROUNDS = 5, TURN_MS = 100, WARM_UP_MS = 400, LONG_MS = 2000;

tf.enableProdMode();
ort.env.wasm.numThreads = 1;

// Two calls of each are compared with torch's results. Only then are they timed, in turns.
async function race(contestants, expected) {
  const samples = Object.fromEntries(Object.keys(contestants).map((label) => [label, []]));
  const quick = [], wrong = new Set();
  for (const [label, { enter, call }] of Object.entries(contestants).filter(([, x]) => x)) {
    await enter?.();
    for (const i of [0, 1]) {
      const start = performance.now(), found = await call(), time = performance.now() - start;
      assert.equal(found.length, expected[i].length);
      if (!found.every((value, j) => Math.abs(value - expected[i][j]) < 2e-5)) wrong.add(label);
      // A call of several seconds is not worth repeating.
      if (i && time > LONG_MS) samples[label].push(time);
    }
    if (!samples[label].length) quick.push([label, enter, call]);
  }
  assert(!wrong.has("pullback"));
  for (let round = -1; round < ROUNDS; round++) {
    for (const [label, enter, call] of quick) {
      await enter?.();
      const end = performance.now() + (round < 0 ? WARM_UP_MS : TURN_MS);
      for (let start; (start = performance.now()) < end; ) {
        await call();
        if (round >= 0) samples[label].push(performance.now() - start);
      }
    }
  }
  const median = (times) => times.sort((a, b) => a - b)[times.length >> 1] ?? null;
  return Object.entries(samples).map(([label, times]) => [median(times), wrong.has(label)]);
}

// The same model in TensorFlow.js's core, with channels last and its fused operators.
function inTensorFlow(net) {
  const variables = [];
  const variable = (key, change = (w) => w) => {
    const { data, dims } = net.tensor(key);
    variables.push(tf.variable(change(tf.tensor(data, dims))));
    return variables.at(-1);
  };
  const dense = (prefix, activation, change = (w) => w) => {
    const b = variable(`${prefix}weight`, (w) => change(w).transpose());
    const bias = variable(`${prefix}bias`);
    return (x) => tf.fused.matMul({ a: x.reshape([-1, b.shape[0]]), b, bias, activation });
  };
  const norm = (prefix) => {
    const [scale, shift] = [variable(`${prefix}weight`), variable(`${prefix}bias`)];
    return (x) => {
      const centred = x.sub(x.mean(-1, true));
      return centred.mul(centred.square().mean(-1, true).add(1e-5).rsqrt()).mul(scale).add(shift);
    };
  };
  const encoder = (i, heads) => {
    const [project, mix] = [dense(`${i}.self_attn.in_proj_`), dense(`${i}.self_attn.out_proj.`)];
    const [up, down] = [dense(`${i}.linear1.`, "relu"), dense(`${i}.linear2.`)];
    const [first, second] = [norm(`${i}.norm1.`), norm(`${i}.norm2.`)];
    return (x) => {
      const [n, length, width] = x.shape;
      const byHead = (t) => t.reshape([n, length, heads, -1]).transpose([0, 2, 1, 3]);
      const [q, k, v] = project(x).split(3, 1).map(byHead);
      const weights = tf.matMul(q.mul((width / heads) ** -0.5), k, false, true).softmax();
      x = first(x.add(mix(weights.matMul(v).transpose([0, 2, 1, 3])).reshape(x.shape)));
      return second(x.add(down(up(x)).reshape(x.shape)));
    };
  };
  let channels;
  const calls = layers.flatMap(({ kind, stride, pad, heads }, i) => {
    const activation = layers[i + 1]?.kind === "ReLU" ? "relu" : "linear";
    switch (kind) {
      case "Conv2d": {
        const filter = variable(`${i}.weight`, (w) => w.transpose([2, 3, 1, 0]));
        const bias = variable(`${i}.bias`);
        channels = bias.size;
        return (x) => tf.fused.conv2d({ x, filter, bias, strides: stride, pad, activation });
      }
      case "Linear": {
        const channelsLast = (w) =>
          w.reshape([w.shape[0], channels, -1]).transpose([0, 2, 1]).reshape(w.shape);
        return dense(`${i}.`, activation, layers[i - 1].kind === "Flatten" ? channelsLast : undefined);
      }
      case "MaxPool2d": return (x) => tf.maxPool(x, 2, 2, "valid");
      case "TransformerEncoderLayer": return encoder(i, heads);
      case "Mean": return (x) => x.mean(1);
      default: return []; // The layers around a ReLU or a Flatten do its work.
    }
  });
  return { variables, forward: (x) => calls.reduce((x, call) => call(x), x) };
}

// The wasm backend has no kernel for a filter's gradient. This one uses its fast convolution.
const FILTER_GRADIENT = {
  kernelName: tf.Conv2DBackpropFilter,
  backendName: "wasm",
  kernelFunc: ({ inputs: { x, dy }, attrs: { strides, pad, filterShape: [height, width] } }) =>
    tf.tidy(() =>
      tf.conv2d(x.transpose([3, 1, 2, 0]), dy.transpose([1, 2, 0, 3]), 1, pad, "NHWC", strides)
        .slice([0, 0, 0, 0], [-1, height, width, -1])
        .transpose([1, 2, 0, 3]),
    ),
};

// Null if the backend lacks a kernel.
async function tensorFlowStep(backend, isCompleted) {
  const enter = async () => {
    assert(await tf.setBackend(backend));
    const isThere = Boolean(tf.getKernel(FILTER_GRADIENT.kernelName, "wasm"));
    if (isThere) tf.unregisterKernel(FILTER_GRADIENT.kernelName, "wasm");
    if (isCompleted) tf.registerKernel(FILTER_GRADIENT);
  };
  await enter();
  const net = await load();
  const { variables, forward } = inTensorFlow(net);
  const given = tf.tensor(input.data, dims);
  const images = dims.length === 4 ? given.transpose([0, 2, 3, 1]) : given;
  const labels = tf.oneHot(tf.tensor(y, [y.length], "int32"), variables.at(-1).size);
  const loss = () => tf.losses.softmaxCrossEntropy(labels, forward(images));
  try {
    if (backend !== "cpu") tf.tidy(() => void tf.variableGrads(loss, variables));
  } catch (error) {
    assert.match(error.message, /not registered for backend/);
    return null;
  }
  const optimizer = tf.train.sgd(net.hyperparameters[0].lr);
  return { enter, call: () => tf.tidy(() => optimizer.minimize(loss, true, variables).dataSync()) };
}

const net = await load();
const predict = {};
for (const count of [1, dims[0]]) {
  const part = { data: input.data.slice(0, (x.length / dims[0]) * count), dims: dims.with(0, count) };
  const session = await ort.InferenceSession.create(read(`${count}.onnx`));
  const feeds = { input: new ort.Tensor(part.data, part.dims) };
  const contestants = {
    pullback: { call: () => net.predict({ input: part }).output.data },
    onnxruntime: { call: async () => (await session.run(feeds)).output.data },
  };
  const expected = output.slice(0, count).flat();
  predict[count] = await race(contestants, [expected, expected]);
}
const contestants = {
  pullback: { call: () => net.step({ input, target }).loss.data },
  cpu: await tensorFlowStep("cpu", false),
  wasm: await tensorFlowStep("wasm", false),
  completed: await tensorFlowStep("wasm", true),
};
console.log(JSON.stringify({ step: await race(contestants, losses), predict }));

// As read_weights.c, with the module for JavaScript in the current folder.

import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const { load, PullbackError } = await import(pathToFileURL("model.mjs"));
const wasm = await WebAssembly.compile(readFileSync("model.wasm"));
const [live, own, answers] = [await load({ wasm }), readFileSync("model.safetensors"), []];

function put(content) {
  answers.push(new Uint8Array(BigUint64Array.of(BigInt(content.length)).buffer), content);
}

async function attempt(call) {
  try {
    const result = await call();
    put(new Uint8Array());
    return result;
  } catch (error) {
    if (!(error instanceof PullbackError && error.code === "file")) throw error;
    put(Buffer.from(error.message));
  }
}

for (let rest = Buffer.concat(await process.stdin.toArray()); rest.length; ) {
  const weights = rest.subarray(8, 8 + Number(rest.readBigUInt64LE()));
  rest = rest.subarray(8 + weights.length);
  await attempt(() => live.loadStateDict(weights));
  put(live.save());
  live.loadStateDict(own);
  const opened = await attempt(() => load({ wasm, weights }));
  put(opened?.save() ?? new Uint8Array());
}
process.stdout.write(Buffer.concat(answers));

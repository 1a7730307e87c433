// A model, compiled by pullback to WebAssembly. NAME.d.ts describes what this module offers.
// @ts-self-types="./NAME.d.ts"

const BRIDGE = "BRIDGE_DIGEST";
// By pullback_status and pullback_dtype, as in library.h.
const CODES = [null, "argument", "data", "file", "processor", "memory", "unsupported"];
const ARRAYS = [
  null, Uint8Array, Int8Array, Int16Array, Int32Array, BigInt64Array, Uint8Array, Uint16Array,
  Uint32Array, BigUint64Array, Float32Array, Float64Array, Uint16Array, Uint16Array,
];
// The offsets of a pullback_tensor's fields.
const DTYPE = 4, RANK = 8, SHAPE = 16, DATA = 80, MAX_RANK = 8;

export class PullbackError extends Error {
  name = "PullbackError";

  constructor(code, message, options) {
    super(message, options);
    this.code = code;
  }
}

export async function load(options = {}) {
  if (kindOf(options) !== "Object" || Object.keys(options).some((x) => !["wasm", "weights"].includes(x))) {
    throw refusal(`load: expected an object with wasm, weights or neither, got ${shown(options)}`);
  }
  // Bundlers know this form of a URL, and copy the files.
  const { wasm = new URL("./NAME.wasm", import.meta.url) } = options;
  const { weights = new URL("./NAME.safetensors", import.meta.url) } = options;
  const [module, content] = await Promise.all([compiled(wasm), read("weights", weights)]);
  const fillRandomly = (start, length) => {
    crypto.getRandomValues(new Uint8Array(exports.memory.buffer, start, length));
  };
  const { exports } = await WebAssembly.instantiate(module, { host: { fill_randomly: fillRandomly } });
  exports._initialize?.();
  const library = new Library(exports);
  library.require(exports.open(library.lend(content), content.length));
  return library.description.kind === "step" ? new Step(library) : new Program(library);
}

class Program {
  #library;

  constructor(library) {
    this.#library = library;
    this.inputs = library.types("inputs");
    this.outputs = library.types("outputs");
  }

  run(inputs) {
    return this.#library.call("run", inputs);
  }

  predict(inputs) {
    return this.#library.call(this instanceof Step ? "predict" : "run", inputs);
  }

  tensor(name) {
    return this.#library.copyOf(this.#library.find(name));
  }

  save() {
    const library = this.#library;
    const length = library.exports.saved_length();
    const start = library.borrow(length);
    library.require(library.exports.save(start));
    return library.bytes(start, length).slice();
  }

  loadStateDict(weights) {
    const library = this.#library;
    const content = bytesOf("weights", weights, "bytes");
    library.require(library.exports.load(library.lend(content), content.length));
  }
}

class Step extends Program {
  #library;

  constructor(library) {
    super(library);
    this.#library = library;
  }

  run(inputs) {
    return this.#train("run", inputs);
  }

  step(inputs) {
    return this.#train("run", inputs);
  }

  accumulate(inputs) {
    return this.#train("accumulate", inputs);
  }

  discard() {
    return this.#library.exports.discard();
  }

  evaluate(inputs) {
    return this.#library.call("evaluate", inputs);
  }

  get hyperparameters() {
    const entries = (group) => group.map(([key, name]) => [key, this.tensor(name).data[0]]);
    return this.#library.description.hyperparameters.map((x) => Object.fromEntries(entries(x)));
  }

  setHyperparameters(settings, group) {
    const library = this.#library;
    const groups = library.description.hyperparameters.map((x) => new Map(x));
    if (group !== undefined && !(Number.isInteger(group) && group in groups)) {
      throw refusal(`group: expected a number from 0 to ${groups.length - 1}, got ${shown(group)}`);
    }
    if (kindOf(settings) !== "Object") {
      throw refusal(`expected settings such as { lr: 0.01 }, got ${shown(settings)}`);
    }
    const changes = (group === undefined ? groups : [groups[group]]).flatMap((names) =>
      Object.entries(settings).map(([key, value]) => {
        if (!names.has(key) || typeof value !== "number") {
          const known = [...names.keys()].join(", ");
          throw refusal(`expected a number for some of ${known}; got ${key}: ${shown(value)}`);
        }
        const tensor = library.find(names.get(key));
        return { tensor, value, before: library.view(tensor)[0] };
      }),
    );
    for (const { tensor, value } of changes) library.view(tensor)[0] = value;
    const status = library.exports.check_settings();
    if (status) for (const { tensor, before } of changes) library.view(tensor)[0] = before;
    library.require(status);
  }

  // As in library.c, but also for what fails before it gets there.
  #train(entry, inputs) {
    try {
      return this.#library.call(entry, inputs);
    } catch (error) {
      const count = this.#library.description.isPrivate ? this.discard() : 0;
      if (count && error instanceof Error) {
        error.message += `. The private step has discarded its micro-batches, ${count} in all`;
      }
      throw error;
    }
  }
}

// The functions of bridge.c. A view of its memory dies when that grows, so none is kept.
class Library {
  constructor(exports) {
    this.exports = exports;
    this.description = exports.description && JSON.parse(this.text(exports.description()));
    if (this.description?.bridge !== BRIDGE) {
      const fault = "wasm: expected the file that was written with this module, got another";
      throw new PullbackError("file", fault);
    }
  }

  call(entry, given) {
    const { number, inputs, outputs, absence } = this.description.entries[entry];
    if (absence) throw new PullbackError("unsupported", absence);
    const tensors = checked(inputs, given);
    const places = [...inputs, ...outputs].map((_, i) => this.exports.tensor(i));
    tensors.forEach(({ dims }, i) => {
      new Int32Array(this.buffer, places[i] + RANK, 1)[0] = dims.length;
      const shape = new BigInt64Array(this.buffer, places[i] + SHAPE, MAX_RANK);
      shape.fill(0n).set(dims.slice(0, MAX_RANK).map(BigInt));
    });
    this.require(this.exports.lay_out(number));
    tensors.forEach(({ data }, i) => this.view(places[i]).set(data));
    this.require(this.exports.call(number));
    const results = outputs.map(({ name }, i) => [name, this.copyOf(places[inputs.length + i])]);
    return Object.fromEntries(results);
  }

  types(role) {
    return Object.fromEntries(this.description.entries.run[role].map((x) => [x.name, x.type]));
  }

  find(name) {
    if (typeof name !== "string" || name.includes("\0")) {
      throw refusal(`expected the name of a tensor, got ${shown(name)}`);
    }
    const tensor = this.exports.find(this.lend(new TextEncoder().encode(`${name}\0`)));
    this.require(tensor ? 0 : CODES.indexOf("argument"));
    return tensor;
  }

  copyOf(tensor) {
    return { data: this.view(tensor).slice(), dims: this.dims(tensor) };
  }

  view(tensor) {
    const field = (offset) => new Uint32Array(this.buffer, tensor + offset, 1)[0];
    return new ARRAYS[field(DTYPE)](this.buffer, field(DATA), product(this.dims(tensor)));
  }

  dims(tensor) {
    const [rank] = new Int32Array(this.buffer, tensor + RANK, 1);
    return Array.from(new BigInt64Array(this.buffer, tensor + SHAPE, rank), Number);
  }

  borrow(length) {
    const start = this.exports.borrow(length);
    this.require(start ? 0 : CODES.indexOf("memory"));
    return start;
  }

  lend(content) {
    const start = this.borrow(content.length);
    this.bytes(start, content.length).set(content);
    return start;
  }

  require(status) {
    if (status) throw new PullbackError(CODES[status], this.text(this.exports.message()));
  }

  text(start) {
    const rest = this.bytes(start);
    return new TextDecoder().decode(rest.subarray(0, rest.indexOf(0)));
  }

  bytes(start, length) {
    return new Uint8Array(this.buffer, start, length);
  }

  get buffer() {
    return this.exports.memory.buffer;
  }
}

// The tensors in the order of the ports. The library itself checks their shapes and their values.
function checked(ports, given) {
  const names = ports.map((port) => port.name);
  const keys = kindOf(given) === "Object" ? Object.keys(given) : [];
  if (keys.length !== names.length || !names.every((name) => keys.includes(name))) {
    throw refusal(`expected an object with ${names.join(", ")}; got ${shown(given)}`);
  }
  return ports.map(({ name, type, arrays }) => {
    const { data, dims } = given[name] ?? {};
    if (!Array.isArray(dims) || ![...dims].every((n) => Number.isInteger(n) && 0 <= n && n < 2 ** 31)) {
      const got = dims === undefined ? shown(given[name]) : `the dims ${shown(dims)}`;
      throw refusal(`${name}: expected { data, dims } for ${type}, got ${got}`);
    }
    if (!arrays.includes(kindOf(data))) {
      throw refusal(`${name}: expected data of class ${arrays[0]} for ${type}, got ${kindOf(data)}`);
    }
    if (data.length !== product(dims)) {
      const expected = `${product(dims)} elements for the dims ${shown(dims)}`;
      throw refusal(`${name}: expected ${expected}, got ${data.length}`);
    }
    const isHalf = kindOf(data) === "Float16Array";
    return { data: isHalf ? new Uint16Array(data.buffer, data.byteOffset, data.length) : data, dims };
  });
}

async function compiled(source) {
  if (source instanceof WebAssembly.Module) return source;
  const content = await read("wasm", source);
  return WebAssembly.compile(content).catch((cause) => {
    const fault = `wasm: expected an undamaged file, and an engine with SIMD: ${cause.message}`;
    throw new PullbackError("file", fault, { cause });
  });
}

async function read(label, source) {
  if (typeof source !== "string" && !(source instanceof URL) && !source?.arrayBuffer) {
    // A copy, since the caller may go on to change its own.
    return bytesOf(label, source, "a URL, a path, a Blob, a Response or bytes").slice();
  }
  try {
    const isPath = typeof source === "string" && !globalThis.location && !/^\w\w+:/.test(source);
    if (isPath || String(source).startsWith("file:")) {
      const files = "node:fs/promises"; // in a variable, so that bundlers leave it alone
      const { readFile } = await import(/* webpackIgnore: true */ /* @vite-ignore */ files);
      return await readFile(isPath ? source : new URL(source));
    }
    const found = source.arrayBuffer ? source : await fetch(source);
    if (found.ok === false) throw new Error(`status ${found.status}`);
    return new Uint8Array(await found.arrayBuffer());
  } catch (cause) {
    const place = String(source.url ?? source).slice(0, 200);
    throw new PullbackError("file", `${label}: cannot read ${place}: ${cause.message}`, { cause });
  }
}

function bytesOf(label, source, expected) {
  if (ArrayBuffer.isView(source)) {
    return new Uint8Array(source.buffer, source.byteOffset, source.byteLength);
  }
  if (kindOf(source).endsWith("ArrayBuffer")) return new Uint8Array(source);
  throw refusal(`${label}: expected ${expected}, got ${shown(source)}`);
}

// Unlike instanceof, this also knows the objects of other frames.
function kindOf(x) {
  return Object.prototype.toString.call(x).slice("[object ".length, -1);
}

function shown(x) {
  if (Array.isArray(x)) return `[${x.slice(0, MAX_RANK + 1).map(shown).join(", ")}]`;
  if (kindOf(x) === "Object") return `{ ${Object.keys(x).join(", ")} }`;
  if (typeof x === "string") return JSON.stringify(x);
  return Object(x) === x ? kindOf(x) : `${String(x)}${typeof x === "bigint" ? "n" : ""}`;
}

function product(dims) {
  return dims.reduce((x, y) => x * y, 1);
}

function refusal(message) {
  return new PullbackError("argument", message);
}

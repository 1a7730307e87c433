/** Dense and row-major. */
export interface Tensor<Data = Elements> {
  data: Data;
  dims: readonly number[];
}

export type Elements =
  | Int8Array | Int16Array | Int32Array | BigInt64Array
  | Uint8Array | Uint16Array | Uint32Array | BigUint64Array
  | Float32Array | Float64Array;

/** A call that throws it has changed nothing, but a private step discards its micro-batches. */
export class PullbackError extends Error {
  /** `data` is for a value, such as a label that is out of range. */
  readonly code: "argument" | "data" | "file" | "memory" | "unsupported";
}

export type Bytes = ArrayBufferLike | ArrayBufferView;

/** A string is a URL, or in Node a path. */
export type Source = string | { href: string } | Bytes | { arrayBuffer(): Promise<ArrayBuffer> };

export interface Options {
  /** By default NAME.wasm, beside the module. It may also be a `WebAssembly.Module`. */
  wasm?: Source | object;
  /** By default NAME.safetensors, beside the module. With what `save` gave, training resumes. */
  weights?: Source;
}

/** Each call makes a model with weights of its own. */
export function load(options?: Options): Promise<Model>;

/** Results are copies, which later calls leave alone. */
export interface Model {
  /** The type of each of `run`'s tensors, such as "float32[batch, 10]". */
  readonly inputs: Readonly<Record<string, string>>;
  readonly outputs: Readonly<Record<string, string>>;
  /** A copy of a weight, a buffer or any other tensor of the weights file. */
  tensor(name: string): Tensor;
  /** The weights and any optimizer's state, as the content of a safetensors file. */
  save(): ReturnType<Uint8Array["slice"]>;
  /** Take the parameters and buffers from a safetensors file. An optimizer's state stays. */
  loadStateDict(weights: Bytes): void;
}


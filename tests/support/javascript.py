"""Run JavaScript beside an emitted module, in Node or in a browser."""

import contextlib
import functools
import http.server
import json
import shutil
import subprocess
import threading

import numpy as np

# Tensors cross as JSON. `failure` gives the code and the message of what a call throws.
_PRELUDE = """
const { load } = await import(MODULE);
const given = JSON.parse(GIVEN, (key, x) => x?.array ? {
  data: globalThis[x.array].from(x.data, x.array.startsWith("Big") ? BigInt : Number), dims: x.dims,
} : x);
const failure = async (call) => {
  try { await call(); } catch (error) { return `${error.code}: ${error.message}`; }
};
const same = (a, b) => a.length === b.length && a.every((x, i) => x === b[i]);
const result = JSON.stringify(await (async () => { BODY })(), (key, x) =>
  ArrayBuffer.isView(x) ? Array.from(x, Number) : x);
"""
_ARRAYS = {"int64": "BigInt64Array", "bool": "Uint8Array"}
_FLAGS = "gpu", "quic", "background-networking", "component-update", "sync"


def program(body, given, module="./model.mjs"):
    text = _PRELUDE.replace("MODULE", json.dumps(module)).replace("BODY", body)
    return text.replace("GIVEN", json.dumps(json.dumps(given, default=_encoded)))


def in_node(folder, body, **given):
    """What the body returns, with each tensor as an array."""
    (script := folder / "script.mjs").write_text(program(body, given) + "console.log(result);")
    done = subprocess.run(["node", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return decoded(done.stdout)


def decoded(text):
    def tensor(x):
        return np.reshape(x["data"], x["dims"]) if x.keys() == {"data", "dims"} else x

    return json.loads(text, object_hook=tensor)


def _encoded(tensor):
    x = np.asarray(tensor)
    array = _ARRAYS.get(x.dtype.name, f"{x.dtype.name.capitalize()}Array")
    return {"array": array, "data": x.ravel().tolist(), "dims": x.shape}


@contextlib.contextmanager
def browser_on(folder, **options):
    """A page of headless Chromium at the folder's index, which must raise no error."""
    from playwright.sync_api import sync_playwright

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever).start()
        stack.callback(server.shutdown)
        browser = stack.enter_context(sync_playwright()).chromium.launch(
            executable_path=shutil.which("chromium"), args=[f"--disable-{x}" for x in _FLAGS]
        )
        stack.callback(browser.close)
        page, errors = browser.new_page(**options), []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        yield page
        assert not errors

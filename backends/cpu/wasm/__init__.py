"""WebAssembly: linking it, running it in this process, and wrapping it for JavaScript."""

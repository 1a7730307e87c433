"""pullback's cpu backend, with products and convolutions by oneDNN. See docs/backends.md."""

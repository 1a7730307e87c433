"""From other frameworks' graphs to the IR."""

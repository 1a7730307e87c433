"""From a graph of torch's operators to the IR."""

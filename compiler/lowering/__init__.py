"""From a graph to a kernel plan. `compiler.pipeline` runs these passes.

1. `kernels` writes one kernel for each node that `storage` gives a buffer. The rest is computed
   where it is used. `layout` chooses the buffer's axis order, `expressions` folds all movement
   into indices, and `rows` lays out gathers and scatters.
2. `blocks` runs attention and logits a block of rows at a time.
3. `fusion` merges kernels that walk the same memory, and drops stores that nobody reads.
4. `memory` orders the kernels, and repeats a few, to lower the peak of memory.
"""

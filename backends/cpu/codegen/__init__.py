"""Code generation: from loop nests to TVM's tensor IR, and through its LLVM backend to objects.

It needs TVM, so only a miss in the kernel cache imports this package.
"""

"""Code generation: from the programs of threads to TVM's tensor IR, and on to CUDA C or its kin.

Only this package imports TVM, and only a miss in the kernel cache imports this package.
"""

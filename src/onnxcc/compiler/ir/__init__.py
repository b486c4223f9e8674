"""The statement IR that kernels build, and the lowering of expressions and loops to it."""

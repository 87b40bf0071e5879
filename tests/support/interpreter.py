"""Selects Triton's interpreter, which has to happen before Triton or apexjit is imported."""

import os


def use_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder

    binary_op = InterpreterBuilder.binary_op

    # The interpreter labels a comparison with its operands' dtype. A scalar one is then broadcast
    # as numbers, which Triton 3.9 refuses as a mask.
    def labelled_op(builder, left, right, op):
        result = binary_op(builder, left, right, op)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    InterpreterBuilder.binary_op = labelled_op

"""The array functions that carry the speed, in one package for each op.

An op's `reference` module is its test oracle and its derivative. Behind the same signature are `xla`, whose work
follows the active tokens and the context, and the kernels in `cpu` and `gpu`. `dispatch` chooses among them.

Dimensions, here and in the model:

    T  tokens in the step     H  heads             E  experts, or groups of weights
    S  request slots          D  a vector's width  K  a matmul's inputs, or a token's top-k
    V  vocabulary             C  residual streams  N  a matmul's outputs, or entries attended to
"""

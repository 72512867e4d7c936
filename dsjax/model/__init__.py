"""NNX modules: the mathematics. They run on one device's share of the weights, inside `shard_map`.

Attributes carry DeepSeek's names for the tensors. `dsjax.ops` has the legend of dimensions.
"""

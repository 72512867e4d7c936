"""The GPU kernel runtime: block size tables, the launcher, and the Triton functions that several kernels share.

Only `config` can be imported without Triton.
"""

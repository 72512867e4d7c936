"""Reads and writes KV entries in the formats of `Rows`."""

import jax.numpy as jnp
import triton
import triton.language as tl

from dsjax.ops.formats import CACHE_GROUP, Rows
from dsjax.ops.gpu.dequantize import compute_once, convert_fp8, repeat_columns
from dsjax.ops.gpu.launch import ABSENT

_GROUP = tl.constexpr(CACHE_GROUP)


def is_block_width(width: int) -> bool:
    return width >= 16 and width.bit_count() == 1


def supports_cache(pool: Rows, width: int) -> bool:
    """Whether `load_entries` can read the first `width` columns, and any columns after those, as bf16."""
    if pool.plain.dtype != jnp.uint16 or not is_block_width(width):
        return False
    if pool.codes is None:
        return True
    code_count, plain_count = pool.codes.shape[-1], pool.plain.shape[-1]
    ends_in_block = code_count + plain_count == width and is_block_width(plain_count) and plain_count <= CACHE_GROUP
    return width % CACHE_GROUP == 0 and code_count % 16 == 0 and (code_count == width or ends_in_block)


@triton.jit
def get_paged_indices(history, slot, entries, is_valid):
    """Maps entry numbers within a request to indices into the pool."""
    PAGE_SIZE: tl.constexpr = history.pool[0 if history.pool.codes is ABSENT else 1].shape[1]
    page_row = history.page_table.pointer + slot * history.page_table.shape[1]
    entries = entries.to(tl.uint32)  # so that the division is a shift
    return tl.load(page_row + entries // PAGE_SIZE, mask=is_valid, other=0) * PAGE_SIZE + entries % PAGE_SIZE


@triton.jit
def get_entry_pointers(pool, overflow, PART: tl.constexpr, indices):
    """Points to field PART of each entry. Indices past the end of a flat `pool` continue into `overflow`, if given."""
    if overflow is ABSENT:
        pointers = pool[PART].pointer
    else:
        is_in_pool = indices < pool[PART].shape[0]
        pointers = tl.where(is_in_pool, pool[PART].pointer, overflow[PART].pointer)
        indices = tl.where(is_in_pool, indices, indices - pool[PART].shape[0])
    pointers += indices.to(tl.int64) * pool[PART].shape[-1]
    if pool[PART].shape[-1] % 16 == 0:  # Triton loses the alignment of a selected pointer, and would load by element
        pointers = tl.multiple_of(pointers, 16)
    return pointers


@triton.jit
def _load_part(pool, overflow, PART: tl.constexpr, indices, is_valid, START: tl.constexpr, WIDTH: tl.constexpr):
    columns = START + tl.arange(0, WIDTH)[None, :]
    mask = is_valid[:, None]
    if pool[PART].shape[-1] < START + WIDTH:
        mask &= columns < pool[PART].shape[-1]
    return tl.load(get_entry_pointers(pool, overflow, PART, indices)[:, None] + columns, mask=mask, other=0)


@triton.jit
def load_entries(pool, overflow, indices, is_valid, START: tl.constexpr, WIDTH: tl.constexpr):
    """Returns bf16 [len(indices), WIDTH] from column START on. Invalid entries are zeros, and are never read."""
    if pool.codes is ABSENT:
        entries = _load_part(pool, overflow, 0, indices, is_valid, START, WIDTH)
    elif pool.codes.shape[-1] <= START:
        entries = _load_part(pool, overflow, 0, indices, is_valid, START - pool.codes.shape[-1], WIDTH)
    else:
        COUNT: tl.constexpr = indices.shape[0]
        codes = _load_part(pool, overflow, 1, indices, is_valid, START, WIDTH)
        exponents = _load_part(pool, overflow, 2, indices, is_valid, START // _GROUP, WIDTH // _GROUP)
        scales = (exponents.to(tl.int16) << 7).to(tl.bfloat16, bitcast=True)
        entries = convert_fp8(codes, 4) * repeat_columns(scales, codes.shape)
        if pool.codes.shape[-1] < START + WIDTH:
            PLAIN_WIDTH: tl.constexpr = pool.plain.shape[-1]
            plain = _load_part(pool, overflow, 0, indices, is_valid, 0, PLAIN_WIDTH)
            repeated = tl.broadcast_to(plain[:, None, :], [COUNT, WIDTH // PLAIN_WIDTH, PLAIN_WIDTH])
            is_code = START + tl.arange(0, WIDTH)[None, :] < pool.codes.shape[-1]
            entries = tl.where(is_code, entries, tl.reshape(repeated, [COUNT, WIDTH]))
        entries = compute_once(entries)
    return entries


@triton.jit
def _store_part(part, indices, values, START: tl.constexpr):
    columns = tl.arange(0, values.shape[1])[None, :] - START
    mask = (indices >= 0)[:, None] & (columns >= 0) & (columns < part.shape[-1])
    tl.store(part.pointer + indices.to(tl.int64)[:, None] * part.shape[-1] + columns, values, mask=mask)


@triton.jit
def _round_to_e4m3(x):
    """Returns the int8 code of the nearest value, with ties to even. `x` must be within 448 of zero."""
    bits = x.to(tl.int32, bitcast=True)
    # Adding 2**20 times the leading power of two rounds to three fraction bits. Subnormals start below 2**-6.
    offset = (tl.maximum(bits & 0x7F800000, 121 << 23) + (20 << 23)).to(tl.float32, bitcast=True)
    magnitude = (((tl.abs(x) + offset) - offset) * 2.0**-120).to(tl.int32, bitcast=True) >> 20
    return (tl.minimum(magnitude, 0x7F) | ((bits >> 24) & 0x80)).to(tl.int8)


@triton.jit
def store_entries(pool, indices, x):
    """Rounds float32 `x` [len(indices), columns] as `Rows.encode` does, and skips negative indices."""
    CODE_COUNT: tl.constexpr = 0 if pool.codes is ABSENT else pool.codes.shape[-1]
    if pool.plain is not ABSENT:
        _store_part(pool.plain, indices, x, CODE_COUNT)
    if pool.codes is not ABSENT:
        values = tl.where(tl.arange(0, x.shape[1])[None, :] < CODE_COUNT, x, 0.0)
        groups = tl.reshape(values, [x.shape[0], x.shape[1] // _GROUP, _GROUP])
        min_scales = tl.div_rn(tl.maximum(tl.max(tl.abs(groups), 2), 1e-4), 448.0)
        exponents = (min_scales.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
        inverse_scales = ((254 - exponents) << 23).to(tl.float32, bitcast=True)
        _store_part(pool.codes, indices, _round_to_e4m3(tl.reshape(groups * inverse_scales[:, :, None], x.shape)), 0)
        _store_part(pool.exponents, indices, exponents.to(tl.uint8), 0)

"""Triton kernels for the steps of `TreeOps`, whose methods say what each computes.

The lists to rank are short, so nothing is sorted. A node's rank is the count of those that beat it, which spreads over
many programs and breaks ties by position.
"""
# mypy: ignore-errors

import inspect

import triton
import triton.language as tl

from draftwood.core import calibrated_scores, sampling

NONE = tl.constexpr(float("-inf"))
ERROR_SCALE = tl.constexpr(calibrated_scores.ERROR_SCALE)
MAX_PROB = tl.constexpr(calibrated_scores.MAX_PROB)
MAX_TOTAL = tl.constexpr(calibrated_scores.MAX_TOTAL)
BINS = tl.constexpr(len(calibrated_scores.BIN_EDGES) + 1)
INCREMENT = tl.constexpr(sampling.SPLITMIX_INCREMENT)
SHIFT_1, FACTOR_1, SHIFT_2, FACTOR_2 = (tl.constexpr(each) for pair in sampling.SPLITMIX_ROUNDS for each in pair)


def _kernel(function):
    """Sizes and offsets change from level to level, and compiling a specialisation for them would stall a round."""
    variable = [name for name in inspect.signature(function).parameters if not name.isupper()]
    return triton.jit(function, do_not_specialize=variable)


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _finite(scores):
    return tl.where(scores > NONE, scores, NONE)  # false for a NaN


@triton.jit
def _beaten_by(scores, places, other_scores, other_places):
    """For each score, how many of the others are higher, or equal and earlier."""
    higher, equal = other_scores[None, :] > scores[:, None], other_scores[None, :] == scores[:, None]
    return tl.sum((higher | (equal & (other_places[None, :] < places[:, None]))).to(tl.int32), 1)


@_kernel
def gru(
    token_resets, token_updates, token_candidates, state_resets, state_updates, state_candidates, states, output,
    gate_stride, SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The element-wise function "gru". One program per node and BLOCK of the state."""
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, at = column < SIZE, row * gate_stride + column
    reset = tl.sigmoid(_load(token_resets + at, mask) + _load(state_resets + at, mask))
    update = tl.sigmoid(_load(token_updates + at, mask) + _load(state_updates + at, mask))
    candidate = _load(token_candidates + at, mask) + reset * _load(state_candidates + at, mask)
    candidate = 2 * tl.sigmoid(2 * candidate) - 1  # tanh
    state = candidate + update * (_load(states + row * SIZE + column, mask) - candidate)
    tl.store(output + row * SIZE + column, state.to(output.dtype.element_ty), mask)


@_kernel
def correct(
    codes, table, ids, logprobs, best_ids, best_logprobs,
    code_stride, candidate_stride, nodes, count, top_k,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, CANDIDATES: tl.constexpr, GATHERED: tl.constexpr,
):  # fmt: skip
    """One program per request and node. A `GATHERED` table has only the candidates' rows."""
    request, place = tl.program_id(0), tl.arange(0, CANDIDATES)
    row, listed = request * nodes + tl.program_id(1), place < count
    tokens = tl.load(ids + request * candidate_stride + place, listed, 0)
    logits = tl.load(logprobs + request * candidate_stride + place, listed, NONE)
    table_rows = tl.where(listed, request * count + place, 0) if GATHERED else tokens
    for start in range(0, SIZE, BLOCK):
        column = start + tl.arange(0, BLOCK)
        code = _load(codes + row * code_stride + column, column < SIZE)
        weights = tl.load(table + table_rows[:, None] * SIZE + column[None, :], column[None, :] < SIZE, 0.0)
        logits += tl.sum(weights.to(tl.float32) * code[None, :], 1)
    logits -= tl.max(logits, 0)
    logits = _finite(logits - tl.log(tl.sum(tl.exp(logits), 0)))
    rank = _beaten_by(logits, place, logits, place)
    tl.store(best_ids + row * top_k + rank, tokens, rank < top_k)
    tl.store(best_logprobs + row * top_k + rank, logits, rank < top_k)


@triton.jit
def _gumbel_noise(key, tokens):
    words = tokens.to(tl.uint64) * INCREMENT + key.to(tl.uint64, bitcast=True)
    words = (words ^ (words >> SHIFT_1)) * FACTOR_1
    words = (words ^ (words >> SHIFT_2)) * FACTOR_2
    return (-tl.log(-tl.log(((words >> 12).to(tl.float64) + 0.5) * 2.0**-52))).to(tl.float32)


@triton.jit
def _confidence(logprobs, tokens, sampling, key, SAMPLED: tl.constexpr, CHILDREN: tl.constexpr):
    """`logprobs` are one node's, padded with -inf. `rest` is the score that stands for the unlisted tokens."""
    least = tl.min(tl.where(tl.exp(logprobs) > 0, logprobs, 0.0), 0)
    excess = tl.log(tl.maximum(1 - tl.sum(tl.exp(logprobs), 0), 1e-9)) - least
    scores, rest = logprobs, least + ERROR_SCALE * excess
    if SAMPLED:
        temperature, top_k = tl.load(sampling).to(tl.float32), tl.load(sampling + 1).to(tl.float32)
        top_p, min_p = tl.load(sampling + 2).to(tl.float32), tl.load(sampling + 3).to(tl.float32)
        rest = least + tl.maximum(temperature, ERROR_SCALE) * excess
        peak, divisor = tl.maximum(tl.max(scores, 0), rest), tl.maximum(temperature, 1e-9)
        weights, rest_weight = tl.exp((scores - peak) / divisor), tl.exp((rest - peak) / divisor)
        nucleus, place = top_p * (tl.sum(weights, 0) + rest_weight), tl.arange(0, CHILDREN)
        dropped = (tl.cumsum(weights, 0) - weights > nucleus) | (weights < min_p) | (place >= top_k)
        noise, count = _gumbel_noise(tl.load(key), tokens), tl.sum((tokens >= 0).to(tl.int32), 0)
        scores += temperature * tl.where(dropped, tl.minimum(noise, 0.0) - 1, noise)
        rest_dropped = (tl.sum(weights, 0) > nucleus) | (rest_weight < min_p) | (count >= top_k)
        rest += temperature * tl.where(rest_dropped, -1.0, 1.0)
    peak = tl.maximum(tl.max(scores, 0), rest)
    weights = tl.exp((scores - peak) / ERROR_SCALE)
    confidence = weights / (tl.sum(weights, 0) + tl.exp((rest - peak) / ERROR_SCALE))
    return tl.where(confidence > 0, confidence, 0.0)


@_kernel
def calibrate(
    tokens, logprobs, frontier, level_tokens, level_parents, level_scores, bin_edges, ratios, sampling, keys,
    ngram_tokens, ngram_weights, ngram_probs, ngram_drafted, ngram_columns, steps, confidences,
    request_stride, node_stride, row_stride, key_count, ngram_length, level_size, nodes, top_k, depth,
    SAMPLED: tl.constexpr, NGRAMS: tl.constexpr, CHILDREN: tl.constexpr, LEVEL: tl.constexpr,
):  # fmt: skip
    """One program per request and node."""
    request, node, place = tl.program_id(0), tl.program_id(1), tl.arange(0, CHILDREN)
    listed, own = place < top_k, request * request_stride + node * node_stride + place
    ids, key = tl.load(tokens + own, listed, -1), keys + request * key_count + depth
    confidence = _confidence(tl.load(logprobs + own, listed, NONE), ids, sampling + 4 * request, key, SAMPLED, CHILDREN)
    bins = tl.zeros((CHILDREN,), tl.int32)
    for edge in tl.static_range(BINS - 1):
        bins += (tl.load(bin_edges + edge) < confidence).to(tl.int32)
    probs = confidence * tl.load(ratios + request * BINS + bins).to(tl.float32)
    probs /= tl.maximum(tl.sum(probs, 0) / MAX_TOTAL, 1.0)
    if NGRAMS:
        at, columns = request * ngram_length + depth, ngram_columns + request * (ngram_length + 1) + depth
        # Every program finds the n-gram draft's node in the newest level, and the first one stores it.
        column, in_level = tl.arange(0, LEVEL), request * row_stride + tl.arange(0, LEVEL)
        same = tl.load(level_scores + in_level, column < level_size, NONE) > NONE
        same &= tl.load(level_tokens + in_level, same, 0) == tl.load(ngram_tokens + at - 1, depth > 0, -1)
        same &= tl.load(level_parents + in_level, same, 0) == tl.load(columns - 1, depth > 0, -1)
        found = tl.where(depth > 0, tl.max(tl.where(same, column, -1), 0), 0)
        tl.store(columns, found.to(tl.int64), node == 0)
        token = tl.load(ngram_tokens + at)
        if (node == found) & (token >= 0) & (tl.load(frontier + request * row_stride + node) > NONE):
            drafted = tl.sum(tl.where(ids == token, probs, 0.0), 0)
            clipped = tl.minimum(tl.maximum(drafted, 1 - MAX_PROB), MAX_PROB)
            weights = ngram_weights + 3 * at
            log_odds = tl.load(weights) + tl.load(weights + 1) * tl.log(clipped / (1 - clipped))
            merged = tl.maximum(1 / (1 + tl.exp(-log_odds)), tl.load(weights + 2) * drafted).to(tl.float32)
            merged = tl.minimum(merged, MAX_PROB)
            tl.store(ngram_probs + at, merged.to(tl.float64))
            tl.store(ngram_drafted + at, drafted.to(tl.float64))
            others = (1 - merged) / tl.maximum(1 - drafted, 1e-9)
            probs *= tl.where(ids == token, merged / tl.maximum(drafted, 1e-30), others)
    output = (request * nodes + node) * top_k + place
    tl.store(steps + output, tl.log(tl.minimum(probs, 1.0)), listed)
    tl.store(confidences + output, confidence, listed)


@triton.jit
def _candidate_scores(frontier, steps, node_stride, top_k, place, count):
    step = tl.load(steps + place // top_k * node_stride + place % top_k, place < count, NONE).to(tl.float32)
    return _finite(tl.load(frontier + place // top_k, place < count, NONE) + tl.where(step > 0, 0.0, step))


@_kernel
def rank(
    ints, floats, max_depths, tokens, logprobs, steps,
    plane, row_stride, request_stride, node_stride, step_request_stride, step_node_stride,
    above, first, keep, count, top_k, depth, BLOCK: tl.constexpr, OTHERS: tl.constexpr,
):  # fmt: skip
    """One program per request and BLOCK of its `count` candidates."""
    request, place = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    ints, floats = ints + request * row_stride, floats + request * row_stride
    frontier, steps = floats + 2 * plane + above, steps + request * step_request_stride
    scores = _candidate_scores(frontier, steps, step_node_stride, top_k, place, count)
    ranks = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, OTHERS):
        other = start + tl.arange(0, OTHERS)
        other_scores = _candidate_scores(frontier, steps, step_node_stride, top_k, other, count)
        ranks += _beaten_by(scores, place, other_scores, other)
    kept, parent, column = (place < count) & (ranks < keep), place // top_k, first + ranks
    own = request * request_stride + parent * node_stride + place % top_k
    tl.store(ints + column, tl.load(tokens + own, kept, 0), kept)
    tl.store(ints + plane + column, (above + parent).to(tl.int64), kept)
    tl.store(ints + 2 * plane + column, (depth + 0 * parent).to(tl.int64), kept)
    tl.store(ints + 3 * plane + column, parent.to(tl.int64), kept)
    tl.store(floats + column, scores, kept)
    path = tl.load(floats + plane + above + parent, kept, 0.0) + tl.load(logprobs + own, kept, 0.0)
    tl.store(floats + plane + column, path, kept)
    tl.store(floats + 2 * plane + column, tl.where(tl.load(max_depths + request) > depth, scores, NONE), kept)


@_kernel
def select(
    tokens, parents, depths, scores, logprobs, sizes, output, row_stride, score_stride, size_stride, count, nodes,
    HAS_SIZES: tl.constexpr, BLOCK: tl.constexpr, OTHERS: tl.constexpr,
):  # fmt: skip
    """One program per request and BLOCK of its `count` candidates."""
    request, place = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real, own, scores = place < count, request * row_stride + place, scores + request * score_stride
    parent = tl.load(parents + own, real, 0).to(tl.int32)
    score, parent_score = _finite(tl.load(scores + place, real, NONE)), _finite(tl.load(scores + parent))
    ranks, parent_ranks = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    finite = tl.zeros((OTHERS,), tl.int32)
    for start in range(0, count, OTHERS):
        other = start + tl.arange(0, OTHERS)
        other_scores = _finite(tl.load(scores + other, other < count, NONE))
        ranks += _beaten_by(score, place, other_scores, other)
        parent_ranks += _beaten_by(parent_score, parent, other_scores, other)
        finite += (other_scores > NONE).to(tl.int32)
    kept, output = real & (ranks < nodes), output + request * (5 * nodes + 1)
    tl.store(output + ranks, tl.load(tokens + own, kept, 0).to(tl.float32), kept)
    tl.store(output + nodes + ranks, tl.where(place > 0, parent_ranks, -1).to(tl.float32), kept)
    tl.store(output + 2 * nodes + ranks, tl.load(depths + own, kept, 0).to(tl.float32), kept)
    tl.store(output + 3 * nodes + ranks, score, kept)
    tl.store(output + 4 * nodes + ranks, tl.load(logprobs + own, kept, 0.0).to(tl.float32), kept)
    size = tl.minimum(tl.sum(finite, 0), nodes).to(tl.float32)
    if HAS_SIZES:
        size = tl.minimum(size, tl.load(sizes + request * size_stride).to(tl.float32) + 1)
    tl.store(output + 5 * nodes, size, tl.program_id(1) == 0)


@_kernel
def lay_out(trees, real, tokens, offsets, parents, nodes, REQUESTS: tl.constexpr, TREE: tl.constexpr):
    """One program per request."""
    request, other, node = tl.program_id(0), tl.arange(0, REQUESTS), tl.arange(0, TREE)
    sizes = tl.load(trees + other * (5 * nodes + 1) + 5 * nodes).to(tl.int64) * tl.load(real + other)
    first, size = tl.sum(tl.where(other < request, sizes, 0), 0), tl.sum(tl.where(other == request, sizes, 0), 0)
    own = trees + request * (5 * nodes + 1) + node
    tl.store(offsets + request + 1, first + size)
    tl.store(tokens + first + node, tl.load(own, node < size, 0.0).to(tl.int64), node < size)
    tl.store(parents + request * TREE + node, tl.load(own + nodes, node < size, -1.0).to(tl.int64))


@_kernel
def metadata(
    offsets, starts, committed, causal, parents, pages, output, path_depths, ancestors, rows, page_count, spare_slot,
    SEQUENCES: tl.constexpr, TREE: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    """One program per row. `output` is [4, rows], in the order of `AttentionMetadata`'s fields."""
    row, other, column = tl.program_id(0), tl.arange(0, SEQUENCES), tl.arange(0, TREE)
    real = row < tl.load(offsets + SEQUENCES)
    sequence = tl.sum(((other > 0) & (tl.load(offsets + other) <= row)).to(tl.int64), 0)
    kv_index = tl.where(real, row + tl.load(starts + sequence) - tl.load(offsets + sequence), 0)
    root = tl.load(committed + sequence)
    in_tree = real & (kv_index >= root)
    node, depth, heights = tl.where(in_tree, kv_index - root, -1), 0, tl.full((TREE,), -1, tl.int32)
    path = tl.full((TREE,), TREE, tl.int32)
    while node >= 0:
        heights = tl.where(column == node, depth, heights)
        path = tl.where(column == depth, node.to(tl.int32), path)
        node, depth = tl.load(parents + sequence * TREE + node), depth + 1
    tl.store(path_depths + row * TREE + column, tl.where(heights >= 0, depth - heights, 0))
    tl.store(ancestors + row * TREE + column, path)
    prefix_length = tl.where(in_tree | (tl.load(causal + sequence) == 0), root, kv_index + 1)
    slot = tl.load(pages + sequence * page_count + kv_index // PAGE) * PAGE + kv_index % PAGE
    tl.store(output + row, sequence)
    tl.store(output + rows + row, tl.where(in_tree, root + depth - 1, kv_index))
    tl.store(output + 2 * rows + row, tl.where(real, slot, spare_slot))
    tl.store(output + 3 * rows + row, prefix_length)


@_kernel
def accept(offsets, tokens, parents, slots, chosen, moves, rows, TREE: tl.constexpr):
    """One program per sequence, which walks down from its root."""
    sequence, column = tl.program_id(0), tl.arange(0, TREE)
    first = tl.load(offsets + sequence)
    size = tl.load(offsets + sequence + 1) - first
    own_tokens = tl.load(tokens + first + column, column < size, -1)
    own_parents = tl.load(parents + sequence * TREE + column, column < size, -1)
    node, depth = tl.where(size > 0, 0, -1), 0
    while node >= 0:
        tl.store(moves + first + node, tl.load(slots + first + node), depth > 0)
        tl.store(moves + rows + first + node, tl.load(slots + first + depth), depth > 0)
        matches = (own_parents == node) & (own_tokens == tl.load(chosen + first + node))
        node, depth = tl.max(tl.where(matches, column, -1), 0), depth + 1

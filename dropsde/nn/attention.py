"""torch's two attention functions, with a given factor on the weights in place of their dropout.

torch draws attention's mask inside these functions, where an `Interception` cannot reach it. It may
seem that this file could go: one could redispatch to torch's own attention with the interception
still active, and catch the dropout within. But that gives wrong results under `torch.compile`. So
both functions are written out here, and tested against torch's.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, scaled_dot_product_attention


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    factor: Tensor | None,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `scaled_dot_product_attention`, with `factor` on the attention weights.

    The first three arguments are (..., position, feature), and the result is (..., query, feature).
    `factor` and `mask` broadcast to (..., query, key).
    """
    # A factor that all keys share can wait for the output, so that torch's fused kernel serves.
    # That has no second derivative, though, and on a CPU torch's attention with dropout has one.
    if factor is None or (factor.shape[-1] == 1 and not (query.is_cpu and torch.is_grad_enabled())):
        output = scaled_dot_product_attention(
            query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )
        return output if factor is None else output * factor.to(output.dtype)
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    bias = None if mask is None else _additive(mask, query)
    if is_causal:
        future = query.new_full((query.shape[-2], key.shape[-2]), -math.inf).triu(1)
        bias = future if bias is None else bias + future
    if factor.shape[-2:] == (1, 1):  # The values have fewer entries than the weights.
        value, factor = value * factor.to(value.dtype), None
    if bias is None:
        return _weights(query, key, factor, None, scale) @ value
    # As in torch, a query that may see no key gives zeros.
    is_blind = bias.isneginf().all(-1, keepdim=True)
    weights = _weights(query, key, factor, bias.masked_fill(is_blind, 0), scale)
    return (weights @ value).masked_fill(is_blind, 0)


def multi_head_attention(
    factor: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    adds_zero: bool,
    p: float,
    out_weight: Tensor,
    out_bias: Tensor | None,
    *,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Any = None,
    k_proj_weight: Any = None,
    v_proj_weight: Any = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Compute `multi_head_attention_forward`, with `factor` on the attention weights.

    The other arguments are torch's, in its order, and `p` and `training` are ignored. The inputs
    are (position, example, feature), or lack the examples. `factor` broadcasts to (example, head,
    query, key).
    """
    if is_causal and attn_mask is None:
        raise RuntimeError("is_causal is only a hint about attn_mask. Give that mask too.")
    examples = query.shape[1] if query.dim() == 3 else 1
    separate = q_proj_weight, k_proj_weight, v_proj_weight
    matrices = separate if use_separate_proj_weight else in_weight.chunk(3)
    biases = (None, None, None) if in_bias is None else in_bias.chunk(3)

    def by_head(part: int, inputs: Tensor, last: Tensor | None, fixed: Tensor | None) -> Tensor:
        """Project the queries (part 0), keys or values to (example, head, position, feature).

        `last` is one more position to append, and `fixed` takes the place of the projection.
        """
        if fixed is not None:
            return fixed.unflatten(0, (examples, heads))
        projected = linear(inputs, matrices[part], biases[part]).reshape(-1, examples, width)
        if last is not None:
            projected = torch.cat([projected, last.expand(1, examples, width)])
        return projected.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3)

    q = by_head(0, query, None, None)
    k, v = by_head(1, key, bias_k, static_k), by_head(2, value, bias_v, static_v)
    if adds_zero:
        k, v = pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1))
    # Here True forbids a key, where in `attend` it allows one.
    bias = None if attn_mask is None else _additive(attn_mask, q, forbidding=True)
    if bias is not None and bias.dim() == 3:
        bias = bias.unflatten(0, (examples, heads))
    if key_padding_mask is not None:
        padding = _additive(key_padding_mask, q, forbidding=True).reshape(examples, 1, 1, -1)
        bias = padding if bias is None else bias + padding
    if bias is not None and bias.shape[-1] < k.shape[-2]:
        bias = pad(bias, (0, (bias_k is not None) + adds_zero))

    weights = None
    if need_weights:
        weights = _weights(q, k, factor, bias, None)
        output = weights @ v
        weights = weights.mean(1) if average_attn_weights else weights
        weights = weights if query.dim() == 3 else weights[0]
    else:
        is_causal = is_causal and key_padding_mask is None
        output = attend(q, k, v, factor, None if is_causal else bias, is_causal)
    return linear(output.permute(2, 0, 1, 3).reshape(query.shape), out_weight, out_bias), weights


def _weights(
    query: Tensor, key: Tensor, factor: Tensor | None, bias: Tensor | None, scale: float | None
) -> Tensor:
    """Return softmax(scale * query @ key.T + bias) * factor, as (..., query, key)."""
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    weights = (scores if bias is None else scores + bias).softmax(-1)
    return (weights if factor is None else weights * factor).to(scores.dtype)


def _additive(mask: Tensor, like: Tensor, forbidding: bool = False) -> Tensor:
    """Return a mask as the numbers that are added to the scores."""
    if mask.is_floating_point():
        return mask
    forbidden = mask if forbidding else ~mask
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(forbidden, -math.inf)

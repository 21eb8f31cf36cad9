"""One query's attention and InfLLM-v2 block scores, in plain fp32 PyTorch.

q is [n_kv_heads, group, head_dim]. k and v are [n_tokens, n_kv_heads, head_dim], and end at the query.
"""

import math

import torch
from torch import Tensor

from tests.bench.abi import FINE_PER_PAGE, PAGE_TOKENS
from tests.bench.shape import ROPE_THETA


def inverse_frequencies(head_dim: int, device: str | torch.device) -> Tensor:
    return torch.pow(ROPE_THETA, torch.arange(0, head_dim, 2, device=device) / -head_dim)


def rotate(x: Tensor, first_position: int, backwards: bool = False) -> Tensor:
    """RoPE on [n_tokens, n_heads, head_dim], rounded to bf16 as the cache is."""
    positions = torch.arange(first_position, first_position + len(x), device=x.device)
    angles = positions[:, None, None] * inverse_frequencies(x.shape[-1], x.device)
    low, high = x.float().chunk(2, dim=-1)
    cos, sin = angles.cos(), -angles.sin() if backwards else angles.sin()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).bfloat16().float()


def through_fp8(x: Tensor) -> Tensor:
    """What an FP8 cache gives back of keys or values. PyTorch has no type for its codes, which are e3m4."""
    largest, most = x.float().abs().amax(-1, keepdim=True), torch.tensor(31.0, device=x.device)
    scaled = x * (most / largest)
    spacing = torch.exp2(scaled.abs().clamp(min=0.25).frexp().exponent - 5.0)
    return (scaled / spacing).round() * spacing * (largest / most)


def logits(q: Tensor, k: Tensor) -> Tensor:
    return torch.einsum("hgd,thd->hgt", q, k) / math.sqrt(q.shape[-1])


def block_scores(q: Tensor, k: Tensor) -> Tensor:
    """[n_kv_heads, n_blocks]. The last blocks, which are never candidates, are left out."""

    def weights(stride: int) -> Tensor:
        return logits(q, k.unfold(0, 2 * stride, stride).mean(dim=-1).bfloat16().float()).exp()

    windows = (weights(PAGE_TOKENS // FINE_PER_PAGE) / weights(PAGE_TOKENS).sum(-1, keepdim=True)).sum(1)
    return torch.nn.functional.pad(windows, (1, 0)).unfold(1, FINE_PER_PAGE + 1, FINE_PER_PAGE).amax(-1)


def attend(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, window: int = 0) -> Tensor:
    """seen is a mask of [n_kv_heads, n_blocks]. A window also hides all but that many of the last keys."""
    hidden = ~seen.repeat_interleave(PAGE_TOKENS, dim=1)[:, None, : len(k)]
    if window:
        hidden[..., :-window] = True
    return torch.einsum("hgt,thd->hgd", logits(q, k).masked_fill(hidden, -math.inf).softmax(-1), v.float())

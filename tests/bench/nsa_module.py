"""libskim's NSA module as a function that PyTorch can differentiate."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tests.bench import abi
from tests.bench.attention import ORDERS
from tests.bench.harness import Harness

PARAMETERS = [field[0] for field in abi.NsaParameters._fields_]
TYPES = {"bf16": (torch.bfloat16, abi.DTYPE_BF16), "fp16": (torch.float16, abi.DTYPE_F16)}


@dataclass(frozen=True)
class Layer:
    """By default the reference module of Flash Sparse Attention."""

    hidden: int = 4096
    n_kv_heads: int = 4
    group: int = 1
    head_dim: int = 128
    window_tokens: int = 32
    window_stride: int = 16
    block_tokens: int = 64
    topk: int = 16
    init_blocks: int = 1
    local_blocks: int = 2
    sliding_keys: int = 513
    learned: bool = True
    gate_per_head: bool = False
    dtype: str = "bf16"

    @property
    def n_heads(self) -> int:
        return self.n_kv_heads * self.group

    @property
    def n_chosen(self) -> int:
        return self.topk - self.init_blocks - self.local_blocks

    def inv_freq(self) -> Tensor:
        """Llama 3's."""
        plain = 500000 ** -(torch.arange(0, self.head_dim, 2, dtype=torch.float64) / self.head_dim)
        share = ((8192 * plain / (2 * math.pi) - 1) / 3).clamp(0, 1)
        scaled: Tensor = plain * (share + (1 - share) / 8)
        return scaled.float()

    def random(self, device: str, *size: int) -> Tensor:
        return torch.randn(size, dtype=TYPES[self.dtype][0], device=device)

    def random_parameters(self, device: str) -> list[Tensor]:
        """In the order of PARAMETERS, by Xavier's uniform rule."""
        q, kv, dim = self.n_heads * self.head_dim, self.n_kv_heads * self.head_dim, self.head_dim
        n_gates = 3 * (self.n_heads if self.gate_per_head else 1)
        sizes: list[tuple[int, ...]] = [(n, self.hidden) for n in (q, kv, kv)]
        sizes += [(self.hidden, q), (n_gates, self.hidden)]
        if self.learned:
            sizes += 2 * [(self.n_kv_heads, self.window_tokens * dim, dim)]
            sizes += [(self.n_kv_heads, self.window_tokens, dim)]
        empty = [torch.empty(size, dtype=TYPES[self.dtype][0], device=device) for size in sizes]
        return [torch.nn.init.xavier_uniform_(tensor).requires_grad_() for tensor in empty]


def as_struct(tensors: Sequence[Tensor]) -> abi.NsaParameters:
    return abi.NsaParameters(**dict(zip(PARAMETERS, tensors, strict=False)))


class Module:
    """For one batch. `chosen` has the blocks of the last call, or with keep_chosen those of the next."""

    def __init__(
        self, harness: Harness, layer: Layer, lengths: Sequence[int], order: str = "auto", chunk_rows: int = 0
    ) -> None:
        self.harness, self.libskim, self.handle = harness, harness.libskim, ctypes.c_void_p()
        self.libskim.nsa_module_saved_bytes.restype = ctypes.c_size_t
        self.libskim.nsa_module_workspace_bytes.restype = ctypes.c_size_t
        config = abi.NsaModuleConfig(
            size_bytes=ctypes.sizeof(abi.NsaModuleConfig),
            inv_freq=layer.inv_freq(),
            type=TYPES[layer.dtype][1],
            hidden_size=layer.hidden,
            n_heads=layer.n_heads,
            n_kv_heads=layer.n_kv_heads,
            head_dim=layer.head_dim,
            shape=abi.NsaShape(**{field[0]: getattr(layer, field[0]) for field in abi.NsaShape._fields_}),
            order=ORDERS[order],
            chunk_rows=chunk_rows,
        )
        cu_seqlens, err = (ctypes.c_int32 * (len(lengths) + 1))(0, *accumulate(lengths)), abi.Error()
        arguments = ctypes.byref(config), cu_seqlens, len(lengths), ctypes.byref(err)
        if self.libskim.nsa_module_new(ctypes.byref(self.handle), harness.handle, *arguments):
            raise ValueError(err.message.decode())
        self.chosen = torch.zeros(
            layer.n_kv_heads, sum(lengths), layer.n_chosen, dtype=torch.int32, device=harness.device
        )
        self.keep_chosen = False

    def __del__(self) -> None:
        self.libskim.nsa_module_free(self.handle)

    def __call__(self, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        y: Tensor = Function.apply(self, x, *parameters)
        return y

    def memory(self, size_bytes: int) -> Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, device=self.harness.device)

    def new_pass(self, saved: Tensor, x: Tensor, parameters: Sequence[Tensor], backward: bool) -> abi.NsaPass:
        return abi.NsaPass(
            x=x,
            parameters=as_struct(parameters),
            saved=saved,
            workspace=self.memory(self.libskim.nsa_module_workspace_bytes(self.handle, backward)),
            chosen=self.chosen,
            keep_chosen=self.keep_chosen,
        )


def address(tensor: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, module: Module, x: Tensor, *parameters: Tensor) -> Tensor:
        saved, y = module.memory(module.libskim.nsa_module_saved_bytes(module.handle)), torch.empty_like(x)
        this_pass = module.new_pass(saved, x, parameters, backward=False)
        module.libskim.nsa_module_forward(module.handle, ctypes.byref(this_pass), address(y))
        ctx.module = module
        ctx.save_for_backward(saved, x, *parameters)
        return y

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        module, (saved, x, *parameters), d_y = ctx.module, ctx.saved_tensors, d_outputs[0].contiguous()
        d_x, *gradients = (torch.empty_like(tensor) for tensor in (x, *parameters))
        this_pass = module.new_pass(saved, x, parameters, backward=True)
        module.libskim.nsa_module_backward(
            module.handle,
            ctypes.byref(this_pass),
            address(d_y),
            address(d_x),
            ctypes.byref(as_struct(gradients)),
        )
        return None, d_x, *gradients

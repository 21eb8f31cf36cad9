"""The model that the benchmarks stand for."""

from dataclasses import dataclass
from typing import Any

from tests.bench.abi import FINE_PER_PAGE, PAGE_TOKENS

ROPE_THETA = 10000.0


@dataclass(frozen=True)
class Shape:
    """By default MiniCPM4.1-8B, and the server's chunk."""

    hidden: int = 4096
    intermediate: int = 16384
    n_layers: int = 32
    n_heads: int = 32
    n_kv_heads: int = 2
    head_dim: int = 128
    vocabulary: int = 73448
    topk: int = 64  # As in sparse_config: the first block and the query's own count.
    window: int = 2048
    chunk_rows: int = 8192

    @property
    def q_width(self) -> int:
        return self.n_heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.n_kv_heads * self.head_dim

    @property
    def gemms(self) -> list[tuple[int, int]]:
        """K and N of a layer's four."""
        return [
            (self.hidden, self.q_width + 2 * self.kv_width),
            (self.q_width, self.hidden),
            (self.hidden, 2 * self.intermediate),
            (self.intermediate, self.hidden),
        ]

    @property
    def kept_tokens(self) -> int:
        return self.topk * PAGE_TOKENS + self.window

    @property
    def kv_page_bytes(self) -> int:
        return 2 * PAGE_TOKENS * self.kv_width * 2

    @property
    def pooled_page_bytes(self) -> int:
        return (FINE_PER_PAGE + 1) * self.kv_width * 2

    def cache_read_bytes(self, length: int, sparse: bool) -> int:
        """What one layer must read of a sequence's pages to decode a token."""
        if not sparse or length <= self.kept_tokens:
            return length * self.kv_page_bytes // PAGE_TOKENS
        return (self.kept_tokens * self.kv_page_bytes + length * self.pooled_page_bytes) // PAGE_TOKENS

    def step_read_bytes(self, n_seqs: int, length: int) -> int:
        """What a decode step must read: FP8 layers, a bf16 head and the pages."""
        layer = sum(k * n for k, n in self.gemms) + n_seqs * self.cache_read_bytes(length, sparse=True)
        return self.n_layers * layer + 2 * self.vocabulary * self.hidden

    def config(self, max_len: int) -> dict[str, Any]:
        return {
            "architectures": ["MiniCPMForCausalLM"],
            "model_type": "minicpm",
            "torch_dtype": "bfloat16",
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": self.n_layers,
            "num_attention_heads": self.n_heads,
            "num_key_value_heads": self.n_kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": max_len,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "rope_theta": ROPE_THETA,
            "tie_word_embeddings": False,
            "scale_emb": 12,
            "scale_depth": 1.4,
            "dim_model_base": 256,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "sparse_config": {
                "kernel_size": 32,
                "kernel_stride": 16,
                "block_size": PAGE_TOKENS,
                "init_blocks": 1,
                "topk": self.topk,
                "window_size": self.window,
                "dense_len": 8192,
                "use_nope": False,
            },
        }

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The names and sizes in a checkpoint."""
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm": (self.hidden,),
            "self_attn.q_proj": (self.q_width, self.hidden),
            "self_attn.k_proj": (self.kv_width, self.hidden),
            "self_attn.v_proj": (self.kv_width, self.hidden),
            "self_attn.o_proj": (self.hidden, self.q_width),
            "post_attention_layernorm": (self.hidden,),
            "mlp.gate_proj": (self.intermediate, self.hidden),
            "mlp.up_proj": (self.intermediate, self.hidden),
            "mlp.down_proj": (self.hidden, self.intermediate),
        }
        return {
            "model.embed_tokens.weight": (self.vocabulary, self.hidden),
            **{
                f"model.layers.{i}.{name}.weight": layer[name] for i in range(self.n_layers) for name in layer
            },
            "model.norm.weight": (self.hidden,),
            "lm_head.weight": (self.vocabulary, self.hidden),
        }


TINY = Shape(
    hidden=256, intermediate=384, n_layers=2, n_heads=4, vocabulary=1000, topk=4, window=128, chunk_rows=256
)

"""A tiny random checkpoint in each NSA format, against the same layer in plain PyTorch."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.bench import nsa_reference
from tests.bench.nsa_module import Layer

HIDDEN, VOCABULARY, N_TOKENS, EPS = 64, 96, 210, 1e-6
SIZES = {"hidden": HIDDEN, "n_kv_heads": 1, "group": 2, "head_dim": 64, "block_tokens": 16, "topk": 5}
POOLED = {"window_tokens": 16, "learned": False, "gate_per_head": True, "sliding_keys": 24}
LLAMA_KEYS = {"num_attention_heads": 2, "num_key_value_heads": 1}
POOLED_KEYS = {"block_size": 16, "block_counts": 5, "window_size": 24}
NSA_CONFIG = {"kernel_size": 32, "kernel_stride": 16, "block_size": 16, "topk": 5}
NSA_CONFIG |= {"init_blocks": 1, "local_blocks": 2, "window_size": 24}
LLAMA_NAMES = ["embed_tokens", "input_layernorm", "post_attention_layernorm"]
MODULE_NAMES = [f"{name}.weight" for name in ["proj_q", "proj_k", "proj_v", "proj_o", "gate.0"]]
MODULE_NAMES += ["compress_key", "compress_value", "intra_block_pe"]

# The layer, the config's own keys, the names of the embedding and the norms, and those of the parameters.
FORMATS = {
    "nsa_config": (
        Layer(**SIZES, sliding_keys=25, gate_per_head=True),
        {"model_type": "llama", "nsa_config": NSA_CONFIG, **LLAMA_KEYS},
        LLAMA_NAMES,
        [f"self_attn.sparse_attn.{name}" for name in MODULE_NAMES],
    ),
    "llama-nsa": (
        Layer(**SIZES, **POOLED, init_blocks=0, local_blocks=1),
        {"model_type": "llama-nsa", **POOLED_KEYS, **LLAMA_KEYS},
        LLAMA_NAMES,
        [f"self_attn.{letter}_proj.weight" for letter in "qkvog"],
    ),
    "fla": (
        Layer(**SIZES, **POOLED),
        {"model_type": "nsa", "num_heads": 2, "num_kv_heads": 1, "qkv_bias": True, **POOLED_KEYS},
        ["embeddings", "attn_norm", "mlp_norm"],
        [f"attn.{letter}_proj.weight" for letter in "qkvog"],
    ),
}


def normalise(x):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt()


def write_model(folder, name):
    """One layer whose MLP adds nothing. Returns a prompt, and the logprobs of its tokens after the first."""
    layer, keys, (embedding_name, *norm_names), parameter_names = FORMATS[name]
    torch.manual_seed(0)
    parameters = [2 * tensor.detach().float() for tensor in layer.random_parameters("cpu")]
    embedding, head = (
        torch.randn(VOCABULARY, HIDDEN).bfloat16(),
        torch.randn(VOCABULARY, HIDDEN).bfloat16() / 4,
    )
    own = dict(zip(parameter_names, parameters, strict=True))
    own |= {f"{norm}.weight": torch.ones(HIDDEN) for norm in norm_names}
    own |= {f"mlp.{part}_proj.weight": torch.zeros(HIDDEN, HIDDEN) for part in ["gate", "up", "down"]}

    tokens = torch.randint(VOCABULARY, (N_TOKENS,))
    x = normalise(embedding[tokens].float())
    if keys.get("qkv_bias"):  # The reference has it as the weights of a constant input.
        x = torch.cat([x, torch.ones(N_TOKENS, 1)], dim=1)
        for i, letter in [(0, "q"), (1, "k"), (2, "v"), (4, None)]:
            bias = torch.randn(len(parameters[i])) * bool(letter)
            parameters[i] = torch.cat([parameters[i], bias[:, None]], dim=1)
            own |= {f"attn.{letter}_proj.bias": bias} if letter else {}

    tensors = {f"model.layers.0.{key}": tensor for key, tensor in own.items()}
    tensors |= {f"model.{embedding_name}.weight": embedding, "model.norm.weight": torch.ones(HIDDEN)}
    save_file(tensors | {"lm_head.weight": head}, folder / "model.safetensors")
    rope = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    config = {"hidden_size": HIDDEN, "intermediate_size": HIDDEN, "num_hidden_layers": 1, "head_dim": 64}
    config |= {"vocab_size": VOCABULARY, "max_position_embeddings": 512, "rope_theta": 500000}
    config |= {"rope_scaling": rope | {"original_max_position_embeddings": 8192}}
    (folder / "config.json").write_text(json.dumps(config | keys))

    residual = embedding[tokens] + nsa_reference.forward(layer, x, parameters, torch.arange(N_TOKENS))
    logprobs = (normalise(residual) @ head.float().T).log_softmax(-1)
    return tokens.tolist(), logprobs[:-1].gather(1, tokens[1:, None])[:, 0]


@pytest.mark.parametrize("name", FORMATS)
def test_logprobs_are_right_however_the_prompt_arrives(serve, tmp_path, name):
    tokens, wanted = write_model(tmp_path, name)
    whole = serve(tmp_path, "--quantization", "none")
    scored = whole.ask("/v1/completions", prompt=tokens, echo=True, logprobs=0, max_tokens=0)["choices"][0]
    errors = (torch.tensor(scored["logprobs"]["token_logprobs"][1:]) - wanted).abs()
    print(f"{name}: mean error {errors.mean():.4f}")
    assert errors.mean() < 0.03

    def generate(server, prompts):
        reply = server.ask("/v1/completions", prompt=prompts, max_tokens=40, temperature=0, logprobs=1)
        return reply["choices"][0], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    alone, _ = generate(whole, [tokens])
    chunked = serve(tmp_path, "--quantization", "none", "--max-num-batched-tokens", 64, "--max-num-seqs", 4)
    assert generate(chunked, [tokens, tokens[7:], tokens[:3]])[0] == alone
    assert generate(chunked, [tokens]) == (alone, N_TOKENS // 64 * 64)

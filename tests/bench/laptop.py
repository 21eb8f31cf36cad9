"""A real Llama model on the CPU, beside llama.cpp's server, at 16 bits and with the same threads.

It needs `llama-server` on the PATH, and the Python package gguf to convert the model."""

import argparse
import http.client
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from tests.bench.recall import tokenize
from tests.bench.speculate import PLAIN
from tests.e2e.server import TIMEOUT_S, Call, Server, free_port, wait_for
from tests.paths import OPTICKS, REAL_MODEL

BASELINE_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def describe(writer: Any, folder: Path) -> dict[str, Any]:
    """Writes the sizes and a byte-level vocabulary, and returns the config."""
    config: dict[str, Any] = json.loads((folder / "config.json").read_text())
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    bpe = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in bpe["merges"]])
    writer.add_eos_token_id(config["eos_token_id"])
    return config


def convert(folder: Path, path: Path, type_name: str) -> None:
    gguf = import_module("gguf")
    writer = gguf.GGUFWriter(path, "llama")
    config = describe(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    for name, stored in load_file(folder / "model.safetensors").items():
        tensor, new_name = stored, names.get_name(name, try_suffixes=[".weight"])
        if "q_proj" in name or "k_proj" in name:  # Its RoPE turns neighbours, and not a head's two halves.
            tensor = stored.view(-1, 2, head_dim // 2, stored.shape[1]).transpose(1, 2).reshape(stored.shape)
        if tensor.dim() == 1:
            writer.add_tensor(new_name, tensor.float().numpy())
        else:
            raw = tensor.to(BASELINE_TYPES[type_name]).view(torch.uint8).numpy()
            writer.add_tensor(new_name, raw, raw_dtype=gguf.GGMLQuantizationType[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def send(port: int, method: str, path: str, body: object = None) -> Call:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)
    connection.request(method, path, None if body is None else json.dumps(body))
    return Call(connection)


@contextmanager
def llama_server(model: Path, n_threads: int) -> Iterator[int]:
    """Gives its port."""
    port = free_port()
    command = f"llama-server --offline --host 127.0.0.1 --port {port} --threads {n_threads} --parallel 1"
    with subprocess.Popen([*command.split(), "--model", model], stderr=subprocess.DEVNULL) as process:

        def is_ready() -> bool:
            assert process.poll() is None, f"llama-server cannot serve {model}"
            with suppress(ConnectionError):
                return send(port, "GET", "/health").reply().status == 200
            return False

        try:
            wait_for(is_ready, "llama-server")
            yield port
        finally:
            process.kill()


@dataclass
class Answer:
    text: str
    prefill_per_s: float
    decode_per_s: float


def generate(port: int, prompt: list[int], n_tokens: int) -> Answer:
    """Neither server may use its cache, and each ignores the other's field for that.

    Greedy text repeats itself, so a server that speculates would seem faster than it is."""
    fields = {"prompt": prompt, "max_tokens": n_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    fields |= {"cache_prompt": False, "cache_salt": os.urandom(8).hex()}
    start_s = time.perf_counter()
    events = [(time.perf_counter(), e) for e in send(port, "POST", "/v1/completions", fields).events()]
    first_s, last_s = events[0][0], events[-1][0]
    text = "".join(event["choices"][0]["text"] for _, event in events)
    return Answer(text, len(prompt) / (first_s - start_s), (n_tokens - 1) / (last_s - first_s))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.bench.laptop", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default=REAL_MODEL, help="a folder or a hub name (%(default)s)")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), metavar="N")
    add("--prompt-tokens", type=int, default=128, metavar="N")
    add("--output-tokens", type=int, default=128, metavar="N")
    add("--rounds", type=int, default=7, metavar="N", help="the servers take turns, and the median counts")
    args = parser.parse_args()
    wanted = ["*.json", "*.safetensors"]
    folder = Path(
        args.model if Path(args.model).is_dir() else snapshot_download(args.model, allow_patterns=wanted)
    )

    with ExitStack() as stack:
        skimd = Server(folder, "--device", "cpu", *PLAIN, env={"OMP_NUM_THREADS": str(args.threads)})
        ports = {"skimd": stack.enter_context(skimd).port}
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name in BASELINE_TYPES:
            convert(folder, scratch / name, name)
            ports[f"llama.cpp, {name}"] = stack.enter_context(llama_server(scratch / name, args.threads))
        prompt = tokenize(skimd, OPTICKS.read_text(encoding="utf-8"))[: args.prompt_tokens]
        rounds = [
            [generate(port, prompt, args.output_tokens) for port in ports.values()]
            for _ in range(args.rounds)
        ]

    print(f"{f'tokens/s, {args.threads} threads':<22}{'prefill':>9}{'decode':>9}  the answer starts with")
    for name, answers in zip(ports, zip(*rounds, strict=True), strict=True):
        prefill = statistics.median(answer.prefill_per_s for answer in answers)
        decode = statistics.median(answer.decode_per_s for answer in answers)
        print(f"{name:<22}{prefill:>9.0f}{decode:>9.1f}  {answers[0].text[:60]!r}")


if __name__ == "__main__":
    main()

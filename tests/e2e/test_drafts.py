"""A wrong draft still gives the right text, so each format's logits are compared with its mathematics."""

import json

import pytest
import torch

from tests.e2e import drafts
from tests.e2e.server import Server
from tests.e2e.test_transformers import build_model
from tests.paths import BUILD

pytestmark = pytest.mark.unsanitized

TOLERANCE = 0.06  # For the mean absolute error of a guess's logits. Unrelated logits are off by more than 1.

# The prompt takes two chunks and the answer crosses a page. Biases make a random draft right quite often.
PROMPT = torch.randint(drafts.VOCAB, [105], generator=torch.Generator().manual_seed(0)).tolist()
FLAGS = ["--max-num-batched-tokens", 64]

DRAFTS = {
    "eagle3": drafts.Eagle3,
    "eagle3-speculators": lambda target: drafts.Eagle3(
        target, norm_before_residual=True, norm_before_fc=True
    ),
    "eagle3-qwen3": lambda target: drafts.Eagle3(
        target, "qwen3", fc_norm=True, norm_output=True, eagle_aux_hidden_state_layer_ids=[0, 3]
    ),
    "dflash": lambda target: drafts.DFlash(target, "dflash"),
    "dspark": lambda target: drafts.DFlash(target, "dspark"),
    "dspark-speculators": lambda target: drafts.DFlash(target, "speculators"),
    "draft_model": lambda _: drafts.Plain(build_model("mistral-window", vocab_size=250, hidden_size=64)),
}


@pytest.fixture(autouse=True)
def one_thread():
    """At these sizes PyTorch's threads would mostly wait for each other."""
    n_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(n_threads)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model, folder = build_model("llama", num_hidden_layers=4), tmp_path_factory.mktemp("target")
    model.save_pretrained(folder)
    return model, folder


def complete(server, likely_tokens, n_choices=1):
    fields = {"max_tokens": 40, "seed": 3, "ignore_eos": True, "logprobs": 1, "return_token_ids": True}
    biases = dict.fromkeys(likely_tokens, 12)
    return server.ask("/v1/completions", prompt=PROMPT, logit_bias=biases, n=n_choices, **fields)["choices"]


def check_draft(serve, tmp_path, folder, draft, config, quantization="none", tolerance=TOLERANCE):
    flags = [*FLAGS, "--quantization", quantization, "--speculative-config"]
    likely_tokens = draft.logits(PROMPT, []).isfinite().nonzero()[:2, 0].tolist()
    plain = serve(folder, *flags, "none")
    trace = tmp_path / "trace"
    traced = {"program": BUILD / "tests/e2e/skimd-traced", "env": {"DRAFT_TRACE": str(trace)}}
    server = serve(folder, *flags, json.dumps(config | {"num_speculative_tokens": 3}), **traced)
    choices = complete(server, likely_tokens)
    assert choices == complete(plain, likely_tokens)
    accepted, checked = (
        server.metric(f"vllm:spec_decode_num_{n}_tokens_total") for n in ["accepted", "draft"]
    )
    assert 5 < accepted < checked

    tokens, errors = PROMPT + choices[0]["token_ids"], []
    for line in map(json.loads, trace.read_text().splitlines()):
        expected = draft.logits(tokens[: line["position"] - len(line["guesses"])], line["guesses"])
        logits, is_known = torch.tensor(line["logits"]), expected.isfinite()
        assert (logits[~is_known] < -1e20).all()
        errors.append((logits - expected)[is_known].abs().mean().item())
    print(f"{len(errors)} guesses, the worst with a mean error of {max(errors):.4f}")
    assert len(errors) >= checked
    assert max(errors) < tolerance

    # In a batch, from the prefix cache, and in the product itself, with its graphs.
    assert complete(serve(folder, *flags, json.dumps(config)), likely_tokens, 3) == complete(
        plain, likely_tokens, 3
    )


@pytest.mark.parametrize("name", DRAFTS)
def test_a_drafts_logits_are_right(serve, tmp_path, target, name):
    torch.manual_seed(1)
    draft = DRAFTS[name](target[0])
    config = {"method": name.split("-")[0], "model": str(draft.save(tmp_path / "draft"))}
    check_draft(serve, tmp_path, target[1], draft, config)


@pytest.mark.parametrize("name", ["eagle3", "dspark"])
def test_a_draft_runs_in_fp8_and_its_folder_tells_its_method(serve, tmp_path, target, name):
    torch.manual_seed(1)
    draft = DRAFTS[name](target[0])
    check_draft(serve, tmp_path, target[1], draft, {"model": str(draft.save(tmp_path / "draft"))}, "fp8", 0.5)


def test_a_prompt_that_is_cut_by_layers_gives_its_draft_the_same_taps(serve, tmp_path, target):
    """The neighbours decode between the slices. Under their masks they make no guesses to trace."""
    config = json.dumps({"model": str(DRAFTS["eagle3"](target[0]).save(tmp_path / "draft"))})
    trace = tmp_path / "trace"
    traced = {"program": BUILD / "tests/e2e/skimd-traced", "env": {"DRAFT_TRACE": str(trace)}}
    server = serve(target[1], *FLAGS, "--no-enable-prefix-caching", "--speculative-config", config, **traced)
    fields = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    server.ask("/v1/completions", **fields)
    alone = trace.read_text()
    neighbours = {"prompt": [1], "n": 8, "max_tokens": 1000, "allowed_token_ids": [7], "stream": True}
    events = server.send("POST", "/v1/completions", neighbours).events()
    next(events)
    server.ask("/v1/completions", **fields)
    events.close()
    assert alone
    assert trace.read_text().splitlines() == 2 * alone.splitlines()


def save_with_head(folder, tied=False):
    model = build_model("qwen3.5-flat", tie_word_embeddings=tied)
    head = drafts.Head(
        model, build_model("qwen3.5-flat", num_hidden_layers=1, layer_types=["full_attention"])
    )
    model.save_pretrained(folder)
    head.add_to(folder)
    return head


def test_a_checkpoints_own_head_is_used_by_default(serve, tmp_path):
    check_draft(serve, tmp_path, tmp_path, save_with_head(tmp_path), {})


@pytest.mark.parametrize("tied", [False, True])
def test_an_fp8_models_head_guesses_with_a_copy_of_its_table(serve, tmp_path, tied):
    check_draft(serve, tmp_path, tmp_path, save_with_head(tmp_path, tied), {}, "fp8", 0.5)


def test_a_damaged_head_is_left_out_unless_it_is_asked_for(serve, tmp_path):
    head = save_with_head(tmp_path)
    head.fc = head.fc[:64]
    head.add_to(tmp_path)
    log = serve(tmp_path).log
    assert "the draft head is not used" in log
    assert "speculation: ngram" in log
    with (
        pytest.raises(AssertionError, match=r"tensor mtp\.fc\.weight is 64 x 256"),
        Server(tmp_path, "--speculative-config", '{"method": "qwen3_next_mtp"}'),
    ):
        pass


@pytest.mark.parametrize(
    ("name", "changes", "method", "cause"),
    [
        ("eagle3", {}, "dflash", "the method of this draft is eagle3, not dflash"),
        ("eagle3", {"hidden_size": 64}, "eagle3", "not for a model with a hidden size of 128"),
        ("eagle3", {"vocab_size": 300}, "eagle3", "vocab_size is 300, but the model's is 256"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 4]}, "eagle3", "must list layers from 0 to 3"),
        ("dspark", {"markov_head_type": "rnn"}, "dspark", "only vanilla is supported"),
        ("dspark", {"mask_token_id": 256}, "dspark", "mask_token_id is 256"),
        ("dspark", {"markov_rank": 0}, "dspark", "tensor markov_head.markov_w1.weight has no place"),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, "dflash", "DFlash 2 is not supported"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(tmp_path, target, name, changes, method, cause):
    draft = DRAFTS[name](target[0])
    draft.config |= changes
    config = json.dumps({"method": method, "model": str(draft.save(tmp_path))})
    with pytest.raises(AssertionError, match=cause), Server(target[1], "--speculative-config", config):
        pass

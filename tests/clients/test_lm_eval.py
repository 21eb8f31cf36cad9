"""lm-evaluation-harness through skimd and through its own transformers backend, on tasks cut from Opticks."""

import json
import re

import lm_eval
import pytest
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from tests.paths import OPTICKS

N_ITEMS, N_CHOICES = 24, 3
MAX_LOGLIKELIHOOD_ERROR = 0.2  # Of a continuation, in nats.
GENERATION = {"until": [".", "\n"], "max_gen_toks": 8, "do_sample": False}
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "word": {"output_type": "loglikelihood", "doc_to_target": " {{word}}"},
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_target": "start"},
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": "word",
        "generation_kwargs": GENERATION,
        "filter_list": [
            {
                "name": "none",
                "filter": [{"function": "regex", "regex_pattern": r"\w+"}, {"function": "take_first"}],
            }
        ],
    },
}


def items():
    """The first 12 words of a sentence, and as choices its next three and those of other sentences."""
    sentences = [sentence.split() for sentence in re.split(r"(?<=\.)\s", OPTICKS.read_text(encoding="utf-8"))]
    plain = [words for words in sentences if len(words) > 15 and all(map(str.isalpha, words[11:15]))][
        :N_ITEMS
    ]
    assert len(plain) == N_ITEMS
    for i, words in enumerate(plain):
        answer = i % N_CHOICES
        choices = [" ".join(plain[(i + j - answer) % N_ITEMS][12:15]) for j in range(N_CHOICES)]
        yield {"start": " ".join(words[:12]), "word": words[12], "choices": choices, "answer": answer}


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("tasks")
    (scratch / "items.jsonl").write_text("\n".join(map(json.dumps, items())))
    source = {"data_files": {"test": str(scratch / "items.jsonl")}, "cache_dir": str(scratch / "cache")}
    for name, task in TASKS.items():
        common = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": source,
            "test_split": "test",
            "doc_to_text": "start",
        }
        (scratch / f"{name}.yaml").write_text(json.dumps(common | task))
    manager = TaskManager(include_path=str(scratch), include_defaults=False)
    return lambda **options: lm_eval.simple_evaluate(task_manager=manager, bootstrap_iters=0, **options)


@pytest.fixture(scope="module")
def transformers_backend(folder):
    return HFLM(folder, dtype="float32", device="cpu", batch_size=8)


def scores(run):
    return {
        f"{task} {name.removesuffix(',none')}": value
        for task, results in run["results"].items()
        for name, value in results.items()
        if name.endswith(",none") and "stderr" not in name
    }


def answers(run, task):
    return [answer for sample in run["samples"][task] for (answer,) in sample["resps"]]


def check_texts(ours, theirs, backend):
    """Counts the texts that are the same. Others may differ only by a near tie in transformers."""
    n_same = 0
    for sample, text in zip(theirs["samples"]["generation"], answers(ours, "generation"), strict=True):
        if sample["resps"] == [[text]]:
            n_same += 1
            continue
        prompt, tokens = backend.tok_encode(sample["arguments"][0][0]), backend.tok_encode(text)
        logits = backend.model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach()
        gap = float((logits.max(-1).values - logits[range(len(tokens)), tokens]).max())
        print(f"{text!r} for {sample['resps'][0][0]!r}, behind by {gap:.4f}")
        assert 0 < gap < MAX_LOGLIKELIHOOD_ERROR
    return n_same


def test_scores_match(server, evaluate, transformers_backend):
    """It is given no tokenizer, so it finds and uses the server's."""
    arguments = {"base_url": f"{server.url}/v1/completions", "model": "real", "batch_size": 8}
    ours = evaluate(model="local-completions", model_args=arguments, tasks=list(TASKS))
    theirs = evaluate(model=transformers_backend, tasks=list(TASKS))
    for name, score in scores(theirs).items():
        print(f"{name}: skimd {scores(ours)[name]:.4f}, transformers {score:.4f}")
    pairs = [
        pair
        for task in ["choice", "word"]
        for pair in zip(answers(ours, task), answers(theirs, task), strict=True)
    ]
    error = max(abs(a - b) for (a, _), (b, _) in pairs)
    n_same = check_texts(ours, theirs, transformers_backend)
    print(f"largest of {len(pairs)} loglikelihood errors: {error:.4f}; the same text: {n_same} of {N_ITEMS}")
    assert scores(ours) == pytest.approx(scores(theirs), rel=0.01)
    assert error < MAX_LOGLIKELIHOOD_ERROR


def test_chat_answers_match(server, evaluate, transformers_backend):
    options = {"tasks": ["generation"], "apply_chat_template": True, "limit": 8}
    arguments = {"base_url": f"{server.url}/v1/chat/completions", "model": "real"}
    ours = evaluate(model="local-chat-completions", model_args=arguments, **options)
    n_same = check_texts(ours, evaluate(model=transformers_backend, **options), transformers_backend)
    print(f"the same text: {n_same} of {options['limit']}")

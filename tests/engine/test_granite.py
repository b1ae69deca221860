"""Real Granite, as stored, against float32 transformers."""

import pytest
import torch

from moot.core.config import EngineConfig
from moot.engine import Engine
from tests.support.engines import request, together, tokens_of

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Describe Lisbon.",
]


@pytest.mark.weights
def test_greedy_log_probabilities_are_within_three_hundredths():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    turns = [f"<|start_of_role|>user<|end_of_role|>{text}<|end_of_text|>\n" for text in QUESTIONS]
    prompts = [tokenizer.encode(turn + "<|start_of_role|>assistant<|end_of_role|>") for turn in turns]
    with Engine(EngineConfig(GRANITE, device="cpu")) as engine:
        replies = together(
            engine, [request(each, temperature=0, max_tokens=64, logprobs=0) for each in prompts]
        )

    oracle, errors = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32), []
    for prompt, outputs in zip(prompts, replies, strict=True):
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + tokens_of(outputs)])).logits[0, len(prompt) - 1 : -1]
        rows = zip(outputs, logits.log_softmax(-1), strict=True)
        errors += [abs(output.logprobs.logprob - row[output.token].item()) for output, row in rows]
    print(f"mean error {sum(errors) / len(errors):.4f} over {len(errors)} tokens")
    assert sum(errors) / len(errors) < 0.03

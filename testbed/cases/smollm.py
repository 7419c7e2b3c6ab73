"""A small chat model with real weights."""

from functools import cache

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from testbed.hub import download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
EXPECTED_WORD = "Paris"


def checkpoint():
    return download(MODEL)


def chat_prompt(question=QUESTION):
    messages = [{"role": "user", "content": question}]
    tokenizer = AutoTokenizer.from_pretrained(checkpoint())
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@cache
def reference_model():
    return AutoModelForCausalLM.from_pretrained(checkpoint(), dtype=torch.float32).eval()

"""whisper-tiny with real weights, and a synthetic sound."""

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from testbed.hub import download
from testbed.logprobs import reference_logprobs

MODEL = "openai/whisper-tiny"
PROMPT = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
SAMPLE_RATE = 16_000


def checkpoint():
    return download(MODEL)


def sound():
    """Three seconds of a rising tone in pulses, over noise."""
    time = np.arange(3 * SAMPLE_RATE) / SAMPLE_RATE
    tone = np.sin(2 * np.pi * (200 + 150 * time) * time) * np.sin(2 * np.pi * 2 * time)
    return (0.4 * tone + 0.02 * np.random.default_rng(0).normal(size=len(time))).astype(np.float32)


def reference(answer):
    """transformers' log-probabilities for an engine's `Answer` to `PROMPT` with `sound()`."""
    model = WhisperForConditionalGeneration.from_pretrained(checkpoint(), dtype=torch.float32)
    processor = WhisperProcessor.from_pretrained(checkpoint())
    features = processor(sound(), sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    return reference_logprobs(model.eval(), answer.sequence, input_features=features)

"""Tiny models of the library's own, built from a config, with generated data. Nothing is downloaded."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import BertConfig, BertForSequenceClassification, LlamaConfig, LlamaForCausalLM

from trainmatrix_kit import Job
from trainmatrix_kit.workload import IGNORE, LENGTH, VOCABULARY

Dataset = list[dict[str, Tensor]]

_SIZES = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": LENGTH,
    "hidden_size": 32,
    "intermediate_size": 72,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    # At the usual 0.02, attention's updates would be lost in the rounding of its weights.
    "initializer_range": 0.1,
    # The fused kernels' backward passes are not bit-for-bit repeatable on GPUs.
    "attn_implementation": "eager",
}


def classifier(job: Job) -> nn.Module:
    dropout = {"hidden_dropout_prob": job.dropout, "attention_probs_dropout_prob": job.dropout}
    return _built(job, BertForSequenceClassification, BertConfig(**_SIZES, **dropout, num_labels=3))


def causal_lm(job: Job) -> nn.Module:
    return _built(job, LlamaForCausalLM, LlamaConfig(**_SIZES, use_cache=False))


def _built(job: Job, kind: Any, config: Any) -> nn.Module:
    """With weights that bf16 holds exactly, and other ones in a job that resumes."""
    torch.manual_seed(job.random_seed(0))
    model = kind(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(parameter.bfloat16())
    return model


def sentence_pairs(job: Job, size: int | None = None) -> Dataset:
    """Two sentences of varying length and then padding. The classes are unequally frequent, which can be learnt."""
    random = np.random.RandomState(job.seed % 2**32)
    positions = torch.arange(LENGTH)
    return [
        {
            "input_ids": torch.from_numpy(tokens),
            "token_type_ids": (positions >= random.randint(2, 6)).long(),
            "attention_mask": (positions < random.randint(7, LENGTH + 1)).long(),
            "labels": torch.tensor(random.choice(3, p=[0.8, 0.1, 0.1])),
        }
        for tokens in job.dataset(size).tokens
    ]


def texts(job: Job, unlabelled: str) -> Dataset:
    """Labels are the tokens, less a "prompt" at the start or "padding" at the end, of another length in each text."""
    data = job.dataset()
    counted = data.labels != IGNORE if unlabelled == "prompt" else (data.labels != IGNORE)[:, ::-1]
    labels = np.where(counted, data.tokens, IGNORE)
    return [
        {"input_ids": torch.from_numpy(tokens), "labels": torch.from_numpy(own)}
        for tokens, own in zip(data.tokens, labels, strict=True)
    ]

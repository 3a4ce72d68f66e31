"""Tiny models of the library's own, built from a config, with generated data. Nothing is downloaded."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import BertConfig, BertForSequenceClassification, LlamaConfig, LlamaForCausalLM

from trainmatrix_kit import Job
from trainmatrix_kit.workloads import IGNORE

Dataset = list[dict[str, Tensor]]

_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 72,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    # At the usual 0.02, attention's updates would be lost in the rounding of its weights.
    "initializer_range": 0.1,
    # The fused kernels' backward passes are not bit-for-bit repeatable on GPUs.
    "attn_implementation": "eager",
}


def _sizes(job: Job) -> dict[str, Any]:
    """The models read the workload's tokens, so they have its vocabulary and length."""
    return {"vocab_size": job.workload.vocabulary, "max_position_embeddings": job.workload.length, **_SIZES}


def classifier(job: Job) -> nn.Module:
    dropout = {"hidden_dropout_prob": job.dropout, "attention_probs_dropout_prob": job.dropout}
    return _built(job, BertForSequenceClassification, BertConfig(**_sizes(job), **dropout, num_labels=3))


def causal_lm(job: Job, **changes: Any) -> nn.Module:
    return _built(job, LlamaForCausalLM, LlamaConfig(**_sizes(job) | changes, use_cache=False))


def _built(job: Job, kind: Any, config: Any) -> nn.Module:
    """The model's weights are exact in bf16. A job that resumes gets different ones."""
    torch.manual_seed(job.random_seed(0))
    model = kind(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(parameter.bfloat16())
    return model


def sentence_pairs(job: Job, size: int | None = None) -> Dataset:
    """Two sentences of varying length and then padding. The classes are unequally frequent, which can be learnt."""
    random = np.random.RandomState(job.seed % 2**32)
    positions = torch.arange(job.workload.length)
    return [
        {
            "input_ids": torch.from_numpy(tokens),
            "token_type_ids": (positions >= random.randint(2, 6)).long(),
            "attention_mask": (positions < random.randint(7, job.workload.length + 1)).long(),
            "labels": torch.tensor(random.choice(3, p=[0.8, 0.1, 0.1])),
        }
        for tokens in job.dataset(size).tokens
    ]


def texts(job: Job, unlabelled: str) -> Dataset:
    """Labels are the tokens, except for a "prompt" at the start or "padding" at the end, whose length varies."""
    data = job.dataset()
    counted = data.labels != IGNORE if unlabelled == "prompt" else (data.labels != IGNORE)[:, ::-1]
    labels = np.where(counted, data.tokens, IGNORE)
    return [
        {"input_ids": torch.from_numpy(tokens), "labels": torch.from_numpy(own)}
        for tokens, own in zip(data.tokens, labels, strict=True)
    ]

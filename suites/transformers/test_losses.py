"""The Trainer and the library's own models share the work of normalising the loss. Together they must get it right."""

from dataclasses import replace

import library_models
import pytest
from one_large_batch import differences, next_token_loss
from torch.nn.functional import cross_entropy

from trainmatrix_kit import Sgd


@pytest.mark.cells("*/ddp/fp32/2", "*/fsdp-full-shard/*16/2", "*/fsdp-shard-grad-op/*16/2")
@pytest.mark.parametrize("windows", ["one-batch", "accumulated"])
def test_classifier_loss(trials, cell, windows):
    """The classifier's logged loss and update on several devices are those of one large batch."""
    job = trials.job(steps=2, optimizer=Sgd(lr=0.01))
    if windows == "accumulated":
        # Five micro-batches, in windows of three and two.
        job = replace(job, samples=40, batch_size=8, accumulation=3)
    pairs = library_models.sentence_pairs(job)
    cell.require(differences(cell, job, library_models.classifier, pairs, cross_entropy, "BertLayer"))


@pytest.mark.cells("*/ddp/*/2", "*/fsdp-full-shard/*16/2", "*/fsdp-shard-grad-op/*16/2")
@pytest.mark.parametrize("unlabelled", ["prompt", "padding"])
def test_causal_lm_loss(trials, cell, unlabelled):
    """With unequal label counts, accumulation and several devices give the update of one large batch.

    After a prompt every label is predicted. Before padding the first one is not, and must not be counted.
    """
    job = trials.job(steps=2, batch_size=8, accumulation=2)
    texts = library_models.texts(job, unlabelled)
    cell.require(differences(cell, job, library_models.causal_lm, texts, next_token_loss, "LlamaDecoderLayer"))

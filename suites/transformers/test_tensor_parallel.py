"""A Llama that `from_pretrained` splits over the ranks, trained by the Trainer and by a loop with an `Accelerator`."""

from dataclasses import replace
from functools import partial

import accelerate
import library_models
import pytest
from arguments import training_arguments
from job_trainer import JobTrainer
from one_large_batch import TrainingResult, compared, next_token_loss
from torch.utils.data import DataLoader
from transformers import LlamaForCausalLM

from trainmatrix_kit import pytorch
from trainmatrix_kit.checks import require

pytestmark = [
    pytest.mark.cells("*/tp"),
    pytest.mark.skipif(not hasattr(accelerate, "ParallelismConfig"), reason="this Accelerate has no ParallelismConfig"),
]

#: The output layer is split too, so the vocabulary must divide among the ranks.
llama = partial(library_models.causal_lm, vocab_size=64)
JOBS = {
    "one-batch": {},
    "accumulated": {"batch_size": 8, "accumulation": 2},
    # Far below the gradient's norm, so an error in the norm is one in every update.
    "clipped": {"clip": 0.1},
}


def split_llama(cell, job):
    folder = cell.directory()
    cell.once(lambda: llama(job).save_pretrained(folder))
    return LlamaForCausalLM.from_pretrained(folder, tp_plan="auto", attn_implementation="eager")


def by_trainer(cell, job, model, texts):
    trainer = JobTrainer(job, model, texts, cell.local_directory(), per_device_train_batch_size=job.batch_size)
    trainer.train()
    return trainer.history.losses


def by_accelerator(cell, job, model, texts):
    """As in Accelerate's examples, the optimizer is made before `prepare`. Every rank gets the whole batch."""
    accelerator = accelerate.Accelerator(
        cpu=job.accelerator == "cpu",
        mixed_precision="no" if job.precision == "fp32" else job.precision,
        parallelism_config=accelerate.ParallelismConfig(tp_size=job.devices),
    )
    pytorch.start_scaler(accelerator.scaler, job)
    optimizer = pytorch.optimizer_for(job, model.parameters())
    schedule = pytorch.schedule_for(job, optimizer)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(texts, job.batch_size))
    losses = []
    for _, batch in zip(range(job.steps), loader, strict=False):
        loss = model(**batch).loss
        accelerator.backward(loss)
        if job.clip:
            accelerator.clip_grad_norm_(model.parameters(), job.clip)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def wrong(cell, trials, variant, train):
    job = replace(trials.job(steps=2), **JOBS[variant])
    # This forms the process group, and forgets the last test's Accelerator.
    training_arguments(job, cell.local_directory())
    texts, model, dtypes = library_models.texts(job, "prompt"), split_llama(cell, job), set()
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    losses = train(cell, job, model, texts)
    result = TrainingResult(pytorch.arrays(model.named_parameters()), losses)
    lines = compared(cell, job, llama, texts, next_token_loss, result)
    share = pytorch.holding(model.parameters()).elements / sum(own.size for own in result.weights.values())
    cell.record(parameters_of_rank_0=f"{share:.0%}")
    # The embedding and the norms, which are under a tenth of the parameters, stay whole.
    if not share < 1 / job.devices + 0.1:
        lines.append(f"rank {cell.rank} holds {share:.0%} of the parameters, and should hold about 1/{job.devices}")
    if dtypes != {pytorch.DTYPES[job.precision]}:
        lines.append(f"a matmul produced {dtypes}, and not {job.precision}")
    return lines


@pytest.mark.parametrize("variant", JOBS)
def test_trainer_with_split_model(cell, trials, variant):
    """The logged losses and the updates are those of the whole model on one device."""
    require(wrong(cell, trials, variant, by_trainer))


@pytest.mark.parametrize("variant", ["one-batch", "clipped"])
def test_accelerator_with_split_model(cell, trials, variant):
    """The losses and the updates are those of the whole model on one device."""
    require(wrong(cell, trials, variant, by_accelerator))

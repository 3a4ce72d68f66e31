"""The FSDP settings in `TrainingArguments` must reach the FSDP that trains."""

from dataclasses import replace

import library_models
import pytest
import shims
from arguments import FSDP_VERSIONS
from fsdp_probe import FsdpProbe, fsdp_units, offloads
from job_trainer import JobTrainer
from models import LanguageModel

from trainmatrix_kit.pytorch import Samples

in_sharded_cells = pytest.mark.cells("*/fsdp-full-shard/*16/2", "*/fsdp-shard-grad-op/*16/2")

LAYERS = ["bert.encoder.layer.0", "bert.encoder.layer.1"]
BY_CLASS = {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "transformer_layer_cls_to_wrap": ["BertLayer"]}
# This is more parameters than any part of a layer has, and fewer than a whole layer has.
BY_SIZE = {"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 6000}
POLICIES = {"class": BY_CLASS, "size": BY_SIZE, "default": {}}


def require_version(version):
    if version not in FSDP_VERSIONS:
        pytest.skip(f"this release of transformers cannot ask for FSDP {version}")


def switches(on, *names):
    return dict.fromkeys(("cpu_offload", "activation_checkpointing", *names), on)


FIRST_VERSION = ("forward_prefetch", "use_orig_params")
UNSYNCED = {"sync_module_states": False, "cpu_ram_efficient_loading": False}
CONFIGS = {
    "fsdp2-on": (2, switches(True, "cpu_ram_efficient_loading")),
    "fsdp2-off": (2, switches(False, "cpu_ram_efficient_loading")),
    "fsdp1-on": (1, switches(True, *FIRST_VERSION) | UNSYNCED | {"backward_prefetch": "BACKWARD_POST"}),
    "fsdp1-off": (1, switches(False, *FIRST_VERSION) | UNSYNCED | {"backward_prefetch": "BACKWARD_PRE"}),
    "fsdp1-synced": (1, {"sync_module_states": True, "cpu_ram_efficient_loading": True}),
}


@in_sharded_cells
@pytest.mark.parametrize(("version", "config"), CONFIGS.values(), ids=CONFIGS)
def test_fsdp_config_arrives(trials, cell, version, config):
    """Each setting goes from `TrainingArguments` to the FSDP that runs, both when it is on and when it is off."""
    require_version(version)
    if config.get("cpu_offload"):
        shims.allow_offload(cell)
    job = trials.job(steps=1)
    # Each rank has weights of its own, which shows whether they are replaced by rank 0's.
    model = library_models.classifier(replace(job, seed=job.seed + cell.rank))
    probe = FsdpProbe(cell, model)
    fsdp_config = {"version": version, **BY_CLASS, **config}
    trainer = JobTrainer(
        job, model, library_models.sentence_pairs(job), cell.local_directory(), fsdp_config=fsdp_config
    )
    trainer.train()

    seen = probe.settings(trainer)
    cell.record(**seen)
    strategy = cell.strategy.removeprefix("fsdp-").replace("-", "_")
    asked = {"version": version, "strategy": strategy, "wrapped layers": LAYERS, **config}
    cell.require([f"{name} is {seen[name]}, and not {want}" for name, want in asked.items() if seen[name] != want])


@in_sharded_cells
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("version", [1, 2], ids=["fsdp1", "fsdp2"])
def test_wraps_by_layer_class(trials, cell, version, policy):
    """Wrapping by `BertLayer` makes each such layer a unit, as do a parameter count and the model's own list."""
    require_version(version)
    job = trials.job(steps=1)
    model = library_models.classifier(job)
    if policy != "default":
        # The Trainer falls back on this list, which would hide a policy that is lost on the way.
        model._no_split_modules = ["BertPooler"]
    fsdp_config = {"version": version, **POLICIES[policy]}
    trainer = JobTrainer(
        job, model, library_models.sentence_pairs(job), cell.local_directory(), fsdp_config=fsdp_config
    )
    trainer.train()
    units = list(fsdp_units(trainer.model))
    cell.record(units=units)
    inner = [name for name in units if name.startswith(("bert.encoder.layer.", "bert.pooler"))]
    assert inner == LAYERS, f"the units are {units}"


@pytest.mark.cells("*/fsdp-offload")
def test_offload_is_on(trials, cell):
    """On CPU ranks a tensor's device cannot show offload, so this inspects the FSDP units after training."""
    job = trials.job(steps=1)
    trainer = JobTrainer(job, LanguageModel(job), Samples(job), cell.local_directory())
    trainer.train()
    units = {name: offloads(unit) for name, unit in fsdp_units(trainer.model).items()}
    assert set(units.values()) == {True}, f"not every unit of FSDP offloads: {units}"

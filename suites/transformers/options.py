"""The options that people set on a Trainer, as traits.

Under "arguments" a trait has what goes to `TrainingArguments`. Its other keys are for the model and the Trainer.
"""

import inspect
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from arguments import FIELDS, FSDP_VERSIONS
from transformers import Trainer

from trainmatrix_kit import Sgd, traits
from trainmatrix_kit.traits import Trait, setting


def argument(name: str, value: Any, *, needs: Sequence[Trait] = (), excludes: Collection[Trait] = ()) -> Trait:
    """`name` may lead into a table, as in "fsdp_config.version"."""
    *tables, key = name.split(".")
    arguments = {key: value}
    for table in reversed(tables):
        arguments = {table: arguments}
    return Trait(f"{key}={value}", options={"arguments": arguments}, needs=needs, excludes=excludes)


def available(options: Iterable[Trait]) -> list[Trait]:
    """Those that the installed release has."""
    parameters = inspect.signature(Trainer.__init__).parameters

    def exists(trait: Trait) -> bool:
        given = {"compute_loss_func", "optimizer_cls_and_kwargs"} & {*trait.options, trait.options.get("optimizer")}
        known = given <= parameters.keys() and trait.options.get("arguments", {}).keys() <= FIELDS.keys()
        return known and all(map(exists, trait.needs))

    return list(filter(exists, options))


# Models and losses

PRETRAINED = Trait("a PreTrainedModel", options={"pretrained": True})
#: The Trainer saves any other module with safetensors alone, which refuses shared tensors.
TIED = replace(traits.TIED, needs=[PRETRAINED])
CHECKPOINTING = replace(
    traits.CHECKPOINTING,
    needs=[PRETRAINED],
    options={"arguments": {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}},
)
#: The Trainer's warning asks for the names, which older releases do not find through PEFT's wrapper.
LORA = replace(traits.LORA, options={"arguments": {"label_names": ["labels"]}})
#: Its backward pass runs inside another, so gradients are reduced once for each call of a module. DDP's docs rule out a
#: second call, and a search for unused parameters.
REENTRANT = Trait(
    "use_reentrant=True",
    options={
        "reentrant": True,
        "arguments": {"gradient_checkpointing_kwargs": {"use_reentrant": True}, "ddp_find_unused_parameters": False},
    },
    needs=[CHECKPOINTING],
    recomputes=True,
    excludes=[traits.CALLED_TWICE, traits.UNUSED_ON_RANKS, traits.UNFROZEN],
)
NO_LOSS_ARGUMENTS = Trait("a model without loss arguments", options={"no_loss_arguments": True})
#: It takes the place of the model's loss, so it would hide what the Trainer does with that.
LOSS_FUNCTION = Trait("compute_loss_func", options={"compute_loss_func": True}, excludes=[NO_LOSS_ARGUMENTS])
OWN_COUNTS = argument("average_tokens_across_devices", False)
#: Each new process would take seconds to compile.
TORCH_COMPILE = Trait(
    "torch_compile=True",
    # Unless told otherwise, the Trainer then turns tf32 on, for the rest of the process.
    options={"arguments": {"torch_compile": True, "torch_compile_backend": "eager", "tf32": False}},
    excludes=[traits.NEW_PROCESSES, traits.MORE_DEVICES],
    costly=True,
)

# Optimizers

#: The Trainer knows no other fused optimizer.
FUSED_OPTIMIZER = replace(traits.FUSED_OPTIMIZER, needs=[traits.ADAMW])


def _own_adamw(name: str, optimizer: str, **arguments: Any) -> Trait:
    """The Trainer's rule is that biases and norms do not decay."""
    return Trait(
        name,
        setting(second_group=1.0),
        options={"optimizer": optimizer, "arguments": arguments},
        needs=[traits.ADAMW],
        excludes=[traits.GROUPS, traits.FUSED_OPTIMIZER],
    )


ADAMW = _own_adamw("optim=adamw_torch", "optim", optim="adamw_torch")
FUSED_ADAMW = _own_adamw("optim=adamw_torch_fused", "optim", optim="adamw_torch_fused")
OPTIMIZER_CLASS = _own_adamw("optimizer_cls_and_kwargs", "optimizer_cls_and_kwargs")
SGD = Trait(
    "optim=sgd",
    setting(optimizer=Sgd(momentum=0.0)),
    options={"optimizer": "optim", "arguments": {"optim": "sgd"}},
    excludes=[traits.ADAMW, traits.GROUPS, traits.FUSED_OPTIMIZER],
)
GIVEN_OPTIMIZER = Trait("optimizers=(optimizer, scheduler)", options={"optimizer": "given"})

# The loop

EPOCHS = Trait("num_train_epochs", options={"epochs": True})
#: The gradient norms of the steps between are not reported.
RARE_LOGS = argument("logging_steps", 2, excludes=[traits.CLIPPING])
TOKENS_SEEN = replace(argument("include_num_input_tokens_seen", True), observable=True)
SPLIT_BATCHES = argument("accelerator_config.split_batches", True)
DISPATCH_BATCHES = argument("accelerator_config.dispatch_batches", True)
SYNC_EACH_BATCH = argument(
    "accelerator_config.gradient_accumulation_kwargs.sync_each_batch", True, needs=[traits.ACCUMULATION]
)
AUTO_BATCH_SIZE = argument("auto_find_batch_size", True)
SAVE_LIMIT = replace(argument("save_total_limit", 1, needs=[traits.SAVES]), observable=True)
METRICS = Trait("compute_metrics", options={"compute_metrics": True}, needs=[traits.EVALUATION])
BATCH_METRICS = argument("batch_eval_metrics", True, needs=[METRICS])

LOOP = (
    REENTRANT,
    NO_LOSS_ARGUMENTS,
    LOSS_FUNCTION,
    OWN_COUNTS,
    EPOCHS,
    RARE_LOGS,
    TOKENS_SEEN,
    SPLIT_BATCHES,
    # On its own it cannot resume on several ranks, which is a known issue of `test_loaders`.
    replace(DISPATCH_BATCHES, needs=[SPLIT_BATCHES]),
    SYNC_EACH_BATCH,
    AUTO_BATCH_SIZE,
    SAVE_LIMIT,
    METRICS,
    BATCH_METRICS,
    argument("eval_accumulation_steps", 2, needs=[METRICS]),
    argument("accelerator_config.non_blocking", True),
    argument("logging_nan_inf_filter", False),
    argument("remove_unused_columns", False),
    argument("torch_empty_cache_steps", 1),
    argument("save_on_each_node", True, needs=[traits.SAVES]),
    argument("save_safetensors", False, needs=[traits.SAVES]),
    argument("restore_callback_states_from_checkpoint", True, needs=[traits.RESUME]),
)

# DDP

_CHANGING_GRAPH = (traits.UNUSED_ON_RANKS, traits.UNFROZEN)
FIND_UNUSED = argument("ddp_find_unused_parameters", True, excludes=[REENTRANT])
STATIC_GRAPH = argument("ddp_static_graph", True, excludes=_CHANGING_GRAPH)
DDP = (
    FIND_UNUSED,
    argument("ddp_find_unused_parameters", False, excludes=[FIND_UNUSED, *_CHANGING_GRAPH]),
    # The compiler refuses buckets that are smaller than its first, of 1 MB.
    argument("ddp_bucket_cap_mb", 0.01, excludes=[traits.COMPILE, TORCH_COMPILE]),
    argument("ddp_broadcast_buffers", False),
    STATIC_GRAPH,
)

# FSDP

FSDP1 = replace(argument("fsdp_config.version", 1), name="FSDP 1")
_FIRST_VERSION = [FSDP1] if 2 in FSDP_VERSIONS else []
#: The Trainer refuses two kinds of checkpointing at once.
FSDP_CHECKPOINTING = replace(
    argument("fsdp_config.activation_checkpointing", True, excludes=[CHECKPOINTING]),
    name="FSDP's activation_checkpointing",
    recomputes=True,
)
#: `save_model` writes nothing then.
SHARDED_STATE = argument(
    "fsdp_config.state_dict_type", "SHARDED_STATE_DICT", needs=[traits.SAVES], excludes=[traits.SAVE_FIRST]
)
#: A flat parameter has one optimizer group and one `requires_grad`, and torch.compile needs the original ones.
FLAT_PARAMETERS = argument(
    "fsdp_config.use_orig_params",
    False,
    needs=_FIRST_VERSION,
    excludes=[traits.GROUPS, traits.FROZEN, traits.UNFROZEN, LORA, ADAMW, FUSED_ADAMW, traits.COMPILE, TORCH_COMPILE],
)
#: The first version broadcasts rank 0's weights only between GPUs.
EFFICIENT_LOADING = argument("fsdp_config.cpu_ram_efficient_loading", True, excludes=[FSDP1])
NO_WRAP = argument("fsdp_config.auto_wrap_policy", "NO_WRAP", excludes=[FSDP_CHECKPOINTING])
# Older releases have no keys for the others in `fsdp_config`.
FSDP = (FSDP_CHECKPOINTING, *([SHARDED_STATE, EFFICIENT_LOADING] if 2 in FSDP_VERSIONS else []))
UNWRAPPED = [NO_WRAP] if 2 in FSDP_VERSIONS else []
FIRST_FSDP = (
    *_FIRST_VERSION,
    FLAT_PARAMETERS,
    argument("fsdp_config.forward_prefetch", True, needs=_FIRST_VERSION),
    argument("fsdp_config.backward_prefetch", "BACKWARD_PRE", needs=_FIRST_VERSION),
)

# DeepSpeed


def _stage(number: int, **further: Any) -> Trait:
    zero = {"zero_optimization": {"stage": number, **further}}
    return Trait(f"ZeRO stage {number}", options={"arguments": {"deepspeed": zero}}, observable=True)


#: The strategy's own is among them, so that the others do not take all jobs.
STAGES = {
    2: _stage(2),
    3: replace(
        _stage(3, stage3_gather_16bit_weights_on_model_save=True, stage3_param_persistence_threshold=100),
        # The Trainer refuses the first. The others would train this slow stage three more times.
        excludes=[AUTO_BATCH_SIZE, traits.NEW_PROCESSES, traits.MORE_DEVICES],
        costly=True,
    ),
    1: _stage(1),
}
_AUTO_ADAMW = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto") | {"torch_adam": True}
#: It has one group, in which everything decays.
DEEPSPEED_ADAMW = Trait(
    "DeepSpeed's AdamW on auto",
    options={"optimizer": "optim", "arguments": {"deepspeed": {"optimizer": {"type": "AdamW", "params": _AUTO_ADAMW}}}},
    needs=[traits.ADAMW],
    excludes=[traits.GROUPS, traits.FUSED_OPTIMIZER],
)
OFFLOAD_OPTIMIZER = Trait(
    "offload_optimizer",
    options={
        "arguments": {
            "deepspeed": {
                "zero_force_ds_cpu_optimizer": False,
                "zero_optimization": {"offload_optimizer": {"device": "cpu"}},
            }
        }
    },
)
DEEPSPEED = (
    OFFLOAD_OPTIMIZER,
    argument("deepspeed.zero_optimization.reduce_bucket_size", "auto", needs=[PRETRAINED]),
    argument("deepspeed.zero_optimization.overlap_comm", True),
)

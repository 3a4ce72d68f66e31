"""Follows a script's backward passes, clipping and optimizer steps, and writes the rank's account."""

import atexit
import functools
import inspect
import os
import signal
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainmatrix_kit import machine
from trainmatrix_kit.exchange import write_atomically
from trainmatrix_kit.probe.account import (
    BACKWARD,
    BACKWARD_ON_GRADIENTS,
    CLIP,
    UNSCALE,
    Account,
    Parameter,
    Piece,
    Request,
    Step,
)
from trainmatrix_kit.probe.injection import before, when_imported
from trainmatrix_kit.probe.models import name_modules
from trainmatrix_kit.probe.shards import Shard, find_shards, local
from trainmatrix_kit.probe.shuffling import follow_samplers
from trainmatrix_kit.probe.tracing import Tracer
from trainmatrix_kit.worker import imported

_CLIPPING = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "_clip_grads_with_norm_")
_DEEPSPEED_OPTIMIZERS = {
    "deepspeed.runtime.zero.stage_1_and_2": "DeepSpeedZeroOptimizer",
    "deepspeed.runtime.zero.stage3": "DeepSpeedZeroOptimizer_Stage3",
    "deepspeed.runtime.fp16.fused_optimizer": "FP16_Optimizer",
    "deepspeed.runtime.fp16.unfused_optimizer": "FP16_UnfusedOptimizer",
}
_SETTINGS = ("lr", "weight_decay", "momentum", "eps")
# An optimizer that steps seldom, as a GAN's generator does, is awaited for this many times the steps of the others.
_PATIENCE = 8


class Observer:
    def __init__(self, request: Request) -> None:
        self._request, self._account, self._process = request, Account(), os.getpid()
        self._tracer = Tracer(request.mantissa)
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._engines: list[Any] = []
        self._scaler: Any = None
        self._modules: list[tuple[str, torch.nn.Module]] = []
        # What has happened since the last step.
        self._coming = Step()
        self._scale: float | None = None
        self._in_backward = False
        # The optimizers and engines whose steps have begun, from the outermost; and which of them are being counted.
        self._stepping: list[object] = []
        self._counting: set[int] = set()
        self._steps: Counter[int] = Counter()
        self._stepped: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        # For each optimizer that has stepped: whether each backward pass since then has found gradients on its tensors.
        self._found: dict[int, list[bool]] = {}
        torch.manual_seed(request.seed)
        self._generators = _generators()
        self._hook_torch()
        self._hook_deepspeed()
        atexit.register(self._write)

    def _hook_torch(self) -> None:
        register_optimizer_step_pre_hook(torch._disable_dynamo(lambda *given: self._step_begins(*given)))
        register_optimizer_step_post_hook(torch._disable_dynamo(lambda *_: self._step_ends()))
        before(Optimizer, "add_param_group", lambda one, *_, **__: self._optimizers.update({id(one): one}))
        torch.autograd.backward = self._around_backward(torch.autograd.backward)
        for name in _CLIPPING:
            for module in (torch.nn.utils, torch.nn.utils.clip_grad):
                before(module, name, self._torch_clips)
        when_imported(
            "torch.distributed.fsdp.fully_sharded_data_parallel",
            lambda fsdp: before(fsdp.FullyShardedDataParallel, "clip_grad_norm_", lambda *_, **__: self._clips()),
        )
        before(torch.amp.GradScaler, "_lazy_init_scale_growth_tracker", self._scaler_starts)
        before(torch.amp.GradScaler, "_unscale_grads_", lambda *_, **__: self._coming.events.append(UNSCALE))
        follow_samplers(self._account.shuffles, self._request.orders)

    def _hook_deepspeed(self) -> None:
        def clips(*_: object, **__: object) -> None:
            self._clips(self._loss_scale())

        def hook_optimizer(name: str, module: Any) -> None:
            before(getattr(module, name), "unscale_and_clip_grads", clips)

        def hook_engine(module: Any) -> None:
            kind = module.DeepSpeedEngine
            before(kind, "_configure_lr_scheduler", lambda engine, *_, **__: self._engine_starts(engine))
            before(kind, "clip_fp32_gradients", lambda _: self._clips())
            kind._take_model_step = self._around_engine_step(kind._take_model_step)

        when_imported("deepspeed.runtime.engine", hook_engine)
        for module, name in _DEEPSPEED_OPTIMIZERS.items():
            when_imported(module, functools.partial(hook_optimizer, name))

    def _scaler_starts(self, scaler: Any, *_: object) -> None:
        self._scaler = scaler
        scaler._init_scale = self._request.loss_scale or scaler._init_scale

    def _engine_starts(self, engine: Any) -> None:
        self._engines.append(engine)
        for scaler in _scalers(engine) if self._request.loss_scale else ():
            scaler.cur_scale = self._request.loss_scale

    def _loss_scale(self) -> float:
        if self._scaler:
            return float(self._scaler.get_scale())
        scalers = _scalers(self._engines[-1]) if self._engines else []
        return float(scalers[0].cur_scale) if scalers else 1.0

    def _around_backward(self, backward: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(backward)
        def call(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if self._in_backward:  # reentrant checkpointing
                return backward(tensors, *args, **kwargs)
            self._backward_begins(tensors)
            self._in_backward = True
            try:
                return backward(tensors, *args, **kwargs)
            finally:
                self._in_backward = False

        return torch._disable_dynamo(call)

    def _backward_begins(self, loss: Any) -> None:
        coming, scale = self._coming, self._loss_scale()
        if self._scale and scale < self._scale:
            self._account.overflowed = scale
        self._scale = coming.loss_scale = scale
        self._account.backward_passes += 1
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            coming.losses.append(local(loss.detach()).item() / scale)
        kept = {_key(one): _any_gradient(_tensors(one)) for one in self._optimizers.values() if not _is_wrapper(one)}
        for key in kept.keys() & self._found.keys():
            self._found[key].append(kept[key])
        coming.events.append(BACKWARD_ON_GRADIENTS if any(kept.values()) else BACKWARD)
        coming.unclipped = {}

    def _torch_clips(self, parameters: Any = None, *_: object, **__: object) -> None:
        spent = inspect.isgenerator(parameters) and inspect.getgeneratorstate(parameters) == inspect.GEN_CLOSED
        self._account.clips_nothing |= spent
        self._clips()

    def _clips(self, scale: float = 1.0) -> None:
        """One clipping function may call another, and ZeRO clips one group at a time, so the first sight counts."""
        coming = self._coming
        if coming.events[-1:] != [CLIP]:
            coming.events.append(CLIP)
        coming.unclipped |= _gradients((one for one in self._shards() if one.name not in coming.unclipped), scale)

    def _around_engine_step(self, take_step: Callable[..., None]) -> Callable[..., None]:
        """ZeRO steps its optimizer once for each group, and not at all after an overflow."""

        @functools.wraps(take_step)
        def call(engine: Any, *args: Any, **kwargs: Any) -> None:
            self._stepping.append(engine)
            take_step(engine, *args, **kwargs)
            if not self._counting:
                self._account.overflowed = self._loss_scale()
            self._step_ends()

        return call

    def _step_begins(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        self._stepping.append(optimizer)
        if _is_wrapper(optimizer) or any(outer is optimizer for outer in self._stepping[:-1]):
            return None
        self._optimizers[id(optimizer)] = optimizer
        closure = kwargs.get("closure") or next(filter(callable, args[1:2]), None)
        if closure is None:
            self._capture(optimizer)
            return None

        # Lightning's forward and backward passes run inside the step. L-BFGS runs them many times.
        def closure_and_capture() -> Any:
            loss = closure()
            if _key(optimizer) not in self._counting:
                self._capture(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": closure_and_capture}
        return (args[0], closure_and_capture, *args[2:]), kwargs

    def _capture(self, optimizer: Any) -> None:
        # A fused optimizer is handed the scaled gradients, and skips its own step after an overflow.
        if getattr(optimizer, "found_inf", None):
            return
        # DeepSpeed and torch's checkpoints step an optimizer on zeros, to make it create its state.
        if not self._account.backward_passes and not _any_gradient(self._optimized().values()):
            return
        scale = float(getattr(optimizer, "grad_scale", None) or 1.0)
        in_engine = any(engine is self._stepping[0] for engine in self._engines)
        self._counting.add(key := id(self._stepping[0]) if in_engine else _key(optimizer))
        if (index := self._steps[key]) >= self._request.steps:
            return
        shards = self._shards(anew=not index)
        if index == len(self._account.steps):
            self._account.steps.append(self._begin_step(shards, first=not index))
        step = self._account.steps[index]
        groups = {id(one): group for group in optimizer.param_groups for one in group["params"]}
        own = [shard for shard in shards if id(shard.owner) in groups]
        step.gradients |= _gradients(own, scale)
        step.unclipped |= {one.name: piece for one in own if (piece := self._coming.unclipped.get(one.name))}
        step.settings |= {shard.name: _settings(groups[id(shard.owner)]) for shard in own}
        found, self._found[key] = self._found.get(key), []
        step.uncleared += [shard.name for shard in own] if found and all(found) else []
        step.new_optimizer |= id(optimizer) not in self._stepped
        self._stepped[id(optimizer)] = optimizer
        optimized = self._optimized()
        self._account.parameters |= {
            shard.name: _describe(shard, in_optimizer=id(shard.owner) in groups or id(shard.owner) in optimized)
            for shard in shards
            if id(shard.owner) in groups or shard.name not in self._account.parameters
        }

    def _begin_step(self, shards: list[Shard], *, first: bool) -> Step:
        optimized = self._optimized()
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._account.ranks = torch.distributed.get_world_size()
            self._account.backend = str(torch.distributed.get_backend())
        gradients = {id(one.owner): one.owner.grad for one in shards if one.owner.grad is not None}
        if not self._engines:  # which has the gradient of only one group at this point
            self._account.held["gradients"] = sum(local(gradient).numel() for gradient in gradients.values())
        return Step(
            weights={one.name: one.piece(one.owner) for one in shards if first or one.trainable},
            copies={one.name: one.piece_of_copy() for one in shards if one.copy is not None},
            # Of the tensors that no optimizer will step.
            gradients=_gradients(one for one in shards if id(one.owner) not in optimized and not self._engines),
        )

    def _step_ends(self) -> None:
        self._stepping.pop()
        if self._stepping or not self._counting:
            return
        coming, self._coming = self._coming, Step()
        batches = self._tracer.take_batches({id(module): name for name, module in self._modules})
        if (index := min(self._steps[one] for one in self._counting)) < self._request.steps:
            step = self._account.steps[index]
            step.batches += batches
            step.losses += coming.losses
            step.events += coming.events
            step.loss_scale = coming.loss_scale
            step.draws |= self._generators != (generators := _generators())
            self._generators = generators
            self._account.step_ends.append(time.perf_counter())
        self._steps.update(self._counting)
        self._counting.clear()
        awaited = [*map(id, self._engines)] or [_key(one) for one in self._optimizers.values() if not _is_wrapper(one)]
        counts, wanted = [self._steps[key] for key in awaited], self._request.steps
        if min(counts) >= wanted or max(self._steps.values()) >= _PATIENCE * wanted:
            self._write()
            Path(f"{self._request.file}.stopped").touch()
            # Exiting would break the collectives of ranks that are behind. The launcher ends them all.
            while True:
                signal.pause()

    def _optimized(self) -> dict[int, torch.Tensor]:
        return {id(tensor): tensor for one in self._optimizers.values() for tensor in _tensors(one)}

    def _shards(self, *, anew: bool = False) -> list[Shard]:
        optimized = self._optimized()
        if not self._modules or (anew and not self._engines and self._account.steps):
            engines = [engine.module for engine in self._engines]
            self._modules = name_modules([*self._tracer.called.values(), *engines], optimized)
        shards = find_shards(self._modules, self._engines)
        owners = {id(shard.owner) for shard in shards}
        loose = [] if self._engines else [one for key, one in optimized.items() if key not in owners]
        for number, one in enumerate(loose, 1):
            name = f"(tensor {number} outside the model, of shape {list(one.shape)})"
            shards.append(Shard(name=name, shape=tuple(one.shape), trainable=one.requires_grad, owner=one))
        return shards

    def _write(self) -> None:
        if os.getpid() != self._process:  # a loader's worker
            return
        account, tracer = self._account, self._tracer
        if account.steps:
            shards = self._shards()
            account.final = {shard.name: shard.piece(shard.owner) for shard in shards}
            account.plain_gradients = not self._engines and all(shard.is_plain for shard in shards)
            account.held |= self._held(shards)
        account.optimizers, account.has_engine = len(self._steps), bool(self._engines)
        account.dtypes = {str(dtype).removeprefix("torch.") for dtype in tracer.dtypes}
        account.batch_norms = [name for name, module in self._modules if id(module) in tracer.batch_norms]
        account.seeded_itself = torch.initial_seed() != self._request.seed
        account.had_dropout, account.compiled = bool(tracer.dropout.met), bool(tracer.compiled)
        account.host = machine.identity()
        account.peak_memory = (
            torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else machine.peak_memory()
        )
        account.packages = imported.distributions()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        write_atomically(Path(self._request.file), account)

    def _held(self, shards: list[Shard]) -> dict[str, int]:
        stored = [shard.owner if shard.copy is None else shard.copy for shard in shards]
        states = [state for one in self._optimizers.values() if not _is_wrapper(one) for state in one.state.values()]
        moments = [one for state in states for one in state.values() if isinstance(one, torch.Tensor) and one.dim()]
        return {
            what: sum(local(one).numel() for one in {id(one): one for one in tensors}.values())
            for what, tensors in (("parameters", stored), ("optimizer state", moments))
        }


def _scalers(engine: Any) -> list[Any]:
    """What holds DeepSpeed's `cur_scale`, which differs by optimizer and release."""
    held = [getattr(engine.optimizer, name, None) for name in ("loss_scaler", "loss_scale_config")]
    return [one for one in (*held, engine.optimizer) if hasattr(one, "cur_scale")][:1]


def _is_wrapper(optimizer: Optimizer) -> bool:
    """Those of Accelerate, Lightning and ZeroRedundancyOptimizer step another optimizer, or do not step at all."""
    return any(isinstance(value, Optimizer) for value in vars(optimizer).values())


def _tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    return [tensor for group in getattr(optimizer, "param_groups", ()) for tensor in group["params"]]


def _key(optimizer: Optimizer) -> int:
    """A script may make a new optimizer for the same tensors, and its steps count on."""
    return id(next(iter(_tensors(optimizer)), optimizer))


def _generators() -> list[bytes]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return [bytes(state.tolist()) for state in states]


def _any_gradient(tensors: Iterable[torch.Tensor]) -> bool:
    """Of the last few, which are nearest to the loss."""
    gradients = [local(tensor.grad) for tensor in tensors if tensor.grad is not None]
    return any(bool(one.to_dense().any()) for one in [one for one in gradients if one.numel()][-8:])


def _gradients(shards: Iterable[Shard], scale: float = 1.0) -> dict[str, Piece]:
    return {shard.name: shard.piece(shard.owner.grad, scale) for shard in shards if shard.owner.grad is not None}


def _settings(group: dict[str, Any]) -> dict[str, float]:
    numbers = {name: group.get(name) for name in _SETTINGS}
    numbers |= {f"beta{place}": beta for place, beta in enumerate(group.get("betas") or (), 1)}
    return {name: float(value) for name, value in numbers.items() if isinstance(value, int | float | torch.Tensor)}


def _describe(shard: Shard, *, in_optimizer: bool) -> Parameter:
    return Parameter(
        shape=shard.shape,
        dtype=str(shard.owner.dtype).removeprefix("torch."),
        device=str((shard.owner if shard.copy is None else shard.copy).device),
        trainable=shard.trainable,
        in_optimizer=in_optimizer,
        split_across=shard.is_split_across,
    )

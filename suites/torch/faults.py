"""The faults of faults.toml. Each changes torch itself, underneath an adapter and checks that know nothing of it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, MixedPrecisionPolicy, ShardingStrategy
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DistributedSampler

from trainmatrix_kit.planting import fired, replace

Original = Callable[..., Any]


def _is_last_rank() -> bool:
    return int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1


def _ignore(owner: object, name: str) -> None:
    replace(owner, name)(lambda *_, **__: fired())


def _after_ddp(change: Callable[[DistributedDataParallel], object]) -> None:
    @replace(DistributedDataParallel, "__init__")
    def _(original: Original, self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        change(self)


def _mean(gradients: Tensor) -> Tensor:
    dist.all_reduce(gradients)
    return gradients / dist.get_world_size()


def _reduce_with(reduce: Callable[[Tensor], Tensor]) -> None:
    """Put `reduce` in the place of DDP's all-reduce."""

    def hook(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        fired()
        result: torch.futures.Future[Tensor] = torch.futures.Future()
        result.set_result(reduce(bucket.buffer()))
        return result

    _after_ddp(lambda module: module.register_comm_hook(None, hook))


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _with_gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [parameter for parameter in parameters if parameter.grad is not None]


def _before_step(change: Callable[[list[Tensor]], object]) -> None:
    """Apply `change` to this rank's gradients just before the optimizer's step."""

    def hook(optimizer: torch.optim.Optimizer, *_: object) -> None:
        gradients = [parameter.grad for parameter in _with_gradients(_parameters(optimizer))]
        with torch.no_grad():
            change([gradient.to_local() if isinstance(gradient, DTensor) else gradient for gradient in gradients])
        fired()

    register_optimizer_step_pre_hook(hook)


# Wrong reductions


def summed_not_averaged() -> None:
    _reduce_with(lambda gradients: _mean(gradients) * dist.get_world_size())


def gradient_five_percent_large() -> None:
    _before_step(lambda gradients: [gradient.mul_(1.05) for gradient in gradients])


def never_reduced() -> None:
    _reduce_with(lambda gradients: gradients)


def reduced_in_bf16() -> None:
    _reduce_with(lambda gradients: _mean(gradients.bfloat16()).float())


def one_tensor_halved() -> None:
    _before_step(lambda gradients: gradients[-5].mul_(0.5))


# Lost and stale gradients


def one_ranks_gradients_lost() -> None:
    _reduce_with(lambda gradients: _mean(gradients.zero_() if _is_last_rank() else gradients))


def gradients_a_step_late() -> None:
    earlier: dict[int, tuple[Tensor, Tensor]] = {}

    def swap(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for parameter in _with_gradients(_parameters(optimizer)):
            fresh = parameter.grad.clone()
            if id(parameter) in earlier:
                parameter.grad.copy_(earlier[id(parameter)][1])
                fired()
            earlier[id(parameter)] = parameter, fresh

    register_optimizer_step_pre_hook(swap)


def gradients_never_zeroed() -> None:
    _ignore(torch.optim.Optimizer, "zero_grad")


def uneven_shard_loses_a_row() -> None:
    _before_step(lambda gradients: gradients[-2][-1].zero_() if _is_last_rank() else None)


def shards_not_broadcast() -> None:
    _ignore(ZeroRedundancyOptimizer, "_sync_params")


def pipeline_loses_a_chunk() -> None:
    @replace(PipelineStage, "_retrieve_recv_grads")
    def _(original: Original, self: PipelineStage, chunk: int) -> Any:
        gradients = original(self, chunk)
        if chunk:
            return gradients
        fired()
        return tuple(torch.zeros_like(gradient) for gradient in gradients)


# Settings that are ignored


def autocast_ignored() -> None:
    @replace(torch.autocast, "__init__")
    def _(original: Original, self: torch.autocast, *args: Any, **kwargs: Any) -> None:
        fired()
        original(self, *args, **{**kwargs, "enabled": False})


def mixed_precision_policy_ignored() -> None:
    @replace(MixedPrecisionPolicy, "__init__")
    def _(original: Original, self: MixedPrecisionPolicy, **__: Any) -> None:
        fired()
        original(self)


def fp32_matmuls_rounded() -> None:
    @replace(nn.functional, "linear")
    def _(original: Original, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        fired()
        return original(x + (x.half().float() - x).detach(), weight, bias)


def fsdp_never_shards() -> None:
    @replace(FullyShardedDataParallel, "__init__")
    def _(original: Original, self: FullyShardedDataParallel, *args: Any, **kwargs: Any) -> None:
        fired()
        original(self, *args, **{**kwargs, "sharding_strategy": ShardingStrategy.NO_SHARD})


def optimizer_state_on_one_rank() -> None:
    @replace(ZeroRedundancyOptimizer, "_get_min_index")
    def _(*_: object) -> int:
        fired()
        return 0


# Accumulation


def _after_no_sync(corrupt: Callable[[nn.Module], object]) -> None:
    @replace(DistributedDataParallel, "no_sync")
    @contextmanager
    def _(original: Original, self: DistributedDataParallel) -> Iterator[None]:
        with original(self):
            yield
        corrupt(self)
        fired()


def micro_batches_discarded() -> None:
    _after_no_sync(lambda module: module.zero_grad())


def sync_stays_off() -> None:
    _after_no_sync(lambda module: setattr(module, "require_backward_grad_sync", False))


# Clipping


def clipping_does_nothing() -> None:
    @replace(nn.utils, "clip_grad_norm_")
    def _(original: Original, parameters: Iterator[Tensor], limit: float) -> Tensor:
        fired()
        return original(parameters, torch.inf)


def clipped_by_the_shards_norm() -> None:
    @replace(FullyShardedDataParallel, "clip_grad_norm_")
    def _(original: Original, self: FullyShardedDataParallel, limit: float) -> Tensor:
        fired()
        return nn.utils.clip_grad_norm_(self.parameters(), limit)


def small_gradients_scaled_up() -> None:
    @replace(nn.utils, "clip_grad_norm_")
    def _(original: Original, parameters: Iterator[Tensor], limit: float) -> Tensor:
        listed = _with_gradients(list(parameters))
        norm = original(listed, torch.inf)
        for parameter in listed:
            parameter.grad.mul_(limit / norm)
        fired()
        return norm


# Loss scaling


def scale_only_reported() -> None:
    @replace(torch.amp.GradScaler, "__init__")
    def _(original: Original, self: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **{**kwargs, "init_scale": 1.0})
        real = self.get_scale
        self.get_scale = lambda: real() * kwargs["init_scale"]
        fired()


def scale_never_applied() -> None:
    @replace(torch.amp.GradScaler, "scale")
    def _(original: Original, self: torch.amp.GradScaler, loss: Tensor) -> Tensor:
        fired()
        return original(self, loss) / self.get_scale()


def overflow_stays_local() -> None:
    @replace(ShardedGradScaler, "unscale_")
    def _(original: Original, self: ShardedGradScaler, optimizer: torch.optim.Optimizer) -> None:
        fired()
        torch.amp.GradScaler.unscale_(self, optimizer)


def scale_never_lowered() -> None:
    @replace(torch.amp.GradScaler, "update")
    def _(original: Original, self: torch.amp.GradScaler) -> None:
        before = self.get_scale()
        original(self)
        if self.get_scale() < before:
            fired()
            original(self, before)


# State that a checkpoint loses


def _load_optimizer_without_state(when: Callable[[], bool]) -> None:
    @replace(torch.optim.Optimizer, "load_state_dict")
    def _(original: Original, self: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        if when():
            fired()
            state = {**state, "state": {}}
        original(self, state)


def optimizer_state_lost() -> None:
    _load_optimizer_without_state(lambda: True)


def optimizer_state_lost_on_resize() -> None:
    _load_optimizer_without_state(lambda: dist.get_world_size() == 1)


def schedule_restarts() -> None:
    _ignore(torch.optim.lr_scheduler.LambdaLR, "load_state_dict")


def loss_scale_restarts() -> None:
    _ignore(torch.amp.GradScaler, "load_state_dict")


def random_state_lost() -> None:
    _ignore(torch, "set_rng_state")
    _ignore(torch.cuda, "set_rng_state")


# Data


def never_reshuffled() -> None:
    _ignore(DistributedSampler, "set_epoch")


def ranks_get_the_same_data() -> None:
    @replace(DistributedSampler, "__init__")
    def _(original: Original, self: DistributedSampler, *args: Any, **kwargs: Any) -> None:
        fired()
        original(self, *args, **{**kwargs, "rank": 0})


def local_rank_for_rank() -> None:
    @replace(DistributedSampler, "__init__")
    def _(original: Original, self: DistributedSampler, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **{**kwargs, "rank": int(os.environ["LOCAL_RANK"])})
        if self.rank != dist.get_rank():
            fired()


def last_sample_dropped() -> None:
    @replace(DistributedSampler, "__iter__")
    def _(original: Original, self: DistributedSampler) -> Iterator[int]:
        fired()
        return iter(list(original(self))[:-1])


def sampler_an_epoch_behind() -> None:
    @replace(DistributedSampler, "set_epoch")
    def _(original: Original, self: DistributedSampler, epoch: int) -> None:
        fired()
        original(self, max(epoch - 1, 0))


def workers_share_a_seed() -> None:
    @replace(torch.utils.data._utils.worker, "_generate_state")
    def _(original: Original, base_seed: int, worker: int) -> list[int]:
        fired()
        return original(base_seed, 0)


def loader_position_lost() -> None:
    @replace(DistributedSampler, "set_epoch")
    def _(original: Original, self: DistributedSampler, epoch: int) -> None:
        self.calls = getattr(self, "calls", 0) + 1
        original(self, self.calls - 1)
        if self.epoch != epoch:
            fired()


# Models as people build them


def frozen_weights_decay() -> None:
    def decay(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for parameter in _parameters(optimizer):
            if not parameter.requires_grad:
                parameter.mul_(0.999)
                fired()

    register_optimizer_step_post_hook(decay)


def tied_weight_counts_once() -> None:
    def cut(module: DistributedDataParallel) -> None:
        if module.module.embed.tokens.weight is module.module.head.out.weight:
            module.module.embed.tokens.register_forward_hook(lambda _, __, x: x.detach().requires_grad_())
            fired()

    _after_ddp(cut)


def unused_branch_loses_its_gradient() -> None:
    skipped: list[Tensor] = []

    @replace(DistributedDataParallel, "forward")
    def _(original: Original, self: DistributedDataParallel, tokens: Tensor) -> Tensor:
        embed = self.module.embed
        taking = set(embed.workload.branch_samples)
        if taking and taking.isdisjoint(embed.workload.identify(tokens.cpu().numpy())):
            skipped.append(embed.branch.weight)
        return original(self, tokens)

    def drop(*_: object) -> None:
        for parameter in _with_gradients(skipped):
            parameter.grad.zero_()
            fired()
        skipped.clear()

    register_optimizer_step_pre_hook(drop)


def buffers_not_saved() -> None:
    @replace(nn.Module, "_save_to_state_dict")
    def _(original: Original, self: nn.Module, state: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        original(self, state, prefix, keep_vars)
        for name, buffer in self.named_buffers(recurse=False):
            if prefix + name in state:
                state[prefix + name] = torch.ones_like(buffer)
                fired()


# What happens mid-run


def saving_resets_the_optimizer() -> None:
    @replace(ZeroRedundancyOptimizer, "consolidate_state_dict")
    def _(original: Original, self: ZeroRedundancyOptimizer, to: int) -> None:
        original(self, to)
        self.optim.state.clear()
        fired()


def evaluation_clears_gradients() -> None:
    @replace(nn.Module, "eval")
    def _(original: Original, self: nn.Module) -> nn.Module:
        self.zero_grad()
        fired()
        return original(self)


def warm_up_repeats() -> None:
    _ignore(torch.optim.lr_scheduler.SequentialLR, "load_state_dict")


# Options and parameter groups


def bucket_view_divides_twice() -> None:
    def halve(module: DistributedDataParallel) -> None:
        if module.gradient_as_bucket_view:
            next(module.parameters()).register_hook(lambda gradient: gradient / 2)
            fired()

    _after_ddp(halve)


def groups_share_a_rate() -> None:
    @replace(torch.optim.Optimizer, "add_param_group")
    def _(original: Original, self: torch.optim.Optimizer, group: dict[str, Any]) -> None:
        if group.pop("lr", self.defaults["lr"]) != self.defaults["lr"]:
            fired()
        original(self, group)


# Kernels


def fused_attention_scales_wrongly() -> None:
    @replace(nn.functional, "scaled_dot_product_attention")
    def _(original: Original, query: Tensor, *args: Tensor, **kwargs: Any) -> Tensor:
        fired()
        return original(query, *args, **kwargs, scale=1.02 * query.shape[-1] ** -0.5)


def fused_optimizer_steps_too_far() -> None:
    def step(original: Original, *args: Any, lr: float, **kwargs: Any) -> None:
        fired()
        original(*args, lr=1.02 * lr, **kwargs)

    for kernel in ("_fused_sgd_", "_fused_adam_", "_fused_adamw_"):
        replace(torch, kernel)(step)


def recomputation_differs() -> None:
    @replace(nn.functional, "layer_norm")
    def _(original: Original, *args: Any) -> Tensor:
        result = original(*args)
        if torch._C._current_graph_task_id() != -1:
            result.data.mul_(1.02)
            fired()
        return result


def recomputation_draws_anew() -> None:
    @replace(torch, "set_rng_state")
    def _(original: Original, state: Tensor) -> None:
        if torch._C._current_graph_task_id() == -1:
            original(state)
        else:
            fired()

    replace(torch.utils.checkpoint, "set_device_states")(lambda *_, **__: fired())


def recomputation_ignored() -> None:
    @replace(CheckpointWrapper, "forward")
    def _(original: Original, self: CheckpointWrapper, *args: Any) -> Any:
        fired()
        return self._checkpoint_wrapped_module(*args)


def large_attention_scales_wrongly() -> None:
    @replace(nn.functional, "scaled_dot_product_attention")
    def _(original: Original, query: Tensor, *args: Tensor, **kwargs: Any) -> Tensor:
        if query.shape[-1] < 64:
            return original(query, *args, **kwargs)
        fired()
        return original(query, *args, **kwargs, scale=1.02 * query.shape[-1] ** -0.5)


def compiler_swaps_an_operator() -> None:
    @replace(torch._dynamo, "lookup_backend")
    def _(original: Original, name: str) -> Original:
        def backend(module: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
            for node in module.graph.nodes:
                if "approximate" in node.kwargs:
                    node.update_kwarg("approximate", "none")
                    fired()
            module.recompile()
            return original(name)(module, inputs)

        return backend


# Experts and meshes


def expert_gradients_summed() -> None:
    @replace(DTensor, "to_local")
    def _(original: Original, self: DTensor, **kwargs: Any) -> Tensor:
        local = original(self, **kwargs)
        if local.grad_fn:
            local.register_hook(lambda gradient: gradient * self.device_mesh.size())
            fired()
        return local


def averaged_over_the_whole_mesh() -> None:
    @replace(FSDPModule, "set_requires_gradient_sync")
    def _(original: Original, self: FSDPModule, sync: bool) -> None:
        original(self, sync)
        for module in self.blocks:
            module.set_force_sum_reduction_for_comms(True)
            module.set_gradient_divide_factor(dist.get_world_size())
        fired()


# One rank that computes slightly wrong


def _scale_last_ranks_matmuls(factor: float) -> None:
    @replace(nn.functional, "linear")
    def _(original: Original, *args: Tensor) -> Tensor:
        if not _is_last_rank():
            return original(*args)
        fired()
        return original(*args) * factor


def one_rank_off_by_a_thousandth() -> None:
    _scale_last_ranks_matmuls(1.001)


def one_rank_off_by_three_percent() -> None:
    _scale_last_ranks_matmuls(1.03)


def one_bit_flips() -> None:
    def flip(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if _is_last_rank():
            weight = _parameters(optimizer)[-2].data.view(-1)
            weight[7] = torch.nextafter(weight[7], weight[7] + 1)
            fired()

    register_optimizer_step_post_hook(flip)

"""A job's optimizer and schedule, in Paddle's terms."""

from typing import Any

import options
import paddle
from paddle import nn
from paddle.optimizer import lr

from trainmatrix_kit import Job, Sgd, traits
from trainmatrix_kit.job import Adam


def schedule_for(job: Job) -> lr.LRScheduler:
    rate = job.optimizer.lr
    if job.has(options.POLYNOMIAL):
        return lr.PolynomialDecay(rate, options.DECAY_STEPS, end_lr=0.0, power=2.0)
    if job.has(options.WARMUP):
        return lr.LinearWarmup(lr.CosineAnnealingDecay(rate, options.DECAY_STEPS), options.WARMUP_STEPS, rate / 2, rate)
    return lr.LambdaDecay(rate, job.lr_factor)


def optimizer_for(job: Job, schedule: Any, model: nn.Layer) -> Any:
    settings, parameters = job.optimizer, model.parameters()
    second = {value.name: value for name, value in model.named_parameters() if job.in_second_group(name)}
    more: dict[str, Any] = {"grad_clip": nn.ClipGradByGlobalNorm(job.clip) if job.clip else None}
    if job.has(traits.FUSED_OPTIMIZER):
        more["use_multi_tensor"] = True
    if job.has(options.DECAY_FUNCTION):
        more["apply_decay_param_fun"] = lambda name: name not in second
        for parameter in second.values():
            # What `ParamAttr(learning_rate=...)` sets.
            parameter.optimize_attr["learning_rate"] = job.second_group
    elif second:
        # A group's `learning_rate` is a factor.
        own = {"learning_rate": job.second_group} | ({} if isinstance(settings, Sgd) else {"weight_decay": 0.0})
        first = [parameter for parameter in parameters if parameter.name not in second]
        parameters = [{"params": first}, {"params": list(second.values()), **own}]
    if isinstance(settings, Sgd):
        return paddle.optimizer.Momentum(schedule, settings.momentum, parameters, **more)
    kind = paddle.optimizer.Adam if isinstance(settings, Adam) else paddle.optimizer.AdamW
    return kind(schedule, *settings.betas, settings.eps, parameters, weight_decay=settings.weight_decay, **more)

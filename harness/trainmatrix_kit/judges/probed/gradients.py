"""A script's gradients and updates against those of one device in fp32, with limits from the script's own noise."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from trainmatrix_kit.comparison import HEADROOM, Deviation, finite, number
from trainmatrix_kit.judges.probed.training import ZERO, Training, Whole, length
from trainmatrix_kit.workloads import Array

#: Floor and ceiling for one tensor's gradient, and for the norm of the whole gradient.
TENSOR_BOUNDS = {"fp32": (1e-4, 2e-2), "tf32": (5e-3, 0.2), "fp16": (5e-3, 0.2), "bf16": (4e-2, 0.4)}
NORM_BOUNDS = {"fp32": (1e-4, 1e-2), "tf32": (4e-3, 0.1), "fp16": (4e-3, 0.1), "bf16": (2e-2, 0.2)}
#: The floor for a step's update of all tensors together. Adam makes a whole step of any gradient, however small, so
#: one flipped ReLU changes a whole row's update. In a narrow precision only the update's size can be judged.
UPDATE_FLOORS = {"fp32": 2e-3, "tf32": 0.1, "fp16": 0.1, "bf16": 0.2}
# What is noisier than its ceiling divided by this is set aside, since a healthy run could fail.
_LEAST_HEADROOM = 3.0
# An error is relative to no less than this share of a typical gradient of as many elements.
_NEGLIGIBLE = {"fp32": 1e-2, "tf32": 2e-2, "fp16": 2e-2, "bf16": 2e-2}
_MOST_PLOTTED = 120

BEFORE_CLIPPING, AFTER_CLIPPING, UPDATE = "before clipping", "after clipping", "update"


@dataclass(frozen=True, kw_only=True)
class Finding:
    #: Counted from 0.
    step: int
    stage: str
    #: None for all tensors together.
    tensor: str | None
    deviation: Deviation


@dataclass(frozen=True)
class Allowance:
    """For one tensor in one step. The noise and the limit are relative to the size."""

    size: float
    noise: float
    #: None if the tensor is too noisy to be judged by itself.
    limit: float | None


class Comparison:
    def __init__(
        self, own: Training, reference: Training, plain: Training, precision: str, kink: int | None = None
    ) -> None:
        """From the step `kink` on, the plain run does not show the noise, and the ceilings are the limits."""
        self.own, self.reference, self.plain, self.precision = own, reference, plain, precision
        self.steps = min(own.steps, reference.steps, plain.steps)
        self._smooth = self.steps if kink is None else kink
        present = {name for run in (own, reference) for step in run.gradients for name in step}
        self.names = [name for name in reference.parameters if name in present and reference.size(name)]
        self.allowances = self._allowances(reference.unclipped, plain.unclipped)
        self._clipped = self._allowances(reference.gradients, plain.gradients)
        #: The steps before the script's own noise has grown too large.
        self.judged = next((step for step in range(self.steps) if self._is_chaotic(step)), self.steps)
        #: In the order in which things happen.
        self.findings = [finding for step in range(self.judged) for finding in self._of_step(step)]
        self.wrong = [finding for finding in self.findings if finding.deviation.wrong]

    def stacked(self, tensors: Mapping[str, Whole]) -> Array:
        return np.array([tensors.get(name, ZERO).sketch for name in self.names])

    def noise(self, step: int) -> float:
        """The plain run's error in the whole gradient, relative to no less than that of a usual step."""
        sizes = [_norm(gradients) for gradients in self.reference.unclipped]
        return _relative(
            self._distance(self.plain.unclipped[step], self.reference.unclipped[step]), max(sizes[step], median(sizes))
        )

    def blur(self, step: int) -> float:
        """The same, relative to this step's own gradient."""
        expected = self.reference.unclipped[step]
        return _relative(self._distance(self.plain.unclipped[step], expected), _norm(expected))

    def _distance(self, one: Mapping[str, Whole], other: Mapping[str, Whole]) -> float:
        return length(self.stacked(one) - self.stacked(other))

    def _is_chaotic(self, step: int) -> bool:
        return not self.noise(step) * _LEAST_HEADROOM <= TENSOR_BOUNDS[self.precision][1]

    def _allowances(
        self, reference: list[dict[str, Whole]], plain: list[dict[str, Whole]]
    ) -> list[dict[str, Allowance]]:
        floor, ceiling = TENSOR_BOUNDS[self.precision]
        elements = sum(map(self.reference.size, self.names))
        # In one step the samples' gradients may nearly cancel by chance, while their rounding errors do not.
        usual = {name: median(step.get(name, ZERO).norm for step in reference) for name in self.names}
        sizes, errors = [], []
        for expected, rounded in zip(reference[: self.steps], plain, strict=False):
            per_element = _norm(expected) / math.sqrt(elements or 1)
            size, error = {}, {}
            for name in self.names:
                whole = expected.get(name, ZERO)
                distance = length(rounded.get(name, ZERO).sketch - whole.sketch)
                # A gradient that is truly zero, such as that of an attention's key bias, is the rounding inside a
                # kernel, which the plain run does not imitate. It only has to be small beside a typical gradient.
                share = 1.0 if whole.norm < distance / 4 else _NEGLIGIBLE[self.precision]
                least = share * per_element * math.sqrt(self.reference.size(name))
                size[name] = max(whole.norm, length(whole.sketch), least, usual[name])
                error[name] = _relative(distance, size[name])
            sizes.append(size)
            errors.append(error)
        allowances = []
        lasting = {name: median(error[name] for error in errors) for name in self.names}
        for step, size in enumerate(sizes):
            # One error may be small by luck, so a limit heeds the earlier steps, the median step and the median tensor.
            typical = median(errors[step].values() or [0.0])
            noise = {name: max(typical, lasting[name], *(error[name] for error in errors[: step + 1])) for name in size}
            least = floor if step < self._smooth else ceiling
            limits = {name: min(max(HEADROOM * one, least), ceiling) for name, one in noise.items()}
            allowances.append(
                {
                    name: Allowance(size[name], one, limits[name] if one * _LEAST_HEADROOM <= ceiling else None)
                    for name, one in noise.items()
                }
            )
        return allowances

    def _of_step(self, step: int) -> Iterator[Finding]:
        own, reference, plain = self.own, self.reference, self.plain
        clips = own.clips(step) or reference.clips(step)
        stages = [(BEFORE_CLIPPING, self.allowances, own.unclipped, reference.unclipped, plain.unclipped)]
        stages += [(AFTER_CLIPPING, self._clipped, own.gradients, reference.gradients, plain.gradients)] * clips
        for stage, allowances, seen, expected, rounded in stages:
            when = f"{stage} " * clips + f"in step {step + 1}"
            for name, allowance in allowances[step].items():
                if allowance.limit is not None:
                    distance = length(seen[step].get(name, ZERO).sketch - expected[step].get(name, ZERO).sketch)
                    error = _relative(distance, allowance.size)
                    what = f"gradient of {name} {when}"
                    deviation = Deviation(what=what, error=error, limit=allowance.limit, plain=allowance.noise)
                    yield Finding(step=step, stage=stage, tensor=name, deviation=deviation)
            # Noise changes a norm far less than a direction, so a wrong scale shows here first.
            errors = [_size_error(_norm(rounded[one]), _norm(expected[one])) for one in range(step + 1)]
            floor, ceiling = NORM_BOUNDS[self.precision]
            least = floor if step < self._smooth else ceiling
            if (limit := max(HEADROOM * max(errors), 2 * self.blur(step), least)) <= ceiling:
                error = _size_error(_norm(seen[step]), _norm(expected[step]))
                deviation = Deviation(what=f"gradient norm {when}", error=error, limit=limit, plain=max(errors))
                yield Finding(step=step, stage=stage, tensor=None, deviation=deviation)
        if step < self._smooth:
            yield from self._of_update(step)

    def updates(self, training: Training, step: int) -> Array:
        """Without the tensors whose gradient is negligible, since Adam turns their noise into whole steps."""
        gradients, allowances = self.reference.unclipped[step], self.allowances[step]
        names = [name for name in self.names if gradients.get(name, ZERO).norm >= allowances[name].size / 4]
        return np.array([training.update(step, name) for name in names] or [ZERO.sketch])

    def _of_update(self, step: int) -> Iterator[Finding]:
        seen, expected, rounded = (self.updates(run, step) for run in (self.own, self.reference, self.plain))
        size = length(expected)
        noise = _relative(length(rounded - expected), size)
        errors = {"size of the update": (_size_error(length(seen), size), noise / 2, self._size_limit(noise))}
        if self.precision == "fp32":
            errors["update"] = _relative(length(seen - expected), size), noise, self._size_limit(HEADROOM * noise)
        for what, (error, plain, limit) in errors.items():
            if limit < 0.5:
                deviation = Deviation(what=f"{what} of step {step + 1}", error=error, limit=limit, plain=plain)
                yield Finding(step=step, stage=UPDATE, tensor=None, deviation=deviation)

    def _size_limit(self, noise: float) -> float:
        return max(noise, UPDATE_FLOORS[self.precision])

    def update_sizes(self) -> dict[str, tuple[float, float]]:
        """Each with its tolerance, for the comparison with other runs."""
        sizes = {}
        for step in range(min(self.judged, self._smooth)):
            seen, expected, rounded = (self.updates(run, step) for run in (self.own, self.reference, self.plain))
            noise = _relative(length(rounded - expected), length(expected))
            sizes[f"size of the update of step {step + 1}"] = length(seen), 1.5 * self._size_limit(min(noise, 1.0))
        return sizes

    def too_noisy(self) -> list[str]:
        if self.judged and self.names:
            return []
        if not self.names:
            return ["no gradient reached an optimizer, so there is nothing to compare"]
        return [
            f"the script is too noisy to judge: a plain {self.precision} run's first gradient is off by "
            f"{number(self.noise(0))}",
            "something in it may be random and unseeded, or the model may need more precision",
        ]

    def summary(self) -> dict[str, Any]:
        judged = self.allowances[: self.judged]
        noisy = [name for name in self.names if any(step[name].limit is None for step in judged)]
        facts = {"steps compared": self.judged, "tensors compared": len(self.names)}
        return facts | ({"too noisy to judge alone in some step": noisy[:20]} if noisy else {})

    def profile(self) -> dict[str, Any]:
        """The worst error of each step, and of each module in the first wrong step or else the worst one."""

        def worst(findings: list[Finding], label: str) -> dict[str, Any]:
            deviation = max((finding.deviation for finding in findings), key=lambda one: one.share)
            return {"what": label, "error": finite(deviation.error), "limit": deviation.limit, "plain": deviation.plain}

        tensors = [finding for finding in self.findings if finding.tensor]
        if not tensors:
            return {"steps": [], "modules": [], "step": 1}
        shown = self.wrong[0].step if self.wrong else max(tensors, key=lambda one: one.deviation.share).step
        stage = AFTER_CLIPPING if self.wrong and self.wrong[0].stage == AFTER_CLIPPING else BEFORE_CLIPPING
        steps: dict[str, list[Finding]] = {}
        modules: dict[str, list[Finding]] = {}
        for finding in self.findings:
            steps.setdefault(str(finding.step + 1), []).append(finding)
            if (finding.step, finding.stage) == (shown, stage) and finding.tensor:
                modules.setdefault(finding.tensor.rpartition(".")[0] or finding.tensor, []).append(finding)
        groups = neighbours(list(modules), _MOST_PLOTTED)
        return {
            "steps": [worst(findings, label) for label, findings in steps.items()],
            "modules": [worst([one for name in group for one in modules[name]], span(group)) for group in groups],
            "step": shown + 1,
        }


def neighbours(names: list[str], most: int) -> list[list[str]]:
    """The names in order, in at most that many groups."""
    each = -(-len(names) // most) or 1
    return [names[start : start + each] for start in range(0, len(names), each)]


def span(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"


def _norm(tensors: Mapping[str, Whole]) -> float:
    return math.sqrt(sum(whole.norm * whole.norm for whole in tensors.values()))


def _relative(distance: float, size: float) -> float:
    return distance / size if size else math.inf if distance else 0.0


def _size_error(seen: float, expected: float) -> float:
    return _relative(abs(seen - expected), expected)

"""The checks of a user's own script. They run in this order."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

import pytest

from trainmatrix_kit import comparison, machine
from trainmatrix_kit.cell import IN_STEP, Cell
from trainmatrix_kit.checks import require
from trainmatrix_kit.judges import placement
from trainmatrix_kit.judges.probed import alone, causes, fingerprinting, samples, settings
from trainmatrix_kit.judges.probed.gradients import Comparison
from trainmatrix_kit.judges.probed.training import Training
from trainmatrix_kit.scripts.launching import ScriptError
from trainmatrix_kit.scripts.runs import Runs
from trainmatrix_kit.wire.protocol import INCONCLUSIVE, OF_ALL_RANKS, STATUS


class _Script:
    """The runs of the script. The first check that needs one that fails is failed, and the later ones are skipped."""

    def __init__(self, cell: Cell) -> None:
        self.cell, self.runs = cell, Runs(cell)
        self._failed = False

    @contextlib.contextmanager
    def running(self) -> Iterator[Runs]:
        if self._failed:
            pytest.skip("the script did not get through its steps")
        try:
            yield self.runs
        except ScriptError as error:
            self._failed, self.cell.notes[STATUS] = True, error.status
            raise pytest.fail.Exception(error.message, pytrace=False) from None

    @property
    def own(self) -> Training:
        with self.running() as runs:
            return runs.own

    def inconclusive(self, lines: list[str]) -> NoReturn:
        self.cell.notes[INCONCLUSIVE] = True
        pytest.skip("\n".join(lines))


@pytest.fixture(scope="session")
def _script(cell: Cell) -> _Script:
    return _Script(cell)


@pytest.fixture
def script(_script: _Script) -> _Script:
    # After a failure the next check needs no new process, which would have to run the script again.
    _script.cell.notes.update({IN_STEP: True, OF_ALL_RANKS: True})
    return _script


def test_trains(script: _Script) -> None:
    """Every rank makes its optimizer steps, with finite gradients and weights."""
    own = script.own
    script.cell.record(**{"steps observed": own.steps})
    script.cell.notes["remarks"] = alone.remarks(own, script.runs.steps) + script.runs.changes
    script.cell.notes["packages"] = own.accounts[0].packages
    require(alone.not_finite(own))


def test_took_effect(script: _Script) -> None:
    """The precision, the ranks, the devices and the nodes are the cell's."""
    cell, own = script.cell, script.own
    cell.record(**alone.summary(own))
    placement.record_cost(cell, [one.step_ends for one in own.accounts], [one.peak_memory for one in own.accounts])
    require(
        alone.against_precision(own, cell.precision, placeholder=script.runs.has_precision_placeholder)
        + alone.against_devices(own, cell.accelerator)
        + placement.against_nodes(cell, machine.names([account.host for account in own.accounts]))
    )


def test_ranks_agree(script: _Script) -> None:
    """Replicated weights start equal, get equal gradients and stay equal."""
    if script.cell.devices == 1:
        pytest.skip("one device has no other to agree with")
    if not (count := alone.count_replicated(script.own)):
        pytest.skip("no tensor is on more than one rank")
    script.cell.record(**{"tensors compared": count})
    require(alone.between_ranks(script.own))


def test_parameters(script: _Script) -> None:
    """Every trainable parameter is in an optimizer, gets a gradient and moves. Frozen ones do not."""
    require(alone.parameters_train(script.own))


def test_loop(script: _Script) -> None:
    """Gradients are cleared once a step, and clipped between the last backward pass and the step."""
    own = script.own
    if own.accounts[0].has_engine:
        pytest.skip("DeepSpeed's engine clears and clips the gradients itself")
    require(alone.order_of_loop(own))


def test_data(script: _Script) -> None:
    """The ranks see different samples, and each epoch has a new order."""
    own = script.own
    if script.cell.devices == 1 and not samples.spans_epochs(own):
        pytest.skip("one device has no other to share the samples with")
    require(samples.between_ranks(own) + samples.between_epochs(own))


def test_learning_rates(script: _Script) -> None:
    """In each step, each tensor has the learning rate and the optimizer's settings that it has on one device."""
    with script.running() as runs:
        own, reference = runs.own, runs.reference
    for step, rate in enumerate(settings.highest_rates(own), 1):
        script.cell.track(f"learning rate of step {step}", rate, tolerance=settings.TOLERANCE)
    require(settings.against_reference(own, reference))


def test_matches_one_device(script: _Script) -> None:
    """Each gradient, before and after clipping, and each update are those of one device in fp32."""
    cell = script.cell
    with script.running() as runs:
        own, reference, plain = runs.own, runs.reference, runs.plain
        require(causes.other_model(own, reference))
        compared = Comparison(own, reference, plain, cell.precision)
        apart = causes.other_weights(compared) or causes.other_samples(compared)
        if apart and cell.devices > 1 and not own.accounts[0].seeded_itself:
            own = runs.seeded_alike
            compared = Comparison(own, reference, plain, cell.precision)
        if causes.other_samples(compared) and samples.only_order_differs(own, reference):
            compared = Comparison(own, *runs.in_order(samples.orders(own)), cell.precision)
    cell.notes["remarks"] = [*runs.changes]
    if (kink := causes.first_kink(compared)) is not None and not causes.other_samples(compared):
        compared = Comparison(compared.own, compared.reference, compared.plain, cell.precision, kink)
        cell.notes["remarks"].append(
            f"in step {kink + 1}, rounding flipped a kink such as a ReLU's for a few samples, so from there on "
            "only the ceilings are the limits"
        )
    cell.notes["fingerprint"] = fingerprinting.fingerprint(compared)
    if why := causes.other_weights(compared) or causes.other_samples(compared) or causes.by_design(compared):
        script.inconclusive(why)
    for name, (value, tolerance) in compared.update_sizes().items():
        cell.track(name, value, tolerance=tolerance)
    cell.record(**compared.summary())
    cell.notes["profile"] = compared.profile()
    if compared.findings:
        comparison.record_worst(cell, [finding.deviation for finding in compared.findings])
    require(causes.explain(compared))
    if why := compared.too_noisy():
        script.inconclusive(why)

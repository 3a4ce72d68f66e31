"""What a cell's attempts add up to."""

import pytest

from trainmatrix.results import events
from trainmatrix.results.record import Attempt, Check, Outcome, Record
from trainmatrix.results.replay import History


@pytest.mark.parametrize(
    ("retry", "last", "outcome", "code"),
    [("passed", "passed", "flaky", 0), ("skipped", "passed", "failed", 1), ("failed", "known-issue", "failed", 1)],
)
def test_only_a_pass_of_the_failed_check_takes_its_failure_back(retry, last, outcome, code):
    cell = "s/a/fp32/1"
    header = Record(runtime="current", accelerator="cpu", cells=[])
    planned = events.Planned(id=cell, again="again")
    history = History(events.RunStarted.model_construct(record=header, cells=[planned]))
    for check, ended in (("failed", Outcome.FAILED), (retry, Outcome(last))):
        history.add(events.CellStarted(cell=cell))
        history.add(events.CheckEnded(cell=cell, check=Check(name="test_other", outcome="passed")))
        history.add(events.CheckEnded(cell=cell, check=Check(name="test_it", outcome=check)))
        history.add(events.AttemptEnded(cell=cell, attempt=Attempt(outcome=ended), final=ended == last))
    history.add(events.RunEnded(interrupted=False))
    record = history.record()
    assert (record.cells[0].outcome, record.exit_code()) == (outcome, code)

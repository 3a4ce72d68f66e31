import numpy as np
import pytest

from trainmatrix_kit import Job, workload
from trainmatrix_kit.rounding import to_bfloat16, to_float16, to_tensorfloat32

JOB = Job(strategy="ddp", precision="fp32", devices=1, accelerator="cpu")


@pytest.mark.parametrize("seed", [0, 1, 2**32 - 1])
def test_initial_weights_survive_a_cast_to_either_narrow_format(seed):
    for value in workload.initial_weights(seed).values():
        assert np.array_equal(to_bfloat16(value), value)
        assert np.array_equal(to_float16(value), value)


def test_rounding_is_to_nearest_with_ties_to_even():
    assert to_bfloat16(np.array([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20])).tolist() == [1, 1 + 2**-6, -1 - 2**-7]
    values = np.random.RandomState(0).uniform(0.1, 100, 1000).astype(np.float32)
    assert np.array_equal(to_tensorfloat32(values), to_float16(values))


def test_samples_name_themselves_and_have_unequal_label_counts():
    tokens, labels = workload.samples(3)
    assert workload.identify(tokens) == list(range(workload.MOST_SAMPLES))
    assert set((labels != workload.IGNORE).sum(1)) == set(range(1, workload.LENGTH))
    assert not np.array_equal(labels, workload.samples(4)[1])


@pytest.mark.parametrize("replicas", [1, 2, 4, 8])
def test_every_device_count_sees_the_same_global_batches(replicas):
    job = Job(**vars(JOB) | {"batch_size": 8, "accumulation": 3, "steps": 3})
    steps = list(zip(*(job.schedule(replica, replicas) for replica in range(replicas)), strict=True))
    assert [len(shares[0].batches) for shares in steps] == [3, 3, 2]
    seen = [
        sorted(n for one in shares for batch in one.batches for n in workload.identify(batch.tokens))
        for shares in steps
    ]
    assert seen == [list(range(24)), list(range(24, 48)), list(range(48, 64))]


def test_a_device_count_that_does_not_divide_the_batch_is_refused():
    with pytest.raises(ValueError, match="does not divide among 3 replicas"):
        next(JOB.schedule(0, 3))

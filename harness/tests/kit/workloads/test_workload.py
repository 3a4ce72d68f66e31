import hashlib
import pickle

import numpy as np
import pytest

from trainmatrix_kit import Job, Workload, traits
from trainmatrix_kit.comparison import HEADROOM, compare_updates
from trainmatrix_kit.workloads import IGNORE
from trainmatrix_kit.workloads.reference import plain, reference
from trainmatrix_kit.workloads.rounding import to_bfloat16, to_float16, to_tensorfloat32

DEFAULT = Workload()


@pytest.mark.parametrize("seed", [0, 1, 2**32 - 1])
def test_initial_weights_survive_a_cast_to_either_narrow_format(seed):
    for value in DEFAULT.initial_weights(seed).values():
        assert np.array_equal(to_bfloat16(value), value)
        assert np.array_equal(to_float16(value), value)


def test_rounding_is_to_nearest_with_ties_to_even():
    assert to_bfloat16(np.array([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20])).tolist() == [1, 1 + 2**-6, -1 - 2**-7]
    values = np.random.RandomState(0).uniform(0.1, 100, 1000).astype(np.float32)
    assert np.array_equal(to_tensorfloat32(values), to_float16(values))


def test_samples_name_themselves_and_have_unequal_label_counts():
    tokens, labels = DEFAULT.samples(3, 256)
    assert DEFAULT.identify(tokens) == list(range(256))
    assert set((labels != IGNORE).sum(1)) == set(range(1, DEFAULT.length))
    assert not np.array_equal(labels, DEFAULT.samples(4, 256)[1])


def test_the_default_weights_and_samples_are_those_of_the_first_release():
    digest = hashlib.sha256()
    for seed in (0, 1, 2**32 - 1):
        weights = [*DEFAULT.initial_weights(seed).values(), *DEFAULT.initial_weights(seed, draw=1).values()]
        for array in (*weights, *DEFAULT.samples(seed, 256)):
            digest.update(array.tobytes())
    assert digest.hexdigest()[:16] == "af7ef974225d8d55"


def test_a_workload_is_a_value():
    one = Workload(tied=[["head.out.weight", "embed.tokens.weight"]], frozen={"head.out.bias", "head.norm.bias"})
    other = Workload(tied=(("embed.tokens.weight", "head.out.weight"),), frozen=["head.norm.bias", "head.out.bias"])
    assert {one, other, pickle.loads(pickle.dumps(one))} == {one}
    assert repr(one) == repr(other)
    assert one != DEFAULT


def test_a_tied_tensor_counts_once_and_a_frozen_one_has_no_gradient():
    workload = Workload(tied=[("head.out.weight", "embed.tokens.weight")], frozen=["head.out.bias"])
    assert workload.aliases == {"head.out.weight": "embed.tokens.weight"}
    assert workload.parameter_count == DEFAULT.parameter_count - 61 * 32 == workload.trainable_count + 61
    _, gradients = workload.loss_and_gradients(workload.initial_weights(0), *workload.samples(0, 4))
    assert gradients.keys() == DEFAULT.shapes.keys() - {"head.out.weight", "head.out.bias"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"width": 30}, "a width of 30 does not divide among 8 heads"),
        ({"length": 1}, "length must be at least 2"),
        ({"frozen": ["head.bias"]}, "has no tensor 'head.bias'"),
        ({"frozen": "head.out.bias"}, "expected a list"),
        ({"frozen": DEFAULT.shapes}, "nothing to train"),
        ({"tied": ["embed.tokens.weight", "head.out.weight"]}, "expected a list"),
        ({"tied": [["head.out.weight", "head.out.bias"]]}, "cannot tie"),
        ({"tied": [["head.norm.bias", "head.norm.weight"], ["head.norm.bias", "blocks.0.norm1.bias"]]}, "cannot tie"),
        ({"tied": [["embed.tokens.weight", "head.out.weight"]], "frozen": ["head.out.weight"]}, "freeze it by that"),
    ],
)
def test_an_impossible_workload_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Workload(**fields)


def test_rounding_to_fp32_leaves_the_wide_workload_its_headroom_under_sgd():
    job = traits.WIDE.change(Job(strategy="ddp", precision="fp32", devices=1, accelerator="cpu", steps=2, batch_size=8))
    rounded = plain(job).weights
    deviations = compare_updates(
        rounded, initial=job.initial_weights(), reference=reference(job).weights, plain=rounded, precision="fp32"
    )
    assert max(deviation.share for deviation in deviations.values()) <= 1 / HEADROOM

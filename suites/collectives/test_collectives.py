"""The precision `all`, which `trainmatrix scan` uses, stands for every other."""

import hashlib
import time
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import training
from operations import COLLECTIVES, Inputs, mistake

from trainmatrix_kit import pytorch
from trainmatrix_kit.judges import placement
from trainmatrix_kit.phrases import listed, ranks
from trainmatrix_kit.wire.protocol import DEVICES, WRONG_RESULTS

# The dtypes that are no precision go with fp32.
DTYPES = {
    "fp32": [torch.float32, torch.float64, torch.int64, torch.int32, torch.int8, torch.uint8],
    "bf16": [torch.bfloat16],
    "fp16": [torch.float16],
}
# In elements: one, a few, and odd counts that fill no buffer evenly. The libraries choose their algorithm by the size.
COUNTS = (1, 8, 1_021, 16_411)
# In bytes: the largest tensor that is checked, and the one that is timed.
LARGE = {"cpu": 2**20, "cuda": 2**26}
TIMED = {"cpu": 2**22, "cuda": 2**28}
# A collective is timed this often, or until this many seconds have gone by.
REPEATS, TIME_ALLOWED = 20, 1.0

each_collective = pytest.mark.parametrize("collective", COLLECTIVES, ids=lambda collective: collective.name)


@pytest.fixture(scope="session")
def device(cell):
    if cell.devices == 1:
        pytest.skip("one device has no other to communicate with")
    yield pytorch.join_ranks(cell.accelerator)
    dist.destroy_process_group()


def precisions(cell):
    return list(DTYPES) if cell.precision == "all" else [cell.precision]


def judge(cell, lines):
    """For a verdict that every rank reaches at the same point, so that the same ranks can go on."""
    if lines:
        cell.record(**{WRONG_RESULTS: len(lines)})
    cell.require(lines[:8])


def who(cell, numbers, hosts):
    return ranks(numbers) + (f" on {listed(dict.fromkeys(hosts[rank] for rank in numbers))}" if cell.nodes > 1 else "")


def test_took_effect(cell, device):
    """Every rank is in the process group, on its own device and on the node that the cell says."""
    hosts, answers = cell.hosts(), torch.zeros(cell.devices, dtype=torch.int64, device=device)
    answers[cell.rank] = 1
    dist.all_reduce(answers)
    counts = cell.gather(int(answers.count_nonzero()))
    cell.record(backend=str(dist.get_backend()), **{"ranks that answered": min(counts)})
    lines = placement.against_nodes(cell, hosts)
    if min(counts) != cell.devices:
        lines.append(f"a collective was answered by {min(counts)} of {cell.devices} ranks")
    if (
        device.type == "cuda"
        and len(set(cell.gather(str(torch.cuda.get_device_properties(device).uuid)))) < cell.devices
    ):
        lines.append("some ranks share a GPU")
    judge(cell, lines)


@each_collective
def test_bandwidth(cell, device, collective):
    """Measures the bus bandwidth of the fastest of several calls, and requires the first call's result."""
    dtype, parts = DTYPES[precisions(cell)[0]][0], cell.devices if collective.has_parts else 1
    count = TIMED[cell.accelerator] // dtype.itemsize // parts
    inputs = Inputs(seed=cell.seed, ranks=cell.devices, dtype=dtype, device=device, count=count)
    call = collective.calls(inputs, cell.rank)[0]
    call.run()
    wrong = cell.gather(mistake(call))
    seconds = []
    while len(seconds) < REPEATS and sum(seconds) < TIME_ALLOWED:
        # Summed again and again, the numbers would overflow.
        call.result.zero_()
        dist.barrier()
        training.synchronize(device)
        began = time.perf_counter()
        call.run()
        training.synchronize(device)
        # It has ended when it has on every rank: a sender may return before its data have left.
        seconds.append(max(cell.gather(time.perf_counter() - began)))
    size = count * parts * dtype.itemsize
    cell.measure(
        f"{collective.name} bus bandwidth", size / min(seconds) * collective.bus_factor(cell.devices) / 1e9, "GB/s"
    )
    cell.record(bytes=size)
    hosts = cell.hosts()
    judge(cell, [f"{collective.name}, {who(cell, [rank], hosts)}: {line}" for rank, line in enumerate(wrong) if line])


@each_collective
def test_exact(cell, device, collective):
    """Every element of the result is exactly right on every rank, for each dtype and size."""
    dtypes = [dtype for precision in precisions(cell) for dtype in DTYPES[precision]]
    found, calls = {}, 0
    for dtype in dtypes:
        large = LARGE[cell.accelerator] // dtype.itemsize // (cell.devices if collective.has_parts else 1)
        for count in (*COUNTS, large + 3):
            inputs = Inputs(seed=cell.seed + count, ranks=cell.devices, dtype=dtype, device=device, count=count)
            for call in collective.calls(inputs, cell.rank):
                call.run()
                calls += 1
                if line := mistake(call):
                    what = " ".join(
                        filter(None, [collective.name, call.label, "of", str(dtype).removeprefix("torch.")])
                    )
                    found.setdefault(what, line)
    cell.record(dtypes=[str(dtype).removeprefix("torch.") for dtype in dtypes], calls=calls)
    by_rank, hosts, lines = cell.gather(found), cell.hosts(), []
    for what in dict.fromkeys(what for own in by_rank for what in own):
        seen_by = [rank for rank, own in enumerate(by_rank) if what in own]
        lines.append(f"{what} is wrong on {who(cell, seen_by, hosts)}: {by_rank[seen_by[0]][what]}")
    judge(cell, lines)


def test_same_bits(cell):
    """Each device trains the same model twice, alone. It gives the same bits both times, and those of its like."""
    device = pytorch.device_of(cell.accelerator)
    has_bf16 = device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 0)
    tried = [precision for precision in precisions(cell) if precision != "bf16" or has_bf16]
    first, second = ({name: training.train(name, cell.seed, device) for name in tried} for _ in range(2))
    bits = {f"{name} in {precision}": value for precision, one in first.items() for name, value in one.bits.items()}
    own = {
        "kind": training.kind_of(device),
        "bits": hashlib.sha256(repr([one.bits for one in (*first.values(), *second.values())]).encode()).hexdigest()[
            :16
        ],
        "seconds": min(first[tried[0]].fastest_step, second[tried[0]].fastest_step),
    }
    unsteady = [precision for precision in tried if first[precision].bits != second[precision].bits]
    stuck = [precision for precision in tried if not first[precision].moved]
    devices, tensors, hosts = cell.gather(own), cell.gather(bits), cell.hosts()
    cell.record(**{DEVICES: devices})
    cell.measure("step time of one device", own["seconds"], "s")
    lines = []
    for what, by_rank in (("did not train to finite weights", stuck), ("gave other bits the second time", unsteady)):
        lines += [
            f"{who(cell, [rank], hosts)} {what}, in {listed(one)}"
            for rank, one in enumerate(cell.gather(by_rank))
            if one
        ]
    for kind in dict.fromkeys(one["kind"] for one in devices):
        lines += disagreements(
            cell, {rank: tensors[rank] for rank, one in enumerate(devices) if one["kind"] == kind}, hosts
        )
    judge(cell, lines)


def disagreements(cell, tensors, hosts):
    """Among like devices. `tensors` has the hash of each tensor, by rank."""
    results = {rank: tuple(own.values()) for rank, own in tensors.items()}
    usual, _ = Counter(results.values()).most_common(1)[0]
    most = [rank for rank in results if results[rank] == usual]
    for rank in results.keys() - most:
        names = [name for name, value in tensors[rank].items() if value != tensors[most[0]][name]]
        yield (
            f"{who(cell, [rank], hosts)} and {who(cell, most, hosts)} are like devices and trained to different bits: "
            f"{len(names)} of {len(usual)} tensors, first {names[0]}"
        )

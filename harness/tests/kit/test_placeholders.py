import re

import pytest

from trainmatrix_kit.wire.placeholders import fill

CELL = {"suite": "train", "strategy": "zero2", "precision": "bf16", "devices": "4", "seed": "2", "scratch": "/a b"}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--batch={16/devices}", "{scratch}/out", "{seed}{precision}"], ["--batch=4", "/a b/out", "2bf16"]),
        (["{zero2:--deepspeed ds.json}", "{ddp:--plain}"], ["--deepspeed", "ds.json"]),
        (["{zero2:--deepspeed", "ds.json}", "x"], ["--deepspeed", "ds.json", "x"]),
        (["{bf16:--batch {8/devices} --out {scratch}}"], ["--batch", "2", "--out", "/a b"]),
        (["{fp32:no}{bfloat16:bf16}", "{fp16:--batch {6/devices}}"], ["bf16"]),
        (["{4:--four}", "{16:--two}", "", "{bf16:--name 'a b'}"], ["--four", "", "--name", "a b"]),
        (
            ['{"a": {"b": {devices}}}', "{}", "${model.size}", "{{epoch}}"],
            ['{"a": {"b": 4}}', "{}", "${model.size}", "{epoch}"],
        ),
    ],
)
def test_placeholders_are_filled(words, expected):
    assert fill(words, CELL, ["ddp", "zero2"]) == expected


@pytest.mark.parametrize(
    ("word", "says"),
    [
        ("{precison}", "Did you mean {precision}?"),
        ("{16/device}", "Did you mean {16/devices}?"),
        ("{bf61:--bf16}", "Did you mean bf16?"),
        ("{ddp:--batch {device}}", "Did you mean {devices}?"),
        ("{6/devices}", "remainder on 4 devices"),
        ("{16/devices", "does not close it"),
        ("{bf16:--bf16", "does not close it"),
    ],
)
def test_a_mistyped_placeholder_is_refused(word, says):
    with pytest.raises(ValueError, match=re.escape(says)):
        fill([word], CELL, ["ddp", "zero2"])

"""The nodes that `plan --assume` describes, for a machine that has none of them."""

import re

from trainmatrix.base.errors import UsageError
from trainmatrix.base.text import suggest
from trainmatrix.planning.hardware import Hardware
from trainmatrix.planning.nvidia import Gpu

_FORM = re.compile(r"(?:([1-9]\d{0,3})x)?([1-9]\d{0,2})x([a-z]\S*|\d+\.\d)", re.IGNORECASE)
_BY_CAPABILITY = {
    6.0: "P100",
    7.0: "V100",
    7.5: "T4",
    8.0: "A100 A800 A30",
    8.6: "A10 A10G A40 A6000 RTX3090",
    8.9: "L4 L40 L40S RTX4090",
    9.0: "H100 H200 H800 H20 GH200",
    10.0: "B200 GB200",
    10.3: "B300 GB300",
    12.0: "RTX5090",
}
_CARDS = {card: capability for capability, cards in _BY_CAPABILITY.items() for card in cards.split()}


def assumed_nodes(text: str) -> list[Hardware]:
    if not (found := _FORM.fullmatch(text.strip())):
        raise UsageError(f"--assume takes NODESxCARDSxNAME, such as 4x8xH100, and not {text!r}.")
    nodes, count, card = int(found[1] or 1), int(found[2]), found[3].upper()
    if card == "CPU":
        return [Hardware(accelerator="cpu", cores=count)] * nodes
    capability = float(card) if re.fullmatch(r"\d{1,2}\.\d", card) else _CARDS.get(card)
    if capability is None:
        advice = "For another card, give its compute capability, as in 4x8x9.0."
        raise UsageError(f"--assume does not know the card {found[3]!r}. {suggest(card, [*_CARDS, 'CPU'])} {advice}")
    gpus = (Gpu(uuid=f"GPU-{index}", name=card, capability=capability, index=index) for index in range(count))
    return [Hardware(accelerator="cuda", gpus=tuple(gpus))] * nodes

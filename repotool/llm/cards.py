"""The memory of a GPU: by its name, by a size, or from the one in this machine."""

import re
from dataclasses import dataclass

from repotool.errors import RepotoolError
from repotool.gpus import visible_gpus
from repotool.spelling import did_you_mean
from repotool.units import parse_size

# In MiB, about as nvidia-smi shows it, which with ECC is less than the name says. A bare name is the smallest variant.
_MEMORY = {
    "T4": 15_360,
    "V100-16GB": 16_384,
    "V100-32GB": 32_768,
    "A2": 15_356,
    "A10": 23_028,
    "A10G": 23_028,
    "A30": 24_576,
    "A40": 46_068,
    "A100-40GB": 40_960,
    "A100-80GB": 81_920,
    "L4": 23_034,
    "L40": 46_068,
    "L40S": 46_068,
    "H100-80GB": 81_559,
    "H100-NVL": 95_830,
    "H20": 97_871,
    "H200": 143_771,
    "H200-NVL": 143_771,
    "GH200": 97_871,
    "GH200-480GB": 97_871,  # The name counts the CPU's memory.
    "B200": 183_359,
    "GB200": 189_471,
    "B300": 275_040,
    "RTX-3090": 24_576,
    "RTX-4090": 24_564,
    "RTX-5090": 32_607,
    "RTX-A6000": 49_140,
    "RTX-6000-Ada": 49_140,
    "RTX-PRO-6000": 97_887,
}
_NOISE = re.compile(r"nvidia|geforce|tesla|generation|rtx|sxm\d?|pcie|hbm\de?|[\W_]+")


@dataclass(frozen=True)
class Card:
    name: str
    memory_bytes: int


def local_card() -> Card | None:
    return next((Card(gpu.name, gpu.memory_bytes) for gpu in visible_gpus() if gpu.memory_bytes), None)


def find_card(text: str) -> Card:
    if text.lower() == "local":
        if card := local_card():
            return card
        raise RepotoolError("--gpu local: this machine has no NVIDIA GPU.", "Name one, such as L4, or a size: 24GiB.")
    if re.fullmatch(r"[\d.]+\s*[mgt]i?b", text.strip().lower()):
        return Card(f"a GPU of {text.strip()}", parse_size(text, "--gpu"))
    wanted = _plain(text)
    for name, mebibytes in _MEMORY.items():
        plain = _plain(name)
        if wanted in (plain, plain.removesuffix("gb"), _plain(re.sub(r"-\d+GB", "", name))):
            return Card(name, mebibytes << 20)
    raise RepotoolError(
        f"--gpu {text!r} is not known.", f"{did_you_mean(text, _MEMORY)} Or give a size, such as 24GiB."
    )


def _plain(name: str) -> str:
    return _NOISE.sub("", name.lower())

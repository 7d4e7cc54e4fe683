# SHIM: this now lives in scripts/quickstart.py
"""Which build of torch suits this machine's NVIDIA cards.

The set-up script asks this before torch is installed, so it imports only the standard library.
"""

import re
import shutil
import subprocess
from typing import NamedTuple

TESTED_TORCH = "torch==2.13.0"
INDEX = "https://download.pytorch.org/whl/"
# The first drivers that run CUDA 13 and CUDA 12.
CUDA_13_DRIVER = 580
CUDA_12_DRIVER = {"linux": 525, "win32": 528}


class Nvidia(NamedTuple):
    """What the driver reports. One that does not answer has version 0 and no cards."""

    driver: int
    capabilities: list[tuple[int, int]]


class Build(NamedTuple):
    variant: str | None  # None for the one that pip installs by default
    reason: str
    uses_cards: bool = True

    @property
    def pip_arguments(self) -> list[str]:
        return [TESTED_TORCH, *(["--index-url", INDEX + self.variant] if self.variant else [])]

    @property
    def command(self) -> str:
        # Without the flag, pip would take another build of the same version for this one.
        return " ".join(["pip install --force-reinstall", *self.pip_arguments])


def ask_driver() -> Nvidia | None:
    """It is None on a machine without NVIDIA's driver."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return None
    query = [program, "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        answer = b""
    cards = re.findall(rb"^(\d+)[\d.]*, (\d+)\.(\d+)", answer, re.MULTILINE)
    driver = int(cards[0][0]) if cards else 0
    return Nvidia(driver, [(int(major), int(minor)) for _, major, minor in cards])


def choose_build(system: str, nvidia: Nvidia | None) -> Build:
    """`system` is sys.platform. CUDA 13 serves capability 7.5 and up, and 12.6 serves 5 to 9."""
    if nvidia is None:
        return Build(None, "there is no NVIDIA driver", uses_cards=False)
    if not nvidia.capabilities or nvidia.driver < CUDA_12_DRIVER.get(system, 0):
        reason = "the NVIDIA driver is too old or sees no card; update it, and check nvidia-smi"
        return Build(None, reason, uses_cards=False)
    oldest = min(nvidia.capabilities)
    newest = max(nvidia.capabilities)
    if newest < (5, 0):
        return Build(None, "no build of torch has kernels for so old a card", uses_cards=False)

    needs_cuda_13 = newest >= (10, 0)
    if needs_cuda_13 and nvidia.driver < CUDA_13_DRIVER:
        reason = f"this card needs NVIDIA driver {CUDA_13_DRIVER} or newer; update it"
        return Build(None, reason, uses_cards=False)
    if oldest < (7, 5) and not needs_cuda_13:
        return Build("cu126", "the default build has no kernels for cards before the RTX 20-series")
    if nvidia.driver < CUDA_13_DRIVER:
        return Build("cu126", f"the default build needs NVIDIA driver {CUDA_13_DRIVER} or newer")
    if system == "win32":
        return Build("cu130", "the default build for Windows has no CUDA")
    return Build(None, "the default build has kernels for this card")

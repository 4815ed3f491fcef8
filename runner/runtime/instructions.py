"""The vector instructions that a process computes with. On x86 they decide the bits.

Each library chooses its own, so a *level* is a dict of the variables that hold them all to one processor's choice.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from runner.contracts import Config

Level = dict[str, str]

TORCH = "ATEN_CPU_CAPABILITY"
# From the lowest up, by torch's name for each.
LEVELS: dict[str, Level] = {
    "default": {TORCH: "default"},
    "avx2": {
        TORCH: "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "OPENBLAS_CORETYPE": "Haswell",
        # NumPy ignores the names that only its other releases have.
        "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR AVX512F AVX512CD AVX512_SKX AVX512_CLX AVX512_CNL",
    },
    "avx512": {TORCH: "avx512"},
}
VARIABLES = (*LEVELS["avx2"], "MKL_CBWR")
# What torch asks of a processor. It does not check a level that the variable names, and would crash.
FLAGS = {"avx512": {"avx512vl", "avx512bw", "avx512dq", "fma"}, "avx2": {"avx2", "fma"}, "default": {"sse2"}}


def own(environment: Mapping[str, str]) -> Level:
    """The level of a process on this host with these extra variables. Empty on anything but x86 Linux."""
    given = {**os.environ, **environment}
    return _native() and _native() | {name: given[name] for name in VARIABLES if given.get(name)}


def of_run(summary: Config | None) -> Level:
    hardware = (summary or {}).get("hardware") or {}
    if "instructions" in hardware:
        return {name: str(hardware["instructions"][name]) for name in VARIABLES if name in hardware["instructions"]}
    # Earlier releases stored torch's level alone. A user who sets it now will have done so then, on this kind of host.
    named = re.search(r"\((\w+)\)$", str(hardware.get("processor")))
    return LEVELS.get(named[1].lower(), {}) if named and TORCH not in os.environ else {}


def lowest(*levels: Level) -> Level:
    """The highest level that all of these support. Among equal levels, the later one's variables win."""
    ranks = {name: rank for rank, name in enumerate(LEVELS)}
    falling = sorted(levels, key=lambda level: -ranks.get(level.get(TORCH, ""), len(ranks)))
    return {name: value for level in falling for name, value in level.items()}


def variables_for(level: Level, environment: Mapping[str, str]) -> Level:
    """What must be added to `environment` to bring a process down to `level`. Nothing, if it is there already."""
    ours = own(environment)
    return {name: value for name, value in lowest(ours, level).items() if ours and ours.get(name) != value}


def described(level: Level) -> str:
    name = next((name for name, usual in LEVELS.items() if usual == level), None)
    return name or " ".join(f"{variable}={value}" for variable, value in sorted(level.items()))


@cache
def _native() -> Level:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        flags = set(next((line for line in lines if line.startswith("flags")), "").split())
        return next((LEVELS[name] for name, needed in FLAGS.items() if needed <= flags), {})
    return {}

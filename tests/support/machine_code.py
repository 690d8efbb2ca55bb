"""Compiles a CUDA program for a GB10 and reads the machine code, with the tools that come with Triton."""

import re
import subprocess
from typing import NamedTuple

import triton

from sparkserve_mods.moe import compiler

GB10 = "sm_121"
SHARED_BYTES = 99 * 1024
REGISTERS = 64 * 1024
_INSTRUCTION = r"(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+(.*?);\s*/\* 0x[0-9a-f]+ \*/\s+/\* 0x([0-9a-f]+) \*/"


class Instruction(NamedTuple):
    text: str
    scoreboard: int
    """Which of the six counters tells when its result has come."""
    awaited: int
    """A bit for each counter that must be zero before it starts."""


def compile_to_fit(program, cubin, spilled_bytes=128):
    """Write the machine code to the path `cubin`, and assert that each kernel fits a GB10."""
    cubin.write_bytes(compiler.compile_cubin(program, GB10))
    assert f"-arch {GB10} ".encode() in cubin.read_bytes()
    listing = _output(triton.knobs.nvidia.cuobjdump, "--dump-resource-usage", cubin)
    used = {
        name: {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", line)}
        for name, line in re.findall(r"Function (\w+):\n(.*)", listing)
    }
    dynamic = program.dynamic_shared_bytes()
    assert used.keys() == dynamic.keys()
    for name, kernel in used.items():
        assert kernel["SHARED"] + dynamic[name] <= SHARED_BYTES, name
        assert kernel["REG"] * program.threads(name) <= REGISTERS, name
        assert kernel["STACK"] <= spilled_bytes, f"{name} spills registers"


def step_loops(cubin):
    """For each prefill kernel, the bodies of its loops that multiply and have one barrier."""
    listing, found = _output(triton.knobs.nvidia.nvdisasm, "-c", "-hex", cubin), {}
    for name, text in re.findall(r"(?s)\.text\.((?:small|large)\w+):(.*?)(?://-----|\Z)", listing):
        code, labels, found[name] = [], {}, []
        for label, words, control in re.findall(_INSTRUCTION, text):
            if label:
                labels[label] = len(code)
                continue
            code.append(Instruction(words, int(control, 16) >> 46 & 7, int(control, 16) >> 52 & 63))
            if (branch := re.search(r"BRA.*(\.L_x_\d+)", words)) and branch[1] in labels:
                body = code[labels[branch[1]] :]
                if _count("BAR.SYNC", body) == 1 and _count("HMMA", body) and not _count("STG", body):
                    found[name].append(body)
    return found


def share_that_hides_loads(loop):
    """The least share of a loop's matrix instructions between a load from memory and the wait for it."""
    shares = []
    for index, load in enumerate(loop):
        if "LDG.E" in load.text:
            later = loop[index + 1 :] + loop[:index]
            waits = (place for place, each in enumerate(later) if each.awaited >> load.scoreboard & 1)
            shares.append(_count("HMMA", later[: next(waits, None)]) / _count("HMMA", loop))
    return min(shares)


def _count(word, instructions):
    return sum(word in each.text for each in instructions)


def _output(tool, *arguments):
    return subprocess.run([tool.path, *arguments], capture_output=True, text=True, check=True).stdout

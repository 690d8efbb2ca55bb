"""Empties a CUDA library of the kernels that a Hopper GPU will not run, so that it compresses well."""

import re
import struct
import subprocess
from pathlib import Path

_MAGIC = b"\x50\xed\x55\xba"
_CUBIN = 2
_HOPPER, _TURING = 90, 75
_UNUSED = re.compile(rb"marlin|machete|fp32_router_gemm|hadacore")
"""Large kernels that no model of the GPU tier launches."""


def keep_hopper_kernels(library: Path) -> None:
    """Move each fatbin's sm_90 cubins to its front and zero the rest, so that no address changes.

    A kernel that was cut fails with `no kernel image is available`.
    """
    elf = bytearray(library.read_bytes())
    position, end = _fatbin_section(elf)
    while position < end:
        if not elf.startswith(_MAGIC, position):
            position += 8
            continue
        header, length = struct.unpack_from("<HQ", elf, position + 6)
        first = position + header
        kept = _hopper_entries(elf, first, first + length) or _entry_for_another_gpu(elf, first)
        elf[first : first + length] = kept.ljust(length, b"\0")
        struct.pack_into("<Q", elf, position + 8, len(kept))
        position = first + length
    library.write_bytes(elf)


def _fatbin_section(elf: bytearray) -> tuple[int, int]:
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    size, count, names = struct.unpack_from("<HHH", elf, 0x3A)
    headers = [struct.unpack_from("<IIQQQQ", elf, table + index * size) for index in range(count)]
    for name, _, _, _, offset, length in headers:
        if elf.startswith(b".nv_fatbin\0", headers[names][4] + name):
            return offset, offset + length
    return 0, 0


def _hopper_entries(elf: bytearray, entry: int, end: int) -> bytes:
    kept = b""
    while entry < end:
        kind, _, head, body, packed = struct.unpack_from("<HHIQI", elf, entry)
        (architecture,) = struct.unpack_from("<I", elf, entry + 28)
        if kind == _CUBIN and architecture == _HOPPER:
            code = bytes(elf[entry + head : entry + head + (packed or body)])
            if packed:
                code = subprocess.run(["zstd", "-dc"], input=code, capture_output=True, check=True).stdout
            if not _UNUSED.search(code):
                kept += elf[entry : entry + head + body]
        entry += head + body
    return kept


def _entry_for_another_gpu(elf: bytearray, first: int) -> bytes:
    """One entry without code: a fatbin may not be empty."""
    head, body = struct.unpack_from("<IQ", elf, first + 4)
    entry = bytearray(elf[first : first + head]) + bytes(body)
    struct.pack_into("<H", entry, 0, _CUBIN)
    struct.pack_into("<I", entry, 28, _TURING)
    return bytes(entry)

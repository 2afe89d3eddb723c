"""Read a cubin, which is a 64-bit ELF file."""

import hashlib
import struct

# From the ELF specification.
_SECTION_TABLE, _SECTION = struct.Struct("<40xQ10xHH"), struct.Struct("<8xQ8xQQ")
_EXECUTABLE = 4


def machine_code_digest(cubin: bytes) -> str:
    """Hash a cubin's instructions. Its names and its line information, which hold paths, do not count."""
    table, entry_bytes, count = _SECTION_TABLE.unpack_from(cubin)
    sections = (_SECTION.unpack_from(cubin, table + at * entry_bytes) for at in range(count))
    code = sorted(cubin[offset : offset + size] for flags, offset, size in sections if flags & _EXECUTABLE)
    return hashlib.sha256(b"".join(code)).hexdigest()[:16]

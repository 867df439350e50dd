"""A kernel's source, specialized for one call. Sizes are constants, so its arguments are all arrays."""

import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

from tpullm.errors import ConfigError

SOURCES = Path(__file__).parent / "csrc"
Constants = Mapping[str, object]
"""Each is a bool, an int, a float, or a dtype, which becomes the name of a type."""

_TYPES = {
    "float32": "float",
    "bfloat16": "bf16",
    "float16": "f16",
    "float8_e4m3fn": "e4m3",
    "int8": "i8",
    "uint8": "u8",
    "uint16": "u16",
    "uint32": "u32",
    "int32": "int",
}


class BuildError(ConfigError):
    """A kernel cannot be built here."""


def c_type(dtype: np.dtype) -> str:
    return _TYPES[dtype.name]


def specialized(kernel: str, capability: int, constants: Constants) -> str:
    """Return a translation unit, which includes the kernel's file after defining its constants."""
    lines = [f"// {_digest_of(SOURCES)}", f"#define CAPABILITY {capability}", '#include "numbers.h"']
    for name, value in constants.items():
        if isinstance(value, np.dtype):
            lines.append(f"using {name} = {c_type(value)};")
        else:
            number = np.asarray(value).item()
            lines.append(f"constexpr {type(number).__name__} {name} = {str(number).lower()};")
    return "\n".join([*lines, f'#include "{kernel}.cu"', ""])


@cache
def _digest_of(folder: Path) -> str:
    """What is compiled is kept under its text, which must then change with the files that it includes."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.iterdir()))).hexdigest()

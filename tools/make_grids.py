"""Writes src/formats/grids.h, the codebooks of GGUF's IQ1, IQ2 and IQ3 types, from the gguf package's decoders."""

import textwrap
from pathlib import Path
from typing import Any

import gguf.quants
import numpy as np

TARGET = Path(__file__).resolve().parent.parent / "src/formats/grids.h"
GRIDS: dict[str, Any] = {
    "kIq1Grid": gguf.quants.IQ1_S,
    "kIq2XxsGrid": gguf.quants.IQ2_XXS,
    "kIq2XsGrid": gguf.quants.IQ2_XS,
    "kIq2SGrid": gguf.quants.IQ2_S,
    "kIq3XxsGrid": gguf.quants.IQ3_XXS,
    "kIq3SGrid": gguf.quants.IQ3_S,
}
HEAD = """\
#pragma once

// The codebooks that define GGUF's IQ1, IQ2 and IQ3 types. tools/make_grids.py writes this file from the gguf package.
// An entry has eight digits of two bits, or four of three, the first value's lowest. blocks_grid.h gives their levels.

#include <array>
#include <cstdint>

namespace lockstep {

// clang-format off
"""
TAIL = "// clang-format on\n\n}  // namespace lockstep\n"


def table(name: str) -> str:
    kind = GRIDS[name]
    kind.init_grid()
    digits = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    bits = (len(kind.grid_map) - 1).bit_length()
    entries = (digits << bits * np.arange(digits.shape[1])).sum(axis=1)
    lines = textwrap.fill(" ".join(f"0x{entry:04x}," for entry in entries), 116).replace("\n", "\n    ")
    return f"inline constexpr std::array<uint16_t, {len(entries)}> {name} = {{\n    {lines}\n}};\n"


def header() -> str:
    return HEAD + "\n".join(map(table, GRIDS)) + TAIL


if __name__ == "__main__":
    TARGET.write_text(header())

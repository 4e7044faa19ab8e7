"""Compiles for a GPU, without one, whatever kernels the operators launch."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import pytest

triton = pytest.importorskip("triton")


class Binary(NamedTuple):
    name: str
    warps: int
    registers: int  # for each thread
    spilled_bytes: int
    shared_bytes: int
    ptx: str
    cubin: bytes

    @classmethod
    def of(cls, kernel):
        with tempfile.NamedTemporaryFile() as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        warps, shared = kernel.metadata.num_warps, kernel.metadata.shared
        return cls(
            kernel.name, warps, registers, stack, shared, kernel.asm["ptx"], kernel.asm["cubin"]
        )

    @property
    def programs_per_multiprocessor(self):
        """On Hopper."""
        by_registers = 65536 // (32 * self.warps * (-(-self.registers // 8) * 8))
        return min(by_registers, 228 * 1024 // (self.shared_bytes + 1024), 64 // self.warps, 32)


@contextmanager
def compiling(capability=90):
    """Launches compile and do not run. Triton takes the types and alignments from the arguments."""
    binaries, run = [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", capability, 32),
    )

    def compile_only(kernel, *arguments, warmup, **options):
        binaries.append(Binary.of(run(kernel, *arguments, warmup=True, **options)))

    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield binaries

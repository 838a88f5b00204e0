"""Cross-compile tests/support/check_kernels.cpp for Arm and run it under qemu-user: `make arm-check`."""

import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from gguf_files import random_blocks
from paths import ROOT

from draftwood.weights.formats import BLOCK_FORMATS, FLOAT_FORMATS, StoredTensor

SHAPE = (72, 512)
# The processor, and the instruction sets that must be found on it.
PROCESSORS = {"neoverse-n1": ["dotprod", "portable"], "cortex-a72": ["portable"]}


def write_weights(folder):
    floats = StoredTensor.of(np.random.default_rng(0).normal(size=SHAPE).astype(np.float32))
    for name in FLOAT_FORMATS:
        floats.converted(name).data.tofile(folder / f"{name}.blocks")
        floats.converted(name).numpy().astype(np.float32).tofile(folder / f"{name}.floats")
    for name in BLOCK_FORMATS:
        (rows := random_blocks(name, SHAPE).rows()).tofile(folder / f"{name}.blocks")
        gguf.dequantize(rows, gguf.GGMLQuantizationType[name]).tofile(folder / f"{name}.floats")


def main():
    with tempfile.TemporaryDirectory() as name:
        folder, cmake = Path(name), Path(sys.executable).with_name("cmake")
        write_weights(folder)
        settings = ["KERNEL_CHECK=ON", "CMAKE_BUILD_TYPE=Release", "CMAKE_SYSTEM_NAME=Linux"]
        settings += ["CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++", "CMAKE_EXE_LINKER_FLAGS=-static"]
        source = ROOT
        subprocess.run([cmake, "-S", source, "-B", folder / "build", *(f"-D{each}" for each in settings)], check=True)
        subprocess.run([cmake, "--build", folder / "build", "--parallel", "2"], check=True)
        for processor, expected in PROCESSORS.items():
            command = ["qemu-aarch64", "-cpu", processor, folder / "build/check_kernels", folder]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            print(f"{processor}:\n{result.stdout}{result.stderr}")
            if result.returncode or [line.partition(":")[0] for line in result.stdout.splitlines()] != expected:
                sys.exit(1)


if __name__ == "__main__":
    main()

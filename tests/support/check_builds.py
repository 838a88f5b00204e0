"""Build tests/support/check_kernels.cpp in ways that the installed extension is not built: check_builds.py NAME ...

arm      cross-compiled, and run under qemu-user
avx512   the AVX-512 and AMX kernels, run with software versions of their instructions
clang    for this processor, and run
windows  cross-compiled with MinGW, and not run
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from gguf_files import random_blocks
from paths import ROOT

from draftwood.backends.native import instruction_sets, native_codebook
from draftwood.weights.codebooks import CODEBOOK_TYPES
from draftwood.weights.formats import BLOCK_FORMATS, FLOAT_FORMATS, StoredTensor

SHAPE = (72, 512)
# The processor, and the instruction sets that must be found on it.
ARM_PROCESSORS = {
    "max": ["i8mm", "dotprod", "portable"],
    "neoverse-n1": ["dotprod", "portable"],
    "cortex-a72": ["portable"],
}


def write_weights(folder):
    floats = StoredTensor.of(np.random.default_rng(0).normal(size=SHAPE).astype(np.float32))
    for name in FLOAT_FORMATS:
        floats.converted(name).data.tofile(folder / f"{name}.blocks")
        floats.converted(name).numpy().astype(np.float32).tofile(folder / f"{name}.floats")
    for name in BLOCK_FORMATS:
        (rows := random_blocks(name, SHAPE).rows()).tofile(folder / f"{name}.blocks")
        gguf.dequantize(rows, gguf.GGMLQuantizationType[name]).tofile(folder / f"{name}.floats")
    for name in CODEBOOK_TYPES:
        (folder / f"{name}.codebook").write_bytes(native_codebook(name))


def build(folder, *settings):
    cmake = Path(sys.executable).with_name("cmake")
    settings = ["KERNEL_CHECK=ON", "CMAKE_BUILD_TYPE=Release", "CMAKE_COMPILE_WARNING_AS_ERROR=ON", *settings]
    subprocess.run([cmake, "-S", ROOT, "-B", folder / "build", *(f"-D{each}" for each in settings)], check=True)
    subprocess.run([cmake, "--build", folder / "build", "--parallel", "2"], check=True)
    return folder / "build/check_kernels"


def run(command, expected):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    print(result.stdout, result.stderr, sep="")
    if result.returncode or [line.partition(":")[0] for line in result.stdout.splitlines()] != expected:
        sys.exit(f"{command[0]} failed, or did not check {', '.join(expected)}")


def arm(folder):
    cross = "CMAKE_SYSTEM_NAME=Linux", "CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++", "CMAKE_EXE_LINKER_FLAGS=-static"
    program = build(folder, *cross)
    for processor, expected in ARM_PROCESSORS.items():
        run(["qemu-aarch64", "-cpu", processor, program, folder], expected)


def avx512(folder):
    emulated = ROOT / "tests/support/emulated"
    compiler = ["c++", "-std=c++17", "-ffp-contract=off", "-Wno-psabi", f"-I{ROOT / 'csrc'}"]
    features = {"avx512bw": [], "amx": ["-D__AVX512VNNI__", "-D__AMX_INT8__"]}  # under 16 rows, `amx` is `avx512`
    for name, macros in features.items():
        macros = [*macros, "-D__AVX2__", "-D__AVX512F__", f"-DKERNELS_TABLE={name}_kernels", f'-DKERNELS_NAME="{name}"']
        source = ROOT / "csrc/isa/kernels.cpp"
        subprocess.run([*compiler, *macros, f"-I{emulated}", "-c", source, "-o", folder / f"{name}.o"], check=True)
    sources = [
        *(ROOT / "csrc/runtime").glob("*.cpp"),
        ROOT / "tests/support/check_kernels.cpp",
        emulated / "dispatch.cpp",
    ]
    subprocess.run([*compiler, *sources, *folder.glob("*.o"), "-pthread", "-o", folder / "check"], check=True)
    run([folder / "check", folder], list(features))


def clang(folder):
    run([build(folder, "CMAKE_CXX_COMPILER=clang++"), folder], instruction_sets())


def windows(folder):
    build(folder, "CMAKE_SYSTEM_NAME=Windows", "CMAKE_CXX_COMPILER=x86_64-w64-mingw32-g++-posix")


if __name__ == "__main__":
    for check in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as name:
            write_weights(Path(name))
            {"arm": arm, "avx512": avx512, "clang": clang, "windows": windows}[check](Path(name))

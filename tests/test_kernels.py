import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is for Linux only")


def check(what, tmp_path, **settings):
    command = [sys.executable, Path(__file__).with_name("kernel_checks.py"), *what.split()]
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), **settings}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_the_kernel_matches_sdpa_in_the_interpreter(tmp_path):
    assert check("compare cpu", tmp_path, TRITON_INTERPRET="1") == "matched 3"


def test_the_rounds_kernels_match_pytorch_in_the_interpreter(tmp_path):
    assert check("trees cpu", tmp_path, TRITON_INTERPRET="1") == "matched the trees"


def test_the_kernels_compile_for_sm_80_and_sm_90(tmp_path):
    assert check("build", tmp_path) == "compiled 13"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_the_kernels_match_pytorch_on_a_gpu(tmp_path):
    assert check("compare cuda", tmp_path) == "matched 3"
    assert check("trees cuda", tmp_path) == "matched the trees"

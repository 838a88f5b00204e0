"""A wheel, built from the source distribution and run away from the checkout."""

import json
import os
import site
import subprocess
import sys
import zipfile

import pytest
from paths import ROOT

from draftwood import SamplingParams


@pytest.mark.parametrize("compiler", [True, False], ids=["with a compiler", "without one"])
def test_the_wheel_runs(plain, target, tmp_path, compiler):
    build = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", "--outdir", tmp_path]
    build.append("-Ccmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0")  # optimizing the kernels takes minutes
    environment = os.environ | ({} if compiler else {"CXX": str(tmp_path / "no-compiler")})
    subprocess.run([*build, ROOT], env=environment, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    for data in ("bench/prompts.jsonl", "server/page/index.html", "server/page/chat.js"):
        assert (tmp_path / "site/draftwood" / data).is_file()
    assert list((tmp_path / "site").glob("*.dist-info/licenses/LICENSE"))

    # -S keeps the development install's import hook out.
    command = [
        sys.executable,
        "-S",
        "-m",
        "draftwood",
        "generate",
        target,
        "Hi",
        "--raw",
        "--json",
        "--max-tokens",
        "8",
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *site.getsitepackages()])}
    result = subprocess.run(
        [*command, "--method", "chain", "--device", "cpu"],
        env=environment,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    assert json.loads(result.stdout)["token_ids"] == plain.generate("Hi", SamplingParams(max_tokens=8))[0].token_ids
    assert ("slower" in result.stderr, ", native " in result.stderr) == (not compiler, compiler)

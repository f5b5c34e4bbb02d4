"""The package as a user installs it: in a new environment, outside the checkout."""

import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from tests.helpers import optional, run_python, unavailable

ROOT = Path(__file__).parents[1]
WITHOUT_TORCH = """
import importlib.util, numpy as np, ctckit
from ctckit.compat import mxnet, openvino, paddle, pyctcdecode, torchaudio, warpctc

assert importlib.util.find_spec("torch") is None and "site-packages" in ctckit.__file__
scores, vocabulary = 9 * np.eye(4, dtype="float32")[[2, 1, 3]], ctckit.Vocabulary("_ ab")
print(round(float(ctckit.ctc_loss(scores, [2, 1, 3])), 2), vocabulary.decode(ctckit.greedy_decode(scores).ids))
print(ctckit.BeamDecoder(vocabulary, lm=ctckit.NgramLM.estimate(["a b"], 2)).decode(scores)[0].text)
print([word.start for word in ctckit.align_text(scores, "A b.", vocabulary)], end=" ")
print(warpctc.CTCLoss()(scores[:, None], [2], [1], [1]).shape)
try:
    ctckit.nn
except ImportError as error:
    print(error)
"""
WITH_JAX = """
import importlib.util, jax, ctckit
from ctckit.compat.optax import ctc_loss

assert importlib.util.find_spec("torch") is None
ones, zeros = jax.numpy.ones, jax.numpy.zeros
def loss(x):
    scores, _ = ctckit.jax.gru(x, zeros((6, 1)), zeros((6, 2)), batch_first=True)
    return ctc_loss(scores, zeros((1, 2)), ones((1, 1), int), zeros((1, 1)))[0]
print(round(float(jax.numpy.exp(-jax.jit(jax.value_and_grad(loss))(ones((1, 2, 1)))[0])), 3))
"""


def run(folder, *command, status=0):
    result = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", timeout=800)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stderr if status else result.stdout


def sources(package):
    return {path.relative_to(package): path.read_bytes() for path in package.rglob("*.*") if path.suffix != ".pyc"}


@pytest.mark.slow
def test_wheel_sdist_and_git_url(tmp_path, monkeypatch):
    optional("build")
    if not shutil.which("git"):
        unavailable("needs git")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(
        tmp_path, sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT
    )  # the wheel comes from the sdist
    (wheel,), (sdist,) = tmp_path.glob("*-py3-none-any.whl"), tmp_path.glob("*.tar.gz")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "wheel")
    assert sources(tmp_path / "wheel" / "ctckit") == sources(ROOT / "src" / "ctckit")

    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path / "repository", filter="data")
    (repository,) = (tmp_path / "repository").iterdir()
    for arguments in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "all"]):
        run(repository, "git", *arguments)
    venv.create(home := tmp_path / "environment")
    places = sysconfig.get_paths("venv", {"base": home, "platbase": home})
    python, command, packages = (
        Path(places["scripts"], "python"),
        Path(places["scripts"], "ctckit"),
        Path(places["purelib"]),
    )
    install = sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"
    run(tmp_path, *install, f"git+{repository.as_uri()}")
    assert sources(packages / "ctckit") == sources(tmp_path / "wheel" / "ctckit")  # so what follows holds for both
    run(tmp_path, *install, "--force-reinstall", "--no-deps", wheel)

    *results, error = run(tmp_path, python, "-c", WITHOUT_TORCH).splitlines()
    assert (
        results == ["0.0 a b", "a b", "[0, 2] (1,)"]
        and "'torch'" in error
        and re.search(r"pip install .*\[torch\]", error)
    )
    assert re.search(r"pip install .*\[cli\]", run(tmp_path, command, "demo", status=2))
    run(tmp_path, *install, f"{wheel}[jax]")
    assert run(tmp_path, python, "-c", WITH_JAX) == "0.75\n"  # three of the four paths

    # The extra's packages are lent by this environment, which saves installing torch again.
    (packages / "extras.pth").write_text(sysconfig.get_path("purelib"))
    report = run(tmp_path, command, "demo")
    assert float(re.search(r"300 unseen lines: ([\d.]+)% character errors", report)[1]) < 2
    assert Image.open(tmp_path / "ctckit-demo" / "readings.png").height > 500


def test_the_help_imports_nothing_heavy():
    code = (
        "import sys, ctckit.cli.commands; print({'numpy', 'torch', 'numba', 'PIL', 'transformers'} & set(sys.modules))"
    )
    assert run_python(code) == "set()"
    assert run_python("import sys, ctckit.recognizer.data.preparing; print('torch' in sys.modules)") == "False"


def test_the_package_can_be_inspected_without_its_extras():
    code = "import inspect, sys; sys.modules.update(torch=None, jax=None); import ctckit"
    code += "; print({'ctc_loss', '__version__'} <= set(dict(inspect.getmembers(ctckit))))"
    assert run_python(code) == "True"


def test_a_name_can_be_first_used_under_torch_compile():
    compiled = "torch.compile(lambda x: ctckit.sequence_last(x), fullgraph=True, backend='eager')"
    assert run_python(f"import torch, ctckit; print({compiled}(torch.eye(2)))") == "tensor([0., 1.])"

"""What `./dev package` has made, and pip on a git URL, on the system's own tools and Python."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.documented import PACKAGES, imitate_checkout, run_examples
from tests.embedding.examples import Examples
from tools import environment
from tools.environment import BUILD, PREFIX, ROOT

PATH = os.pathsep.join(
    part for part in os.environ["PATH"].split(os.pathsep) if not part.startswith(str(ROOT))
)
OURS = ("PYTHONPATH", "CC", "CXX", "CMAKE_PREFIX_PATH", "CCACHE_BASEDIR")
PLAIN = {name: value for name, value in os.environ.items() if name not in OURS} | {"PATH": PATH}
PROGRAM = """
import ctypes, sys
if sys.argv[1] == "global":  # As in a C++ program, or after some packages.
    ctypes.CDLL("libstdc++.so.6", ctypes.RTLD_GLOBAL)
if sys.argv[1] == "tilefuse":
    import tilefuse
import onnxruntime, onnx, numpy, tilefuse

model = onnx.parser.parse_model(open("encoder_layer.onnxtxt").read())
inputs = {"x": numpy.random.default_rng(0).standard_normal((2, 9, 256), "f"), "mask": numpy.ones((2, 9), int)}
[expected] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
numpy.testing.assert_allclose(tilefuse.InferenceSession(model).run(None, inputs)[0], expected, atol=1e-3)

onnxruntime.register_execution_provider_library("tilefuse", tilefuse.ort_plugin_path())
options = onnxruntime.SessionOptions()
devices = [one for one in onnxruntime.get_ep_devices() if one.ep_vendor == "tilefuse"]
options.add_provider_for_devices(devices, {})
hosted = onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
numpy.testing.assert_allclose(hosted.run(None, inputs)[0], expected, atol=1e-3)
for text in "not a model", "<ir_version: 10> m (float[1] x) => (y) { y = Abs(x) ]":  # Both use streams.
    open("bad.onnxtxt", "w").write(text)
    try:
        tilefuse.compile("bad.onnxtxt")
    except tilefuse.Error as error:
        print(error.kind)
    try:
        onnx.parser.parse_model(text)
    except onnx.parser.ParseError:
        print("refused")
"""


def run(folder, *words, hidden=()):
    """An empty folder is mounted over each of `hidden`, for this command alone."""
    if hidden:
        mounts = "".join(f'mount -t tmpfs none "${position}" && ' for position in range(1, len(hidden) + 1))
        script = f'{mounts}shift {len(hidden)} && exec "$@"'
        words = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *hidden, *words]
    result = subprocess.run(words, cwd=folder, env=PLAIN, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def check_command(folder, command):
    shutil.copy(ROOT / "models" / "encoder_layer.onnxtxt", folder)
    run(folder, command, "compile", "encoder_layer.onnxtxt", "-o", "m.plan", hidden=[ROOT])
    run(folder, command, "compare", "encoder_layer.onnxtxt", "m.plan", "--tolerance", "1e-5", hidden=[ROOT])


def check_pip_install(folder, source):
    run(folder, shutil.which("python3", path=PATH), "-m", "venv", "venv")
    run(folder, "venv/bin/pip", "install", source, "onnx", "onnxruntime")
    check_command(folder, "venv/bin/tilefuse")
    for first in ("onnxruntime", "tilefuse", "global"):
        assert (
            run(folder, "venv/bin/python", "-c", PROGRAM, first, hidden=[ROOT])
            == "invalid_model\nrefused\n" * 2
        )
    return Path(
        run(folder, "venv/bin/python", "-c", "import tilefuse; print(tilefuse.install_prefix())").strip()
    )


def test_the_archive_stands_alone(tmp_path):
    [archive] = BUILD.glob("dist/*.tar.gz")
    shutil.unpack_archive(archive, tmp_path / "unpacked")
    [unpacked] = (tmp_path / "unpacked").iterdir()
    prefix = unpacked.rename(tmp_path / "some where")
    check_command(tmp_path, prefix / "bin" / "tilefuse")
    examples = Examples(prefix, tmp_path, PLAIN)
    examples.check_with(prefix / "bin" / "tilefuse")
    assert run(tmp_path, "out/run_model", hidden=[ROOT]) == "y[0, 0] = 256\n"
    assert str(PREFIX) not in examples.run("ldd", "out/run_model")


def test_the_wheel_stands_alone_and_builds_plugins(tmp_path):
    [wheel] = BUILD.glob("dist/*.whl")
    prefix = check_pip_install(tmp_path, wheel)
    Examples(prefix, tmp_path, PLAIN).check_with("venv/bin/tilefuse")
    code = "import tilefuse as t; t.load_plugin('out/libgate_plugin.so'); t.compile('models/gate.onnxtxt')"
    run(tmp_path, "venv/bin/python", "-c", code, hidden=[ROOT])


@pytest.mark.parametrize("version", ["3.10", "3.12", "3.14"])
def test_the_wheel_serves_other_pythons(tmp_path, version):
    [wheel] = BUILD.glob("dist/*.whl")
    run(tmp_path, environment.ensure_python(version), "-m", "venv", "venv")
    run(tmp_path, "venv/bin/pip", "install", wheel)
    code = f"""import numpy, tilefuse
session = tilefuse.InferenceSession({str(ROOT / "models" / "matmul_leaky_relu.onnxtxt")!r})
print(session.run(None, {{one.name: numpy.ones(one.shape, "f") for one in session.get_inputs()}})[0][0, 0])"""
    assert run(tmp_path, "venv/bin/python", "-c", code) == "256.0\n"


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_pip_builds_the_last_commit_from_a_url(tmp_path):
    check_pip_install(tmp_path, f"git+{ROOT.as_uri()}")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs CUDA's compiler")
def test_the_gpu_kit_stands_alone_and_fails_without_a_gpu(tmp_path):
    subprocess.run([ROOT / "dev", "gpu-kit"], check=True)
    kit = shutil.copytree(BUILD / "gpu-kit", tmp_path / "some where")
    check_command(tmp_path, kit / "bin" / "tilefuse")
    assert "cuda" in run(tmp_path, kit / "bin" / "tilefuse", "--version", hidden=[ROOT])
    script = '! CUDA_VISIBLE_DEVICES= "$0" 2>&1'
    report = run(tmp_path, "sh", "-c", script, kit / "run", hidden=[ROOT])
    assert "no NVIDIA driver is installed" in report or "cannot find a GPU" in report
    assert "All passed" not in report


def test_the_documented_steps(tmp_path):
    assert run_examples(PACKAGES, imitate_checkout(tmp_path), PLAIN).count("plan format") == 2

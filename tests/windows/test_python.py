"""The other folders' tests, on a Windows Python that has the wheel installed."""

import re

import pytest

from windows.wine import BUILT, ROOT

pytestmark = pytest.mark.windows

ON_THE_CPU = {
    "models": "onnx/test_onnx_real_models.py formats/test_real_caffe_and_uff.py",
    "files": "onnx/test_onnx_reader.py plans api/test_travelling_plans.py api/test_c_api.py",
    "python": "python command/test_command.py",
    "kernels": "kernels/test_cpu_kernels.py",
}
ON_THE_DOUBLE = "driver/test_streams_and_captures.py"
BY_HAND = "api builder command formats inspect onnx passes plugins quantize schedule state trt"


@pytest.fixture
def passes(python, models, tmp_path):
    def run(names, marks, *options, env=(), **settings):
        paths = [f"tests/{name}" for name in names.split()]
        flags = "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider", "-o", "pythonpath=tests"
        line = "-m", "pytest", *flags, "--basetemp", tmp_path / "t", "-m", marks, *paths, *options
        env = {"KILN_TEST_MODELS": models, "CONDA_PREFIX": BUILT / "python", **dict(env)}
        printed = python(*line, cwd=ROOT, env=env, **settings).stdout
        print(printed)
        assert re.search(r"\d+ passed", printed)
        return printed

    return run


def test_the_package_is_the_installed_one(python):
    where = python("-c", "import tensorkiln; print(tensorkiln.__file__)", cwd=ROOT).stdout
    assert "site-packages\\tensorkiln" in where


@pytest.mark.parametrize("group", ON_THE_CPU)
def test_on_the_cpu(passes, group):
    printed = passes(ON_THE_CPU[group], "not gpu and not slow")
    assert group == "files" or "symbolic links" not in printed


def test_on_the_drivers_double(passes):
    doubles = BUILT / "cuda_double"
    env = {"KILN_NVRTC": doubles / "libnvrtc_double.dll"}
    assert "skipped" not in passes(ON_THE_DOUBLE, "gpu", path=[doubles], env=env)


@pytest.mark.slow
@pytest.mark.parametrize("folder", BY_HAND.split())
def test_a_whole_folder(passes, folder):
    passes(folder, "not gpu and not slow")

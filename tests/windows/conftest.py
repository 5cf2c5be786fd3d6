"""These tests run on Linux, and start the Windows build under Wine: `make test-windows`."""

import fcntl
import zipfile

import pytest

from windows.wine import BUILT, ROOT, run, windows_path


@pytest.fixture(scope="session")
def unzipped(tmp_path_factory):
    """The zip, unpacked where a user might put it."""
    folder = tmp_path_factory.mktemp("zip") / "Programme für mich"
    zipfile.ZipFile(newest("*.zip")).extractall(folder)
    (top,) = folder.iterdir()
    return top


def newest(pattern):
    return max((ROOT / "dist").glob(pattern), key=lambda path: path.stat().st_mtime)


@pytest.fixture(scope="session")
def kiln_exe(unzipped):
    return lambda *arguments, **options: run(unzipped / "bin/kiln.exe", *arguments, **options)


@pytest.fixture(scope="session")
def python():
    """Runs the Windows Python, into which its own pip has installed the wheel."""
    program, wheel, stamp = BUILT / "python/python.exe", newest("*.whl"), BUILT / "wheel.stamp"
    with stamp.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # against the other workers
        file.seek(0)
        if str(wheel.stat().st_mtime_ns) not in file.read():
            flags = "--no-index", "--no-deps", "--force-reinstall", "--no-compile"
            run(program, "-m", "pip", "install", *flags, windows_path(wheel))
            print(wheel.stat().st_mtime_ns, file=file)
    return lambda *arguments, **options: run(program, *arguments, **options)

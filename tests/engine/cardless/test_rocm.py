"""AMD's own compiler builds the kernels. `.ci/rocm` installs it."""

import ctypes
import os
import re
import struct
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from cardless.test_nvrtc import frames_of
from cases import REPEATS
from stepforge.engine.backends.generated import cuda, rocm
from stepforge.engine.backends.generated.cache import cached
from stepforge.engine.backends.generated.target import ToolchainError
from variants import EVERYTHING, FORMATS, HEADLINES, TABLE, each_of

LIBRARIES = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")
WAVEFRONTS = {"gfx1100": 32, "gfx90a:sramecc+:xnack-": 64}
ELF_AMDGPU = 224


@pytest.fixture(scope="module")
def hiprtc():
    if not (path := LIBRARIES / "libhiprtc.so").exists():
        pytest.skip(f"{path} is absent. Set ROCM_PATH, or run .ci/rocm")
    with patch.object(rocm, "library_path", return_value=str(path)):
        return rocm.Hiprtc(path.resolve().name.partition(".so.")[2])


def built(hiprtc, source, card):
    options = hiprtc.options(card)
    return cached(f"{hiprtc.version} {options} {source}", lambda: hiprtc.compile(source, options))


def numbers(image, key):
    """The values of that key in the code object's notes, which are MessagePack."""
    found = re.findall(re.escape(key.encode()) + rb"(\xcd..|\xcc.|[\0-\x7f])", image, re.DOTALL)
    return [int.from_bytes(each[1:] or each, "big") for each in found]


@pytest.mark.slow
@each_of([*HEADLINES, *FORMATS, *(each for each in TABLE if EVERYTHING or each.case not in REPEATS)])
def test_every_kernel_builds_for_amd(variant, hiprtc):
    for frame in frames_of(variant):
        source, names = cuda.source(frame), cuda.entry_names(frame)
        drawn = list(WAVEFRONTS)[zlib.crc32(source.encode()) % len(WAVEFRONTS)]
        for card in WAVEFRONTS if EVERYTHING or variant in HEADLINES else [drawn]:
            image = built(hiprtc, source, card)
            assert (image[:4], *struct.unpack_from("<H", image, 18)) == (b"\x7fELF", ELF_AMDGPU)
            assert all(f"\0{name}.kd\0".encode() in image for name in names)
            assert numbers(image, ".wavefront_size") == [WAVEFRONTS[card]] * len(names)
            assert numbers(image, ".max_flat_workgroup_size") == [cuda._BLOCK] * len(names)
            assert numbers(image, ".size").count(8 * len(frame.columns)) == len(names)  # the row, by value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "careless"),
    [
        ("x[0] * x[1] + x[2]", "-ffp-contract=fast"),
        ("x[0] / x[1]", "-fno-hip-fp32-correctly-rounded-divide-sqrt"),
        ("x[0] * x[1]", "-fgpu-flush-denormals-to-zero"),
    ],
)
def test_the_options_rule_out_each_shortcut(formula, careless, hiprtc):
    def machine_code(*options):
        source = f'extern "C" __global__ void kernel(float *x) {{ *x = {formula}; }}'
        image = hiprtc.compile(source, options)
        return [sections(image)[name] for name in (b".text", b".rodata")]  # the second holds the mode of rounding

    card, *ours = hiprtc.options("gfx1100")
    assert machine_code(card, careless, *ours) == machine_code(card, *ours) != machine_code(card, *ours, careless)


def sections(image):
    (start,), (size, count, names) = struct.unpack_from("<Q", image, 40), struct.unpack_from("<3H", image, 58)
    headers = [struct.unpack_from("<I20xQQ", image, start + place * size) for place in range(count)]
    return {image[headers[names][1] + name :].partition(b"\0")[0]: image[at : at + n] for name, at, n in headers}


def test_a_failed_build_for_amd_names_its_first_error(hiprtc):
    with pytest.raises(ToolchainError, match=r"hiprtc .* failed: .*undeclared identifier 'absent'"):
        hiprtc.compile("__global__ void kernel() { absent(); }", hiprtc.options("gfx1100"))


def test_amds_runtime_has_every_call(hiprtc):
    runtime = ctypes.CDLL(str(LIBRARIES / "libamdhip64.so"))
    names = re.findall(r"\bhip[A-Z]\w+(?=[\"(])", Path(rocm.__file__).read_text())
    assert {"hipSetDevice", *rocm.HipDriver.names.values()} <= set(names)
    assert [name for name in names if not hasattr(runtime, name)] == []


def test_amds_runtime_names_its_error_for_a_card_that_is_not_there(hiprtc, monkeypatch):
    monkeypatch.setattr(rocm, "library_path", lambda library, release: str(LIBRARIES / f"lib{library}.so"))
    with pytest.raises(ToolchainError, match=r"hip(Init|DeviceGet) gave hipError\w+Device.*Update AMD's"):
        rocm.HipDriver(999, "6.3")


@pytest.mark.parametrize(
    ("library", "release", "platform", "name"),
    [
        ("amdhip64", "6.2.41133-dd7f95766", "linux", "libamdhip64.so.6"),
        ("hiprtc", "7.0.51831", "linux", "libhiprtc.so.7"),
        ("amdhip64", "6.4.50101", "win32", "amdhip64_6.dll"),
        ("hiprtc", "6.4.50101", "win32", "hiprtc0604.dll"),
    ],
)
def test_rocms_libraries_are_sought_under_their_names(library, release, platform, name):
    assert rocm.file_name(library, release, platform) == name


def test_the_runtime_that_torch_uses_comes_first(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    monkeypatch.delitem(sys.modules, "rocm_sdk", raising=False)
    assert rocm.library_path("amdhip64", "6.3") == rocm.file_name("amdhip64", "6.3", sys.platform)
    monkeypatch.setitem(sys.modules, "rocm_sdk", SimpleNamespace(find_libraries=lambda name: [Path("wheel", name)]))
    assert Path(rocm.library_path("amdhip64", "6.3")) == Path("wheel", "amdhip64")
    (own := tmp_path / "lib" / "libamdhip64.so").parent.mkdir()
    own.touch()
    assert Path(rocm.library_path("amdhip64", "6.3")) == own


def test_a_missing_hiprtc_names_the_cure(monkeypatch, tmp_path):
    monkeypatch.setattr(rocm, "library_path", lambda library, release: str(tmp_path / "absent"))
    with pytest.raises(ToolchainError, match=r"hiprtc cannot be loaded.*Install a ROCm build of torch"):
        rocm.Hiprtc("6.3")

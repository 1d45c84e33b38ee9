"""NVIDIA's own compiler builds every kernel."""

import re
import struct
import sys
import zlib
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from cases import REPEATS
from operator_rules import Evaluating
from stepforge.engine.backends.compiler import Compiler
from stepforge.engine.backends.generated import cuda
from stepforge.engine.backends.generated.cache import cached
from stepforge.engine.backends.generated.frame import Frame
from stepforge.engine.backends.generated.nvrtc import Nvrtc, file_names
from stepforge.engine.backends.generated.target import ToolchainError
from stepforge.engine.ir.trace import trace
from support import SHAPES, make_params, run
from variants import EVERYTHING, FORMATS, HEADLINES, TABLE, each_of

pytestmark = pytest.mark.slow

CARDS = [(7, 5), (8, 6), (8, 9), (12, 0)]
UNKNOWN_CARD = (99, 0)
ELF_CUDA = 190
NVRTC_INTERNAL_ERROR = 11


@pytest.fixture(scope="module")
def nvrtc():
    try:
        return Nvrtc()
    except ToolchainError:
        if sys.platform == "linux":
            raise
        pytest.skip("the dev extra has NVRTC on Linux only")


def frames_of(variant, shapes=(*SHAPES, (300, 40))):
    """Eight steps, as some rules change their kernel on the way."""
    params = make_params(shapes, variant.dtype)
    with patch.object(Compiler, "runner", return_value=None) as runner:
        run(variant.build(params, compile=True), params, 8)
    kernels = dict.fromkeys(call.args[0] for call in runner.call_args_list)
    assert kernels
    return [Frame(trace(kernel), cuda.CudaTarget.tiling(kernel)) for kernel in kernels]


def built(nvrtc, frame, card):
    """Through the cache, as cases share kernels."""
    text, options = cuda.source(frame), nvrtc.options(card)
    return cached(f"{nvrtc.version} {options} {text}", lambda: nvrtc.compile(text, options))


def assert_machine_code(image, frame, card):
    assert image.startswith(b"\x7fELF")
    assert struct.unpack_from("<H", image, 18) == (ELF_CUDA,)
    assert 10 * card[0] + card[1] in image[48:50]  # one of the first two bytes of the flags, by the version of NVRTC
    assert all(f".text.{name}\0".encode() in image for name in cuda.entry_names(frame))


def assert_ptx(image, frame):
    assert image.index(b"\0") == len(image) - 1  # the driver reads up to there
    ptx = image.decode()
    entries = re.findall(r"\.entry (\w+)\((.*?)\)\s*\.maxntid (\d+)", ptx, re.DOTALL)
    # The launch passes four arguments of 64 bits and a row of the table, to blocks of this size.
    assert [(name, re.findall(r"\.param \.\w(\d+)", arguments), int(most)) for name, arguments, most in entries] == [
        (name, ["64"] * 4, cuda._BLOCK) for name in cuda.entry_names(frame)
    ]
    assert all(arguments.rstrip().endswith(f"_param_4[{8 * len(frame.columns)}]") for _, arguments, _ in entries)
    return ptx


@each_of([*HEADLINES, *FORMATS, *(each for each in TABLE if EVERYTHING or each.case not in REPEATS)])
def test_every_kernel_builds(variant, nvrtc):
    # The NVRTC of torch 2.6 is older than sm_120, which then gets PTX.
    cards = [card for card in CARDS if card < (10, 0) or nvrtc.version >= "NVRTC 12.8"]
    for frame in frames_of(variant):
        drawn = cards[zlib.crc32(cuda.source(frame).encode()) % len(cards)]  # the same in each case that shares it
        for card in cards if EVERYTHING or variant == HEADLINES[0] else [drawn]:
            assert_machine_code(built(nvrtc, frame, card), frame, card)


@each_of([*HEADLINES, *FORMATS, *TABLE] if EVERYTHING else HEADLINES)
def test_a_card_newer_than_nvrtc_gets_ptx(variant, nvrtc):
    for frame in frames_of(variant):
        assert_ptx(built(nvrtc, frame, UNKNOWN_CARD), frame)


@pytest.mark.parametrize(("dtype", "bits"), [(torch.bfloat16, 64), (torch.float32, 128)])
def test_adamw_moves_whole_vectors_and_uses_no_local_memory(dtype, bits, nvrtc):
    (frame,) = frames_of(HEADLINES[0]._replace(dtype=dtype))
    ptx = assert_ptx(built(nvrtc, frame, UNKNOWN_CARD), frame)
    moves = re.findall(r"\b(ld|st)(?:\.global)?\.v(\d)\.\w(\d+)", ptx.rpartition(".entry")[2])
    whole = [kind for kind, count, size in moves if int(count) * int(size) == bits]
    assert whole.count("ld") >= 4  # the weight, the gradient and two averages
    assert whole.count("st") >= 3
    assert ".local" not in ptx


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_python_operator_builds(dtype, nvrtc):
    rule = SimpleNamespace(dtype=dtype, build=lambda params, compile: Evaluating(params, compiled_optimizer=compile))
    (frame,) = frames_of(rule, [(24, 16)])
    assert_machine_code(built(nvrtc, frame, CARDS[1]), frame, CARDS[1])


def test_a_card_older_than_nvrtc_is_refused(nvrtc):
    with pytest.raises(ToolchainError, match=r"cannot build for sm_30.*older CUDA"):
        nvrtc.options((3, 0))


def test_a_failed_build_names_its_first_error(nvrtc):
    with pytest.raises(ToolchainError, match=r'NVRTC .* failed: kernel\.cu\(1\).*"absent" is undefined'):
        nvrtc.compile("__global__ void kernel() { absent(); }", nvrtc.options(CARDS[0]))


@pytest.mark.parametrize(
    ("major", "platform", "name"),
    [
        ("11", "linux", "libnvrtc.so.11.2"),
        ("11", "win32", "nvrtc64_112_0.dll"),
        ("12", "linux", "libnvrtc.so.12"),
        ("12", "win32", "nvrtc64_120_0.dll"),
    ],
)
def test_nvrtc_is_sought_under_the_name_that_it_has_in_nvidias_wheels(major, platform, name):
    assert file_names(major, platform)[0] == name


@pytest.mark.skipif(sys.platform != "linux", reason="these are its names on Linux")
@pytest.mark.parametrize("name", ["libnvrtc-builtins.so", "libnvrtc-builtins.so.12.8"])
def test_the_built_ins_beside_nvrtc_are_loaded_first(name, tmp_path, monkeypatch):
    folder = tmp_path / "nvidia" / "cuda_nvrtc" / "lib"
    folder.mkdir(parents=True)
    for each in (name, "libnvrtc.so.99"):
        (folder / each).touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    with patch("ctypes.CDLL") as load:
        load.return_value.nvrtcVersion.return_value = 0
        Nvrtc()
    assert [call.args[0] for call in load.call_args_list] == [str(folder / name), str(folder / "libnvrtc.so.99")]


@pytest.mark.parametrize("lists_architectures", [True, False], ids=["NVIDIA's NVRTC", "ZLUDA's NVRTC"])
@pytest.mark.parametrize("capability", [(8, 6), (8, 8)])
def test_zluda_gets_ptx(capability, lists_architectures):
    nvrtc, (frame,) = Nvrtc(), frames_of(HEADLINES[0]._replace(dtype=torch.float32))
    if not lists_architectures:
        nvrtc._library.nvrtcGetNumSupportedArchs = lambda count: NVRTC_INTERNAL_ERROR
    with (
        patch.object(torch.version, "hip", None),
        patch("torch.cuda.get_device_name", return_value="AMD Radeon RX 7900 XTX [ZLUDA]"),
        patch("torch.cuda.get_device_capability", return_value=capability),
        patch("torch._C._cuda_getCurrentRawStream", create=True),
        patch.object(cuda, "Nvrtc", return_value=nvrtc),
        patch.object(cuda, "Driver") as driver,
    ):
        cuda.CudaTarget(torch.device("cuda", 0)).build(frame)
    assert_ptx(driver.return_value.load.call_args.args[0], frame)


def test_a_missing_nvrtc_names_the_file_and_the_cure(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    with pytest.raises(ToolchainError, match=r"(libnvrtc\.so\.99|nvrtc64_990_0\.dll).*Install a CUDA build of torch"):
        Nvrtc()

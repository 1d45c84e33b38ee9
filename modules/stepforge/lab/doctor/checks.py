"""Checks whether a compiled step works on this machine, and says how to mend it if not."""

import os
import platform
import shutil
import sys
import time
from collections.abc import Iterator
from importlib import metadata

import torch

from stepforge.engine.backends.generated import toolchain_version
from stepforge.notices import silenced
from stepforge.optimizers import AdamW_adv
from stepforge.plugins.attaching import checks
from stepforge.trainer_files import hook_file
from stepforge.trainer_files.trainers import TRAINERS
from stepforge.utils.check import Check
from stepforge.utils.packages import is_installed


def examine() -> Iterator[Check]:
    """Check the versions, devices, toolchains, compiled steps and attached trainers."""
    gpus = [
        torch.device("cuda", index) for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    ]
    yield Check("stepforge", _version("stepforge") or "not installed as a package")
    yield Check("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield Check("torch", str(torch.__version__))
    yield Check("Device cpu", f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
    for gpu in gpus:
        card = torch.cuda.get_device_properties(gpu)
        yield Check(f"Device {gpu}", f"{card.name}, {card.total_memory / 2**30:.1f} GB, sm_{card.major}{card.minor}")
    if not gpus:
        yield Check("CUDA", _why_no_gpu())
    yield Check("C++ compiler", _compiler() or "not found. Only the inductor back end needs one, on the CPU.")
    triton = _version("triton") or _version("triton-windows") or ("present" if is_installed("triton") else None)
    yield Check("Triton", triton or "not installed. Only the inductor back end needs it, on a GPU.")
    for device in [*gpus, torch.device("cpu")]:
        yield Check(f"Toolchain on {device}", _toolchain(device))
        check = try_compiled_step(device)
        if check.failed and gpus and device.type == "cpu":
            check = Check(check.subject, f"{check.text} This matters only for weights on the CPU.")
        yield check
    yield from _trainers()


def _trainers() -> Iterator[Check]:
    """Check each trainer that is present. A problem counts as a failure only if that trainer is attached."""
    attached = hook_file.attached()
    found = [(trainer, trainer.find()) for trainer in TRAINERS.values()]
    present = [(trainer, root) for trainer, root in found if root or trainer.name in attached]
    if not present:
        yield Check("Trainers", "none is attached, and none is around this environment or directory.")
    for trainer, root in present:
        yield Check(f"{trainer.title} plugin", hook_file.describe(trainer))
        for each in checks.examine(trainer, root):
            yield Check(each.subject, _line(each.text), each.failed and trainer.name in attached)


def try_compiled_step(device: torch.device) -> Check:
    """Take one compiled step on the device, and check its result."""
    subject, start = f"Compiled step on {device}", time.perf_counter()  # the panel looks for these words
    try:
        weight = torch.nn.Parameter(torch.ones(8, 8, dtype=torch.bfloat16, device=device))
        weight.grad = torch.ones_like(weight)
        optimizer = AdamW_adv([weight], lr=0.5, compiled_optimizer=True)
        with silenced():
            optimizer.step()
        stepped = weight.float().cpu()
    except Exception as error:  # such as a full card, which must not hide the other devices
        return Check(subject, f"could not be tried. {describe_error(error)}", failed=True)
    if optimizer.compile_failures:
        return Check(subject, _line(f"falls back to eager. {optimizer.compile_failures[device.type]}"), failed=True)
    name, why = optimizer.compile_backends[device.type]
    if not torch.allclose(stepped, torch.tensor(0.5), atol=0.01):  # Adam's first step is the rate
        cure = "Pick another compile_backend or switch compile off, and please report this."
        return Check(subject, f"gave a wrong result with the {name} back end. {cure}", failed=True)
    if name != "generated":
        why = f"That needs compile=true. By default, steps run eagerly. {why}"
    return Check(subject, _line(f"works with the {name} back end ({time.perf_counter() - start:.1f} s). {why}"))


def describe_error(error: Exception) -> str:
    return _line(f"{type(error).__name__}: {error}")


def _toolchain(device: torch.device) -> str:
    try:
        return _line(toolchain_version(device))
    except RuntimeError as error:
        return _line(f"none for generated kernels. {error}")


def _line(text: str) -> str:
    return " ".join(text.split())


def _why_no_gpu() -> str:
    if torch.backends.cuda.is_built():
        return "torch finds no GPU. If there is one, update its driver and check CUDA_VISIBLE_DEVICES."
    return "this torch is built for the CPU only. For a GPU, install a CUDA build from pytorch.org."


def _compiler() -> str | None:
    usual = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX", usual))


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None

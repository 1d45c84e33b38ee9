"""Each name that a trainer's takeover covers, with the class that the trainer's own source builds for it."""

from stepforge.trainer_files import ai_toolkit, diffusion_pipe
from stepforge.trainer_files.kohya import names as kohya
from stepforge.trainer_files.kohya.musubi_tuner import MusubiFile
from stepforge.trainer_files.simpletuner import names as simpletuner

ADAM, ADAMW, BNB = "torch.optim.Adam", "torch.optim.AdamW", "bitsandbytes.optim."
_KOHYAS = {"AdamW": ADAMW, "AdamW8bit": f"{BNB}AdamW8bit", "Adafactor": "transformers.optimization.Adafactor"}
OWN_CLASSES = {
    "sd-scripts": {
        **_KOHYAS,
        **{name: BNB + name for name in ("PagedAdamW8bit", "Lion8bit", "PagedLion8bit")},
        **{f"{name}ScheduleFree": f"schedulefree.{name}ScheduleFree" for name in ("AdamW", "RAdam", "SGD")},
        "Lion": "lion_pytorch.Lion",
        "Prodigy": "prodigyopt.Prodigy",
    },
    "musubi-tuner": _KOHYAS,
    "ai-toolkit": {
        **{name.casefold(): BNB + name for name in ("AdamW8bit", "Adam8bit", "AdEMAMix8bit", "Lion8bit")},
        "adamw": ADAMW,
        "adam": ADAM,
        "lion": "lion_pytorch.Lion",
        "prodigy": "prodigyopt.Prodigy",
    },
    "simpletuner": {
        **{f"bnb-{name.casefold()}": BNB + name for name in ("AdamW8bit", "Adam8bit", "Lion8bit")},
        "torch-adamw": ADAMW,
        "torch-adam": ADAM,
        "adamw_bf16": "simpletuner.AdamWBF16",
        "optimi-lion": "optimi.Lion",
    },
    "diffusion-pipe": {"adamw": ADAMW, "adamw8bit": f"{BNB}AdamW8bit"},
}
# Each trainer's takeover, and how it finds our description of a name's class. OneTrainer has tests of its own.
TAKEOVERS = {
    "sd-scripts": (kohya.TAKEOVER, kohya.find),
    "musubi-tuner": (MusubiFile.takeover, kohya.find),
    "ai-toolkit": (ai_toolkit.TAKEOVER, lambda name: ai_toolkit.classes()[name]),
    "simpletuner": (simpletuner.TAKEOVER, lambda name: simpletuner.rows()[name]),
    "diffusion-pipe": (diffusion_pipe.TAKEOVER, lambda name: diffusion_pipe.classes()[name]),
}


def bound(path):
    """How far the next steps may part, as a share of their length. Two 8-bit formats round differently."""
    return (0.2 if "lion" in path.casefold() else 0.1) if "8bit" in path else 1e-3


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

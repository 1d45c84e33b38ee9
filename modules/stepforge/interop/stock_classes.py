"""The classes of other libraries for which `stepforge convert` writes state. They are those that we take over."""

from types import MappingProxyType
from typing import NamedTuple

from stepforge.interop import (
    bitsandbytes,
    lion_pytorch,
    optimi,
    prodigy_plus,
    prodigyopt,
    schedulefree,
    simpletuner,
    torch_optim,
    transformers,
)
from stepforge.interop.checkpoint_format import CheckpointFormat, Values

OPTIMI_LION, SIMPLETUNER_ADAMW = "optimi.Lion", "simpletuner.AdamWBF16"


class StockClass(NamedTuple):
    format: CheckpointFormat
    continues: str  # the names of our classes that step alike, with spaces between them
    arguments: Values = MappingProxyType({})  # for `Export`, where a checkpoint has no record of them
    reads_ours: bool = False  # our plain state has all that it keeps, under the same names
    compensates: bool = False  # it has Kahan summation


_ADAMWS, _LIONS = "AdamW AdamW8bit Adam8bit", "Lion Lion8bit"


def _torch(continues: str, *, decoupled: bool) -> StockClass:
    arguments = {"foreach": None, "fused": None, "capturable": False, "decoupled_weight_decay": decoupled}
    return StockClass(torch_optim.ADAM_FORMAT, continues, arguments, reads_ours=True)


def _bitsandbytes() -> dict[str, StockClass]:
    families = {
        **dict.fromkeys(("Adam", "AdamW"), (bitsandbytes.ADAM_FORMAT, _ADAMWS)),
        "Lion": (bitsandbytes.LION_FORMAT, _LIONS),
        "AdEMAMix": (bitsandbytes.ADEMAMIX_FORMAT, "AdEMAMix AdEMAMix8bit"),
    }
    return {
        f"bitsandbytes.optim.{paged}{name}{bits}": StockClass(*family, {"optim_bits": 8} if bits == "8bit" else {})
        for name, family in families.items()
        for paged in ("", "Paged")
        for bits in ("", "8bit", "32bit")
    }


# By path, as in `interop.CLASSES`.
STOCK_CLASSES = {
    "torch.optim.Adam": _torch("Adam", decoupled=False),
    "torch.optim.AdamW": _torch(f"{_ADAMWS} AdamW_adv", decoupled=True),
    "lion_pytorch.Lion": StockClass(lion_pytorch.FORMAT, _LIONS, reads_ours=True),
    OPTIMI_LION: StockClass(optimi.LION_FORMAT, _LIONS, {"foreach": None, "triton": None}, compensates=True),
    **_bitsandbytes(),
    "prodigyopt.Prodigy": StockClass(prodigyopt.FORMAT, "Prodigy", reads_ours=True),
    "prodigyplus.ProdigyPlusScheduleFree": StockClass(prodigy_plus.FORMAT, "ProdigyPlusScheduleFree"),
    "transformers.optimization.Adafactor": StockClass(transformers.FORMAT, "Adafactor"),
    "schedulefree.AdamWScheduleFree": StockClass(schedulefree.ADAMW_FORMAT, "AdamWScheduleFree", {"foreach": True}),
    "schedulefree.RAdamScheduleFree": StockClass(schedulefree.RADAM_FORMAT, "RAdamScheduleFree", {"foreach": True}),
    "schedulefree.SGDScheduleFree": StockClass(schedulefree.SGD_FORMAT, "SGDScheduleFree", {"foreach": True}),
    SIMPLETUNER_ADAMW: StockClass(simpletuner.ADAMW_BF16_FORMAT, "AdamWBF16", compensates=True),
}


def classes_for(algorithm: str) -> list[str]:
    """The paths of the classes that can continue one of ours. The usual one, which has its name, comes first."""
    found = [path for path, stock in STOCK_CLASSES.items() if algorithm in stock.continues.split()]
    return sorted(found, key=lambda path: not path.endswith(f".{algorithm}"))  # of two with that name, the earlier


def path_of(kind: type) -> str | None:
    """The path of a class, or else of its nearest base that is listed. The modules within a package may vary."""
    paths = {(path.partition(".")[0], path.rpartition(".")[2]): path for path in STOCK_CLASSES}
    names = ((each.__module__.partition(".")[0], each.__name__) for each in kind.__mro__)
    return next((paths[name] for name in names if name in paths), None)

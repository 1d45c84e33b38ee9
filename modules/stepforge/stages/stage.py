"""A stage is one small part of an update rule."""

import inspect
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from typing_extensions import Self, dataclass_transform

from stepforge.stages.context import StepContext
from stepforge.stages.slots import Slot

# The type of a stage's field that a schedule may change. Its value reaches the kernel as a tensor.
Number = Annotated[float, "number"]


@dataclass_transform(frozen_default=True)
class Stage:
    """Every subclass is a frozen dataclass.

    Its `Number` fields are hyperparameters, which `apply` reads from `step.numbers`. Its other fields select code:
    stages that agree in those are equal, and share a compiled kernel.
    """

    # Matrix products are library calls that compiling cannot speed up, and has been known to break.
    multiplies_matrices: ClassVar[bool] = False
    runs_eagerly: ClassVar[bool] = False  # uses operations that cannot be traced, so its whole pass runs eagerly
    needs_rows: ClassVar[bool] = False  # must see the weight as its own matrix
    input_is_bf16: ClassVar[bool] = False
    reads_weight: ClassVar[bool] = False
    prepares_gradient: ClassVar[bool] = False  # is put before any rule, and so needs no pass of its own
    # Its tallies that hold for the whole tensor. Any other is summed over a tensor's pieces and shards.
    whole_tensor_tallies: ClassVar[tuple[str, ...]] = ()
    # Its numbers that can be tiny enough to hide a wrong result. The audit of a compiled kernel uses larger values.
    tiny_numbers: ClassVar[tuple[str, ...]] = ()

    _number_fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        for name, hint in inspect.get_annotations(cls, eval_str=True).items():
            if hint == Number:
                setattr(cls, name, _number_field(vars(cls).get(name)))
        made: Any = dataclass(frozen=True)(cls)
        cls._number_fields = tuple(each.name for each in fields(made) if not each.compare)

    @property
    def slots(self) -> tuple[Slot, ...]:
        """The state that it keeps."""
        return ()

    @property
    def elementwise(self) -> bool:
        """Whether a tensor may be stepped piece by piece."""
        return True

    @property
    def unrolled(self) -> int:
        """How many neighbours in a row it tells apart, such as a convolution's kernel positions."""
        return 1

    @property
    def tallies_gradient(self) -> bool:
        """Whether a tracker needs each gradient's squared norm."""
        return False

    @property
    def wants(self) -> tuple[str, ...]:
        """The names that it reads from `step.given`."""
        return ()

    def numbers(self) -> dict[str, float]:
        """What `step.numbers` gets. Override it to work values out in double precision, such as 1 - beta."""
        return {name: getattr(self, name) for name in self._number_fields}

    def apply(self, step: StepContext) -> None:
        raise NotImplementedError

    def without_numbers(self) -> Self:
        """A copy without the `Number` fields, for a kernel to keep. They change, so `apply` must not read them."""
        bare = object.__new__(type(self))
        vars(bare).update({name: _bare(value) for name, value in vars(self).items() if name not in self._number_fields})
        return bare

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in self._number_fields:
                raise AttributeError(f"{type(self).__name__}.{name} is a Number. In apply, read it from step.numbers.")
            return object.__getattribute__(self, name)


def _number_field(default: float | None) -> Any:
    """A factory leaves no default on the class, where a kernel's copy would find it."""
    factory: dict[str, Any] = {} if default is None else {"default_factory": lambda: default}
    return field(compare=False, repr=False, **factory)


def _bare(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_bare, value))
    return value.without_numbers() if isinstance(value, Stage) else value


class WholeTensorStage(Stage):
    """A stage whose result at one element depends on the others, as through a norm or a mean."""

    @property
    def elementwise(self) -> bool:
        return False


class ApplyGain(Stage):
    """Multiply the update by the factors that earlier stages have put off with `step.amplify`."""

    def apply(self, step: StepContext) -> None:
        step.apply_gain()

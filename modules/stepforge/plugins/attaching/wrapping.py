"""Wraps one of a trainer's functions, whatever further parameters an update gives it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


class Call:
    """A call to a wrapped function. `call["name"]` is an argument, and `call()` runs the function itself."""

    def __init__(self, function: Callable[..., Any], bound: inspect.BoundArguments) -> None:
        bound.apply_defaults()
        self._function, self._bound, self.arguments = function, bound, bound.arguments

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def __call__(self) -> Any:
        return self._function(*self._bound.args, **self._bound.kwargs)

    def given_besides(self, *known: str) -> list[str]:
        """The other parameters that the caller has set."""
        others = [each for name, each in self._bound.signature.parameters.items() if name not in known]
        return [each.name for each in others if self[each.name] is not each.default and self[each.name] not in ((), {})]


def parameters_of(function: Any, needed: str = "") -> list[str]:
    """The function's parameter names. Raises `TypeError` if one of the `needed` is missing."""
    names = list(inspect.signature(function).parameters)
    if missing := [name for name in needed.split() if name not in names]:
        raise TypeError(f"{function.__name__} no longer takes {', '.join(missing)}")
    return names


def wrapped(stock: Callable[..., Any], needed: str, wrapper: Callable[[Call], Any]) -> Callable[..., Any]:
    """A stand-in for `stock` that passes each call to `wrapper`, which reads the `needed` parameters."""
    parameters_of(stock, needed)
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(Call(stock, signature.bind(*args, **kwargs)))

    return patched


def wrap(owner: Any, name: str, needed: str, wrapper: Callable[[Call], Any]) -> None:
    """Replace a function of a module, class or object with its `wrapped` form."""
    patched = wrapped(getattr(owner, name), needed, wrapper)
    kind = type(inspect.getattr_static(owner, name))
    setattr(owner, name, staticmethod(patched) if kind in (staticmethod, classmethod) else patched)

"""A class's signature, and the reading of a call to it. Both come from its declaration."""

from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter, Signature
from types import GenericAlias
from typing import Any, NamedTuple

from torch import Tensor

from stepforge.core.group_reader import Group, GroupReader
from stepforge.engine.plans import Execution
from stepforge.errors import ConfigError, UnknownArgumentError, nearest
from stepforge.options.arguments import FUNCTIONS, PAIRS
from stepforge.options.defaults import EXECUTION_DEFAULTS
from stepforge.registry.declaration import Declaration
from stepforge.stages.settings import Settings

Params = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]


class ConstructorCall(NamedTuple):
    params: Any
    defaults: Group  # checked, as torch wants them
    functions: dict[str, Any]  # the arguments that a checkpoint cannot hold
    notes: list[str]
    named: set[str]


def signature_of(declaration: Declaration) -> Signature:
    """That of `__init__`. `execution` also takes the spellings of the class that it stands for."""
    by_position, by_name = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY
    parameters = [Parameter("self", by_position), Parameter("params", by_position, annotation=Params)]
    for name, default in declaration.defaults.items():
        kind = by_position if name in declaration.positional else by_name
        parameters.append(Parameter(name, kind, default=default, annotation=_type_of(declaration, name, default)))
    return Signature([*parameters, Parameter("execution", Parameter.VAR_KEYWORD, annotation=Any)])


def refuse_unread(declaration: Declaration, settings_type: type[Settings]) -> None:
    """An argument that no field reads would be taken and ignored."""
    for argument in declaration.defaults.keys() - FUNCTIONS.keys():
        for name in PAIRS.get(argument, (argument,)):
            if not (settings_type.reads(name) or Execution.reads(name)):
                raise TypeError(
                    f"{declaration.name} takes {name!r}, but {settings_type.__name__} has no field of that name."
                )


def _type_of(declaration: Declaration, name: str, default: Any) -> Any:
    """For programs that build a command line or a config from a signature."""
    if name in FUNCTIONS:
        return Callable[..., Any] | None
    if name in PAIRS:
        return tuple[float, float]
    option = declaration.option_for(name)
    assert option is not None
    kind: Any = GenericAlias(tuple, (float,) * option.length) if option.length else option.type
    kind = kind | str if option.aliases else kind
    return kind | None if option.optional or default is None else kind


def read_call(
    declaration: Declaration,
    values: tuple[Any, ...],
    keywords: Mapping[str, Any],
    complete: Callable[[dict[str, Any]], None],
) -> ConstructorCall:
    """`complete` may edit the arguments once they have our names, and while a default can still be told from them."""
    spellings, positions = declaration.spellings, ["params", *declaration.positional]
    given = _by_name(declaration.name, [*positions, *spellings.positions.split()], values, keywords)
    spellings.check_lacking(declaration.name, given)
    kept = {name: value for name, value in given.items() if name not in (*spellings.usual, *spellings.back_ends)}
    arguments = spellings.respelled(kept, {**spellings.names, **spellings.argument_names})
    is_their_call = arguments.keys() != given.keys() or len(values) > len(positions)
    if "params" not in arguments:
        raise UnknownArgumentError(f"{declaration.name} needs params, the parameters or groups to train.")
    complete(arguments)
    notes = [
        f"{name} is not given, so it is {declaration.defaults[name]}. Its default is {theirs}."
        for name, theirs in spellings.other_defaults.items()
        if is_their_call and name not in arguments
    ]
    params, defaults = arguments.pop("params"), {**declaration.defaults, **EXECUTION_DEFAULTS}
    for name in arguments:
        if name not in defaults:
            raise UnknownArgumentError(f"There is no argument {name!r}. {nearest(name, defaults)}")
    defaults |= arguments
    functions = {name: defaults.pop(name) for name in FUNCTIONS if name in defaults}
    for name, function in functions.items():
        if not (function is None or callable(function)):
            raise ConfigError(f"{name} must be {FUNCTIONS[name][0]}, not {function!r}.")
    checked = GroupReader(defaults, declaration, defaults, is_new=True).plain_values()
    return ConstructorCall(params, defaults | checked, functions, notes, set(arguments))


def _by_name(name: str, positions: list[str], values: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
    if len(values) > len(positions):
        raise UnknownArgumentError(f"{name} takes only {', '.join(positions)} by position. Name the rest.")
    given = dict(zip(positions, values, strict=False))
    if twice := given.keys() & keywords.keys():
        raise UnknownArgumentError(f"{min(twice)} is given twice, by position and by name. Leave one out.")
    return {**given, **keywords}

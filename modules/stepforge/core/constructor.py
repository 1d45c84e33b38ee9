"""A class's signature, and the reading of a call to it. Both come from its declaration."""

from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter, Signature
from types import GenericAlias
from typing import Any, NamedTuple

from torch import Tensor

from stepforge.core.group_reader import Group, GroupReader
from stepforge.engine.plans import Execution
from stepforge.errors import ConfigError, UnknownArgumentError, nearest
from stepforge.options.arguments import ARGUMENT_NAMES, FUNCTIONS, PAIRS
from stepforge.options.auxiliary import AUXILIARY, NESTED, has_auxiliary
from stepforge.options.defaults import EXECUTION_DEFAULTS, ROUTING_DEFAULTS, UNIVERSAL_DEFAULTS
from stepforge.registry.declaration import Declaration
from stepforge.stages.settings import Settings

Params = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]


class ConstructorCall(NamedTuple):
    """The arguments of a call, checked and under stepforge's names."""

    params: Any
    defaults: Group  # as `torch.optim.Optimizer.__init__` takes them
    functions: dict[str, Any]  # the arguments that a checkpoint cannot hold
    notes: list[str]
    named: set[str]  # the arguments that the call gave


def signature_of(declaration: Declaration) -> Signature:
    """The signature of `__init__`. `**execution` also takes other libraries' names for the arguments."""
    by_position, by_name = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY
    parameters = [Parameter("self", by_position), Parameter("params", by_position, annotation=Params)]
    for name, default in declaration.defaults.items():
        kind = by_position if name in declaration.positional else by_name
        parameters.append(Parameter(name, kind, default=default, annotation=type_of(declaration, name, default)))
    return Signature([*parameters, Parameter("execution", Parameter.VAR_KEYWORD, annotation=Any)])


def refuse_unread(declaration: Declaration, settings_type: type[Settings]) -> None:
    """Raise if the class has an argument that no field of its settings reads, since it would be silently ignored."""
    for argument in declaration.defaults.keys() - FUNCTIONS.keys():
        for name in PAIRS.get(argument, (argument,)):
            if not (settings_type.reads(name) or Execution.reads(name)):
                raise TypeError(
                    f"{declaration.name} takes {name!r}, but {settings_type.__name__} has no field of that name."
                )


def type_of(declaration: Declaration, name: str, default: Any) -> Any:
    """An argument's type, for the signature and for the stub that type checkers read."""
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
    """Check a call. `complete` may edit the arguments after they are renamed and before the defaults are added."""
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
            raise UnknownArgumentError(f"There is no argument {name!r}. {_hint(name, defaults)}")
    defaults |= arguments
    functions = {name: defaults.pop(name) for name in FUNCTIONS if name in defaults}
    for name, function in functions.items():
        if not (function is None or callable(function)):
            raise ConfigError(f"{name} must be {FUNCTIONS[name][0]}, not {function!r}.")
    checked = GroupReader(defaults, declaration, defaults, is_new=True).plain_values()
    return ConstructorCall(params, defaults | checked, functions, notes, set(arguments))


def _hint(name: str, known: Mapping[str, Any]) -> str:
    """A class spells some settings otherwise than a config does, and the nearest name would then be a wrong one."""
    if name == NESTED and has_auxiliary(known):
        return f"A class takes its settings with the prefix {AUXILIARY!r}, as in {AUXILIARY}eps."
    meant = ARGUMENT_NAMES.get(name) or next((pair for pair, parts in PAIRS.items() if name in parts), None)
    if meant in known:
        return f"Did you mean {meant!r}?"
    if name in UNIVERSAL_DEFAULTS or (name in ROUTING_DEFAULTS and has_auxiliary(known)):
        return "It is a setting of OptimizerConfig, which create_optimizer acts on."
    return nearest(name, known)


def _by_name(name: str, positions: list[str], values: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
    if len(values) > len(positions):
        raise UnknownArgumentError(f"{name} takes only {', '.join(positions)} by position. Name the rest.")
    given = dict(zip(positions, values, strict=False))
    if twice := given.keys() & keywords.keys():
        raise UnknownArgumentError(f"{min(twice)} is given twice, by position and by name. Leave one out.")
    return {**given, **keywords}

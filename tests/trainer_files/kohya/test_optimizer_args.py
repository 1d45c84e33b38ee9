"""kohya's `optimizer_args`: reading them, and building an optimizer from exported ones."""

import ast
from importlib import import_module

import pytest
from hypothesis import given, strategies as st

from cases import CORE, params_for
from stepforge import OptimizerConfig, create_optimizer
from stepforge.cli import main
from stepforge.trainer_files.kohya import optimizer_args
from strategies import SEEDED
from support import assert_same, run

NUMBERS = st.floats(allow_nan=False, allow_infinity=False) | st.integers(-99, 99)


@pytest.mark.slow
@SEEDED
@given(
    arguments=st.dictionaries(
        st.from_regex(r"[a-z][a-z_0-9]{0,6}", fullmatch=True),
        NUMBERS | st.booleans() | st.none() | st.lists(NUMBERS, min_size=2, max_size=3),
        max_size=5,
    ),
    brackets=st.sampled_from(["({})", "[{}]", "{}"]),
    comma=st.sampled_from([",", ", "]),
    equals=st.sampled_from(["=", " = "]),
    quote=st.sampled_from(["", '"', "'"]),
    between=st.sampled_from([None, " ", ", ", "\r\n"]),
)
def test_arguments_in_any_style_mean_what_python_would_read(arguments, brackets, comma, equals, quote, between):
    def text(value):
        return brackets.format(comma.join(map(repr, value))) if isinstance(value, list) else repr(value)

    def meant(value):
        return [meant(each) for each in value] if isinstance(value, list) else value and ast.literal_eval(value)

    tokens = [f"{quote}{key}{equals}{text(value)}{quote}" for key, value in arguments.items()]
    parsed = optimizer_args.parse(tokens if between is None else between.join(tokens))
    assert {key: meant(value) for key, value in parsed.items()} == arguments


@pytest.mark.parametrize("entry", [e for e in CORE if "MuonWithAuxAdam" not in e.defaults], ids=lambda e: e.name)
def test_kohya_builds_the_same_optimizer_from_the_exported_arguments(entry, capsys):
    ours_only = ["use_library=false"] if entry.library else []
    assert main(["export", entry.name, "weight_decay=0.2", *ours_only, "--kohya", "-"]) == 0
    _, path, _, rate, _, *tokens = capsys.readouterr().out.replace('"', "").split()
    module, _, name = path.rpartition(".")
    arguments = {key: ast.literal_eval(value) for key, value in (token.split("=") for token in tokens)}
    theirs, ours = params_for(entry.name), params_for(entry.name)
    optimizer = getattr(import_module(module), name)(
        [{"params": theirs}], lr=float(rate), fused_back_pass=True, **arguments
    )
    optimizer.train()  # as sd-scripts does to a class that has the method
    assert "prodigy" not in path.lower() or type(optimizer.param_groups[0]["d"]) is float
    expected = run(create_optimizer(ours, OptimizerConfig(entry.name, weight_decay=0.2)), ours, 3)
    assert_same(run(optimizer, theirs, 3), expected)


@pytest.mark.parametrize("value", ["[ab],(c|d)\\.e", "C:\\my presets\\a-1.json", ["bias"], ["a", "b"], []])
def test_a_text_is_written_and_read_as_python_reads_it(value):
    (token,) = optimizer_args.tokens(optimizer_args.edited(optimizer_args.edited(None, {"key": value}), {}))
    assert optimizer_args.parse([token]) == {"key": value}
    assert ast.literal_eval(token.partition("=")[2]) == (value if isinstance(value, str) else tuple(value))

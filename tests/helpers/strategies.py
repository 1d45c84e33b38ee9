"""Hypothesis strategies for option values and whole configs."""

from hypothesis import assume, settings, strategies as st

from stepforge import ConfigError, OptimizerConfig, registry

SEEDED = settings(max_examples=150, derandomize=True, deadline=None, database=None)
# The refusal of a generated text that a trainer's arguments cannot hold.
UNWRITABLE_TEXT = "run with (wd_ban_list|muon_hidden_layers|diagnostics_dir)="


def values_of(option):
    bounds = option.range
    if option.words:
        return st.sampled_from(list(option.words))
    if option.type is float:
        low, high = max(bounds.low, -1e30), bounds.high
        return st.floats(low, high, exclude_min=bounds.low_open, exclude_max=bounds.high_open)
    if option.type is int:
        return st.integers(int(max(bounds.low, 0)) + bounds.low_open, int(min(bounds.high - 1, 10**6)))
    if option.length:
        return st.lists(st.floats(-5, 5), min_size=option.length, max_size=option.length)
    texts = st.text(max_size=8) | st.just("${oc.env:HOME}")
    return {bool: st.booleans(), str: texts, list: st.lists(texts, max_size=3), dict: st.just({"beta1": 0.5})}[
        option.type
    ]


@st.composite
def configs(draw, nulls=True):
    entry = draw(st.sampled_from(registry.entries()))
    names = draw(st.sets(st.sampled_from(sorted(entry.options)), max_size=6))
    values = {
        name: draw(values_of(entry.options[name]) | (st.none() if nulls else st.nothing())) for name in sorted(names)
    }
    extra = {name: values.pop(name) for name in entry.extra_options if name in values}
    try:
        return OptimizerConfig(entry.name, extra=extra, **values)
    except ConfigError:
        return assume(False)

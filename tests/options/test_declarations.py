"""Each declared option is offered, explained and in the reference."""

from pathlib import Path

from stepforge import registry
from stepforge.options import OPTIONS
from stepforge.options.auxiliary import NESTED
from stepforge.reference import reference


def test_the_reference_is_current():
    written = (Path(__file__).parents[2] / "docs/reference.md").read_text(encoding="utf-8")
    assert written == reference(), "Run: python -m stepforge.reference > docs/reference.md"


def test_every_declared_option_is_offered_and_explained():
    assert {name for entry in registry.entries() for name in entry.defaults} >= OPTIONS.keys() - {NESTED}
    assert all(option.label and option.help.endswith(".") and option.section for option in OPTIONS.values())


def test_beta3_has_prodigys_meaning_only_in_that_family():
    having = [entry for entry in registry.entries() if "beta3" in entry.options]
    builds = [*having, *(entry.library for entry in having if entry.library)]
    for entry in builds:
        option = entry.options["beta3"]
        assert ("d's sums" in option.help, option.optional) == ("PRODIGY" in entry.name,) * 2, entry.name
    assert "d's sums" not in OPTIONS["beta3"].help and OPTIONS["beta3"].section == "Common"

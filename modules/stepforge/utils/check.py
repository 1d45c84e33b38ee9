"""One line of what `stepforge doctor` and `stepforge status` report."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    subject: str
    text: str
    failed: bool = False

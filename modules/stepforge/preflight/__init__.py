"""What a trainer's config will do, and what will go wrong, worked out before the run."""

from stepforge.preflight.verdict import Verdict, check

__all__ = ["Verdict", "check"]

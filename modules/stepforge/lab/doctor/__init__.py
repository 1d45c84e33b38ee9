"""`stepforge doctor`: whether a compiled step works on this machine, and a report that others can read."""

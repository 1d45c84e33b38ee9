"""The diagnostics file, and the report that is made from it. Reading needs no torch."""

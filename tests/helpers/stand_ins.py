"""Writes a stand-in for a trainer, and lets this process import it afresh."""

import sys

from stepforge.plugins.leaving import guard
from stepforge_hook import PACKAGES

_IMPORTED = {"stepforge_hook", "stepforge_onetrainer_hook", "deepspeed", "pipe_train"}.union(*PACKAGES.values())


def write_sources(sources, folder, *edits):
    """Returns the files' names. An edit replaces a text in every file and in those names."""
    assert all(any(old in file + source for file, source in sources.items()) for old, _ in edits)
    files = []
    for file, source in sources.items():
        for old, new in edits:
            file, source = file.replace(old, new), source.replace(old, new)
        (path := folder / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
        files.append(file)
    return files


def import_from(folder, monkeypatch):
    forget()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "meta_path", [each for each in sys.meta_path if not hasattr(each, "takes_all")])
    monkeypatch.setattr(guard, "setattr", monkeypatch.setattr, raising=False)  # so that its patches are undone
    monkeypatch.setattr(guard, "_last_read", None)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


def forget():
    for name in [name for name in sys.modules if name.partition(".")[0] in _IMPORTED]:
        del sys.modules[name]

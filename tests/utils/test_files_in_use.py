"""Windows replaces no file that is open, and moves no folder that holds one. Elsewhere nothing is in the way."""

import threading
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import pytest

from stepforge.utils import files


@contextmanager
def open_for_a_moment(path):
    (timer := threading.Timer(0.3, path.open("rb").close)).start()
    yield
    timer.join()


def test_a_write_waits_for_a_reader(tmp_path):
    (path := tmp_path / "checkpoint").write_text("old")
    with open_for_a_moment(path):
        files.write_text(path, "new")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("new", [path])


def test_a_folder_is_moved_once_its_files_are_closed(tmp_path):
    (staged := tmp_path / "staged").mkdir()
    (staged / "weights").write_text("new")
    with open_for_a_moment(staged / "weights"):
        files.move(staged, tmp_path / "model")
    assert (tmp_path / "model/weights").read_text() == "new"


@pytest.mark.parametrize("mode", [0o644, 0o444], ids=["writable", "read-only"])
def test_a_lasting_refusal_names_the_file_and_leaves_nothing_behind(mode, tmp_path, monkeypatch):
    (path := tmp_path / "checkpoint").write_text("old")
    path.chmod(mode)
    monkeypatch.setattr(files, "_LONGEST_HOLD", 0.1)
    monkeypatch.setattr(Path, "replace", replace := Mock(side_effect=PermissionError(13, "Access is denied")))
    with pytest.raises(PermissionError) as caught:
        files.write_text(path, "new")
    assert replace.called and caught.value.filename == str(path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])

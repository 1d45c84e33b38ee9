"""`stepforge report`: finding the files, reading damaged ones, and the page."""

import json
import os
import shutil
import signal
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings, strategies as st

from released import FIXTURES
from stepforge import AdamW, ConfigError
from stepforge.cli import main
from stepforge.diagnostics.findings import caveats_of, findings_of
from stepforge.diagnostics.history import read_history
from support import make_params, run

SAMPLE = FIXTURES / "diagnostics-1.jsonl"
HOSTILE = '</script><img src=x onerror="document.title=1"><a href="http://a.invalid">$data %{x} <!-- \x1b[2J'
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "tensorboard", None)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append((self.tags[-1][0] if self.tags else "", data))


def record_hostile_names():
    """The second layer gets no gradient, so a finding names it."""
    params = make_params()[:2]
    group = {"params": list(zip(["plain", HOSTILE], params, strict=True)), "name": HOSTILE}
    run(AdamW([group], diagnostics=True, diagnostics_every=1), params[:1], 3)


def test_the_sample_of_format_1_is_read_whole():
    history = read_history(SAMPLE)
    assert (history.algorithm, history.steps, history.remarks) == ("Prodigy_adv", [1, 60, 120], [])
    first, second = history.layers
    assert (first.name, first.shape, first.dtype, first.group.name) == (
        "a.lora_down.weight",
        (4, 24),
        "bfloat16",
        "unet",
    )
    assert list(first.beta2) == list(first.lost) == list(first.ratio) == history.steps
    assert second.skipped == {60: 3, 120: 3}
    assert "bad-gradients" in [finding.kind for finding in findings_of(history)]


def test_the_page_needs_no_network_and_keeps_names_as_text(capsys):
    record_hostile_names()
    assert main(["report"]) == 0
    said = capsys.readouterr().out
    assert "1 layer never moves" in said
    assert "\x1b" not in said
    (path,) = Path("stepforge-diagnostics").glob("*.html")
    page = Page(path.read_text(encoding="utf-8"))
    assert not [tag for tag, attributes in page.tags if attributes.keys() & {"src", "href", "onerror"}]
    assert any(attributes.get("content", "").startswith("default-src 'none'") for _, attributes in page.tags)
    data = json.loads(next(text for tag, text in page.texts if tag == "script"))
    assert [layer["name"] for layer in data["layers"]] == ["plain", HOSTILE]


@pytest.mark.slow
@pytest.mark.skipif(BROWSER is None, reason="needs chromium")
def test_a_browser_draws_the_page_and_shows_names_as_text(tmp_path):
    record_hostile_names()
    assert main(["report", "--out", "page.html"]) == 0
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "page.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout)
    assert ("td", HOSTILE) in page.texts
    assert ("h3", "1 layer never moves") in page.texts
    assert any(tag == "text" and "$data %{x} <!--" in text for tag, text in page.texts)
    assert {"image", "path"} <= {tag for tag, _ in page.tags}  # the heat map, and the lines
    assert not {"img", "a"} & {tag for tag, _ in page.tags}


def test_only_a_report_is_written_over(capsys):
    Path("notes.html").write_text("mine")
    assert main(["report", str(SAMPLE), "--out", "notes.html"]) == 2
    assert (Path("notes.html").read_text(), "not a report" in capsys.readouterr().err) == ("mine", True)
    assert [main(["report", str(SAMPLE), "--out", "page.html"]) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no file or folder"),
        (b"", "holds no whole record"),
        (b'{"stepforge_diag', "not a diagnostics file"),
        (b'{"stepforge_diagnostics":1}\n{"part":0,"algo', "Line 2 of d.jsonl is cut off"),
        (b'{"stepforge_diagnostics":3}\n', "newer stepforge"),
        (b"\x89PNG\r\n\x1a\n\xff", "not a diagnostics file"),
        (b'{"optimizer": "ADAMW"}', "not a diagnostics file"),
        (b"[" * 100_000, "not a diagnostics file"),
    ],
    ids=range(8),
)
def test_a_file_without_a_record_gets_a_clear_error(content, message, capsys):
    if content is not None:
        Path("d.jsonl").write_bytes(content)
    assert main(["report", "d.jsonl"]) == 2
    assert message in capsys.readouterr().err


def test_a_file_that_is_cut_off_anywhere_gives_its_whole_lines():
    whole = SAMPLE.read_bytes()
    for length in range(whole.index(b'"step":60'), len(whole) - 1, 7):
        Path("d.jsonl").write_bytes(cut := whole[:length])
        history = read_history(Path("d.jsonl"))
        is_whole = cut.endswith((b"\n", b"[]}"))
        assert history.steps == [1, 60][: cut.rstrip().count(b"\n") - 2 + is_whole]
        assert bool(history.remarks) != is_whole


@settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.data())
def test_no_damaged_value_causes_a_traceback(data):
    sample = data.draw(st.sampled_from([SAMPLE, FIXTURES / "diagnostics-2.jsonl"]))
    lines = [json.loads(line) for line in sample.read_text().splitlines()]
    for _ in range(data.draw(st.integers(1, 3))):
        parent, key = lines, data.draw(st.integers(0, len(lines) - 1))
        while isinstance(child := parent[key], dict | list) and child and data.draw(st.integers(0, 5)):
            parent, key = (
                child,
                data.draw(st.sampled_from(list(child) if isinstance(child, dict) else range(len(child)))),
            )
        parent[key] = data.draw(
            st.sampled_from([None, 0, -1, 1e39, 1e-300, float("nan"), 10**400, "", "x", [], {}, [[]]])
        )
    Path("d.jsonl").write_text("\n".join(map(json.dumps, lines)))
    try:
        history = read_history(Path("d.jsonl"))
    except ConfigError as error:
        assert "d.jsonl" in str(error)
    else:
        assert all(finding.cure for finding in findings_of(history)) and all(caveats_of(history))


def test_the_newest_file_of_a_folder_is_taken():
    for steps in (4, 2):
        params = make_params()[:1]
        run(AdamW([("a", params[0])], diagnostics=True, diagnostics_every=2), params, steps)
    history = read_history(Path("stepforge-diagnostics"))
    assert (history.steps, "holds 2 files" in history.remarks[0]) == ([1, 2], True)
    Path("stepforge-diagnostics").rename("diagnostics-3")
    with pytest.raises(ConfigError, match="Name one, such as diagnostics-3"):
        read_history(Path())


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_file_survives_a_kill():
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)
            params = make_params()[:1]
            run(AdamW([("a", params[0])], diagnostics=True, diagnostics_every=2), params, 5)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    assert read_history(Path()).steps == [1, 2, 4]


@pytest.mark.slow
def test_a_resumed_run_of_the_built_in_trainer_has_one_report(capsys):
    job = "steps=4 batch_size=2 samples=0 compile=false diagnostics=true diagnostics_every=2"
    assert main(["train", *job.split()]) == main(["train", "resume=latest", "steps=6"]) == 0
    assert main(["report", "runs/run-001"]) == 0
    assert "5 records from step 1 to 6" in capsys.readouterr().out
    assert Path("runs/run-001/report.html").is_file()
    assert not Path("stepforge-diagnostics").exists()

"""The commands that describe and export configs, and how every command reports bad input."""

import io
import json
import os
import subprocess
import sys

import pytest

from stepforge import list_presets, registry
from stepforge.cli import main
from stepforge.utils.commands import pip_command
from trainer_files import SAMPLES, sample, settings_in


def test_show_json_is_flat_resolved_and_loads_again(capsys, tmp_path):
    assert main(["show", "lora-prodigy", "--json", "learning_rate=1e-4"]) == 0
    out, err = capsys.readouterr()
    shown = json.loads(out)
    assert (shown["optimizer"], shown["compile"], shown["slice_p"], shown["growth_rate"]) == (
        "PRODIGY_ADV",
        "auto",
        11,
        "inf",
    )
    assert err.count("implausible") == 1
    (path := tmp_path / "shown.json").write_text(out)
    assert main(["show", str(path), "--json"]) == 0
    assert capsys.readouterr().out == out


def test_list_and_show_cover_every_entry_and_preset(capsys):
    assert main(["list"]) == 0
    listing = capsys.readouterr().out
    for name in [*registry.names(), *list_presets()]:
        assert name in listing
        assert main(["show", name]) == 0
        assert "learning_rate = " in capsys.readouterr().out


def test_list_and_show_name_both_builds_and_ask_only_for_the_package_in_use(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert main(["list"]) == 0
    line = next(line for line in capsys.readouterr().out.splitlines() if " ADAMW_8BIT  " in line)
    assert line.endswith("[stepforge.AdamW8bit; use_library needs bitsandbytes]")
    assert main(["show", "ADAMW_8BIT"]) == 0
    out = capsys.readouterr().out
    assert "as stepforge.AdamW8bit." in out and "which needs bitsandbytes" in out and "pip install" not in out
    assert main(["show", "ADAMW_8BIT", "use_library=true"]) == 0
    assert f"as bitsandbytes.optim.AdamW8bit. [{pip_command('bitsandbytes')}]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show lora-prodgy", "'lora-prodigy'"),
        ("show missing.json", "no file 'missing.json'"),
        ("show .", "cannot be read"),
        ("show lora-adamw optimizer.beta=1", "'beta1'"),
        ("show lora-adamw steps.x=1", "steps must be"),
        ("show lora-adamw --dry-run", "--save"),
        ("export lora-adamw --into absent.json", "no such file"),
        ("show lora-adamw compile", "key=value"),
        ("show lora-adamw --save no/such/folder.json", "cannot be written"),
        ("train steps=", "steps must be"),
        ("train schedule=cosin", "'cosine'"),
        ("train resume=nowhere", "not a run's folder"),
        ("bench --cases adam", "'adamw'"),
    ],
)
def test_the_cli_reports_bad_input_in_one_line(arguments, message, capsys):
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert message in err
    assert err.count("\n") == 1


def test_configs_presets_and_the_cli_load_without_torch():
    code = "import sys, stepforge.cli as c; c.main(['list']); c.main(['show', 'lora-muon', 'steps=2']); "
    code += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@pytest.mark.parametrize("command", ["export ADAMW lr=5e-5 --into {0}", "show {0} lr=5e-5 --save {0}"])
def test_the_cli_lists_changes_offers_a_dry_run_and_keeps_every_backup(command, tmp_path, capsys):
    path = sample("ai-toolkit.yaml", tmp_path)
    path.chmod(0o600)
    original, words = path.read_bytes(), [word.format(path) for word in command.split()]
    assert main([*words, "--dry-run"]) == 0
    assert "config.process.0.train.lr: 0.0002 -> 5e-05" in "".join(capsys.readouterr())
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (original, [path])
    assert main(words) == main([word.replace("5e-5", "6e-5") for word in words]) == 0
    assert "train.lr: 5e-05 -> 6e-05" in "".join(capsys.readouterr())
    first, second = (path.with_name(f"{path.name}{ending}") for ending in (".bak", ".2.bak"))
    assert (first.read_bytes(), second.read_bytes()) == (original, original.replace(b"2e-4", b"5.0e-05"))
    assert first.stat().st_mode == path.stat().st_mode


def test_show_saves_into_no_trainers_file_but_the_one_that_it_read(tmp_path, capsys):
    path = sample("gui.json", tmp_path)
    assert main(["show", "lora-adamw", "--save", str(path)]) == 2
    assert "export" in capsys.readouterr().err and path.read_text() == SAMPLES["gui.json"].text


def test_an_export_without_a_config_edits_the_files_own(tmp_path):
    before = settings_in(path := sample("musubi.toml", tmp_path))
    assert main(["export", "lr=1e-4", "--into", str(path)]) == 0
    assert settings_in(path) == {**before, "learning_rate": 1e-4}


@pytest.mark.parametrize("target", ["", "~nobody-at-all/a.toml", "a.yaml"])
def test_an_impossible_export_target_is_an_error(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["export", "lora-adamw", "--kohya", target]) == 2
    assert not list(tmp_path.iterdir())


def test_json_survives_the_encoding_of_a_redirected_output_on_windows(monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["show", "ADAMW", "--json", "diagnostics=true", "diagnostics_dir=José/𠮷田"]) == 0
    assert json.loads(out.buffer.getvalue())["diagnostics_dir"] == "José/𠮷田"


def test_a_reader_that_has_left_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        done = subprocess.run([sys.executable, "-m", "stepforge", "list"], stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")

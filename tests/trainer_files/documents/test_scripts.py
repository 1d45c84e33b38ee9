"""Scripts are read as their shells run them, and edited so. Where the shell is installed, it is the reference."""

import ast
import os
import shutil
import subprocess

import pytest
from hypothesis import given, settings, strategies as st

from stepforge import ConfigError, OptimizerConfig, StepforgeWarning, load_preset
from stepforge.cli import main
from stepforge.presets.export import export, kohya_command_line
from stepforge.trainer_files.documents import read_document
from strategies import SEEDED
from support import quietly
from trainer_files import settings_in

SHELLS = {".sh": ["bash"], ".ps1": ["pwsh", "-NoProfile", "-File"]}
TRAIN = "python train_network.py"


def script(suffix, text, folder):
    (path := folder / f"run{suffix}").write_text(text.replace("TRAIN", TRAIN) + "\n", encoding="utf-8")
    return path


def as_run(path):
    """The flags that the real shell passes on, or None without that shell."""
    command = SHELLS.get(path.suffix)
    if os.name == "nt" or not (command and shutil.which(command[0])):
        return None
    (program := path.parent / "python").write_text('#!/bin/sh\nprintf "%s\\0" "$@" > "${0%/*}/arguments"\n')
    program.chmod(0o755)
    environment = {**os.environ, "PATH": f"{path.parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run([*command, path], cwd=path.parent, env=environment, capture_output=True, check=True)
    flags = {}
    for word in (path.parent / "arguments").read_text(encoding="utf-8").split("\0")[1:-1]:
        if word.startswith("--"):
            name, *joined = word.split("=", 1)
            flags[name] = values = joined
        else:
            values.append(word)
    return flags


def assert_read_as_run(path):
    """A value that only running can tell is left out."""
    read, run = read_document(path).data, as_run(path)
    known = {name: values for name, values in read.items() if all(type(value) is str for value in values)}
    assert run is None or ({name: run[name] for name in known}, run.keys()) == (known, read.keys())


# Each one trains with Lion at 3e-5, and a decay of 0.1.
FLAGS = "--optimizer_type Lion --optimizer_args weight_decay=0.1"
ALIKE = [
    (".sh", f'RATE=3e-5\nTRAIN {FLAGS} --learning_rate "$RATE"'),
    (".sh", f"export RATE='3e-5'  # low\necho \"at $RATE\"\nTRAIN {FLAGS} --learning_rate=${{RATE}}"),
    (
        ".sh",
        "kind=Lion weight_decay=0.1; readonly rate=3e-5\n"
        "TRAIN --optimizer_type $kind --optimizer_args weight_decay=$weight_decay --learning_rate $rate",
    ),
    (".sh", f"A=3e-5\nB=$A\nsource venv/bin/activate\nTRAIN {FLAGS} --learning_rate $B"),
    (".sh", f'ARGS="{FLAGS} --learning_rate 3e-5"\nTRAIN --sdpa $ARGS'),
    (".sh", f'A=(\n  {FLAGS}  # it\'s fine\n  --learning_rate 3e-5 --output_dir "$HOME/a b"\n)\nTRAIN "${{A[@]}}"'),
    (".sh", f"main() {{\n  local RATE=3e-5\n  if true; then TRAIN {FLAGS} --learning_rate $RATE; fi\n}}\nmain"),
    (".sh", f'TRAIN --output_dir "$(dirname "$0")/it\'s $(echo ")")" {FLAGS} \\\n  --learning_rate 3e-5'),
    (".sh", f"cat > notes <<'EOF'\nit's \"\nTRAIN --learning_rate 1\nEOF\nTRAIN {FLAGS} --learning_rate 3e-5"),
    (".sh", f"cat <<-END | cat\n\t$(date) don't\n\tEND\nTRAIN {FLAGS} `# why` \\\n --learning_rate 3e-5 > log 2>&1"),
    (".sh", f"TRAIN --training_comment 'costs $5, or $(less)' {FLAGS} --learning_rate 3e-5"),
    (".sh", f'RATE=3e-5\nsource home/.bashrc\nOUT="$HOME/a"\nTRAIN --output_dir "$OUT" {FLAGS} --learning_rate $RATE'),
    (".ps1", f"TRAIN --output_dir (Join-Path $PWD out) {FLAGS} --learning_rate 3e-5 --output_name ('a' + 'b')"),
    (".bat", f"@echo off\nset RATE=3e-5\nTRAIN {FLAGS} --learning_rate %rate%"),
    (".bat", f'set "RATE=3e-5"\ncall venv\\Scripts\\activate.bat\nTRAIN {FLAGS} ^\n --learning_rate=%RATE%'),
    (".bat", f'set ARGS=--output_dir "D:\\a b" ^\n  {FLAGS}\nTRAIN %ARGS% --learning_rate 3e-5'),
    (".bat", f'TRAIN {FLAGS} ^--sample_prompts="D:\\a.txt" ^\n  --learning_rate 3e-5'),
    (".bat", f"setlocal EnableDelayedExpansion\nset RATE=3e-5\nTRAIN {FLAGS} --learning_rate !RATE!"),
    (".ps1", f'$Rate = "3e-5"  # low\nTRAIN {FLAGS} `\n  --learning_rate=$rate'),
    (
        ".ps1",
        "$kind='Lion'\n$wd = 0.1\nTRAIN --optimizer_type $kind --optimizer_args \"weight_decay=$wd\" --unet_lr 3e-5",
    ),
    (
        ".ps1",
        '$a = @(\n  "--optimizer_type", "Lion",\n  "--optimizer_args","weight_decay=0.1"\n  "--learning_rate=3e-5"\n)\n'
        "TRAIN @a",
    ),
    (".ps1", f'$t = @"\nit\'s "\n"@\nTRAIN --output_dir "$(Join-Path "a" "b c")" {FLAGS} --learning_rate 3e-5'),
]


@pytest.mark.parametrize(("suffix", "text"), ALIKE)
def test_a_script_is_read_and_edited_as_its_shell_runs_it(suffix, text, tmp_path):
    path = script(suffix, text, tmp_path)
    before, original = settings_in(path), path.read_text()
    assert load_preset(path).optimizer == "LION"
    assert (before["learning_rate"], before["weight_decay"]) == (3e-5, 0.1)
    assert_read_as_run(path)
    quietly(export, OptimizerConfig("LION", learning_rate=2e-5, weight_decay=0.25), path)
    expected = original.replace("3e-5", "2e-05").replace("0.1", "0.25")
    assert path.read_text() in (expected, expected.replace(" weight_decay=0.25", ' "weight_decay=0.25"'))
    quietly(export, OptimizerConfig("MARS", beta1=0.5, mars_type="lion"), path)
    assert [settings_in(path)[key] for key in ("learning_rate", "beta1", "mars_type")] == [2e-5, 0.5, "lion"]
    assert_read_as_run(path)


@pytest.mark.parametrize(
    ("suffix", "text", "named"),
    [
        (".sh", "R=1e-4\nR=2e-4\nTRAIN --learning_rate $R", r"\$R"),
        (".sh", "R=$1\nTRAIN --learning_rate $R", r"\$R"),
        (".sh", "R=$(cat rate)\nTRAIN --learning_rate $R", r"\$R"),
        (".sh", "R=1e-4\nread -r R\nTRAIN --learning_rate $R", r"\$R"),
        (".sh", "R=1e-4\nfor R in 1 2; do TRAIN --learning_rate $R; done", r"\$R"),
        (".sh", 'if [ -z "$R" ]; then R=1e-4; fi\nTRAIN --learning_rate $R', r"\$R"),
        (".sh", '[ -n "$R" ] ||\n  R=1e-4\nTRAIN --learning_rate $R', r"\$R"),
        (".sh", "R=1e-4\n. ./mine.sh\nTRAIN --learning_rate $R", r"\$R"),
        (".sh", "R=1e-4\nsource conda_settings.sh\nTRAIN --learning_rate $R", r"\$R"),
        (".sh", 'X=${X:-"--optimizer_args eps=1"}\nTRAIN --learning_rate 1e-4 --other $X', r"\$X"),
        (".sh", "TRAIN --xformers $X", r"\$X"),
        (".ps1", "$r = 1e-4\nSet-Variable -Name r -Value 1\nTRAIN --learning_rate $r", r"\$r"),
        (".ps1", "$r = 1e-4\n$dim, $r = 4, 1\nTRAIN --learning_rate $r", r"\$r"),
        (".ps1", "$r = 1e-4\nforeach ($r in 1, 2) { TRAIN --learning_rate $r }", r"\$r"),
        (".ps1", "TRAIN --optimizer_args betas=(0.9,0.99)", r"\(0.9,0.99\)"),
        (".sh", "R=1e-4 TRAIN --learning_rate $R", r"\$R"),
        (".sh", "TRAIN --learning_rate $R\nR=1e-4", r"\$R"),
        (".sh", "r=1e-4\nTRAIN --learning_rate $R", r"\$R"),
        (".sh", 'A=(--unet_lr 1e-4)\nA+=(--optimizer_type Lion)\nTRAIN --learning_rate 1 "${A[@]}"', r"\$\{A\[@\]\}"),
        (".sh", 'X="--unet_lr $1"\nTRAIN --learning_rate 1e-4 --sdpa $X', r"\$X"),
        (".sh", 'A+=("--optimizer_type $K")\naccelerate launch $SCRIPT "${A[@]}"', r"\$\{A\[@\]\}"),
        (".bat", "if not defined R set R=1e-4\nTRAIN --learning_rate %R%", "%R%"),
        (".bat", "set R=1e-4\nset /p R=Rate:\nTRAIN --learning_rate %R%", "%R%"),
        (".bat", "if exist a (\n  set R=1e-4\n)\nTRAIN --learning_rate %R%", "%R%"),
        (".ps1", "$r = 1e-4 * 2\nTRAIN --learning_rate $r", r"\$r"),
        (".ps1", "$r = 1e-4\nif ($x) { $R = 2e-4 }\nTRAIN --learning_rate $r", r"\$r"),
        (".ps1", 'param([string]$r = "1e-4")\nTRAIN --learning_rate $r', r"\$r"),
        (".ps1", "$r = Read-Host\nTRAIN --learning_rate $r", r"\$r"),
        (".ps1", '$a = @()\n$a.Add("--optimizer_type=" + $k)\naccelerate launch $file $a', r"\$a"),
    ],
)
def test_any_other_variable_is_named(suffix, text, named, tmp_path):
    with pytest.raises(ConfigError, match=f"{named}.*sets it once, to a literal"):
        load_preset(script(suffix, text, tmp_path))


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("", " --text_encoder_lr $R"),
        ("", " --output_name lora_$R"),
        ("", " --output_name ${R/-/}"),
        ("", " > log_$R"),
        ("", "\nmkdir -p $R"),
        ("", "\nbash second.sh"),
        ("", '\necho "rate = $R" >> notes'),
        ("", "\nbash <<EOF\ntouch $R\nEOF"),
        ('N="lora_$R"\n', " --output_name $N"),
        ('if true; then N="lora_$R"; fi\n', " --output_name $N"),
        ('printf -v N "lora_%s" "$R"\n', " --output_name $N"),
    ],
)
def test_an_edit_leaves_a_variable_that_something_else_follows(earlier, later, tmp_path, caplog):
    path = script(".sh", f"R=1e-4\n{earlier}TRAIN --learning_rate $R{later}", tmp_path)
    original = path.read_text()
    export(OptimizerConfig("ADAMW", learning_rate=2e-4), path)
    assert path.read_text() == original.replace("--learning_rate $R", "--learning_rate 0.0002")
    assert "no longer follows the variable R" in caplog.text


WRITE = "cat > c.toml <<EOF\nlearning_rate = 1e-4\nEOF"


@pytest.mark.parametrize(
    "text",
    [
        f"if [ ! -f c.toml ]; then\n{WRITE}\nfi",
        f"{WRITE}\necho 'unet_lr = 1e-3' >> c.toml",
        f"{WRITE}\nsed -i s/4/5/ c.toml",
        WRITE.replace("cat >", "tee"),
        "cp other.toml ./c.toml",
    ],
)
def test_a_config_that_only_running_would_show_is_refused(text, tmp_path):
    (tmp_path / "c.toml").write_text("learning_rate = 1e-5")
    with pytest.raises(ConfigError, match=r"changes c\.toml before it trains"):
        load_preset(script(".sh", f"{text}\nTRAIN --config_file ./c.toml", tmp_path))


@pytest.mark.parametrize(
    ("flags", "words"), [("--unet 1e-3", "takes --unet for --unet_lr"), ("\\ \n --sdpa", "A space follows")]
)
def test_what_the_trainer_takes_otherwise_gets_a_warning(flags, words, tmp_path):
    with pytest.warns(StepforgeWarning, match=words):
        load_preset(script(".sh", f"TRAIN --learning_rate 1e-4 {flags}", tmp_path))


def test_a_variable_that_gives_several_rates_moves_when_they_all_do(tmp_path):
    path = script(".sh", "R=1e-4\nTRAIN --learning_rate $R --unet_lr $R --text_encoder_lr $R", tmp_path)
    export(OptimizerConfig("PRODIGY"), path)
    assert path.read_text().startswith(f"R=1.0\n{TRAIN} --learning_rate $R --unet_lr $R --text_encoder_lr $R")


def test_a_config_that_the_script_writes_is_read_from_the_script(tmp_path):
    (tmp_path / "job.toml").write_text('optimizer_type = "Prodigy"\nlearning_rate = 1')
    config = 'output_dir = "$HOME/it\'s"\noptimizer_type = "Lion"\nlearning_rate = $R'
    text = f"F=job.toml\ncat > $F <<EOF\n{config}\nEOF\nTRAIN --config_file $F"
    assert load_preset(script(".sh", f"R=3e-5\n{text}", tmp_path)).learning_rate == 3e-5
    with pytest.raises(ConfigError, match=r"\$R"):
        load_preset(script(".sh", text, tmp_path))


def test_spaces_at_the_ends_of_lines_change_nothing(tmp_path):
    text = "R=3e-5\ncat <<EOF\nit's\nEOF\nTRAIN \\\n --learning_rate $R".replace("\n", "  \r\n")
    assert settings_in(script(".sh", text, tmp_path))["learning_rate"] == 3e-5


def test_a_command_that_is_read_twice_is_not_given_quotes(tmp_path):
    path = script(".sh", "eval TRAIN --learning_rate 1e-4", tmp_path)
    with pytest.raises(ConfigError, match="left as it is"):
        export(OptimizerConfig("ADAMW", beta1=0.5), path)


@pytest.mark.parametrize(
    "text", ["A=aaaa\n" + "".join(f"A{n + 1}=$A{n or ''}$A{n or ''}\n" for n in range(40)), "$(" * 9000]
)
def test_a_script_cannot_take_all_memory(text, tmp_path):
    with pytest.raises(ConfigError, match=r"expand to more|nested over"):
        load_preset(script(".sh", f"#!/bin/sh\n{text}\nTRAIN --learning_rate 1e-4", tmp_path))


HOSTILE = [
    "logs$(touch RAN)",
    "`touch RAN`",
    "%PATH% !x! $HOME",
    'a"; touch RAN; "',
    "it's = 5\\",
    "C:\\new\\a b",
    "José “x”",
]
LINES = {
    ".sh": "TRAIN --learning_rate 1e-4",
    ".ps1": "TRAIN --learning_rate 1e-4",
    ".bat": "TRAIN --learning_rate 1e-4",
}


def assert_text_arrives(text, suffix, folder, *, is_pasted):
    config = OptimizerConfig("ADAMW_ADV", diagnostics=True, diagnostics_dir=text, wd_ban_list=[text, "b"])
    path = script(suffix, f"TRAIN {kohya_command_line(config)}" if is_pasted else LINES[suffix], folder)
    if not is_pasted:
        export(config, path)
    assert path.read_text().isascii() and not {*"$`%!^"} & {*path.read_text()}  # so no shell has anything to act on
    flags = as_run(path) or read_document(path).data
    arguments = {key: ast.literal_eval(value) for key, value in (each.split("=") for each in flags["--optimizer_args"])}
    assert (arguments["diagnostics_dir"], arguments["wd_ban_list"]) == (text, (text, "b"))
    assert not (folder / "RAN").exists()


@pytest.mark.parametrize("is_pasted", [False, True])
@pytest.mark.parametrize("suffix", LINES)
@pytest.mark.parametrize("text", HOSTILE)
def test_text_reaches_the_trainer_as_text(text, suffix, is_pasted, tmp_path):
    assert_text_arrives(text, suffix, tmp_path, is_pasted=is_pasted)


@pytest.mark.slow
@settings(SEEDED, max_examples=60)
@given(text=st.text("ab $`%!^&|<>;()[]{}\"'\\=,#*~é\t", max_size=8).map("x{}".format), is_pasted=st.booleans())
def test_any_text_reaches_the_trainer_through_sh(text, is_pasted, tmp_path_factory):
    assert_text_arrives(text, ".sh", tmp_path_factory.mktemp("text"), is_pasted=is_pasted)


def test_an_argument_that_stays_keeps_its_spelling(tmp_path):
    arguments = """--optimizer_args 'diagnostics_dir="a$b"' diagnostics=True"""
    path = script(".sh", f"TRAIN --optimizer_type stepforge.AdamW {arguments}", tmp_path)
    assert main(["export", "eps=0.1", "--into", str(path)]) == 0
    assert f'{arguments} "eps=0.1"' in path.read_text() and settings_in(path)["diagnostics_dir"] == "a$b"

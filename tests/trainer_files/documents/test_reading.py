"""Reading JSON, YAML and TOML in any encoding, and naming the fault of a bad file."""

import math

import pytest

from stepforge import ConfigError, OptimizerConfig, load_preset, save_preset

EXPECTED = OptimizerConfig("PRODIGY_ADV", d0=1e-5, growth_rate=math.inf, compile=True)
FORMS = [
    '{"stepforge_format": 1, "steps": 5, '
    '"optimizer": {"optimizer": "PRODIGY_ADV", "d0": 1e-5, "growth_rate": "inf", "compile": true}}',
    '{"optimizer": "prodigy_adv", "d0": "1e-5", "growth_rate": Infinity, "compiled_optimizer": "true"}',
    "# né\nsteps: 5\noptimizer:\n  optimizer: PRODIGY_ADV\n  d0: 1e-5\n  growth_rate: .inf\n  compile: yes\n",
    '[optimizer]\noptimizer = "PRODIGY_ADV"\nd0 = 1e-5\ngrowth_rate = inf\ncompile = true\n',
]


@pytest.mark.parametrize("text", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_any_syntax_encoding_and_line_ending(text, encoding, tmp_path):
    (path := tmp_path / "config.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert load_preset(path) == EXPECTED


BOMB = "a: &a [1, 1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"{b}: &{b} [{', '.join(['*' + a] * 9)}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)
)
BAD_FILES = {
    "line 2": '{"optimizer": "ADAMW_ADV",\n "beta1": }',
    "YAML at line 2": "optimizer: ADAMW_ADV\n  beta1: [",
    "TOML.*line 2": "a = 1\nb = \n",
    "no settings": "",
    "mapping": "[1, 2]",
    "not a text file": "PK\x03\x04\0\0\0",
    "over 8 MB": " " * 2**23 + "{}",
    "nested over 64": '{"a":' * 70 + "1" + "}" * 70,
    "over 64 deep": "a: " + "[" * 5000,
    "is nested": "[" * 100_000,
    "expands": BOMB,
    "expands to": "a: &a [*a]",
    "not valid YAML": "a: !!python/object/apply:os.getcwd []",
    "given twice, as": "beta1: 0.5\nbeta1: 0.6\n",
    "64 deep": "a" + ".a" * 30_000 + " = 1\n",
    "nested over": "x = {a" + " . 'a'" * 30_000 + " = 1}\n",
    "expands to over 8 MB": f"a: &a {'x' * 10_000}\nb: [{'*a,' * 3000}]\n",
    "line 2.*read as bool": "optimizer: ADAMW\nsteps: !!bool x\n",
    "read as int": "learning_rate: 0x" + "f" * 10_000,
    "300 digits": "learning_rate = 0x" + "f" * 10_000,
    "over 1 MB": "a: " + "x" * 2**20,
    "over 200000 keys": '{"a": [' + "1," * 200_000 + "1]}",
    "shows which trainer.*OneTrainer.*ai-toolkit": '{"model_type": "bert", "hidden_size": 8}',
    "'beta'.*'beta.'.*shows which trainer": "optimizer: ADAMW\nbeta: 0.5\n",
    "given twice": '{"beta1": 0.5, "beta1": 0.6}',
    "format 2.*Upgrade": '{"stepforge_format": 2, "new": 1}',
    "'stepz'.*'steps'": '{"stepforge_format": 1, "stepz": 1}',
    r"beta1 must be a number in \[0, 1\), not 7": '{"optimizer": {"beta1": 7}}',
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(message, tmp_path):
    (path := tmp_path / "bad.json").write_text(BAD_FILES[message])
    with pytest.raises(ConfigError, match=rf"bad\.json: .*{message}"):
        load_preset(path)


@pytest.mark.parametrize("text", ["${oc.env:HOME}", "costs ${5 or so", "1e-4", "python train_network.py --unet_lr 1"])
@pytest.mark.parametrize("name", ["a.yaml", "a.toml", "a.json"])
def test_text_stays_text(name, text, tmp_path):
    save_preset(OptimizerConfig("MUON_ADV", muon_hidden_layers=text), tmp_path / name)
    assert load_preset(tmp_path / name).muon_hidden_layers == text

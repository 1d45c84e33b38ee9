"""`stepforge export --keep-ratios` changes every part's rate by one factor."""

import json

import pytest

from stepforge.cli import main
from trainer_files import gui, kohya, onetrainer, written


def with_flag(base, encoder):
    return gui(learning_rate=base, unet_lr=base, additional_parameters=f"--text_encoder_lr {encoder}")


def with_unet(name, base, encoder):
    return kohya(name, learning_rate=base, unet_lr=base, text_encoder_lr=encoder)


def with_encoder(base, encoder):
    parts = {"unet": {"train": True}, "text_encoder": {"train": True, "learning_rate": encoder}}
    return onetrainer(learning_rate=base, **parts)


@pytest.mark.parametrize(
    ("before", "words", "after"),
    [
        (with_unet("AdamW", 1e-4, 5e-5), ["lr=4e-4"], with_unet("AdamW", 4e-4, 2e-4)),
        (with_unet("AdamW", 1e-4, 0), ["lr=4e-4"], with_unet("AdamW", 4e-4, 0)),
        (with_unet("Prodigy", 1, 0.5), ["lr=2"], with_unet("Prodigy", 2, 1)),
        (with_unet("AdamW", 1e-4, 5e-5), ["ADAMW_8BIT", "lr=4e-4"], with_unet("AdamW8bit", 4e-4, 2e-4)),
        (with_flag(1e-4, 5e-5), ["lr=4e-4"], with_flag(4e-4, 2e-4)),
        (with_encoder(1e-4, 5e-5), ["lr=4e-4"], with_encoder(4e-4, 2e-4)),
    ],
)
def test_the_other_parts_follow(before, words, after, tmp_path):
    assert main(["export", *words, "--into", str(path := written(before, tmp_path)), "--keep-ratios"]) == 0
    assert json.loads(path.read_text()) == after


def test_rates_by_block_cannot_follow(tmp_path, capsys):
    before = (path := written(kohya("AdamW", learning_rate=1e-4, block_lr="1e-4,1e-5"), tmp_path)).read_text()
    assert main(["export", "lr=4e-4", "--into", str(path), "--keep-ratios"]) == 2
    assert "block_lr" in capsys.readouterr().err and path.read_text() == before

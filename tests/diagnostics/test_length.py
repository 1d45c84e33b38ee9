"""What the report says of a run's held-out losses."""

import json
import math
import random
import sys
from pathlib import Path

import pytest
from scipy import stats

from overfitting import Overfit
from released import FIXTURES
from stepforge import AdamW
from stepforge.cli import main
from stepforge.diagnostics.length import difference, judge_length
from stepforge.diagnostics.scores import Score, Scores


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "tensorboard", None)


def record_of(curve, *, scatter=0.0, images=6, ended="finished"):
    """The images differ tenfold, and `scatter` is how differently they respond to training."""
    scores = [
        Score(100 * at, tuple((1 + 9 * (n % 3 == 0)) * loss + scatter * at * (-1) ** n for n in range(images)))
        for at, loss in enumerate(curve)
    ]
    best = min(scores[1:], key=lambda each: each.loss, default=None)
    return Scores("a-best.pt", scores=scores, best=best, last=scores[-1] if ended else None, ended=ended)


@pytest.mark.parametrize(
    ("curve", "details", "kind", "words"),
    [
        ([1, 0.9, 0.8, 0.85, 0.9], {}, "long", ["was too long", "12.5% above", "Use step 200", "11.1% below"]),
        ([1, 0.9, 0.8, 0.85, 0.9], {"ended": "patience"}, "long", ["Patience ended it"]),
        ([1, 0.9, 0.8, 0.81, 0.82], {"scatter": 0.3}, "long", ["may have been", "within the noise, which is"]),
        ([1, 0.9, 0.8, 0.85, 0.9], {"images": 1}, "long", ["may have been", "a single loss"]),
        ([1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.8], {}, "long", ["Use step 500"]),
        ([1, 0.95, 0.9, 0.85, 0.8], {}, "short", ["was too short", "5.9% below that of step 300", "Use step 400"]),
        ([1, 0.8, 0.6, 0.5, 0.4, 0.3, 0.301], {}, "short", ["Use step 500"]),
        ([1, 0.9, 0.85, 0.8, 0.799], {}, "right", ["about right", "Use step 400", "schedule"]),
        ([1, 0.8, 0.801, 0.802, 0.801], {}, "right", ["Use step 100"]),
        ([1, 1.1, 1.2, 1.3], {}, "unlearnt", ["lower learning rate"]),
        ([1, 0.9999, 0.9998, 0.9997], {}, "unlearnt", ["higher learning rate"]),
        ([1, 0.9, math.nan], {}, "diverged", ["Use step 100"]),
        ([1, 0.9, 0.95], {"ended": ""}, "early", ["best so far is step 100"]),
        ([1, 1.1], {"ended": ""}, "early", ["not fallen yet"]),
        ([1], {"ended": ""}, "early", ["No best model yet"]),
    ],
)
def test_the_verdict(curve, details, kind, words):
    length = judge_length(record_of(curve, **details))
    assert length.kind == kind
    assert [each for each in words if each not in f"{length.title}. {length.text}"] == []


def test_an_average_that_lags_behind_the_last_weights_is_no_rise():
    record = record_of([1.4, 1.16, 0.96, 0.85, 0.73])
    record.best = record.last = Score(400, [0.9 * each for each in record.last.losses], is_average=False)
    assert judge_length(record).kind == "short"


@pytest.mark.parametrize("curve", [[1, 0.8, 0.8, 0.8, 0.8], [1, 0.9, 0.8, 0.7, 0.6]])
def test_last_weights_that_blew_up_are_no_reason_for_a_higher_rate(curve):
    record = record_of(curve)
    record.last = Score(400, record.scores[0].losses, is_average=False)
    assert judge_length(record).kind == "unsteady" and "too high" in judge_length(record).text


@pytest.mark.parametrize("saved", [None, 1])
def test_a_best_that_could_not_be_saved_is_not_recommended(saved):
    record = record_of([1, 0.9, 0.8, 0.7, 0.6])
    record.best = saved and record.scores[saved]
    kind, _, text = judge_length(record)
    assert kind == "short" and "could not be kept" in text and "Use the last weights" in text and "Use step" not in text


@pytest.mark.parametrize("images", [2, 3, 4, 5, 6, 7, 10, 30, 200])
def test_the_noise_is_that_of_a_paired_t_test(images):
    draw = random.Random(images)
    before = [draw.uniform(1, 10) for _ in range(images)]
    after = [each + draw.gauss(-0.1, 0.2) for each in before]
    interval = stats.ttest_rel(after, before).confidence_interval(0.9)
    found, scale = difference(Score(1, after), Score(0, before)), sum(before) / images
    assert found.share * scale == pytest.approx((interval.low + interval.high) / 2)
    assert 0.999 < found.noise * scale / ((interval.high - interval.low) / 2) < 1.04


def page_data(path):
    return json.loads(Path(path).read_text(encoding="utf-8").partition('id="data">')[2].partition("</script>")[0])


@pytest.mark.parametrize("source", ["out", "out/a-best.pt", "out/a-best.scores.json"])
def test_the_report_of_a_run_without_diagnostics(source, capsys):
    record = Overfit(Path("out/a-best.pt")).run(400)
    assert main(["report", source]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "The run was too long" in said and f"Use step {record.best.step}," in said and "not image quality" in said
    assert f"| {record.best.step} | average | {record.best.loss:#.4g} | best |" in said and "No findings" not in said
    losses = page_data("out/a-best.scores.html")["losses"]
    assert [each["loss"] for each in losses["scores"]] == [each.loss for each in record.scores]


@pytest.mark.parametrize("source", ["out/a.pt", "."])
def test_a_near_miss_names_the_record(source, capsys):
    Overfit(Path("out/a-best.pt")).run(10)
    Path("out/a.pt").write_bytes(b"PK")
    assert main(["report", source]) == 2
    assert "a-best.scores.json" in capsys.readouterr().err


def test_either_file_leads_to_the_other_until_a_later_run_replaces_the_record():
    Overfit(Path("out/a-best.pt"), lambda params: AdamW(params, lr=0.1, diagnostics=True)).run(20)
    for source in ([], ["out"]):
        assert main(["report", *source, "--out", "page.html"]) == 0
        assert page_data("page.html")["losses"] and page_data("page.html")["layers"]
    Overfit(Path("out/a-best.pt")).run(20)
    assert main(["report", "--out", "page.html"]) == 0
    assert page_data("page.html")["losses"] is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:50], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"losses": [', '"losses": [1, ', 1), "not of the same images"),
        (lambda text: text.replace('"stepforge_scores": 1', '"stepforge_scores": 9'), "newer stepforge"),
    ],
)
def test_a_bad_record_names_its_cause(change, cause, capsys):
    Path("a.scores.json").write_text(change((FIXTURES / "best-1.scores.json").read_text()))
    assert main(["report", "a.scores.json"]) == 2
    assert cause in capsys.readouterr().err

"""The best model and its record, through kills, resumes and later runs."""

import shutil
from itertools import count

import pytest
import torch

from overfitting import Overfit
from released import FIXTURES
from stepforge import ConfigError
from stepforge.best import files
from stepforge.diagnostics.scores import Score, Scores, scores_path
from stepforge.utils import files as plumbing
from support import assert_same


class Killed(BaseException):
    pass


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out" / "style-v1.5-best.pt"


@pytest.mark.parametrize("names", [["best.pt"], ["best/a", "best/b"], ["best.pt", "best.yaml", "best_tokens/a"]])
def test_a_kill_at_any_move_leaves_a_whole_best_with_its_own_record(names, tmp_path, monkeypatch):
    def save(place, step):
        place.stage()
        for name in names:
            (place.staged_model.parent / name).parent.mkdir(exist_ok=True)
            (place.staged_model.parent / name).write_text(str(step))
        place.commit(record := Scores("best", scores=[Score(0, (9.0,))], best=Score(step, (1.0,))))
        place.write(record)

    found, move = set(), plumbing.move
    for kill_at in count():
        model, moves = tmp_path / str(kill_at) / names[0].split("/")[0], count()

        def dying(source, target, moves=moves, kill_at=kill_at):
            if next(moves) == kill_at:
                raise Killed
            move(source, target)

        place = files.BestFiles(model)
        place.open(), save(place, 1)
        with monkeypatch.context() as patch:
            patch.setattr(files, "move", dying), patch.setattr(plumbing, "move", dying)
            try:
                save(place, 2)
            except Killed:
                pass
            else:
                break
        if model.is_dir():  # even before anything is mended
            assert len({(model.parent / name).read_text() for name in names}) == 1
        step = files.BestFiles(model).open().best.step
        assert {(model.parent / name).read_text() for name in names} == {str(step)}
        assert not list(model.parent.glob(".*"))
        found.add(step)
    assert found == {1, 2}


@pytest.mark.parametrize("saved_at", [7, 20, 95, 183])
def test_a_run_that_is_killed_after_its_checkpoint_resumes_as_if_unbroken(saved_at, path, tmp_path):
    whole = Overfit(tmp_path / "whole" / path.name).run(250)
    job = Overfit(path)
    job.best.start(), job.train(saved_at), job.checkpoint(tmp_path / "backup"), job.train(35)
    job = Overfit(path)
    job.resume(tmp_path / "backup"), job.train(250 - saved_at), job.best.finish()
    resumed = job.best.scores
    assert [each.losses for each in resumed.scores] == [each.losses for each in whole.scores]
    assert [each.training for each in resumed.scores[1:]] == pytest.approx([each.training for each in whole.scores[1:]])
    assert (resumed.best.step, resumed.best.losses, resumed.last) == (whole.best.step, whole.best.losses, whole.last)
    assert_same(*(torch.load(each, weights_only=True) for each in (path, tmp_path / "whole" / path.name)))
    assert len(list(path.parent.iterdir())) == 2


def test_a_best_that_another_program_holds_open_is_replaced_at_a_later_score(path, monkeypatch):
    def refused(source, target):
        raise PermissionError(13, "Access is denied")

    job = Overfit(path, keep_best_every=2)
    job.best.start(), job.train(2)
    with monkeypatch.context() as patch:
        patch.setattr(files, "move", refused)
        job.train(2)
    assert Scores.read(scores_path(path)).best.step == 2
    job.losses = lambda: torch.full([40], 99.0)
    job.train(2)
    assert (best := Scores.read(scores_path(path)).best).step == 4
    assert Overfit(path).loss_of(torch.load(path, weights_only=True)) == pytest.approx(best.loss)


def saving_a_folder(path):
    job = Overfit(path, keep_best_every=2)
    job.save = lambda folder: (folder.mkdir(), torch.save(job.model.state_dict(), folder / "model.pt"))
    return job


def test_a_users_files_in_the_bests_folder_outlast_the_next_best(tmp_path):
    job = saving_a_folder(tmp_path / "best")
    job.best.start(), job.train(2)
    (tmp_path / "best/samples").mkdir(), (tmp_path / "best/samples/a.png").write_text("mine")
    job.train(2)
    assert job.best.scores.best.step == 4 and (tmp_path / "best/samples/a.png").read_text() == "mine"


def test_a_folder_of_other_files_is_refused_and_left_alone(tmp_path):
    (tmp_path / "run").mkdir(), (tmp_path / "run/checkpoint.pt").write_text("mine")
    with pytest.raises(ConfigError, match="holds files that it did not write"):
        saving_a_folder(tmp_path / "run").best.start()
    assert [each.name for each in tmp_path.rglob("*")] == ["run", "checkpoint.pt"]


@pytest.fixture
def overfitted(path, tmp_path):
    """The backup of a run that is long past its best."""
    job = Overfit(path)
    job.best.start(), job.train(200), job.checkpoint(tmp_path / "backup")
    assert job.best.scores.best.step < 100
    return tmp_path / "backup"


@pytest.mark.parametrize("spoil", [lambda file: file.unlink(), lambda file: file.write_bytes(b"PK")])
def test_the_best_is_remembered_without_the_average(spoil, path, overfitted):
    kept = path.read_bytes()
    spoil(overfitted / "stepforge-best.pt")
    job = Overfit(path)
    job.resume(overfitted), job.train(30), job.best.finish()
    assert path.read_bytes() == kept and job.best.scores.best.step < 100 and len(job.best.scores.scores) == 24


def test_a_best_that_the_user_has_moved_away_is_replaced(path, overfitted):
    path.unlink()
    job = Overfit(path)
    job.resume(overfitted), job.train(10)
    assert path.exists() and job.best.scores.best.step == 210


@pytest.mark.parametrize("cause", ["images", "record", "run", "fresh"])
def test_a_best_that_does_not_compare_is_kept_as_a_backup(cause, path, overfitted):
    if cause == "run":
        Overfit(path).run(10)
        for backup in path.parent.glob("*.bak"):
            backup.unlink()
    if cause == "record":
        scores_path(path).write_text("{")
    kept = path.read_bytes(), scores_path(path).read_bytes()
    job = Overfit(path, held_out="others" * (cause == "images"))
    job.best.start() if cause == "fresh" else job.resume(overfitted)
    if cause == "fresh":  # it may be the very file that this run began from
        assert (path.read_bytes(), scores_path(path).read_bytes()) == kept
    job.train(10)
    assert tuple(each.with_name(f"{each.name}.bak").read_bytes() for each in (path, scores_path(path))) == kept
    assert Scores.read(scores_path(path)).best.step in (10, 200, 210)


def test_a_run_that_patience_has_ended_knows_it_when_resumed(path, overfitted):
    for patience, is_over in ((3, True), (50, False), (0, False)):
        job = Overfit(path, patience=patience)
        job.resume(overfitted)
        assert job.best.is_out_of_patience == is_over


def test_the_samples_of_format_1_continue(path, tmp_path):
    path.parent.mkdir(), path.touch()
    shutil.copy(FIXTURES / "best-1.scores.json", scores_path(path))
    job = Overfit(path)
    job.best.start(30, state=(state := torch.load(FIXTURES / "best-1.pt", weights_only=True)))
    assert [each.step for each in job.best.scores.scores] == [0, 10, 20, 30] and job.best.scores.best
    assert_same(job.best.state_dict(), state)

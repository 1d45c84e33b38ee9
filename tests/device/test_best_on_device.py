"""keep_best beside weights that are not in RAM."""

import torch

from cases import config_for
from overfitting import Overfit
from stepforge import create_optimizer
from support import assert_same


def test_the_average_stays_in_ram_and_training_is_as_without(device, tmp_path):
    ends = []
    for scored in (False, True):
        config = config_for("ADAMW", compile=False)
        job = Overfit(
            tmp_path / "best.pt",
            lambda params, config=config: create_optimizer(params, config),
            device=device,
            scored=scored,
        )
        job.save = lambda path, job=job: torch.save([each.cpu() for each in job.model.parameters()], path)
        job.run(30) if scored else job.train(30)
        ends.append([each.cpu() for each in job.model.parameters()])
    assert_same(*ends)
    assert job.best.scores.best.loss < job.best.scores.scores[0].loss
    assert all(each.is_cpu for each in job.best.state_dict()["average"]["values"])

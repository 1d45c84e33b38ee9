"""ai-toolkit's own run.py. It saves no random state, so each step is seeded with its number."""

import random
import sys
from functools import partial
from unittest.mock import MagicMock

from other_watch import attach, run_watched, serve

NEEDS_A_CARD = "extensions_built_in.diffusion_models.omnigen2.src.ops.triton.layer_norm"  # even to be imported


def seed_each_step():
    import numpy as np
    import torch
    from extensions_built_in.sd_trainer.SDTrainer import SDTrainer

    take_step = SDTrainer.hook_train_loop

    def seeded(self, batch):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(self.step_num)
        return take_step(self, batch)

    SDTrainer.hook_train_loop = seeded


if __name__ == "__main__":
    sys.modules[NEEDS_A_CARD] = MagicMock()
    attach()
    from toolkit.extension import get_all_extensions_process_dict

    get_all_extensions_process_dict()
    seed_each_step()
    serve(partial(run_watched, "run.py"))

"""SimpleTuner's own train.py, on its own SD 1.x model."""

import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from other_watch import attach, run_watched, serve


def do_without_a_safety_checker():
    """It builds this pipeline without two arguments that have no default, whatever the optimizer."""
    build = import_module("simpletuner.helpers.models.sd1x.pipeline").StableDiffusionPipeline.__init__
    build.__defaults__ = (None, None, *build.__defaults__)


def become_two_ranks(folder):
    """Returns the folder for this rank's trace."""
    import torch
    from accelerate import DistributedType, PartialState

    scratch = Path(tempfile.mkdtemp(dir=folder))
    rank = int(os.fork() == 0)
    os.environ |= dict(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    torch.distributed.init_process_group("gloo", (scratch / "store").as_uri(), world_size=2, rank=rank)
    state = PartialState(cpu=True)
    state.distributed_type, state.device = DistributedType.MULTI_GPU, torch.device("cpu")  # FSDP is only for cards
    return scratch if rank else folder


def train(folder):
    os.environ.update(CONFIG_PATH=sys.argv.pop(), SIMPLETUNER_CONFIG_BACKEND="json")
    if os.environ.get("DEEPSPEED_BUILDS_IT"):  # what it concludes from a DeepSpeed config
        sys.modules["simpletuner.helpers.training.trainer"].prepare_model_for_deepspeed = lambda *_: (True, False)
    run_watched("simpletuner/train.py", become_two_ranks(folder) if os.environ.get("TWO_RANKS") else folder)


if __name__ == "__main__":
    attach()
    import_module("simpletuner.train")
    import_module("simpletuner.helpers.configuration.cmd_args").get_argument_parser()  # it imports every model
    do_without_a_safety_checker()
    import_module("torch").Tensor.pin_memory = lambda tensor: tensor  # it needs a card
    serve(train)

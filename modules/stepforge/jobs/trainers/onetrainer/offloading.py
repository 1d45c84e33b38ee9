"""How many bytes OneTrainer's layer offloading keeps off the card."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from stepforge.errors import ConfigError
from stepforge.jobs.contents import blocks_of
from stepforge.jobs.job import Weight
from stepforge.jobs.trainers.onetrainer.models import names_in

# The lists of blocks that any of its models offloads, in the order in which they run. CLIP and UNets have none.
_LISTS = (
    r"context_embedder\.token_refiner\.refiner_blocks",
    r"text_fusion\.\w+_blocks",
    "noise_refiner",
    "context_refiner",
    "transformer_blocks|double_stream_blocks",
    "single_transformer_blocks|single_stream_blocks",
    r"encoder\.block|(?:model\.|language_model\.)*layers",
)
BLOCK = re.compile(rf"(?:{'|'.join(_LISTS)})\.\d+\.")
_MOST_BUFFERS, _PADDING = 10, 4096


def offloaded_bytes(weights: Sequence[Weight], share: float) -> int:
    """The blocks' bytes, less the buffers that hold some of them on the card. Norms and adapters never move."""
    movable = [weight for weight in weights if len(weight.shape) in (2, 4) and weight.name.endswith(".weight")]
    biases = {weight.name.removesuffix("weight") + "bias" for weight in movable if len(weight.shape) == 2}
    movable = [weight for weight in (*movable, *(w for w in weights if w.name in biases)) if BLOCK.match(weight.name)]
    blocks = [size for lists in _LISTS for size in blocks_of(movable, lists)]
    if not blocks:
        raise ConfigError("The model has none of the blocks that OneTrainer offloads, or gives them other names.")
    layers = Counter[str]()
    for weight in movable:
        layers[weight.name.rpartition(".")[0]] += weight.nbytes // len(names_in(weight.name))
    loaded, largest = most_loaded(blocks, share), max(layers.values())
    # Each buffer has room for one more layer, so that none is cut in two.
    buffers = max(1, min(math.ceil(loaded // 10 / largest), _MOST_BUFFERS))
    return sum(blocks) - buffers * (math.ceil(loaded / buffers) + largest + _PADDING)


def most_loaded(blocks: Sequence[int], share: float) -> int:
    """From each block on, OneTrainer loads the blocks that it needs next while they fit, and at least two."""
    allowed, most = int(sum(blocks) * (1 - share)), 0
    for index, block in enumerate(blocks):
        before, after = blocks[:index], blocks[index + 1 :]
        for following in ((*after, *before), (*after, *before[::-1]), (*before[::-1], *after)):
            total = block + sum(following[:1])
            for size in following[1:]:
                if total + size > allowed:
                    break
                total += size
            most = max(most, total)
    return most

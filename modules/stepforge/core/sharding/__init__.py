"""Training on several ranks: FSDP2's shards, DDP's replicas, and engines that flatten the weights."""

from stepforge.core.sharding.dtensors import (
    gathered as gathered,
    is_dtensor as is_dtensor,
    local_part as local_part,
    own_part as own_part,
)
from stepforge.core.sharding.stand_ins import Sharding as Sharding

"""Training parameters that are sharded over ranks as DTensors."""

from stepforge.core.sharding.dtensors import gathered as gathered, is_dtensor as is_dtensor, own_part as own_part
from stepforge.core.sharding.stand_ins import Sharding as Sharding

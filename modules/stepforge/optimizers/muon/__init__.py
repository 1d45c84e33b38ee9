"""The Muon family, which orthogonalises the updates of matrices and leaves other tensors to AdamW."""

from stepforge.optimizers.muon.rates import following_share as following_share
from stepforge.optimizers.muon.settings import is_matrix as is_matrix

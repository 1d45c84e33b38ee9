"""From a config and some parameters to an optimizer."""

from typing import cast

from torch.optim import Optimizer

from stepforge.best.settings import leave_with
from stepforge.config import OptimizerConfig
from stepforge.config.resolving import Resolution
from stepforge.core.library_engines import guard_library
from stepforge.core.library_stalls import watch_library
from stepforge.core.optimizer import CoreOptimizer
from stepforge.errors import ConfigError
from stepforge.factory.decay_ban import split_off_banned
from stepforge.factory.earlier_split import accept_earlier_split
from stepforge.factory.parameters import Inventory, Parameters, take_inventory
from stepforge.factory.routing import split_for_muon
from stepforge.notices import await_first_step, building, warn
from stepforge.registry.library_factory import LibraryFactory
from stepforge.registry.library_state import refuse_core_checkpoints
from stepforge.wrappers import wrap


def create_optimizer(parameters: Parameters, config: OptimizerConfig) -> CoreOptimizer:
    """Build the optimizer that `config` describes, for a module, named parameters, parameters or groups.

    Muon finds its hidden matrices best in a module. From bare parameters it takes every matrix.

    The return type has the methods of a core entry, which wrappers such as Lookahead pass on. A library entry gives
    that library's optimizer, which has only its own methods.
    """
    if not isinstance(config, OptimizerConfig):
        raise ConfigError(f"An OptimizerConfig is needed, not {type(config).__name__}. load_preset reads one by name.")
    with building():
        resolution = config.resolution()
        for sentence in resolution.advice:
            warn(sentence)
        return cast(CoreOptimizer, build(take_inventory(parameters), resolution))


def build(inventory: Inventory, resolution: Resolution) -> Optimizer:
    """Split the groups as the settings ask, call the entry's factory, and add any wrappers."""
    entry, settings = resolution.entry, resolution.settings
    if "MuonWithAuxAdam" in settings:
        inventory.groups = split_for_muon(inventory, settings)
    if settings["wd_ban_list"]:
        inventory.groups = split_off_banned(inventory, settings)
    if objections := resolution.objections:
        raise ConfigError(*objections)
    # Not every library takes named parameters.
    groups = inventory.named_groups() if entry.on_core else inventory.groups
    optimizer = entry.build(groups, settings)
    await_first_step(optimizer)
    if isinstance(optimizer, CoreOptimizer):
        optimizer.mark_chosen(resolution.named)
    if isinstance(entry.factory, LibraryFactory):  # our own classes watch themselves
        guard_library(optimizer, entry, settings)
        watch_library(optimizer, entry.name, estimates=entry.learning_rate_free, is_asked_for=entry.has_core_twin)
    if entry.has_core_twin:
        refuse_core_checkpoints(optimizer, entry.name)
    leave_with(optimizer, settings)
    optimizer = wrap(optimizer, settings)
    accept_earlier_split(optimizer, inventory.adapters)
    return optimizer

"""A map of the model behind some tensors: each one's role, its adapter, and the weight that the adapter changes.

Other libraries' adapters are known by their attributes, so none of those libraries is imported.
"""

from stepforge.model_map.adapter import Adapter, change_norms
from stepforge.model_map.roles import Role
from stepforge.model_map.survey import ModelMap, map_of

__all__ = ["Adapter", "ModelMap", "Role", "change_norms", "map_of"]

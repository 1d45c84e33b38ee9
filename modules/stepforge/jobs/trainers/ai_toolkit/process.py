"""The keys of the training process in a config of ai-toolkit."""

from typing import Any

from stepforge.jobs.reader import JobReader
from stepforge.jobs.trainers.ai_toolkit.models import ARCHS, Arch
from stepforge.jobs.trainers.values import text, whole
from stepforge.trainer_files.ai_toolkit import AiToolkitFile
from stepforge.trainer_files.common import tables
from stepforge.trainer_files.common.tables import Tables, table_at

PROCESSES = ("sd_trainer", "ui_trainer", "diffusion_trainer", "textual_inversion_trainer")
IDLE_STEPS = "gradient_accumulation_steps"
_FLAGS = "v2:sd2 v3:sd3 xl:sdxl pixart:pixart pixart_sigma:pixart auraflow:auraflow flux:flux lumina2:lumina2 vega:sdxl"
_SAME = {"flex1": "flux", "flex2": "flux", "flux_kontext": "flux", "sd2": "sd1", "ssd": "sdxl", "vega": "sdxl"}
_SAME |= {"qwen_image_edit_plus": "qwen_image_edit", "wan22_14b_i2v": "wan22_14b"}


class ProcessReader(JobReader[AiToolkitFile]):
    def keys(self, *path: str) -> Tables:
        table = self.file.processes[0]
        for name in path:
            table = table_at(table, name)
        return Tables([tables.Layer(table, ".".join([*path, "{}"]), takes_texts_for_on=True)], table)

    def _has(self, section: str) -> bool:
        return self.file.processes[0].get(section) is not None

    def set(self, key: str, value: Any) -> None:
        self.file.processes[0].update(_with(self.file.processes[0], key, value))

    @property
    def family(self) -> str:
        keys = self.keys("model")
        pairs = (pair.split(":") for pair in f"{_FLAGS} ssd:sdxl".split())
        name = text(keys, "arch").partition(":")[0] or next((a for flag, a in pairs if keys.get(f"is_{flag}")), "sd1")
        return _SAME.get(name, name)

    @property
    def arch(self) -> Arch:
        return ARCHS.get(self.family, Arch("."))

    def _cached(self, *keys: str) -> list[bool]:
        """Whether each dataset has one of these keys on."""
        datasets = self.keys().get("datasets")
        datasets = datasets if isinstance(datasets, list) else []
        return [any(each.get(key) for key in keys) for each in datasets if isinstance(each, dict)]

    @property
    def unloads(self) -> bool:
        train, key = self.keys("train"), "cache_text_embeddings"
        return train.is_on("unload_text_encoder") or train.is_on(key) or any(self._cached(key))

    @property
    def rank(self) -> int:
        keys = self.keys("network")
        return whole(keys, "rank", whole(keys, "linear", 4, least=1), least=1)


def _with(table: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A copy, because YAML may share a table between several keys."""
    name, _, inner = key.partition(".")
    return table | {name: _with(table_at(table, name), inner, value) if inner else value}

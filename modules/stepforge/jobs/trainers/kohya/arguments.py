"""The arguments that one of kohya's scripts gets, from a config, a command line or a window's fields."""

import re
from functools import cached_property
from typing import Any, Generic, TypeVar

from stepforge.errors import ConfigError
from stepforge.jobs.trainers.values import as_number, as_whole
from stepforge.options.option import looks_off
from stepforge.trainer_files.common.tables import table_at
from stepforge.trainer_files.kohya.command import CommandFile
from stepforge.trainer_files.kohya.easy_training_scripts import EasyFile
from stepforge.trainer_files.kohya.flags import Flags
from stepforge.trainer_files.kohya.gui import GuiFile
from stepforge.trainer_files.kohya.names import FUSED
from stepforge.trainer_files.kohya.sd_scripts import SdScriptsFile

File = TypeVar("File", bound=SdScriptsFile)
CACHE_TEXT, WARM_UP = "cache_text_encoder_outputs", "lr_warmup_steps"
SPLIT, SEED = "validation_split", "validation_seed"
OWN_VALIDATION = ("validate_every_n_epochs", "validate_every_n_steps")


class Arguments(Generic[File]):
    """Those of a config or a command line, whose keys are the script's own."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.hidden: dict[str, str] = {}  # why each key that was asked for has no known value

    @property
    def script(self) -> str:
        """Its name without .py, if the file shows it."""
        program = self.file.commands[0].program if isinstance(self.file, CommandFile) else ""
        return program.removesuffix(".py") if re.search("train|fine_tune", program) else ""

    def get(self, key: str) -> Any:
        try:
            return self.file.keys.get(key)
        except ConfigError as error:  # it is in a shell's variable
            self.hidden[key] = str(error)
            return None

    def set(self, key: str, value: Any) -> None:
        self.file.keys.set(key, value)

    def is_on(self, key: str) -> bool:
        """The scripts test a value's truth, so even the text "false" is on."""
        return bool(self.get(key))

    def text(self, key: str, default: str = "") -> str:
        return str(self.get(key) or default)

    def whole(self, key: str, default: int = 0, least: int = 0) -> int:
        return default if self.get(key) is None else as_whole(self.get(key), key, least)

    def real(self, key: str) -> float | None:
        return None if self.get(key) is None else as_number(self.get(key), key)

    @property
    def warm_up(self) -> int | float:
        """A float is a share of the run. Only a command line makes a whole number of 100.0."""
        text = self.text(WARM_UP, "0")
        number = as_number(text.removesuffix("%"), WARM_UP)
        is_share = number < 1 or isinstance(self.get(WARM_UP), float)
        return number / 100 if text.endswith("%") else number if is_share else int(number)

    @cached_property
    def network(self) -> dict[str, str]:
        """`network_args`, whose values reach the network as texts."""
        given = self.get("network_args") or []
        if not isinstance(given, list) or not all("=" in str(each) for each in given):
            raise ConfigError(f"network_args must be a list of texts such as conv_dim=8, not {given!r}.")
        return dict(str(each).split("=", 1) for each in given)


class EasyArguments(Arguments[EasyFile]):
    """Easy Training Scripts drops what is off or 0, and picks the network by its arguments."""

    @property
    def script(self) -> str:
        model = "flux_" if self.file.section("flux_args") else "sdxl_" * self.is_on("sdxl")
        inverts = table_at(self.file.data, "train_mode").get("train_mode") == "textual_inversion"
        return model + ("train_textual_inversion" if inverts else "train_network")

    def get(self, key: str) -> Any:
        value = self.file.keys.get(key)
        if key == "network_module" and not value:
            picked = {"lycoris.kohya": "algo" in self.network, "networks.dylora": "unit" in self.network}
            picked |= {"networks.lora_fa": self.is_on("fa"), "networks.lora_flux": self.is_on("guidance_scale")}
            return next((module for module, is_picked in picked.items() if is_picked), "networks.lora")
        return None if not value or str(value).lower() == "false" else value

    def set(self, key: str, value: Any) -> None:
        """Its window loads a key only from the section that shows it."""
        homes = {"blocks_to_swap": "flux_args", "lr_scheduler": "optimizer_args"}
        home = self.file.section("network_args" if key.startswith(CACHE_TEXT) else homes.get(key, "general_args"))
        for table in self.file.keys.holders(key) or [home]:
            table[key] = str(value).lower() if table is self.file.section("extra_args") else value

    @property
    def warm_up(self) -> int | float:
        return self.real("warmup_ratio") or super().warm_up

    @cached_property
    def network(self) -> dict[str, str]:
        given = table_at(self.file.section("network_args"), "network_args")
        texts = {key: ",".join(map(str, each)) if isinstance(each, list) else str(each) for key, each in given.items()}
        return {key: text for key, text in texts.items() if text}


_MODELS = ("sdxl", "flux1", "sd3", "hunyuan_image", "anima", "lumina")  # the first that is ticked wins
_LYCORIS = "preset conv_dim use_tucker train_norm"
_BLOCKS = "block_dims block_alphas conv_block_dims down_lr_weight mid_lr_weight up_lr_weight"
_FLUX = """img_attn_dim img_mlp_dim img_mod_dim txt_attn_dim txt_mlp_dim txt_mod_dim single_dim single_mod_dim in_dims
train_double_block_indices train_single_block_indices split_qkv train_t5xxl"""
# For each LoRA_type, its module, LyCORIS's algorithm, and the fields that are passed on.
_TYPES = {
    "Standard": ("networks.lora", "", _BLOCKS),
    "Kohya LoCon": ("networks.lora", "", f"conv_dim {_BLOCKS}"),
    "Flux1": ("networks.lora_flux", "", _FLUX),
    "HunyuanImage-2.1": ("networks.lora_hunyuan_image", "", ""),
    "Anima": ("networks.lora_anima", "", ""),
    "Lumina": ("networks.lora_lumina", "", ""),
    "LoCon": ("lycoris.kohya", "locon", f"{_LYCORIS} dora_wd use_scalar"),
    "LyCORIS/LoCon": ("lycoris.kohya", "locon", f"{_LYCORIS} dora_wd use_scalar"),
    "LyCORIS/LoHa": ("lycoris.kohya", "loha", f"{_LYCORIS} dora_wd use_scalar"),
    "LyCORIS/LoKr": ("lycoris.kohya", "lokr", f"{_LYCORIS} dora_wd use_scalar use_cp factor decompose_both"),
    "LyCORIS/Diag-OFT": ("lycoris.kohya", "diag-oft", f"{_LYCORIS} rescaled"),
}
# What the fields hold unless a file fills them.
_START = {"mixed_precision": "fp16", "cache_latents": True, "network_dim": 8, "conv_dim": 1, "decompose_both": False}
_ONLY_AS_FLAGS = (SPLIT, SEED, *OWN_VALIDATION)


class GuiArguments(Arguments[GuiFile]):
    """kohya's GUI has a section of fields for each model, and drops what is off or 0."""

    @cached_property
    def model(self) -> str:
        fields = self.file.fields
        return next((name for name in _MODELS if fields.is_on(name) or fields.is_on(f"{name}_checkbox")), "")

    @property
    def script(self) -> str:
        model = f"{self.model.replace('flux1', 'flux')}_" if self.model else ""
        if self.file.is_lora or "token_string" in self.file.data:
            return f"{model}train_{'network' if self.file.is_lora else 'textual_inversion'}"
        return f"{model}train" if model else "fine_tune" if self._is_fine_tune else "train_db"

    @property
    def _is_fine_tune(self) -> bool:
        """Of the tabs, only that one has this field."""
        return "train_text_encoder" in self.file.data

    def _field(self, key: str) -> str | None:
        """The field from which this tab takes an argument for this model, if there is one."""
        model, is_lora = self.model, self.file.is_lora
        is_flux, is_sdxl = model == "flux1", model == "sdxl"
        can_swap = model not in ("", "sdxl") and not (model == "sd3" and self._is_fine_tune)
        fields = {
            CACHE_TEXT: model and f"{model}_{key}",
            f"{CACHE_TEXT}_to_disk": model and not is_sdxl and f"{model}_{key}",
            "no_half_vae": (is_sdxl or "token_string" in self.file.data) and f"sdxl_{key}",
            FUSED: self.file.fused_key,
            "blocks_to_swap": can_swap and key,
            "vae": {"anima": "anima_vae", "hunyuan_image": "hunyuan_vae"}.get(model, key),
            "ae": "lumina_ae" if model == "lumina" else key,
            "gemma2": "lumina_gemma2",
            "qwen3": "anima_qwen3",
        }
        fields |= dict.fromkeys(("clip_l", "t5xxl"), key if is_lora == is_flux else f"{model}_{key}")
        fields |= dict.fromkeys(("text_encoder", "byt5", "fp8_scaled", "fp8_vl", "text_encoder_cpu"), f"hunyuan_{key}")
        fields |= dict.fromkeys(("cpu_offload_checkpointing", "blockwise_fused_optimizers"), is_flux and key)
        fields |= dict.fromkeys(("fp8_base_unet", "split_mode"), is_flux and is_lora and key)
        return None if key in _ONLY_AS_FLAGS else fields.get(key, key) or None

    def _value(self, field: str | None) -> Any:
        return None if field is None else _START.get(field) if (value := self.file.fields.get(field)) is None else value

    def get(self, key: str) -> Any:
        if key in (flags := Flags(self.file.extra)):
            return flags[key]
        if key in (derived := self._derived):
            return derived[key]
        value = self._value(self._field(key))
        if value == 0 and key.startswith("learning_rate_te"):  # which freezes that text encoder
            return 0
        return None if looks_off(str(value)) else value or None

    @cached_property
    def _derived(self) -> dict[str, Any]:
        """The arguments that the GUI works out from other fields."""
        text, t5, unet, first, second = (
            as_number(self._value(key) or 0, key)
            for key in ("text_encoder_lr", "t5xxl_lr", "unet_lr", "learning_rate_te1", "learning_rate_te2")
        )
        derived: dict[str, Any] = {}
        if self._value("model_type") == "chroma":
            derived["apply_t5_attn_mask"] = True
        if not (self._value("max_train_steps") or self._value("max_train_epochs") or self._value("dataset_config")):
            derived["max_train_epochs"] = self._value("epoch") or 1
        if not self.file.is_lora:
            is_dreambooth = not self._is_fine_tune
            return derived | (
                {"train_text_encoder": self.model == "sdxl" and first + second > 0} if is_dreambooth else {}
            )
        kind = str(self._value("LoRA_type") or "Standard")
        module, algo, passed = _TYPES.get(kind, (kind, "", ""))
        values = {key: self._value("LyCORIS_preset" if key == "preset" else key) for key in passed.split()}
        values |= {"algo": algo or None, "train_blocks": "single" * bool(self._value("split_mode")) or None}
        has_rates = self._value("unet_lr") is not None
        return derived | {
            "network_module": "networks.lora_sd3" if (module, self.model) == ("networks.lora", "sd3") else module,
            "network_args": [f"{key}={each}" for key, each in values.items() if each or (algo and each is not None)],
            "network_train_unet_only": not text and (bool(unet) or not has_rates),
            "network_train_text_encoder_only": bool(text) and not unet and has_rates,
            "text_encoder_lr": [text, t5 or text] if text else None,
        }

    def set(self, key: str, value: Any) -> None:
        with self.file.editing_extra():
            if key in (flags := Flags(self.file.extra)) or key in _ONLY_AS_FLAGS:
                flags[key] = value
                if value:
                    return
        if (field := self._field(key)) and key not in self._derived:
            self.file.fields.set(field, value)
        elif value:
            raise ConfigError(f"{self.file.title} has no field for {key} here.")

    @property
    def warm_up(self) -> int | float:
        """The window clears both fields for the constant scheduler."""
        if self.get("lr_scheduler") == "constant" and WARM_UP not in Flags(self.file.extra):
            return 0
        steps = super().warm_up
        return (int(steps) if steps >= 1 else steps) or (self.real("lr_warmup") or 0.0) / 100


def arguments_of(file: SdScriptsFile) -> Arguments[Any]:
    if isinstance(file, EasyFile):
        return EasyArguments(file)
    return GuiArguments(file) if isinstance(file, GuiFile) else Arguments(file)

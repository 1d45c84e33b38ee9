"""Reads the job of a OneTrainer config (commit 23df383), and knows what goes wrong in one and what saves memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from stepforge.errors import Problem
from stepforge.jobs.contents import Contents
from stepforge.jobs.job import Average, Job, Lookup
from stepforge.jobs.reader import (
    EIGHT_BIT_STATE,
    FACTORED_STATE,
    FUSED_BACK_PASS,
    OFFLOADED_STATE,
    Edit,
    Fatal,
    Hazard,
    JobReader,
)
from stepforge.jobs.trainers.onetrainer.concepts import lack_of_validation
from stepforge.jobs.trainers.onetrainer.formats import COMPRESSED, GGUF, QUANTISERS, svd_dtype
from stepforge.jobs.trainers.onetrainer.parts import FILTER, Parts
from stepforge.jobs.trainers.onetrainer.settings import PLAIN, Settings
from stepforge.notices import warn
from stepforge.trainer_files.common.tables import table_at
from stepforge.trainer_files.onetrainer.file import OneTrainerFile
from stepforge.trainer_files.onetrainer.keys import ACCUMULATION, WARM_UP
from stepforge.trainer_files.onetrainer.parts import (
    is_older,
    is_trained,
    key_in,
    offloaded_share,
    parts_of,
    shares_offloading,
)
from stepforge.trainer_files.onetrainer.reader import DEFAULT_WARM_UP, REMEMBERED
from stepforge.utils.commands import own_command

_ASYNCHRONOUS, _THREADS, _FORMAT = "async_offloading", "dataloader_threads", "output_model_format"
_FUSED = replace(FUSED_BACK_PASS, price="OneTrainer then clips each tensor's gradient by itself.")
_ROUNDED = Edit(settings={"stochastic_rounding": True})
# As in OneTrainer's own presets for fine-tunes on small cards.
_ADAFACTOR = Edit(
    settings={"optimizer": "ADAFACTOR", "relative_step": False, "scale_parameter": False}
    | dict.fromkeys(("fused_back_pass", "stochastic_rounding"), True),
    price=f"Adafactor keeps almost no state, and has no momentum. {_FUSED.price}",
)
_EIGHT_BIT = {"ADAMW": "ADAMW_8BIT", "LION": "LION_8BIT"}


class OneTrainerJobReader(JobReader[OneTrainerFile]):
    @property
    def lookup(self) -> Lookup:
        settings = Settings(self.file.data)
        cache = settings.text("huggingface_cache_dir") or None
        return super().lookup._replace(is_offline=settings.is_on("offline_mode"), cache=cache)

    @property
    def _is_mended(self) -> bool:
        return self.file.runs_on_core(self.reading.config.entry)

    @property
    def _fuses_only_in_window(self) -> bool:
        """OneTrainer's own presets switch the fused back pass on only where its command line does not look."""
        source = self.reading.sources.get("fused_back_pass", "")
        return bool(self.reading.settings.get("fused_back_pass")) and REMEMBERED in source

    def job(self) -> Job:
        parts = Parts(self.file.data)
        settings = parts.settings
        ema = settings.word("ema", "OFF", ("OFF", "GPU", "CPU"))
        accumulation, warm_up = settings.count(ACCUMULATION, 1), settings.number(WARM_UP, DEFAULT_WARM_UP)
        if parts.window_filter:
            warn(f"The layers are those that OneTrainer's window picks. Its command line needs {FILTER} in the file.")
        if self._fuses_only_in_window:
            warn("The fused back pass is on in OneTrainer's window. Its command line needs optimizer.fused_back_pass.")
        if any(each.get("model_name") or each.get("token_count") is None for each in parts.embeddings):
            warn("An embedding is sized by its token_count, or as one token. Its file or its text may give it more.")
        return Job(
            self.file.title,
            parts.all(),
            self.reading.config,
            lookup=self.lookup,
            accumulation=accumulation,
            average=None if ema == "OFF" else Average(ema == "GPU", "fp32" if self._is_mended else None),
            epochs=settings.count("epochs", 100, least=0),
            warmup_steps=int(warm_up / accumulation) if warm_up > 1 else 0,  # up to 1, it is a share of the run
            is_continued=bool(settings.text("lora_model_name")) or settings.is_on("continue_last_backup"),
            unknown=list(_unknown(parts)),
        )

    def set(self, key: str, value: Any) -> None:
        part, _, name = key_in(self.file.data, key).rpartition(".")
        self.file.data |= {part: table_at(self.file.data, part) | {name: value}} if part else {name: value}

    def hazards(self, job: Job) -> Iterator[Hazard]:
        parts = Parts(self.file.data)
        settings, entry = parts.settings, self.reading.config.entry
        for key, message, value in (*_offloading_stops(parts), *_format_faults(parts)):
            yield Fatal(Problem(settings.key(key), message), [Edit({key: value})])
        for key in parts_of(settings.data)[1:] if parts.method in ("FINE_TUNE", "LORA") else ():
            if key not in parts.encoders and is_trained(settings.data, key):
                message = f"OneTrainer will stop, because {key} is to be trained and is not included."
                yield Fatal(Problem(f"{key}.include", message, f"Switch {key}.include on."))
        if parts.role == "prior" and entry.name in ("SCHEDULE_FREE_ADAMW", "SCHEDULE_FREE_SGD") and not self._is_mended:
            yield Fatal(Problem("optimizer", f"OneTrainer refuses {entry.name} for this model.", "Choose another."))
        is_offloaded = parts.method == "FINE_TUNE" and any(parts.share(key) for key in parts.keys if parts.trains(key))
        if is_offloaded and settings.is_on(self._asynchronous, True) and not self._is_mended:
            message = "OneTrainer can move a layer off the card before its update is done, which loses that update."
            edit = Edit({self._asynchronous: False}, price="Steps then wait for each transfer.")
            yield Hazard(Problem(self._asynchronous, message), [edit])
        if job.average and not self._is_mended and (edits := _in_fp32(parts)):
            message = "OneTrainer keeps its EMA in 16 bits here, where it stalls, and that is the model that it saves."
            cure = f"Set ema=OFF, or run `{own_command('attach', 'onetrainer', '--all')}`, which keeps the EMA in fp32."
            yield Hazard(Problem("ema", message, cure), edits if parts.method != "FINE_TUNE" else ())
        if self.reading.settings["keep_best"]:
            yield from map(Fatal, filter(None, [lack_of_validation(settings.data, job.lookup)]))
            if settings.is_on("cloud.enabled"):
                message = (
                    "OneTrainer does not download the best model from the cloud, and keep_best needs stepforge there."
                )
                cure = "Attach stepforge on that machine, and fetch the best model before its workspace is deleted."
                yield Fatal(Problem("keep_best", message, cure))

    def widenings(self, job: Job) -> Sequence[Edit]:
        """A whole model in fp32 rarely fits, so its rounding is tried first."""
        parts = Parts(self.file.data)
        return [_ROUNDED] * (parts.method == "FINE_TUNE") + _in_fp32(parts)

    def savings(self, job: Job, contents: Sequence[Contents]) -> Sequence[Sequence[Edit]]:
        parts, entry = Parts(self.file.data), self.reading.config.entry
        settings, is_tuned = parts.settings, parts.method == "FINE_TUNE"
        on_card = [key for key, part in zip(parts.keys, job.parts, strict=False) if part.is_on_card]
        frozen = [
            key for key in on_card if key in (parts.main, *parts.encoders) and not (is_tuned and parts.trains(key))
        ]

        def stored_as(dtype: str, wider: Sequence[str], price: str) -> list[Edit]:
            keys = {f"{key}.weight_dtype": dtype for key in frozen if parts.dtype(key) in wider}
            return [Edit(keys, price=price)] if keys else []

        # Without autocast, OneTrainer cannot mix 16-bit weights with fp32 inputs.
        half = settings.word("train_dtype", "FLOAT_16", PLAIN)
        halves = PLAIN[half] != "fp32"
        wide = [key for key in on_card if is_tuned and parts.trains(key) and PLAIN.get(parts.dtype(key)) == "fp32"]
        narrowed = {f"{key}.weight_dtype": "BFLOAT_16" for key in wide if half == "BFLOAT_16"}
        smaller = _EIGHT_BIT.get(entry.name)
        return [
            [Edit({"latent_caching": True}, price="Images and captions are then encoded once, and kept on disk.")],
            stored_as(half, ("FLOAT_32", "TFLOAT_32") if halves else (), ""),
            [_FUSED] if job.accumulation == 1 and not settings.is_on("multi_gpu") else [],
            [Edit({"ema": "CPU"}, price="The EMA then takes RAM, and is slower to update.")] if job.average else [],
            [Edit(narrowed, _ROUNDED.settings, "Rounding to bf16 adds a little noise.")] if narrowed else [],
            [EIGHT_BIT_STATE, *[Edit(settings={"optimizer": smaller}, price=EIGHT_BIT_STATE.price)] * bool(smaller)],
            stored_as("FLOAT_8", list(PLAIN) if halves else (), "The frozen weights are then less exact."),
            *(self._offloading(parts, key) for key in on_card if parts.can_offload(key)),
            [FACTORED_STATE, OFFLOADED_STATE],
            [_ADAFACTOR] if is_tuned and job.accumulation == 1 and entry.name != "ADAFACTOR" else [],
            stored_as("NFLOAT_4", [*PLAIN, *QUANTISERS] if halves else (), "4-bit weights are much less exact."),
        ]

    @property
    def _asynchronous(self) -> str:
        return f"enable_{_ASYNCHRONOUS}" if shares_offloading(self.file.data) else _ASYNCHRONOUS

    def _offloading(self, parts: Parts, key: str) -> list[Edit]:
        """Each larger share of one part, with all that OneTrainer needs for it."""
        data, is_shared = self.file.data, shares_offloading(self.file.data)
        if is_older(data, 5) or (is_shared and key != parts.main):
            return []
        keys: dict[str, Any] = {"gradient_checkpointing": "CPU_OFFLOADED"} if is_shared else {}
        if not is_shared and not parts.settings.is_on(f"{key}.gradient_checkpointing", True):
            keys[f"{key}.gradient_checkpointing"] = True
        keys |= {_THREADS: 1} if is_shared or key != parts.main else {}
        # OneTrainer asks for a fused back pass even where only a key that it otherwise ignores says "train".
        fuses = parts.method == "FINE_TUNE" and (is_shared or is_trained(data, key))
        keys |= {self._asynchronous: False} if fuses and not self._is_mended else {}
        keys |= {"optimizer.fused_back_pass": True} if fuses and self._fuses_only_in_window else {}
        price = "Offloaded layers take RAM, and cross to the card at every step."
        return [
            Edit({f"{key}.offload_fraction": share, **keys}, FUSED_BACK_PASS.settings if fuses else {}, price)
            for share in (step / 20 for step in range(1, 21))
            if share > parts.share(key)
        ]


def _in_fp32(parts: Parts) -> list[Edit]:
    """The edit that widens all trained 16-bit weights, if there are any."""
    keys = [f"{key}.weight_dtype" for key in parts.keys if parts.trains(key)]
    keys = ["lora_weight_dtype"] if keys and parts.method == "LORA" else keys
    keys += ["embedding_weight_dtype"] * bool(parts.embeddings)
    narrow = [key for key in keys if parts.settings.dtype(key) in ("BFLOAT_16", "FLOAT_16")]
    price = "The trained weights, their gradients and their state then take twice the memory."
    return [Edit(dict.fromkeys(narrow, "FLOAT_32"), price=price)] if narrow else []


def _unknown(parts: Parts) -> Iterator[str]:
    if not parts.is_known:
        yield f"stepforge does not know how OneTrainer loads a model of the type {parts.type}."
    for key, part in zip(parts.keys, parts.all(), strict=False):
        if part.is_on_card and parts.dtype(key) in COMPRESSED:
            yield f"The size of the compressed {part.name} depends on the values of its weights."
        if part.is_on_card and part.source.name.endswith(".gguf") and parts.dtype(key) not in GGUF:
            yield f"The {part.name} is a GGUF file, so {parts.settings.key(f'{key}.weight_dtype')} must be GGUF."


def _offloading_stops(parts: Parts) -> Iterator[tuple[str, str, Any]]:
    """The key, the message and the right value for each way in which offloading stops a run."""
    settings = parts.settings
    if settings.count(_THREADS, 2, least=0) > 1 and any(
        offloaded_share(settings.data, key) for key in parts_of(settings.data)[1:]
    ):
        yield _THREADS, "OneTrainer refuses to offload a text encoder with more than one dataloader thread.", 1
    for key in () if shares_offloading(settings.data) else filter(parts.can_offload, parts.keys):
        offloads = parts.share(key) or settings.is_on(f"{key}.activation_offloading")
        if offloads and is_trained(settings.data, key) and not settings.is_on(f"{key}.gradient_checkpointing", True):
            yield f"{key}.gradient_checkpointing", "OneTrainer refuses to offload without gradient checkpointing.", True


def _format_faults(parts: Parts) -> Iterator[tuple[str, str, Any]]:
    """The same for the formats of weights and of the result."""
    settings, saved = parts.settings, parts.settings.text(_FORMAT)
    for key in (key for key in parts.keys if parts.dtype(key) == "INT_8"):
        yield f"{key}.weight_dtype", f"OneTrainer cannot load its {key} in INT_8.", "FLOAT_8"
    for key in filter(parts.trains, parts.keys) if parts.method.startswith("FINE_TUNE") else ():
        overlaps = key != parts.main or "" in (*parts.filters, *parts.quantised_filters)
        if overlaps and parts.dtype(key) in (*QUANTISERS, *COMPRESSED):
            yield f"{key}.weight_dtype", f"OneTrainer cannot train layers that are in {parts.dtype(key)}.", "BFLOAT_16"
    if parts.dtype(parts.main) in GGUF[1:] and svd_dtype(settings):
        yield "quantization.svd_dtype", "OneTrainer refuses SVDQuant for a GGUF file.", "NONE"
    is_migrated = saved == "SAFETENSORS" and ("__version" not in settings.data or is_older(settings.data, 11))
    is_lora = parts.method == "LORA"
    is_wrong = saved == "SAFETENSORS" or saved.endswith("_LORA") != is_lora
    if saved not in ("", "INTERNAL") and is_wrong and not is_migrated and parts.method != "EMBEDDING":
        message = f"Started from its command line, OneTrainer will train and then fail to save the result as {saved}."
        yield _FORMAT, message, "DIFFUSERS_LORA" if is_lora else "DIFFUSERS"

"""The plugin for sd-scripts (commit 48d368f and v0.11.1). musubi-tuner's plugin reuses its functions."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from stepforge.best.settings import wanted
from stepforge.errors import ConfigError
from stepforge.notices import silenced
from stepforge.plugins.attaching.seams import Attachment, BaseSeam, SeamSite
from stepforge.plugins.attaching.wrapping import Call, wrap
from stepforge.plugins.kohya.best_arguments import best_settings, without_best
from stepforge.trainer_files.common.own_names import CLASS_PATH
from stepforge.trainer_files.common.takeover import Takeover, note_not_taken_over
from stepforge.trainer_files.kohya import names, optimizer_args
from stepforge.trainer_files.kohya.names import FUSED

if TYPE_CHECKING:
    from stepforge.plugins.kohya.best import BestRun
    from stepforge.plugins.kohya.run import Run


class Seam(BaseSeam):
    FACTORY = "stepforge's classes are built as any others are, with no fused backward pass, takeover or log of d"
    FUSED_BACKWARD_PASS = "stepforge's optimizers have no fused backward pass"
    AVERAGES = "averaged weights reach no sample or saved model"
    KEEP_BEST = "keep_best cannot score a run"


@dataclass
class Plugin(Attachment):
    run: "Run | None" = None  # the latest, if the optimizer is ours
    taken_with: Mapping[str, Any] | None = None  # the takeover's arguments, reused for each block
    best: "BestRun | None" = None  # the latest run, if keep_best is on in it
    has_patched_accelerator: bool = False

    fused_seam: ClassVar[BaseSeam] = Seam.FUSED_BACKWARD_PASS
    averages_seam: ClassVar[BaseSeam | None] = Seam.AVERAGES  # None if the trainer calls eval() by itself
    takeover: ClassVar[Takeover] = names.TAKEOVER

    def begin(self, args: Any) -> None:
        """Called as a script starts, before it loads anything."""
        self.best = None
        if (settings := best_settings(args)).keep_best:
            from stepforge.plugins.kohya.best import BestRun

            for seam in (Seam.FACTORY, Seam.AVERAGES, Seam.KEEP_BEST):
                self.require(seam)
            self.best = BestRun(args, settings)


def watch_start(name: str) -> Callable[[Plugin, Any], None]:
    """The patch for a function that every script calls early, with its `args`."""

    def patch(plugin: Plugin, module: Any) -> None:
        def start(call: Call) -> Any:
            plugin.begin(call["args"])
            return call()

        wrap(module, name, "args", start)

    return patch


def replace_factory(plugin: Plugin, owner: Any) -> None:
    """Call the trainer's own `get_optimizer` with other arguments, so that whatever an update adds still applies."""

    def get_optimizer(call: Call) -> Any:
        args = call["args"]
        if plugin.best is None or plugin.best.args is not args:
            with silenced():
                plugin.begin(args)  # if its start went unseen, keep_best is refused here
        with without_best(args):
            results = build(call, args)
        wanted(plugin.run.optimizers if plugin.run else [])  # a preset's settings have been taken up
        return results

    def build(call: Call, args: Any) -> Any:
        ours = _our_arguments(plugin, args)
        if ours is None:
            plugin.run = None
            return call()
        if plugin.run is None or plugin.run.args is not args:
            _start_run(plugin, args)
        assert plugin.run is not None
        call.arguments["args"] = ours
        with plugin.run.context.active():
            results = call()
        plugin.run.add(next(each for each in results if hasattr(each, "param_groups")))
        if not names.is_our_class(args.optimizer_type or ""):
            _mark_taken_over(plugin.run.optimizers[-1], args)
        if plugin.averages_seam and plugin.run.averages.exist:
            plugin.require(plugin.averages_seam)
        return results

    wrap(owner, "get_optimizer", "args", get_optimizer)


def allow_fused_backward_pass(plugin: Plugin, module: Any) -> None:
    def patch_adafactor_fused(call: Call) -> None:
        if plugin.run is None:
            call()
        else:
            plugin.run.fuse(call["optimizer"])

    wrap(module, "patch_adafactor_fused", "optimizer", patch_adafactor_fused)


def switch_averages(plugin: Plugin, module: Any) -> None:
    def get_optimizer_train_eval_fn(call: Call) -> Any:
        averages = plugin.run.averages if plugin.run else None
        switches = (averages.train, averages.eval_for_script) if averages and averages.exist else call()
        return plugin.best.around(*switches) if plugin.best else switches

    wrap(module, "get_optimizer_train_eval_fn", "optimizer", get_optimizer_train_eval_fn)


def _our_arguments(plugin: Plugin, args: Any) -> Any:
    """A copy of `args` that has the trainer build our optimizer, or None if it is to build its own.

    The copy has the fused backward pass off, because the trainer would otherwise insist on its Adafactor.
    """
    ours, name = copy.copy(args), args.optimizer_type or ""
    setattr(ours, FUSED, False)
    if names.is_our_class(name):
        return ours
    old_switches = [switch for switch in names.OLD_SWITCHES if getattr(args, switch, False)]
    if len(old_switches) + bool(name) > 1:
        return None
    name = name or next((names.OLD_SWITCHES[switch] for switch in old_switches), "AdamW")
    if not plugin.takeover.is_requested(name, takes_all=plugin.takes_all):
        return None
    if plugin.run is not None and plugin.run.args is args:  # another block of the same run
        arguments: Mapping[str, Any] | None = plugin.taken_with
    else:
        arguments = plugin.taken_with = _taken_over(plugin, name, args)
    if arguments is None:
        return None
    vars(ours).update(dict.fromkeys(old_switches, False), optimizer_type=CLASS_PATH)
    ours.optimizer_args = optimizer_args.tokens(optimizer_args.edited(None, arguments))
    return ours


def _taken_over(plugin: Plugin, name: str, args: Any) -> dict[str, Any] | None:
    if plugin.faults:
        note_not_taken_over(name, "The trainer has changed since this release of stepforge.")
        return None
    return plugin.takeover.our_arguments(
        name, names.find(name), optimizer_args.parse(args.optimizer_args), vars(args).get
    )


def _mark_taken_over(optimizer: Any, args: Any) -> None:
    from stepforge.factory.following import mark_taken_over

    switches = {key: text in ("True", "1") for key, text in optimizer_args.parse(args.optimizer_args).items()}
    mark_taken_over(optimizer, None, {key: switches[key] for key in ("fused", "foreach") if key in switches})


def _start_run(plugin: Plugin, args: Any) -> None:
    from stepforge.plugins.kohya.accelerator import patch_accelerator
    from stepforge.plugins.kohya.run import Run
    from stepforge.plugins.optimizer import TrainerContext

    if is_fused := getattr(args, FUSED, False):
        plugin.require(plugin.fused_seam)
        if why := names.fusing_objection(vars(args).get):
            raise ConfigError(f"--{FUSED} cannot run {why}.")
    by_block = any(getattr(args, flag, None) for flag in ("blockwise_fused_optimizers", "fused_optimizer_groups"))
    if not plugin.has_patched_accelerator:
        patch_accelerator(lambda: plugin.run, switches_averages=plugin.averages_seam is not None)
        plugin.has_patched_accelerator = True
    plugin.run = Run(args, TrainerContext(f"--{FUSED}", steps_in_backward=is_fused or by_block, splits_model=by_block))


# Before v0.11, these were all in train_util.py.
_MOVED = (
    SeamSite(Seam.FACTORY, "library.optimizer", "get_optimizer", replace_factory),
    SeamSite(Seam.AVERAGES, "library.optimizer", "get_optimizer_train_eval_fn", switch_averages),
    SeamSite(Seam.KEEP_BEST, "library.args", "verify_training_args", watch_start("verify_training_args")),
)
SITES = (
    SeamSite(Seam.FUSED_BACKWARD_PASS, "library.adafactor_fused", "patch_adafactor_fused", allow_fused_backward_pass),
    *_MOVED,
    *(site._replace(module="library.train_util", is_older=True) for site in _MOVED),
)

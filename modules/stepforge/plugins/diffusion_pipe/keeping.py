"""Drives keep_best from the training loop of diffusion-pipe's script."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stepforge.best.keeper import KeepBest
from stepforge.best.settings import BestSettings
from stepforge.plugins.attaching.averages import averaged
from stepforge.plugins.attaching.wrapping import Call, wrap, wrapped
from stepforge.plugins.diffusion_pipe.held_out import HeldOut


class Keeping:
    """Every rank has one, for the tensors of its own stage. The loop runs in the script's globals."""

    def __init__(self, script: dict[str, Any], settings: BestSettings, optimizers: Sequence[Any]) -> None:
        self._script, self._settings, self._optimizers = script, settings, optimizers
        self._keeper: KeepBest | None = None
        wrap(script["model_engine"], "train_batch", "", self._train_batch)

    def _train_batch(self, call: Call) -> Any:
        self._keeper = self._keeper or self._started()  # only now has the script resumed, and made its saver
        loss = call()
        if self._keeper.step(loss):
            self._script["config"]["max_steps"] = self._script["step"]
        return loss

    def _started(self) -> KeepBest:
        script, saver, held_out = self._script, self._script["saver"], HeldOut(self._script)
        planned = script["config"]["epochs"] * script["steps_per_epoch"]
        keeper = KeepBest(
            script["parameters_to_train"],
            held_out.losses,
            saver.save_adapter if saver.is_adapter else saver.save_full_model,  # save_model shows another average
            Path(script["run_dir"], "best").absolute(),
            settings=self._settings,
            steps=min(planned, script["config"].get("max_steps", planned)),
            models=[script["pipeline_model"]],
            held_out="\n".join(held_out.names),
        )
        keeper.start(script["step"] - 1, self._checkpoint())
        self._follow(keeper)
        return keeper

    def _follow(self, keeper: KeepBest) -> None:
        script = self._script

        def save_checkpoint(call: Call) -> None:
            call()
            keeper.back_up(self._checkpoint())

        def process_step(call: Call) -> Any:
            try:
                return call()
            except SystemExit:  # the user's save_quit file
                keeper.finish(averaged(self._optimizers))
                raise

        def is_main_process(call: Call) -> Any:
            """After its loop, the script calls nothing else for sure. By then the last weights are safe."""
            if "final_model_name" in script:
                script["is_main_process"] = stock
                keeper.finish(averaged(self._optimizers))
            return call()

        wrap(script["saver"], "save_checkpoint", "", save_checkpoint)
        wrap(script["saver"], "process_step", "", process_step)
        stock = script["is_main_process"]
        script["is_main_process"] = wrapped(stock, "", is_main_process)

    def _checkpoint(self) -> Path:
        """DeepSpeed's folder for the present step."""
        return Path(self._script["run_dir"], f"global_step{self._script['model_engine'].global_steps}")

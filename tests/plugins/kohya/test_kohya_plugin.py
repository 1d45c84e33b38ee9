"""sd-scripts and musubi-tuner, attached, with the loop that their scripts have around the real accelerate."""

from argparse import Namespace

import pytest
import torch
from accelerate import Accelerator
from accelerate.tracking import GeneralTracker
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepforge
from cases import config_for, every_entry, tolerance
from miniature_trainers import SD_SCRIPTS_0_11
from stepforge import ConfigError, StateError, StepforgeWarning
from stepforge.core.config_edits import remembered_class
from stepforge.optimizers import CoreOptimizer
from stepforge.trainer_files.common.own_names import OwnClass
from stepforge.trainer_files.kohya.optimizer_args import edited, tokens
from support import assert_same, clones, gap, make_params, quietly, set_grads, tag_pairs

both = pytest.mark.parametrize("trainer_name", ["sd-scripts", "musubi-tuner"])
both_layouts = pytest.mark.parametrize("sources", [None, SD_SCRIPTS_0_11], ids=["48d368f", "v0.11"])


class Log(GeneralTracker):
    name, requires_logging_directory, tracker = "log", False, None

    def log(self, values, step=None):
        self.values = values


class Script:
    def __init__(self, trainer, name, arguments=None, rate=0.01, **flags):
        torch.manual_seed(0)
        self.model = nn.Sequential(*(nn.Linear(12, 12) for _ in range(4)))
        self.model[0].bias.requires_grad_(False)  # so that no step has a gradient for every parameter
        self.params, self.start = list(self.model.parameters()), clones(self.model.parameters())
        if "POLORA" in str(arguments):
            tag_pairs(self.params)
        usual = dict(fused_backward_pass=False, gradient_accumulation_steps=1, mixed_precision="no")
        self.args = Namespace(**usual | flags, optimizer_type=name, optimizer_args=arguments, learning_rate=rate)
        is_musubi = "musubi" in trainer.modules[0].__name__
        factory = (trainer.NetworkTrainer() if is_musubi else trainer).get_optimizer
        self.built = factory(self.args, [{"params": self.params[:4]}, {"params": self.params[4:]}])[2]
        self.accelerator = Accelerator(cpu=True, log_with=(log := Log()))
        self.log, self.optimizer = log, self.accelerator.prepare(self.built)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.built, lambda step: 0.9**step)
        self.accelerator.init_trackers("run")
        if self.args.fused_backward_pass and flags.get("has_hooks", True):
            trainer.patch_adafactor_fused(self.optimizer)
            for group in self.optimizer.param_groups:
                for param in filter(lambda param: param.requires_grad, group["params"]):
                    param.register_post_accumulate_grad_hook(lambda p, group=group: self._hook(p, group))

    def _hook(self, param, group):
        self.optimizer.step_param(param, group)
        param.grad = None

    def train(self, steps):
        for step in range(steps):
            with self.accelerator.accumulate(self.model):
                values = torch.randn(8, 12, generator=torch.Generator().manual_seed(step)).requires_grad_()
                for layer in self.model:
                    values = checkpoint(layer, values, use_reentrant=True)
                (values - 1).square().mean().backward()
                if not hasattr(self.optimizer, "step_param"):
                    self.optimizer.step(), self.optimizer.zero_grad()
                self.schedule.step()
        return self.params


def test_poloras_own_class_is_refused_at_adamws_rate(attached, monkeypatch):
    monkeypatch.setattr(nn.Sequential, "parameters", lambda self: iter(tag_pairs(list(nn.Module.parameters(self)))))
    with pytest.raises(ConfigError, match="POLORA would learn next to nothing"):
        quietly(Script, attached("sd-scripts"), "stepforge.PoLoRA", rate=1e-4)


def named(case):
    config = config_for(case)
    settings = {key: value for key, value in config.named_settings().items() if key in OwnClass.of(config).takes}
    return (
        "stepforge.Optimizer",
        tokens(edited(None, {"optimizer": case, **settings})),
        config.settings()["learning_rate"],
    )


@both
@every_entry
def test_the_fused_backward_pass_takes_the_steps_of_the_ordinary_one(trainer_name, case, attached):
    trainer = attached(trainer_name)
    plain = quietly(Script, trainer, *named(case))
    expected = clones(quietly(plain.train, 4))
    fused = quietly(Script, trainer, *named(case), fused_backward_pass=True)
    assert gap(quietly(fused.train, 4), expected, fused.start) < tolerance(case)
    assert all(param.grad is None for param in fused.params)
    assert fused.built.param_groups[0].get("k") == plain.built.param_groups[0].get("k")  # the step has closed


@both
@pytest.mark.parametrize(
    ("name", "arguments", "flags", "cause"),
    [
        ("stepforge.AdamW", [], dict(gradient_accumulation_steps=2), "gradient_accumulation_steps above 1"),
        ("stepforge.AdamW", [], dict(mixed_precision="fp16"), "leave the gradients scaled"),
        ("stepforge.Optimizer", ["optimizer='RADAM'"], {}, "RAdam is a library's"),
    ],
)
def test_a_fused_pass_that_would_be_wrong_is_refused(trainer_name, name, arguments, flags, cause, attached):
    with pytest.raises(ConfigError, match=cause):
        Script(attached(trainer_name), name, arguments, fused_backward_pass=True, **flags)


def test_a_script_that_ignores_the_flag_is_said_to(attached):
    with pytest.warns(StepforgeWarning, match="has no such pass"):
        Script(attached("sd-scripts"), "stepforge.AdamW", fused_backward_pass=True, has_hooks=False).train(1)


@both
def test_prodigys_step_size_is_logged_beside_each_rate(trainer_name, attached):
    script = Script(attached(trainer_name), "stepforge.Prodigy_adv", ["d0=1e-3"], 1.0)
    script.train(5)
    script.accelerator.log({"loss": 1, "lr/te": 0.5, "lr/unet": 0.5})
    size = script.built.param_groups[0]["d"] * 0.9**5
    assert size > 1e-3 and script.log.values == pytest.approx(
        {"loss": 1, "lr/te": 0.5, "lr/unet": 0.5, "lr/d*lr/te": size, "lr/d*lr/unet": size}
    )


@both_layouts
@pytest.mark.parametrize("asks", [False, True, "and never switches"])
@pytest.mark.parametrize("use", [lambda model: model.state_dict(), lambda model: model(torch.ones(12))])
@pytest.mark.parametrize("arguments", [["optimizer='SCHEDULE_FREE_ADAMW'"], ["optimizer='LION'", "ema_decay=0.5"]])
def test_averages_come_in_only_for_a_sample_or_a_save(arguments, use, asks, sources, attached):
    trainer = attached("sd-scripts", sources=sources)
    reference = Script(trainer, "stepforge.Optimizer", arguments)
    training = clones(reference.train(3))
    with reference.built.averaged_weights():
        averages = clones(reference.params)
    later = clones(reference.train(2))
    script = Script(trainer, "stepforge.Optimizer", arguments)
    switch_back, switch = trainer.get_optimizer_train_eval_fn(script.built, script.args) if asks else (None, None)
    if switches := asks is True:  # as all do but LECO's
        switch()
    if asks:
        switch_back()
    script.train(3)
    if switches:
        use(script.model)  # as its limit on the weights' norm does, before eval()
        switch()
    assert_same(script.params, training)
    use(script.model)
    assert_same(script.params, averages)
    if switches:
        switch_back()
        assert_same(script.params, training)
    assert_same(script.train(2), later)


def test_every_blocks_optimizer_is_resumed_though_the_script_loads_only_the_first(attached, tmp_path):
    trainer, usual = attached("sd-scripts"), dict(fused_backward_pass=False, fused_optimizer_groups=2)

    def train(steps, params, resumes=False):
        args = Namespace(**usual, optimizer_type="stepforge.AdamWScheduleFree", optimizer_args=None, learning_rate=0.1)
        blocks = [trainer.get_optimizer(args, [param])[2] for param in params]
        schedules = [torch.optim.lr_scheduler.LambdaLR(block, lambda step: 0.9**step) for block in blocks]
        (accelerator := Accelerator(cpu=True)).prepare(blocks[0], schedules[0])
        if resumes:
            accelerator.load_state(tmp_path / "state")
        accelerator.prepare(blocks[1], schedules[1])
        for step in steps:
            with accelerator.accumulate():
                set_grads(params, step)
                [each.step() for each in (*blocks, *schedules)]
        accelerator.save_state(tmp_path / "state")
        return clones(params)

    whole = train(range(5), make_params([(4, 4)] * 2))
    assert_same(train(range(2, 5), train(range(2), make_params([(4, 4)] * 2)), resumes=True), whole)
    (tmp_path / "state/optimizer_1.bin").unlink()
    with pytest.raises(StateError, match=r"optimizer_1\.bin is missing"):
        train(range(1), whole, resumes=True)


@both_layouts
def test_a_bare_sd_scripts_is_refused_for_losing_the_average(sources, attached):
    trainer = attached("sd-scripts", attached=False, sources=sources)
    with pytest.raises(ConfigError, match="stepforge attach sd-scripts"):
        Script(trainer, "stepforge.Optimizer", ["preset='lora-schedule-free'"])


def test_the_newer_layout_is_taken_over_with_a_fused_pass(attached, caplog):
    stock = Script(attached("sd-scripts", sources=SD_SCRIPTS_0_11), "AdamW")
    taken = Script(attached("sd-scripts:all", sources=SD_SCRIPTS_0_11), "AdamW", fused_backward_pass=True)
    assert (type(stock.built), type(taken.built)) == (torch.optim.AdamW, stepforge.AdamW)
    assert gap(taken.train(4), stock.train(4), taken.start) < 1e-5 and "upgraded" not in caplog.text


def test_textual_inversion_is_refused_for_losing_the_average(attached, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train_textual_inversion.py"])
    with pytest.raises(ConfigError, match="not their average"):
        Script(attached("sd-scripts"), "stepforge.Optimizer", ["preset='lora-plus-ema'"])


@pytest.mark.parametrize("name", ["stepforge.Prodigy_adv", "Prodigy"])
def test_prodigy_at_the_scripts_default_rate_is_refused(name, attached):
    with pytest.raises(ConfigError, match="Set every learning rate"):
        Script(attached("sd-scripts:all"), name, rate=2e-6)


@pytest.mark.parametrize("name", ["AdamW", "Lion", "AdamW8bit", "AdamWScheduleFree"])
def test_a_takeover_rounds_stochastically_and_keeps_its_schedule(name, attached):
    trainer = attached("sd-scripts:all")
    group, told = (
        Script(trainer, name, given).built.param_groups[0] for given in (None, ["stochastic_rounding=False"])
    )
    assert (group["stochastic_rounding"], told["stochastic_rounding"]) == (True, False)
    assert group["compiled_optimizer"] == "auto" and not group.get("warmup_only")


@both
def test_an_edited_rate_is_logged_from_the_moment_that_the_state_is_loaded(trainer_name, attached, tmp_path):
    def start(rate):
        script = Script(trainer, "stepforge.Optimizer", ["optimizer='ADAMW'"], rate)
        script.accelerator.prepare(script.schedule)
        return script

    trainer = attached(trainer_name)
    (first := start(0.01)).train(2)
    first.accelerator.save_state(tmp_path / "state")
    (second := start(0.001)).accelerator.load_state(tmp_path / "state")
    assert second.schedule.get_last_lr() == pytest.approx([0.001 * 0.9**2] * 2)


@both
def test_its_own_optimizer_is_taken_over_only_on_request(trainer_name, attached):
    arguments = ["weight_decay=0.1", "betas=(0.8,0.9)"]
    stock = Script(attached(trainer_name), "AdamW", arguments)
    expected = stock.train(4)
    taken = Script(attached(f"{trainer_name}:all"), "AdamW", arguments, fused_backward_pass=True)
    assert (type(stock.built), type(taken.built)) == (torch.optim.AdamW, stepforge.AdamW)
    assert gap(taken.train(4), expected, taken.start) < 1e-5 and taken.args.optimizer_type == "AdamW"


@pytest.mark.parametrize(
    ("name", "arguments", "edits", "said"),
    [
        ("AdamW", ["novel=1"], [("**given)", "**{k: v for k, v in given.items() if k != 'novel'})")], "'novel'"),
        ("AdamW", [], [("get_optimizer_train_eval_fn", "modes")], "has changed"),
        ("Adam", [], [], ""),
    ],
)
def test_takeover_stands_down_for_what_it_does_not_know(name, arguments, edits, said, attached, caplog):
    assert not isinstance(Script(attached("sd-scripts:all", *edits), name, arguments).built, CoreOptimizer)
    assert said in caplog.text and ("is not taken over" in caplog.text) == bool(said)


def test_a_changed_seam_refuses_only_the_run_that_needs_it(attached, caplog):
    trainer = attached("sd-scripts", ("_fused(optimizer)", "_fused(adafactor)"), ("_train_eval_fn", "_modes"))
    assert caplog.text.count("Until stepforge is upgraded") == 2
    assert isinstance(Script(trainer, "stepforge.AdamW").built, stepforge.AdamW)
    with pytest.raises(ConfigError, match=r"no fused backward pass: library\.adafactor_fused has changed"):
        Script(trainer, "stepforge.AdamW", fused_backward_pass=True)
    with pytest.raises(ConfigError, match="averaged weights reach no sample"):
        Script(trainer, "stepforge.AdamWScheduleFree")


def test_a_factory_that_has_moved_is_found(attached):
    trainer = attached("sd-scripts:all", ("train_util", "building"))
    assert isinstance(Script(trainer, "AdamW").built, stepforge.AdamW)


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_takeover_records_the_back_end_that_convert_must_write(attached, is_fused):
    script = Script(attached("sd-scripts:all"), "AdamW", [f"fused={is_fused}"])
    assert remembered_class(script.built.param_groups[0]) == ("torch.optim.AdamW", {"fused": is_fused})

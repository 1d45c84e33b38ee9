"""A stand-in for ai-toolkit's training process, which fits one weight to 1 while the held-out images want less."""

from types import SimpleNamespace

from miniature_trainers import SOURCES

PROCESS = """
import contextlib, glob, os, torch
from types import SimpleNamespace as Keys
from safetensors.torch import load_file, save_file
from toolkit.optimizer import get_optimizer

class Network(torch.nn.Linear):
    multiplier, is_active, did_change_weights = 1.0, False, False
    def __enter__(self): self.is_active = True
    def __exit__(self, *_): self.is_active = False

class Ema:
    def __init__(self, weight): self.weight, self.value = weight, weight.detach().clone()
    @contextlib.contextmanager
    def average_parameters(self):
        kept = self.weight.detach().clone()
        self.weight.data.copy_(self.value)
        yield
        self.weight.data.copy_(kept)

class BaseSDTrainProcess:
    trigger_word = ema = optimizer = None
    is_fine_tuning, step_num, dies_at = False, 0, None
    def __init__(self, config, name, folder):
        self.config, self.name, self.job, self.save_root, self.meta = config, name, Keys(name=name), str(folder), {}
        train = dict(gradient_accumulation_steps=1, train_text_encoder=False, optimizer="adamw", lr=0.05, steps=30)
        train |= config["train"]
        train["ema_config"] = Keys(**train.get("ema_config", dict(use_ema=False)))
        train["validation_config"] = Keys(resolution=64, validation_sigmas=[0.5])
        self.train_config, self.accelerator, self.additional_logs = Keys(**train), Keys(num_processes=1), {}
        self.network_config = Keys(split_multistage_loras=True)
    def setup_ema(self):
        self.ema = Ema(self.network.weight) if self.train_config.ema_config.use_ema else None
    def sample(self): pass
    def end_step_hook(self):
        if self.step_num == self.dies_at: raise KeyboardInterrupt
    def saves(self): return sorted(glob.glob(f"{self.save_root}/{self.job.name}*"), key=lambda p: load_file(p)["step"])
    def clean_up_saves(self):
        for path in self.saves()[:-1]: os.remove(path)
    def save(self, step=None):
        ends = ["_high", "_low"] if self.sd.is_multistage else ["" if step is None else f"_{step}"]
        with self.ema.average_parameters() if self.ema else contextlib.nullcontext():
            for end in ends:
                saved = dict(weight=self.network.weight.detach().clone(), step=torch.tensor(self.step_num))
                save_file(saved, f"{self.save_root}/{self.job.name}{end}.safetensors")
        if self.optimizer is not None: torch.save(self.optimizer.state_dict(), f"{self.save_root}/optimizer.pt")
        self.clean_up_saves()
    def validate(self):
        cache, levels = self._validation_cache, self.train_config.validation_config.validation_sigmas
        pairs = zip(cache["latents"], cache["embeds"])
        weight = torch.nn.functional.dropout(self.network.weight, 0.5, self.network.training).item()
        losses = [level * (weight + prompt - image) ** 2 for image, prompt in pairs for level in levels]
        self.additional_logs["val/loss"] = sum(losses) / len(losses)
    def hook_train_loop(self):
        loss = (self.network.weight.sum() - 1 - 0.01 * torch.randn(())) ** 2
        loss.backward()
        self.optimizer.step(); self.optimizer.zero_grad()
        if self.ema: self.ema.value.lerp_(self.network.weight.detach(), 0.05)
        return {"loss": loss.item()}
    def run(self):
        torch.manual_seed(0)
        train, network = self.train_config, Network(1, 1, bias=False)
        encode = lambda prompts: network.weight.item() * network.is_active
        self.network, self.sd = network, Keys(unet=None, text_encoder=None, encode_prompt=encode)
        self.sd.is_multistage = self.config.get("is_multistage")
        saved = load_file(self.saves()[-1]) if self.saves() else dict(weight=0.0, step=0)
        network.weight.data[:], self.step_num = saved["weight"], int(saved["step"])
        self.optimizer = get_optimizer(list(network.parameters()), train.optimizer, train.lr, train.optimizer_params)
        with contextlib.suppress(OSError): self.optimizer.load_state_dict(torch.load(f"{self.save_root}/optimizer.pt"))
        self.setup_ema()
        self._validation_cache = dict(latents=[0.3, 0.5], noise=[0, 0], embeds=[0, 0])
        first = self.step_num
        for step in range(first, train.steps):
            self.step_num = step
            self.hook_train_loop()
            if step % 8 == 0 and step != first: self.save(step)
            self.step_num = step + 1
            self.end_step_hook()
        self.save()
"""


def starter(attached, monkeypatch, folder, *edits):
    """Returns what makes a process from the optimizer's arguments and other keys of its train section."""
    monkeypatch.setitem(SOURCES["ai-toolkit"], "jobs/process/BaseSDTrainProcess.py", PROCESS)
    trainer = attached("ai-toolkit", *edits)
    images = [folder / name for name in ("1.png", "2.png")]
    for image in images:
        image.touch()
    validation = dict(validation_items=[dict(image_path=str(image)) for image in images])

    def process(arguments, run="run", name="job", top=(), **train):
        (folder / run).mkdir(exist_ok=True)
        train = {"optimizer_params": arguments, "validation_config": validation, **train}
        return trainer.BaseSDTrainProcess({"type": "sd_trainer", "train": train, **dict(top)}, name, folder / run)

    return SimpleNamespace(process=process, get_optimizer=trainer.get_optimizer)

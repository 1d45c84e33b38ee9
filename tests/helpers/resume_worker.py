"""Continues saved runs in a process of its own. test_resume.py starts it."""

import sys

import torch

from cases import build
from stepforge import load_checkpoint, save_checkpoint
from support import run, snapshot


def continue_all(source, target):
    torch.manual_seed(12345)
    finished = {}
    for (case, dtype, compiles), saved in load_checkpoint(source).items():
        params = [torch.nn.Parameter(weight) for weight in saved["weights"]]
        optimizer = build(case, params, compile=compiles)
        optimizer.load_state_dict(saved["optimizer"])
        finished[case, dtype, compiles] = snapshot(optimizer, run(optimizer, params, 4, start=3))
    save_checkpoint(finished, target)


if __name__ == "__main__":
    continue_all(*sys.argv[1:])

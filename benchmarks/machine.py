"""Naming the machine that a figure was measured on."""

import platform

import psutil
import torch


def describe_machine() -> str:
    cards = "".join(f", {torch.cuda.get_device_name(index)}" for index in range(torch.cuda.device_count()))
    instructions = torch.backends.cpu.get_cpu_capability()
    cores = f"{psutil.cpu_count()} {platform.machine()} cores with {instructions}"
    return f"{cores}{cards}, {platform.system()}, torch {torch.__version__}"

"""What the machine can do, and how much of that a PPO step uses."""

import itertools
import platform
import time
from pathlib import Path
from statistics import median

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.speed.side import DTYPES, Stopwatch
from tuner.models.internals import onednn_linear


def describe(bench):
    if bench.device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(":")[2].strip() for line in info if line.startswith("model name")), platform.machine())
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {bench.threads} threads"


def matmul_peak(bench):
    """The best FLOP/s of any one product of square matrices, by any library that tuner may use here."""
    torch.set_num_threads(bench.threads)
    watch, best = Stopwatch(bench.device), 0.0
    products = [torch.nn.functional.linear]
    if bench.uses_onednn:
        products.append(onednn_linear)
    for product, size in itertools.product(products, (4096, 8192) if bench.device == "cuda" else (1024, 2048)):
        matrix = torch.randn(size, size, dtype=DTYPES[bench.dtype], device=bench.device)
        until = time.perf_counter() + 2
        while (start := watch.now()) < until:
            product(matrix, matrix, None)
            best = max(best, 2 * size**3 / (watch.now() - start))
    return best


def ppo_flops_per_second(model, steps):
    """Counts the products with frozen weights that a step with one update needs, and no attention or LoRA.

    Each token passes the layers 7 times: sampling, reference and reward, and forward and backward for policy and
    critic. Each sampled token passes the output layer 4 times: sampling, reference, forward and backward.
    """
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    trunk, head = skeleton.base_model.num_parameters(exclude_embeddings=True), skeleton.get_output_embeddings().weight
    return median(
        2 * (7 * trunk * sum(step["tokens"].values()) + 4 * head.numel() * step["tokens"]["sampled"]) / step["seconds"]
        for step in steps
    )

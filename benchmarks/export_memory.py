"""Peak memory of `tuner export`, as the model and the shard size grow, beside peft's merge_and_unload.

Each base is a Llama-shaped bf16 model of random weights in ONE file, with a LoRA adapter on all linear layers.
Usage: python benchmarks/export_memory.py [LAYERS ...]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, LlamaConfig

from tuner.jobs.pipeline import train
from tuner.models.tiny import stand_in_tokenizer
from tuner.recipe.loading import from_data
from tuner.runs.phases import peak_memory_mib
from tuner.tools.export import export
from tuner.tools.results import find_result

SHARD_MB = (100, 400)


def write_run(folder: Path, layers: int) -> None:
    tokenizer = stand_in_tokenizer()
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "vocab_size": 16_000}
    config = LlamaConfig(**sizes, num_hidden_layers=layers, eos_token_id=tokenizer.eos_token_id)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    (folder / "rows.txt").write_text("ab\n")
    model, data = {"name_or_path": str(folder / "base")}, {"train": str(folder / "rows.txt")}
    train(from_data({"stage": "sft", "output_dir": str(folder / "run"), "model": model, "lora": {}, "data": data}))


def measure(folder: Path, shard_mb: int) -> None:
    """In a process of its own. A shard size of 0 stands for peft."""
    idle, started = peak_memory_mib(), time.perf_counter()
    if shard_mb:
        export(find_result(folder / "run"), folder / "out", shard_mb * 10**6, dtype="bf16", overwrite=True)
    else:
        base = AutoModelForCausalLM.from_pretrained(folder / "base")
        merged = PeftModel.from_pretrained(base, folder / "run/final").merge_and_unload()
        merged.save_pretrained(folder / "peft", max_shard_size=f"{SHARD_MB[0]}MB")
    print(json.dumps([(peak_memory_mib() - idle) * 2**20 / 1e6, time.perf_counter() - started]))


def in_new_process(*arguments: object) -> str:
    command = [sys.executable, __file__, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=1800).stdout.splitlines()[-1]


def main(layer_counts: list[int]) -> None:
    print("| Model | " + " | ".join(f"export, {size} MB shards" for size in SHARD_MB) + " | peft |")
    print("|-" * (len(SHARD_MB) + 2) + "|")
    for layers in layer_counts:
        with tempfile.TemporaryDirectory() as folder:
            in_new_process("--write", folder, layers)
            cells = [f"{Path(folder, 'base/model.safetensors').stat().st_size / 1e6:,.0f} MB"]
            for size in (*SHARD_MB, 0):
                cells.append("{:,.0f} MB, {:.0f} s".format(*json.loads(in_new_process("--measure", folder, size))))
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--write", folder, layers]:
            write_run(Path(folder), int(layers))
        case ["--measure", folder, shard_mb]:
            measure(Path(folder), int(shard_mb))
        case counts:
            main([int(count) for count in counts] or [12, 48])

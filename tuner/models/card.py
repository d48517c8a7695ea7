"""The model card that lies beside a result: what it is, how to load it and how to serve it."""

from pathlib import Path
from typing import Any

_METHODS = {"sft": "supervised fine-tuning", "reward": "reward modelling"}


def needs_export(record: dict[str, Any]) -> str | None:
    """Why an adapter alone does not give the trained model, if it does not."""
    scaling = record.get("rope_scaling")
    if record["adapter"] and scaling and scaling["factor"] != 1:
        return "it was trained with rope scaling, which an adapter's files cannot express"
    return None


def model_card(record: dict[str, Any]) -> str:
    """`record` is the content of the result's tuner.json."""
    method = _METHODS.get(record["stage"], record["stage"].upper())
    kind = "A LoRA adapter for" if record["adapter"] else "A fine-tune of"
    lines = ["---", f"library_name: {'peft' if record['adapter'] else 'transformers'}"]
    lines += [] if Path(record["base"]).is_absolute() else [f"base_model: {record['base']}"]
    lines += [f"tags: [tuner, {record['stage']}]", "---", ""]
    lines += [f"{kind} `{record['base']}`, trained by {method} with tuner.", ""]
    lines += ["## Load", "", "From this folder:", "", "```python", *_load_lines(record), "```", ""]
    lines += ["## Serve", "", *_serve_lines(record), ""]
    return "\n".join(lines)


def _load_lines(record: dict[str, Any]) -> list[str]:
    scores = record["stage"] == "reward"
    auto = "AutoModelForSequenceClassification" if scores else "AutoModelForCausalLM"
    lines = [f"from transformers import {auto}, AutoTokenizer", "", 'tokenizer = AutoTokenizer.from_pretrained(".")']
    if not record["adapter"]:
        lines.append(f'model = {auto}.from_pretrained(".")')
    else:
        options = ", num_labels=1" if scores else ""
        options += f", revision={record['revision']!r}" if record.get("revision") else ""
        lines = ["from peft import PeftModel", *lines, f"base = {auto}.from_pretrained({record['base']!r}{options})"]
        lines += ["base.resize_token_embeddings(len(tokenizer))"] if record.get("resized") else []
        lines.append('model = PeftModel.from_pretrained(base, ".")')
    if scores:
        lines.append("model.config.pad_token_id = None  # score one unpadded row at a time, at its last token")
    return lines


def _serve_lines(record: dict[str, Any]) -> list[str]:
    scores = record["stage"] == "reward"
    runner = " --runner pooling" if scores else ""
    if not record["adapter"]:
        return ["```sh", f"vllm serve .{runner}", "```"]
    reason = needs_export(record)
    if reason is None and (scores or record.get("whole_modules")):
        reason = "it holds whole layers beside its LoRA weights, which vLLM does not load from an adapter"
    if reason:
        commands = ["tuner export . -o ../exported", f"vllm serve ../exported{runner}"]
        return [f"Export it first: {reason}.", "", "```sh", *commands, "```"]
    options = "--enable-lora --max-lora-rank 256 --lora-modules tuned=. --tokenizer ."
    return ["```sh", f"vllm serve {record['base']} {options}", "```"]

"""What can be known about vLLM before any weights load: the program, the user's servers, and room for the weights."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tuner.distributed import host, world
from tuner.errors import InputError
from tuner.models import stored
from tuner.models.config import text_config
from tuner.models.serving import Served
from tuner.models.specs import DTYPES, BackboneSpec
from tuner.planning import vllm as planned
from tuner.planning.hardware import amount
from tuner.planning.setup import Setup
from tuner.recipe.model_config import read_config
from tuner.recipe.paths import expand_home
from tuner.recipe.schema import Vllm
from tuner.rollout.vllm.client import Client, Fault, Refusal
from tuner.rollout.vllm.completions import MOST_BIASED_TOKENS
from tuner.rollout.vllm.process import INSTALL, find_program, version_of

OLDEST = (0, 30)
SHARED_MEMORY = Path("/dev/shm")

# A reload of other shapes kills a server, and other positions give other numbers.
_SHAPE = ["model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
_SHAPE += ["num_key_value_heads", "tie_word_embeddings"]


@dataclass(frozen=True)
class Needs:
    """What a role needs of a server."""

    spec: BackboneSpec
    served: Served
    length: int
    filters: bool

    @property
    def rank(self) -> int | None:
        return self.served.rank(world.on_gpu())


def weights_root(settings: Vllm) -> Path:
    if settings.weights_dir:
        return Path(expand_home(settings.weights_dir)).absolute()
    return SHARED_MEMORY if SHARED_MEMORY.is_dir() else Path(tempfile.gettempdir())


def problems(setup: Setup, vocabulary: int | None, reaches_urls: bool = True) -> list[str]:
    """For every role that will sample. `vocabulary` is the limit on sampled ids, if there is one.

    Only the first node talks to the user's servers.
    """
    rollout = setup.recipe.rollout
    if not setup.recipe.uses_vllm:
        return []
    found: list[str] = []
    filters = rollout.filters or vocabulary is not None
    try:
        for role in sorted(setup.placement.roles.keys() & {"policy", "start"}):
            name = setup.placement.roles[role].backbone
            served = setup.shapes[name].served[role]
            if served.rank(world.on_gpu()) is None and getattr(served.config, "quantization_config", None):
                found.append("rollout.mode: vLLM cannot be sent weights that are stored quantized. Use `auto`.")
            if (padding := text_config(served.config).vocab_size - (vocabulary or 2**31)) > MOST_BIASED_TOKENS:
                found.append(
                    f"rollout.mode: the policy has {padding:,} token ids that another of the run's models lacks, and "
                    f"vLLM can ban {MOST_BIASED_TOKENS:,}. Use models of one vocabulary size, or rollout.mode=auto."
                )
            if rollout.vllm.url and reaches_urls:
                needs = Needs(setup.placement.backbones[name], served, setup.row_tokens, filters)
                world.on_leader(partial(check_servers, rollout.vllm.url, needs))
        found += _folder_problems(setup)
        found += [] if rollout.vllm.url else _program_problems(setup)
    except InputError as error:
        found += error.problems
    return list(dict.fromkeys(problem for part in world.gather(found) for problem in part))


def check_servers(urls: list[str], needs: Needs) -> bool:
    """Refuse servers that cannot serve a role. Return whether their log-probs are raw: before the temperature."""
    found, modes = [], set()
    for url in urls:
        client = Client(url, 60)
        try:
            version, routes = client.get("/version")["version"], client.get("/openapi.json")["paths"]
            lacks = [*_version_problems(version), *_route_problems(routes, needs)]
            if not lacks:
                config = client.get("/server_info?config_format=json")["vllm_config"]
                lacks = list(_config_problems(config, needs))
                modes.add(config["model_config"]["logprobs_mode"])
        except (Fault, Refusal) as error:
            lacks = [f"{error}. Check the address and VLLM_API_KEY, and that the server has started"]
        except (KeyError, TypeError, ValueError):
            lacks = ["does not answer as vLLM does. Check the address"]
        found += [f"rollout.vllm.url: {url} {problem}." for problem in lacks]
    if len(modes) > 1:
        found.append("rollout.vllm.url: the servers differ in --logprobs-mode. Start them alike.")
    if found:
        raise InputError(*found)
    return modes == {"raw_logprobs"}


def _version_problems(version: str) -> Iterator[str]:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST:
        yield f"is vLLM {version}, and tuner needs {'.'.join(map(str, OLDEST))} or newer. Install it: `{INSTALL}`"


def _route_problems(routes: dict[str, Any], needs: Needs) -> Iterator[str]:
    if "/server_info" not in routes or (needs.rank is None and "/collective_rpc" not in routes):
        yield "lacks the routes that show its settings and take weights. Start it with VLLM_SERVER_DEV_MODE=1"
    if needs.rank and "/v1/load_lora_adapter" not in routes:
        yield "takes no adapters. Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora"


def _model_problems(model: dict[str, Any], needs: Needs) -> Iterator[str]:
    """Whole weights need a model of their shape, and an adapter its very base. vLLM does not show its config."""
    spec, ours, is_same = needs.spec, needs.served.config.to_dict(), _is_same_model(model["model"], needs.spec)
    theirs = read_config(spec.name, spec.revision) if is_same else needs.rank is None and read_config(model["model"])
    if not theirs:
        yield f"serves {model['model']}, and not {spec.name}. Start it with that model, or set rollout.vllm.url=null"
        return
    theirs |= model["hf_overrides"]
    for key in _SHAPE:
        if key in theirs and theirs[key] != ours.get(key, theirs[key]):
            yield f"has a model whose {key} is {theirs[key]}, and the policy's is {ours[key]}. Let tuner start vLLM"
    ropes = [one.get("rope_parameters") or one.get("rope_scaling") or {} for one in (ours, theirs)]
    if ropes[0].get("factor") != ropes[1].get("factor"):
        yield f"has other rope scaling. Start it with --hf-overrides '{json.dumps({'rope_parameters': ropes[0]})}'"


def _config_problems(config: dict[str, Any], needs: Needs) -> Iterator[str]:
    model, lora = config["model_config"], config["lora_config"]
    yield from _model_problems(model, needs)
    if (dtype := str(DTYPES[needs.spec.dtype])) != model["dtype"]:
        yield f"works in {model['dtype']}. Start it with --dtype {dtype.removeprefix('torch.')}, as model.dtype has it"
    if model["max_model_len"] < needs.length:
        yield f"has a context of {model['max_model_len']} tokens. Start it with --max-model-len {needs.length} or more"
    if model["logprobs_mode"] not in ("raw_logprobs", *["processed_logprobs"] * (not needs.filters)):
        yield "gives log-probs that the trainer cannot check with these sampling settings. Remove its --logprobs-mode"
    if needs.rank and (not lora or lora["max_lora_rank"] < needs.rank):
        yield f"cannot hold an adapter of rank {needs.rank}. Start it with --enable-lora and a higher --max-lora-rank"
    if config["parallel_config"]["data_parallel_size"] > 1:
        yield "is data-parallel, so weights would reach only one replica. Start a server for each, and list their URLs"


def _is_same_model(theirs: str, spec: BackboneSpec) -> bool:
    """A folder on another machine can only be told by its name. The check of log-probs finds any other mix-up."""
    if Path(theirs).is_dir() and Path(spec.name).is_dir():
        return stored.fingerprint(theirs) == stored.fingerprint(spec.name)
    return Path(theirs).name == Path(spec.name).name or f"models--{spec.name.replace('/', '--')}" in theirs


def _program_problems(setup: Setup) -> Iterator[str]:
    settings = setup.recipe.rollout.vllm
    program = find_program(settings)
    version, gpus = version_of(program), len(host.users_gpus()) if world.on_gpu() else 0
    yield from (f"rollout.vllm.command: {program} {problem}." for problem in _version_problems(version))
    if version.endswith("cpu") == world.on_gpu():
        build, device = ("the CPU", "GPUs") if world.on_gpu() else ("GPUs", "the CPU")
        yield f"rollout.vllm.command: {program} is built for {build}, and this run is on {device}. Name another build."
    if any(index >= gpus for index in settings.gpu_ids or []):
        yield f"rollout.vllm.gpu_ids: {settings.gpu_ids} needs more than the {gpus} GPUs visible here."
    elif 0 < gpus < setup.vllm_gpus:
        yield (
            f"rollout.mode: vLLM needs all {setup.vllm_gpus} of a node's GPUs, and this rank sees {gpus}. "
            "Make them all visible to every rank, or use a server of your own."
        )


def _folder_problems(setup: Setup) -> Iterator[str]:
    settings, hardware = setup.recipe.rollout.vllm, setup.hardware
    root, size = weights_root(settings), planned.sent_bytes(setup)
    nearest = next(path for path in (root, *root.parents) if path.exists())
    if settings.url and not settings.weights_dir and hardware.ranks > hardware.ranks_per_node:
        yield "rollout.vllm.weights_dir: is needed with several nodes: a folder that they and the servers all see."
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        yield f"rollout.vllm.weights_dir: cannot write to {root}. Choose another folder."
    elif (free := shutil.disk_usage(nearest).free) < size:
        yield (
            f"rollout.vllm.weights_dir: {root} has {amount(free)} free, and the weights take {amount(size)}. "
            "Name a larger folder or, in Docker, raise --shm-size."
        )

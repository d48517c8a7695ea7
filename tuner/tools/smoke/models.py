"""Choose a tiny stand-in for each model and adapter that a recipe names, related to the others as the real one is."""

import re
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig

from tuner import hub
from tuner.errors import InputError
from tuner.jobs import unwritten
from tuner.jobs.unwritten import Unwritten
from tuner.models import stored
from tuner.models.config import is_classifier
from tuner.models.placement import saved_adapter
from tuner.models.specs import AdapterSpec
from tuner.models.tiny import HEAD_SIZE, VLLM_HEAD_SIZE, full_config, tiny_config
from tuner.recipe.loading import Pipeline
from tuner.recipe.schema import Lora, Recipe
from tuner.tools.smoke.notes import Notes
from tuner.tools.smoke.originals import Original, lora_layers
from tuner.tools.smoke.writing import Adapter, Base, real_tokenizer, write_base

_UNKNOWN_MODEL = {"model_type": "llama", "num_key_value_heads": 8, "max_position_embeddings": 131_072}
_ADAPTER_OPTIONS = ("r", "lora_alpha", "use_rslora", "target_modules", "modules_to_save")


class StandIns:
    """Hands out a folder for each name, and writes them last, when it knows which of them share a tokenizer."""

    def __init__(self, folder: Path, notes: Notes) -> None:
        self._folder, self._notes = folder, notes
        self._bases: dict[str, Base] = {}
        self._places: dict[str, tuple[str, Base]] = {}  # by real name: the stand-in's path, and the base under it

    def applied(self, pipeline: Pipeline, stage: str) -> Recipe:
        """Return a stage on stand-ins. Later stages read its own result."""
        real = pipeline.stages[stage]
        places = {"model.name_or_path": self._model(real.model.name_or_path, real)}
        policy = places["model.name_or_path"][1]
        for key, name in list(real.named_models().items())[1:]:
            if name not in self._places:
                is_adapter = key in ("model.adapter", "reward.base_adapter")
                base = places["reward.model"][1] if key == "reward.base_adapter" else policy
                expected = unwritten.expected(pipeline, stage, key)
                if expected and expected.lora:
                    self._guessed_adapter(name, expected, base, real)
                elif is_adapter:
                    self._adapter(Original(name), base, saved_adapter(name, key).config.get("task_type") == "SEQ_CLS")
                else:
                    self._places[name] = self._role(key, name, real, policy)
            places[key] = self._places[name]
        recipe = real.with_models({key: path for key, (path, _) in places.items()})
        recipe.model.revision = None
        critic = places["critic.model"][1] if "critic.model" in places else policy
        for key, lora, base in (("lora", recipe.lora, policy), ("critic.lora", recipe.critic.lora, critic)):
            if isinstance(lora, Lora) and (targets := self._targets(key, lora, base)) != lora.target_modules:
                lora.target_modules = targets
        if _is_unreachable_template(recipe.model.chat_template, recipe.model.trust_remote_code):
            self._notes.absent[str(recipe.model.chat_template)] = "the `plain` chat template"
            recipe.model.chat_template = "plain"
        self._places[real.final] = real.final, policy
        return recipe

    def write(self, tensor_parallel_size: int, for_vllm: bool) -> None:
        for base in self._bases.values():
            tokenizer = real_tokenizer(base, self._bases.values())
            if tokenizer is None:
                self._notes.replaced[f"the tokenizer of {base.original.name}"] = "one token for each byte"
            write_base(base, tokenizer, tensor_parallel_size, VLLM_HEAD_SIZE if for_vllm else HEAD_SIZE)

    def has_real_tokenizer(self, path: str) -> bool:
        bases = self._bases.values()
        return any(str(base.folder) == path and real_tokenizer(base, bases) is not None for base in bases)

    def _model(self, name: str, recipe: Recipe, role: str = "policy", like: Base | None = None) -> tuple[str, Base]:
        """Stand in for a whole model. One of which nothing is known takes after `like`."""
        if known := next((place for real, place in self._places.items() if stored.same_model(real, name)), None):
            return known
        revision = recipe.model.revision if name == recipe.model.name_or_path else None
        original = Original(name, revision, recipe.model.trust_remote_code)
        real = original.config()
        config = real or (like.config if like else full_config(_UNKNOWN_MODEL))
        labels = _labels(original, real, role, recipe)
        base = self._bases[name] = Base(
            original, self._new_folder(name), config, not real, original.tokenizer(), labels
        )
        kind = f"a tiny random {config.model_type}{' classifier' if labels else ''}"
        if real:
            self._notes.replaced[name] = (
                f"{kind}, from {'its config' if original.is_reachable else 'its shipped shape'}"
            )
        elif original.is_reachable:
            self._notes.replaced[name] = f"{kind}, since its own architecture is remote code"
        else:
            self._notes.absent[name] = f"{kind}, which is a guess"
        self._places[name] = str(base.folder), base
        return self._places[name]

    def _role(self, key: str, name: str, recipe: Recipe, policy: Base) -> tuple[str, Base]:
        """Stand in for a reference, reward model or critic, each of which may be an adapter or a whole model."""
        original, role = Original(name), key.partition(".")[0]
        if not (config := original.read(stored.ADAPTER_CONFIG)):
            return self._model(name, recipe, role, like=policy)
        _, base = self._model(config.get("base_model_name_or_path") or policy.original.name, recipe, like=policy)
        has_head = not original.is_local or saved_adapter(name, name).head  # only weights on this disk can show none
        return self._adapter(original, base, scores=role in ("reward", "critic") and bool(has_head))

    def _adapter(self, original: Original, base: Base, scores: bool) -> tuple[str, Base]:
        name, saved = original.name, saved_adapter(original.name, original.name)
        if original.is_local and not base.is_guess:
            lora_layers(base.config, AdapterSpec(saved))
        outputs = len(saved.head["weight"]) if original.is_local and saved.head else 1
        options = {key: saved.config[key] for key in _ADAPTER_OPTIONS if saved.config.get(key)}
        lora = Lora(target_modules=options.get("target_modules", "all-linear"))
        options["target_modules"] = self._targets(name, lora, base)
        labels = [str(index) for index in range(outputs)] if scores else None
        description = self._add_adapter(original, base, options, labels, original.read(stored.RECORD))
        self._notes.replaced[name] = f"{description}, from its config"
        return self._places[name]

    def _guessed_adapter(self, name: str, expected: Unwritten, base: Base, recipe: Recipe) -> None:
        lora = expected.lora or Lora()
        is_for_this_base = expected.base == recipe.model.name_or_path
        options: dict[str, Any] = {"r": lora.r, "lora_alpha": lora.lora_alpha}
        options["modules_to_save"] = lora.modules_to_save or None
        targets = lora if is_for_this_base else recipe.lora or Lora()
        options["target_modules"] = self._targets("lora", targets, base)
        record = recipe.model.model_dump(include={"rope_scaling"})
        self._notes.absent[name] = self._add_adapter(Original(name), base, options, expected.labels, record)

    def _add_adapter(
        self, original: Original, base: Base, options: dict[str, Any], labels: list[str] | None, record: dict[str, Any]
    ) -> str:
        adapter = Adapter(original, self._new_folder(original.name), options, original.tokenizer(), labels, record)
        base.adapters.append(adapter)
        self._places[original.name] = str(adapter.folder), base
        return f"a random {'reward ' if labels else ''}adapter for {base.original.name}"

    def _targets(self, key: str, lora: Lora, base: Base) -> str | list[str]:
        """Keep LoRA targets as they are, unless they could fail on the stand-in while the real model has them."""
        targets = lora.target_modules
        if base.is_guess and not _fits(lora, tiny_config(base.config)):
            self._notes.replaced[f"the targets of {key}"] = "all-linear, since the real layers are not known"
            return "all-linear"
        if re.search(r"\d", str(targets)) and not _fits(lora, tiny_config(base.config)):
            layers = lora_layers(base.config, AdapterSpec(lora=lora), "critic" if key == "critic.lora" else "policy")
            targets = sorted({layer.rpartition(".")[2] for layer in layers})
            self._notes.replaced[f"the targets of {key}"] = (
                f"{', '.join(targets)} in every layer, as there are only two"
            )
        return targets

    def _new_folder(self, name: str) -> Path:
        words = re.findall(r"[\w.-]+", name)[-2:]
        return self._folder / "-".join([str(len(self._places) + 1), *words])


def _fits(lora: Lora, config: PretrainedConfig) -> bool:
    try:
        return bool(lora_layers(config, AdapterSpec(lora=lora)))
    except InputError:
        return False


def _labels(original: Original, config: PretrainedConfig | None, role: str, recipe: Recipe) -> list[str] | None:
    """Name the outputs of a whole model's stand-in, or return None for a language model."""
    if config and is_classifier(config):
        return [config.id2label[index] for index in range(config.num_labels)]
    if role == "reward" and config:  # a language model's config may hide a value head, as in DeepSpeed-Chat's folders
        weighed = original.is_local and any(Path(original.name).glob("*.safetensors"))
        return None if weighed and not stored.value_head(original.name) else ["score"]
    if config or role not in ("reward", "critic"):
        return None
    return unwritten.labels_for(recipe.reward.label if role == "reward" else None)


def _is_unreachable_template(name: str | None, trust_remote_code: bool) -> bool:
    is_model_id = name and "/" in name and hub.is_hub_id(name) and not name.endswith((".jinja", ".j2"))
    return bool(is_model_id) and Original(str(name), None, trust_remote_code).tokenizer() is None

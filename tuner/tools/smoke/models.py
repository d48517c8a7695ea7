"""Choose a tiny stand-in for each model and adapter that a recipe names, related to the others as the real one is."""

import re
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig

from tuner.data import hub
from tuner.errors import InputError
from tuner.models import stored
from tuner.models.casting import saved_adapter
from tuner.models.config import is_classifier
from tuner.models.specs import AdapterSpec
from tuner.models.tiny import full_config, tiny_config
from tuner.recipe.model_config import shipped_shape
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

    def changes(self, recipe: Recipe, output_dir: str) -> dict[str, Any]:
        """Return the keys that put a stage on stand-ins. Later stages will find its result under `output_dir`."""
        model = recipe.model
        path, policy = self._model(model.name_or_path, recipe)
        changes: dict[str, Any] = {"model.name_or_path": path, "model.revision": None}
        for key, name in (("model.adapter", model.adapter), ("reward.base_adapter", recipe.reward.base_adapter)):
            if name:
                changes[key] = self._plain_adapter(key, name, recipe, policy)
        bases = {}
        for role in ("reference", "reward", "critic"):
            if name := getattr(recipe, role).model:
                changes[f"{role}.model"], bases[role] = self._role(role, name, recipe, policy)
        for key, lora, base in (
            ("lora", recipe.lora, policy),
            ("critic.lora", recipe.critic.lora, bases.get("critic", policy)),
        ):
            if isinstance(lora, Lora) and (targets := self._targets(key, lora, base)) != lora.target_modules:
                changes[f"{key}.target_modules"] = targets
        if _is_unreachable_template(model.chat_template, model.trust_remote_code):
            self._notes.absent[str(model.chat_template)] = "the `plain` chat template"
            changes["model.chat_template"] = "plain"
        self._places[f"{recipe.output_dir}/final"] = f"{output_dir}/final", policy
        return changes

    def write(self, tensor_parallel_size: int) -> None:
        for base in self._bases.values():
            tokenizer = real_tokenizer(base, self._bases.values())
            if tokenizer is None:
                self._notes.replaced[f"the tokenizer of {base.original.name}"] = "one token for each byte"
            write_base(base, tokenizer, tensor_parallel_size)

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

    def _role(self, role: str, name: str, recipe: Recipe, policy: Base) -> tuple[str, Base]:
        """Stand in for a reference, reward model or critic, each of which may be an adapter or a whole model."""
        if name in self._places:
            return self._places[name]
        original = Original(name)
        if config := original.read(stored.ADAPTER_CONFIG):
            _, base = self._model(config.get("base_model_name_or_path") or policy.original.name, recipe, like=policy)
        elif original.is_reachable or shipped_shape(name) or not _is_likely_adapter(role, recipe):
            return self._model(name, recipe, role, like=policy)
        else:
            base = policy
        return self._adapter(original, base, recipe, scores=role != "reference" and _has_head(original, config))

    def _plain_adapter(self, key: str, name: str, recipe: Recipe, policy: Base) -> str:
        if name in self._places:
            return self._places[name][0]
        original, base = Original(name), policy
        config = saved_adapter(name, key).config if original.is_reachable else {}
        if key == "reward.base_adapter":
            _, base = self._role("reward", str(recipe.reward.model), recipe, policy)
        return self._adapter(original, base, recipe, scores=config.get("task_type") == "SEQ_CLS")[0]

    def _adapter(self, original: Original, base: Base, recipe: Recipe, scores: bool) -> tuple[str, Base]:
        name, outputs = original.name, 1
        description = f"a random {'reward ' if scores else ''}adapter for {base.original.name}"
        if original.is_reachable:
            saved = saved_adapter(name, name)
            if original.is_local and not base.is_guess:
                lora_layers(base.config, AdapterSpec(saved))
            if original.is_local and saved.head:
                outputs = len(saved.head["weight"])
            options = {key: saved.config[key] for key in _ADAPTER_OPTIONS if saved.config.get(key)}
            lora = Lora(target_modules=options.get("target_modules", "all-linear"))
            options["target_modules"] = self._targets(name, lora, base)
            record = original.read(stored.RECORD)
            self._notes.replaced[name] = f"{description}, from its config"
        else:
            options = self._guessed_options(recipe, base)
            record = recipe.model.model_dump(include={"rope_scaling"})
            self._notes.absent[name] = description
        labels = [str(index) for index in range(outputs)] if scores else None
        adapter = Adapter(original, self._new_folder(name), options, original.tokenizer(), labels, record)
        base.adapters.append(adapter)
        self._places[name] = str(adapter.folder), base
        return self._places[name]

    def _guessed_options(self, recipe: Recipe, base: Base) -> dict[str, Any]:
        """An adapter that is trained further must have the shape that the recipe gives it."""
        lora = recipe.lora if recipe.lora and not recipe.lora.new_adapter else Lora()
        return {
            "r": lora.r,
            "lora_alpha": lora.alpha or 2 * lora.r,
            "target_modules": self._targets("lora", lora, base),
            "modules_to_save": lora.modules_to_save or None,
        }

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


def _is_likely_adapter(role: str, recipe: Recipe) -> bool:
    """Guess at a model that cannot be seen: beside a LoRA policy it is an adapter, unless it has named outputs."""
    if role == "reward":
        return bool(recipe.reward.base_adapter) or (recipe.uses_lora and recipe.reward.label is None)
    return recipe.uses_lora


def _has_head(original: Original, adapter_config: dict[str, Any]) -> bool:
    """Only weights on this disk can show that a score head is missing."""
    return bool(saved_adapter(original.name, original.name).head) if original.is_local and adapter_config else True


def _labels(original: Original, config: PretrainedConfig | None, role: str, recipe: Recipe) -> list[str] | None:
    """Name the outputs of a whole model's stand-in, or return None for a language model."""
    if config and is_classifier(config):
        return [config.id2label[index] for index in range(config.num_labels)]
    if role == "reward" and config:  # a language model's config may hide a value head, as in DeepSpeed-Chat's folders
        weighed = original.is_local and any(Path(original.name).glob("*.safetensors"))
        return None if weighed and not stored.value_head(original.name) else ["score"]
    if role == "reward" and (label := recipe.reward.label) is not None:
        return ["other", label] if isinstance(label, str) else [str(index) for index in range(max(label + 1, 2))]
    return ["score"] if role in ("reward", "critic") and not config else None


def _is_unreachable_template(name: str | None, trust_remote_code: bool) -> bool:
    is_model_id = name and "/" in name and hub.is_hub_id(name) and not name.endswith((".jinja", ".j2"))
    return bool(is_model_id) and Original(str(name), None, trust_remote_code).tokenizer() is None

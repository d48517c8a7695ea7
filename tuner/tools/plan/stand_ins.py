"""Describe the models and adapters that do not exist yet, in folders that hold a config and no weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from tuner.data import hub
from tuner.models import stored
from tuner.models.casting import saved_adapter
from tuner.models.config import is_classifier, load_config
from tuner.models.heads import REWARD_HEAD
from tuner.models.specs import Cast
from tuner.models.tiny import full_config
from tuner.recipe import shipped
from tuner.recipe.loading import Pipeline, changed, load
from tuner.recipe.model_config import shipped_shape
from tuner.recipe.schema import Lora, Recipe
from tuner.recipe.stages import final_folder
from tuner.runs.files import write_json

GUESSED_LORA = Lora(r=16)


class StandIns:
    """For one stage. `notes` says what was assumed."""

    def __init__(self, folder: Path, pipeline: Pipeline, name: str) -> None:
        self.notes: list[str] = []
        self._folder = folder
        self._earlier = list(pipeline.stages.values())[: list(pipeline.stages).index(name)]
        self._paths: dict[str, str] = {}  # by real name
        self._loras: dict[str, Lora] = {}  # by a stand-in adapter's path

    def applied(self, recipe: Recipe) -> Recipe:
        """Return the recipe with a stand-in for every model that cannot be read as it is."""
        model = recipe.model
        base = self._base(model.name_or_path, recipe)
        recipe = changed(recipe, {"model.name_or_path": base})
        changes: dict[str, Any] = {}
        if model.adapter:
            continued = recipe.lora if recipe.lora and not recipe.lora.new_adapter else None
            changes["model.adapter"] = self._adapter(model.adapter, recipe, continued or GUESSED_LORA)
        if recipe.reward.base_adapter:
            changes["reward.base_adapter"] = self._adapter(recipe.reward.base_adapter, recipe)
        for role in ("reference", "reward", "critic"):
            if name := getattr(recipe, role).model:
                changes[f"{role}.model"] = self._role(name, role, recipe)
        return changed(recipe, changes)

    def replaces(self, name: str | None) -> bool:
        return name in self._paths

    def shape_adapters(self, cast: Cast) -> None:
        """A stand-in has no tensors to lay on a base, so it takes part as a new adapter of its shape."""
        for host in cast.hosts.values():
            for name, spec in host.adapters.items():
                if spec.saved and spec.saved.name in self._loras:
                    host.adapters[name] = replace(spec, saved=None, lora=self._loras[spec.saved.name])

    def written(self, name: str, config: Any) -> str:
        path = self._new_path(name)
        config.save_pretrained(path)
        return path

    def _base(self, name: str, recipe: Recipe) -> str:
        if name in self._paths:
            return self._paths[name]
        if (writer := self._writer(name)) and not writer.uses_lora:
            self.notes.append(f"{name} is not written yet: taken to have the shape of {writer.model.name_or_path}.")
            config = self._config(self._base(writer.model.name_or_path, writer), writer)
            path = self.written(name, _as_scorer(config) if writer.stage == "reward" else config)
            _record(path, writer)
            return path
        fields = hub.read_json(
            name, "config.json", recipe.model.revision if name == recipe.model.name_or_path else None
        )
        if str(fields.get("model_type")).startswith("RefinedWeb"):
            self.notes.append(f"{name} has the config of Falcon's first release: taken as transformers' Falcon.")
            return self.written(name, full_config({key: value for key, value in fields.items() if key != "auto_map"}))
        if not fields and shipped_shape(name):
            self.notes.append(f"{name} cannot be reached: taken to have the shape that ships with tuner.")
        return name

    def _role(self, name: str, role: str, recipe: Recipe) -> str:
        """A reference, reward model or critic may be an adapter or a whole model."""
        scores, writer = role != "reference", self._writer(name)
        if writer and writer.uses_lora:
            return self._adapter(name, recipe, scores=scores)
        if writer or hub.find_file(name, "config.json") or shipped_shape(name):
            path = self._base(name, recipe)
            config = self._config(path, recipe)
            if scores and not is_classifier(config) and not Path(name).is_dir() and path != recipe.model.name_or_path:
                return self.written(name, _as_scorer(config))  # looking for its value head would fetch its weights
            return path
        if hub.find_file(name, stored.ADAPTER_CONFIG) or (recipe.uses_lora and recipe.reward.label is None):
            return self._adapter(name, recipe, scores=scores)
        self.notes.append(f"{name} cannot be found: taken to be a whole model of the policy's shape.")
        config = self._config(recipe.model.name_or_path, recipe)
        return self.written(
            name, _as_scorer(config, recipe.reward.label if role == "reward" else None) if scores else config
        )

    def _adapter(self, name: str, recipe: Recipe, guess: Lora = GUESSED_LORA, scores: bool = False) -> str:
        writer = self._writer(name)
        if name in self._paths or (not writer and hub.find_file(name, stored.ADAPTER_CONFIG)):
            return self._paths.get(name, name)
        if not writer and hub.find_file(name, "config.json"):
            return name  # a whole model in an adapter's place, which casting refuses
        lora = self._lora_of(writer) if writer else guess
        base = self._base(writer.model.name_or_path, writer) if writer else recipe.model.name_or_path
        targets = lora.target_modules if isinstance(lora.target_modules, str) else ", ".join(lora.target_modules)
        state = "is not written yet: taken" if writer else "cannot be found: guessed"
        self.notes.append(f"{name} {state} to be an adapter of rank {lora.r} on {targets}.")
        path = self._new_path(name)
        options = lora.model_dump(include={"r", "target_modules", "modules_to_save"})
        options |= {"peft_type": "LORA", "lora_alpha": lora.alpha or 2 * lora.r, "base_model_name_or_path": base}
        write_json(Path(path, stored.ADAPTER_CONFIG), options)
        config = self._config(base, recipe)
        head = torch.zeros(1, getattr(config, "word_embed_proj_dim", config.hidden_size))
        scores = writer.stage == "reward" if writer else scores
        save_file({f"{REWARD_HEAD}.weight": head} if scores else {}, Path(path, stored.ADAPTER_WEIGHTS))
        _record(path, writer or recipe)
        self._loras[path] = lora
        return path

    def _lora_of(self, writer: Recipe) -> Lora:
        """The shape of a stage's result. A new adapter is saved as one with the adapter that it lies on."""
        own, start = writer.lora or GUESSED_LORA, writer.model.adapter
        if start is None:
            return own
        if earlier := self._writer(start):
            below = self._lora_of(earlier)
        elif hub.find_file(start, stored.ADAPTER_CONFIG):
            config = saved_adapter(start, "model.adapter").config
            below = Lora(r=config.get("r", 8), target_modules=config.get("target_modules") or "all-linear")
        else:
            below = GUESSED_LORA if own.new_adapter else own
        if not own.new_adapter:
            return below
        targets = own.target_modules if own.target_modules == below.target_modules else "all-linear"
        return Lora(r=own.r + below.r, target_modules=targets)

    def _writer(self, name: str) -> Recipe | None:
        """The stage that will write a model: an earlier one of this recipe, or a shipped recipe that has not run."""
        path, stages = Path(name).absolute(), list(self._earlier)
        if not path.exists():
            for recipe in set(Path(name).parts) & set(shipped.names()):
                stages += load(shipped.path(recipe)).stages.values()
        return next((stage for stage in stages if Path(final_folder(stage)).absolute() == path), None)

    def _config(self, name: str, recipe: Recipe) -> Any:
        revision = recipe.model.revision if name == recipe.model.name_or_path else None
        return load_config(name, revision, recipe.model.trust_remote_code, shapes=True)

    def _new_path(self, name: str) -> str:
        path = self._folder / str(len(list(self._folder.iterdir())))
        path.mkdir()
        self._paths[name] = str(path)
        return str(path)


def _as_scorer(config: Any, label: int | str | None = None) -> Any:
    config.architectures = ["ForSequenceClassification"]
    names = [label] if isinstance(label, str) else map(str, range((label or 0) + 1))
    config.id2label = dict(enumerate(names))
    return config


def _record(path: str, writer: Recipe) -> None:
    write_json(Path(path, stored.RECORD), writer.model.model_dump(include={"rope_scaling"}))

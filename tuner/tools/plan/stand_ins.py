"""Write a config without weights for each model or adapter that cannot be read yet, so that it can be measured."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from tuner import hub
from tuner.jobs import unwritten
from tuner.jobs.unwritten import Unwritten
from tuner.models import stored
from tuner.models.config import is_classifier, load_config, text_config
from tuner.models.heads import REWARD_HEAD
from tuner.models.specs import Placement
from tuner.models.tiny import full_config
from tuner.recipe.loading import Pipeline
from tuner.recipe.model_config import shipped_shape
from tuner.recipe.schema import Lora, Recipe
from tuner.runs.files import write_json


class StandIns:
    """For one stage. `recipe` has a stand-in for every model that needs one, and `notes` says what was assumed."""

    def __init__(self, folder: Path, pipeline: Pipeline, stage: str) -> None:
        self.notes: list[str] = []
        self._folder, self._model = folder, pipeline.stages[stage].model
        self._paths: dict[str, str] = {}  # by real name
        self._loras: dict[str, Lora] = {}  # by a stand-in adapter's path
        paths = {}
        for key, name in pipeline.stages[stage].named_models().items():
            if name not in self._paths and (model := unwritten.expected(pipeline, stage, key)):
                self._write_adapter(name, model, model.lora) if model.lora else self._write_model(name, model)
            paths[key] = self._readable(name, scores=key in ("reward.model", "critic.model"))
        self.recipe: Recipe = pipeline.stages[stage].with_models(paths)

    def replaces(self, name: str | None) -> bool:
        return name in self._paths

    def shape_adapters(self, placement: Placement) -> None:
        """A stand-in has no tensors to lay on a base, so it takes part as a new adapter of its shape."""
        for backbone in placement.backbones.values():
            for name, spec in backbone.adapters.items():
                if spec.saved and spec.saved.name in self._loras:
                    backbone.adapters[name] = replace(spec, saved=None, lora=self._loras[spec.saved.name])

    def written(self, name: str, config: Any) -> str:
        path = self._new_path(name)
        config.save_pretrained(path)
        return path

    def _readable(self, name: str, scores: bool = False) -> str:
        """Where a model's config is read from."""
        if name in self._paths:
            return self._paths[name]
        fields = hub.read_json(name, "config.json", self._revision(name))
        if str(fields.get("model_type")).startswith("RefinedWeb"):
            self.notes.append(f"{name} has the config of Falcon's first release: taken as transformers' Falcon.")
            return self.written(name, full_config({key: value for key, value in fields.items() if key != "auto_map"}))
        if not fields and shipped_shape(name):
            self.notes.append(f"{name} cannot be reached: taken to have the shape that ships with tuner.")
        is_remote = (fields or shipped_shape(name)) and not Path(name).is_dir() and name != self._model.name_or_path
        if scores and is_remote and not is_classifier(config := self._config(name)):
            return self.written(name, _as_scorer(config, ["0"]))  # looking for its value head would fetch its weights
        return name

    def _write_model(self, name: str, model: Unwritten) -> None:
        if model.is_guess:
            self.notes.append(f"{name} cannot be found: taken to be a whole model of the policy's shape.")
        else:
            self.notes.append(f"{name} is not written yet: taken to have the shape of {model.base}.")
        config = self._base_config(model)
        _record(self.written(name, _as_scorer(config, model.labels) if model.labels else config), model)

    def _write_adapter(self, name: str, model: Unwritten, lora: Lora) -> None:
        targets = lora.target_modules if isinstance(lora.target_modules, str) else ", ".join(lora.target_modules)
        state = "cannot be found: guessed" if model.is_guess else "is not written yet: taken"
        self.notes.append(f"{name} {state} to be an adapter of rank {lora.r} on {targets}.")
        config = self._base_config(model)
        if model.base != model.origin and model.base not in self._paths:
            self.written(model.base, config)
        options = lora.model_dump(include={"r", "target_modules", "modules_to_save"}) | {"peft_type": "LORA"}
        options |= {"lora_alpha": lora.lora_alpha, "base_model_name_or_path": self._readable(model.base)}
        path = self._new_path(name)
        write_json(Path(path, stored.ADAPTER_CONFIG), options)
        text = text_config(config)
        head = torch.zeros(len(model.labels or ()), getattr(text, "word_embed_proj_dim", text.hidden_size))
        save_file({f"{REWARD_HEAD}.weight": head} if model.labels else {}, Path(path, stored.ADAPTER_WEIGHTS))
        _record(path, model)
        self._loras[path] = lora

    def _base_config(self, model: Unwritten) -> Any:
        return self._config(self._readable(model.origin))

    def _config(self, name: str) -> Any:
        return load_config(name, self._revision(name), self._model.trust_remote_code, shapes=True)

    def _revision(self, name: str) -> str | None:
        return self._model.revision if name == self._model.name_or_path else None

    def _new_path(self, name: str) -> str:
        path = self._folder / str(len(list(self._folder.iterdir())))
        path.mkdir()
        self._paths[name] = str(path)
        return str(path)


def _as_scorer(config: Any, labels: list[str]) -> Any:
    config.architectures, config.id2label = ["ForSequenceClassification"], dict(enumerate(labels))
    return config


def _record(path: str, model: Unwritten) -> None:
    write_json(Path(path, stored.RECORD), model.recipe.model.model_dump(include={"rope_scaling"}))

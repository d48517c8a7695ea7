"""What can be learnt of a real model or adapter without fetching its weights."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, PretrainedConfig

from tuner import hub
from tuner.errors import InputError
from tuner.models.adapters import Adapters
from tuner.models.config import is_classifier, load_config
from tuner.models.loading import skeleton
from tuner.models.specs import AdapterSpec, BackboneSpec
from tuner.models.stored import ADAPTER_CONFIG
from tuner.models.tiny import full_config
from tuner.recipe.model_config import shipped_shape

CONFIG = "config.json"

# Beside a tokenizer, these say how it formats and ends a conversation.
_CHAT_FILES = ("generation_config.json", "no_chat_template.json")


@dataclass(frozen=True)
class Original:
    name: str
    revision: str | None = None
    trust_remote_code: bool = False

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def is_reachable(self) -> bool:
        return self.has(CONFIG) or self.has(ADAPTER_CONFIG)

    def has(self, filename: str) -> bool:
        return hub.find_file(self.name, filename, self.revision) is not None

    def read(self, filename: str) -> dict[str, Any]:
        return hub.read_json(self.name, filename, self.revision)

    def config(self) -> PretrainedConfig | None:
        """Return the real config, else the shipped shape. An architecture that exists only as remote code has none."""
        if self.is_reachable and not self.trust_remote_code:
            return load_config(self.name, self.revision)
        fields = self.read(CONFIG) or shipped_shape(self.name) or {}
        kind = str(fields.get("model_type"))
        return full_config(fields) if kind in CONFIG_MAPPING or kind.startswith("RefinedWeb") else None

    def tokenizer(self) -> Any:
        """Return None where there is none to be had. A broken one in a folder is refused, as the run would."""
        try:
            return hub.load_tokenizer(self.name, self.revision, trust_remote_code=self.trust_remote_code)
        except InputError:
            if self.is_local and hub.has_tokenizer(self.name):
                raise
            return None

    def copy_chat_files(self, folder: Path) -> None:
        for filename in _CHAT_FILES:
            if path := hub.find_file(self.name, filename, self.revision):
                shutil.copyfile(path, folder / filename)


def lora_layers(config: PretrainedConfig, adapter: AdapterSpec, name: str = "policy") -> list[str]:
    """Lay an adapter on an empty model of full size, refuse it if it does not fit, and return the layers it covers."""
    spec = BackboneSpec(config.model_type, config, "fp32", None, "model", classifier=is_classifier(config))
    spec.adapters[name] = adapter
    adapters = Adapters(skeleton(spec), spec.adapters, seed=0)
    return [*adapters.layers, *adapters.experts]

"""`pb_utils.ModelConfig`, which `auto_complete_config` fills in. It may add to a config, never contradict it."""

import json
from typing import Any

_REQUIRED = ("name", "data_type", "dims")


class ModelConfig:
    def __init__(self, model_config: str) -> None:
        self._model_config: dict[str, Any] = json.loads(model_config)  # Models reach for this name.

    def as_dict(self) -> dict[str, Any]:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        configured = self._model_config["max_batch_size"]
        if configured > max_batch_size:
            raise self._conflict("max_batch_size", configured, max_batch_size)
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for scheduler in ("sequence_batching", "ensemble_scheduling"):
            if scheduler in self._model_config:
                raise self._conflict("the scheduler", scheduler, "dynamic_batching")
        self._model_config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: dict[str, bool]) -> None:
        if unknown := transaction_policy_dict.keys() - {"decoupled"}:
            raise ValueError(f"A transaction policy has only the property 'decoupled', and not {sorted(unknown)}.")
        policy = self._model_config.setdefault("model_transaction_policy", {})
        for key, value in transaction_policy_dict.items():
            if policy.setdefault(key, value) != value:
                raise self._conflict(key, policy[key], value)

    def add_input(self, input: dict[str, Any]) -> None:
        self._add("input", input, allowed=(*_REQUIRED, "optional"))

    def add_output(self, output: dict[str, Any]) -> None:
        self._add("output", output, allowed=_REQUIRED)

    def _add(self, role: str, tensor: dict[str, Any], allowed: tuple[str, ...]) -> None:
        label = f"{role} {tensor.get('name', '')!r}"
        if unknown := tensor.keys() - set(allowed):
            raise ValueError(f"In auto_complete_config, {label} has {sorted(unknown)}; it may have only {allowed}.")
        if missing := set(_REQUIRED) - tensor.keys():
            raise ValueError(f"In auto_complete_config, {label} is missing {sorted(missing)}.")
        listed = self._model_config[role]
        configured = next((each for each in listed if each["name"] == tensor["name"]), None)
        if configured is None:
            listed.append(tensor)
            return
        for key, value in tensor.items():
            if configured.get(key) not in (None, "TYPE_INVALID", [], value):
                raise self._conflict(f"{key} of {label}", configured[key], value)
        configured.update(tensor)

    def _conflict(self, what: str, configured: object, wanted: object) -> ValueError:
        return ValueError(
            f"The config of model '{self._model_config['name']}' gives {what} as {configured}, "
            f"but auto_complete_config gives it as {wanted}."
        )

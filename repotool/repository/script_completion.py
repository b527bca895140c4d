"""What a Python model's `auto_complete_config` does to a config, worked out from its source, which is never run.

Most such functions only pass literal values to a few setters. Anything more ends the attempt.
"""

import ast
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from repotool.config import ModelConfig, copy_config
from repotool.config.schema import enum_name
from repotool.formats.python import CLASS_NAME
from repotool.tensors.datatypes import DataType

_MOST_STEPS = 10_000
_TYPE_NAMES = ("TYPE_INVALID", *(datatype.config_name for datatype in DataType))


class ConflictError(Exception):
    """The function would raise at `line`."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(reason)
        self.line = line
        self.reason = reason


class _NotFollowedError(Exception):
    pass


def completed_by_script(config: ModelConfig, script: Path) -> ModelConfig | None:
    """None where it can't be told. `script` is known to parse."""
    with script.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = ast.parse(file.read())
    classes = [node for node in module.body if isinstance(node, ast.ClassDef) and node.name == CLASS_NAME]
    functions = [node for each in classes for node in each.body if getattr(node, "name", "") == "auto_complete_config"]
    if len(functions) != 1 or not isinstance(function := functions[0], ast.FunctionDef):
        return None
    decorators, arguments = [ast.unparse(node) for node in function.decorator_list], function.args
    if decorators not in ([], ["staticmethod"], ["classmethod"]) or arguments.vararg or arguments.defaults:
        return None
    if len(arguments.posonlyargs + arguments.args) != 1 + (decorators == ["classmethod"]):
        raise ConflictError(function.lineno, "must be a @staticmethod that takes only the config")
    reader = _ScriptInterpreter(copy_config(config), (arguments.posonlyargs + arguments.args)[-1].arg)
    try:
        if not reader.follow(function.body):
            raise ConflictError(function.lineno, "returns nothing, and must return the config")
    except _NotFollowedError:
        return None
    return reader.config


class _ScriptInterpreter:
    def __init__(self, config: ModelConfig, argument: str) -> None:
        self.config = config
        self._argument = argument
        self._values: dict[str, Any] = {}
        self._steps = 0

    def follow(self, statements: Iterable[ast.stmt]) -> bool:
        """True once the config is returned."""
        for statement in statements:
            match statement:
                case ast.Return(value=ast.Name(id=self._argument)):
                    return True
                case ast.Pass() | ast.Expr(value=ast.Constant()):
                    pass
                case ast.Assign(targets=[ast.Name(id=name)], value=value) if name != self._argument:
                    self._values[name] = self._value(value)
                case ast.For(target=ast.Name(id=name), iter=items, body=body, orelse=[]) if name != self._argument:
                    if self._loop(name, self._value(items), body):
                        return True
                case ast.Expr(
                    value=ast.Call(func=ast.Attribute(value=ast.Name(id=self._argument), attr=method)) as call
                ):
                    values = [self._value(node) for node in (*call.args, *(each.value for each in call.keywords))]
                    if reason := self._call(method, values):
                        raise ConflictError(statement.lineno, reason)
                case _:
                    raise _NotFollowedError
        return False

    def _loop(self, name: str, items: object, body: list[ast.stmt]) -> bool:
        if not isinstance(items, list):
            raise _NotFollowedError
        for item in items:
            self._values[name] = item
            self._count_step()
            if self.follow(body):
                return True
        return False

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise _NotFollowedError

    def _value(self, node: ast.expr | None) -> Any:
        self._count_step()
        match node:
            case ast.Constant(value=str() | int() as value):
                return value
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() as value)):
                return -value
            case ast.Name(id=name) if name in self._values:
                return self._values[name]
            case ast.List(elts=items):
                return [self._value(item) for item in items]
            case ast.Dict(keys=keys, values=values) if all(isinstance(key, ast.Constant) for key in keys):
                return {self._value(key): self._value(value) for key, value in zip(keys, values, strict=True)}
            case ast.Call(func=ast.Name(id="dict"), args=[], keywords=items) if all(item.arg for item in items):
                return {item.arg: self._value(item.value) for item in items}
        raise _NotFollowedError

    def _call(self, method: str, values: list[Any]) -> str | None:
        """Apply one of the config's setters, or say why it would raise."""
        config = self.config
        match method, values:
            case "set_max_batch_size", [int() as size] if abs(size) < 2**31:
                if size < config.max_batch_size:
                    return f"sets max_batch_size to {size}, below the config's {config.max_batch_size}"
                config.max_batch_size = int(size)
            case "set_dynamic_batching", []:
                if config.HasField("sequence_batching"):
                    return "turns on dynamic batching, and the config has sequence_batching"
                config.dynamic_batching.SetInParent()
            case "set_model_transaction_policy", [dict() as policy]:
                return self._set_policy(policy)
            case "add_input" | "add_output", [dict() as tensor]:
                return self._add_tensor(method.removeprefix("add_"), tensor)
            case "as_dict", []:
                pass
            case _:
                raise _NotFollowedError
        return None

    def _set_policy(self, policy: dict[str, Any]) -> str | None:
        if set(policy) - {"decoupled"}:
            return "sets a transaction policy other than 'decoupled'"
        current = self.config.model_transaction_policy
        decoupled = policy.get("decoupled", current.decoupled)
        if not isinstance(decoupled, bool):
            raise _NotFollowedError
        if self.config.HasField("model_transaction_policy") and current.decoupled != decoupled:
            return f"sets decoupled to {decoupled}, and the config to {current.decoupled}"
        current.decoupled = decoupled
        return None

    def _add_tensor(self, side: str, tensor: dict[str, Any]) -> str | None:
        required = ("name", "data_type", "dims")
        if extra := [key for key in tensor if key not in required and (side, key) != ("input", "optional")]:
            return f"gives an {side} the property '{extra[0]}', which it can't set"
        if lacking := [key for key in required if key not in tensor]:
            return f"adds an {side} without '{lacking[0]}'"
        name, datatype, dims = (tensor[key] for key in required)
        has_plain_dims = isinstance(dims, list) and all(type(size) is int and abs(size) < 2**63 for size in dims)
        has_plain_text = isinstance(name, str) and name.isprintable() and isinstance(datatype, str)
        if not (has_plain_dims and has_plain_text and isinstance(tensor.get("optional", False), bool)):
            raise _NotFollowedError
        if datatype not in _TYPE_NAMES:
            return f"gives '{name}' the type {datatype!r}, which Triton doesn't have"
        entries = getattr(self.config, side)
        entry = next((entry for entry in entries if entry.name == name), None)
        if entry is None:
            entries.add(**tensor)
            return None
        written = {
            "data_type": enum_name(entry, "data_type") if entry.data_type else datatype,
            "dims": list(entry.dims) or dims,
        }
        written |= {"optional": entry.optional} if "optional" in tensor else {}
        for key, value in written.items():
            if value != tensor[key]:
                return f"gives '{name}' the {key} {tensor[key]}, and the config {value}"
        entry.data_type, entry.dims[:] = datatype, dims
        return None

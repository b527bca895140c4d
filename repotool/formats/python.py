"""What a Python model's source shows of it. `model.py` is parsed, and never imported."""

import ast
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from repotool.formats.errors import LimitError, ModelFileError
from repotool.formats.opening import open_model_file
from repotool.formats.signature import ModelFormat, Signature
from repotool.units import format_size

CLASS_NAME = "TritonPythonModel"
LARGEST_SOURCE = 4 << 20
_Definitions = Mapping[str, ast.ClassDef | None]  # None: bound by something other than a class statement.


class PythonSyntaxError(ModelFileError):
    line = 1
    column = 1


@dataclass(frozen=True)
class PythonModel:
    has_class: bool | None  # None: a star import or code that binds names at run time may supply it.
    methods: frozenset[str] = frozenset()
    methods_known: bool = False  # False: more may come from a base class or a decorator that isn't in this file.

    @property
    def auto_completes(self) -> bool:
        """Whether `auto_complete_config` exists, or may."""
        return "auto_complete_config" in self.methods or (self.has_class is not False and not self.methods_known)


def read_python_model(path: Path) -> PythonModel:
    with open_model_file(path) as file:
        return _describe(_parse(file, path))


def read(file: BinaryIO, path: Path) -> Signature:
    methods = _describe(_parse(file, path)).methods
    details = {"methods": ", ".join(sorted(methods))} if methods else {}
    return Signature(path, ModelFormat.PYTHON, inputs_known=False, outputs_known=False, details=details)


def _parse(file: BinaryIO, path: Path) -> ast.Module:
    source = file.read(LARGEST_SOURCE + 1)
    if len(source) > LARGEST_SOURCE:
        fault = f"is larger than {format_size(LARGEST_SOURCE)}, the limit for Python source."
        raise LimitError(path, fault, "Move its data into a file of its own.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Such as for an invalid escape, which is the model's own affair.
            return ast.parse(source)
    except (RecursionError, MemoryError) as error:
        raise LimitError(path, "is nested too deeply for Python's parser.", "Simplify the expression.") from error
    except (SyntaxError, ValueError) as error:
        line, column = (max(getattr(error, name, None) or 1, 1) for name in ("lineno", "offset"))
        fault = f"is not valid Python at line {line}: {getattr(error, 'msg', error)}."
        refusal = PythonSyntaxError(path, fault, "Correct the syntax.")
        refusal.line, refusal.column = line, column
        raise refusal from error


def _describe(module: ast.Module) -> PythonModel:
    definitions = _bound_names(module)
    if CLASS_NAME not in definitions:
        names = {node.id for node in ast.walk(module) if isinstance(node, ast.Name)}
        is_open = (
            "*" in definitions or "__getattr__" in definitions or names & {CLASS_NAME, "globals", "exec", "setattr"}
        )
        return PythonModel(None) if is_open else PythonModel(False, methods_known=True)
    methods: set[str] = set()
    # Methods can also be attached afterwards: `TritonPythonModel.execute = ...`.
    known = not any(
        isinstance(node, ast.Name) and node.id == CLASS_NAME for node in _statements_and_expressions(module)
    )
    pending, seen = [CLASS_NAME], {"object", "ABC", "abc.ABC"}
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        definition = definitions.get(name)
        known = known and definition is not None and not definition.decorator_list and not definition.keywords
        if definition is not None:
            methods.update(_bound_names(definition))
            pending += [base.id if isinstance(base, ast.Name) else "?" for base in definition.bases]
    return PythonModel(True, frozenset(methods), known and "__getattr__" not in methods)


def _statements_and_expressions(scope: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run in a module or class body, those under `if` and `try` included."""
    pending = list(ast.iter_child_nodes(scope))[::-1]
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
            pending += list(ast.iter_child_nodes(node))[::-1]


def _bound_names(scope: ast.AST) -> _Definitions:
    names: dict[str, ast.ClassDef | None] = {}
    for node in _statements_and_expressions(scope):
        match node:
            case ast.ClassDef(name=name):
                names[name] = None if name in names else node  # Defined twice: which one holds is not known.
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                names[name] = None
            case ast.alias(name=name, asname=alias):
                names[alias or name] = None
    return names

"""How each output is compared: as a file or `--compare` says, or else by its type."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from analyzer.golden.scales import Scales, typical_size
from repotool.errors import RepotoolError
from repotool.settings import check_keys
from repotool.spelling import did_you_mean
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import TensorSpec
from repotool.tensors.wire import Array

# Enough for another kernel or batch size, which sums in another order, and little more.
RELATIVE_TOLERANCE = {DataType.FP64: 1e-9, DataType.FP32: 1e-4, DataType.FP16: 1e-2, DataType.BF16: 5e-2}
_VARIANT_COSINE = 0.99
_VARIANT_TOLERANCE = 0.1
_SCORES = re.compile(r"logit|prob|score|class", re.IGNORECASE)
_KEYS = {
    **dict.fromkeys(["exact", "text", "ignore", "allow_nan", "scaled", "optional"], bool),
    **dict.fromkeys(["atol", "rtol", "cosine", "tie"], float),
    **dict.fromkeys(["top_k", "prefix"], int),
}
_FOR_STRINGS = {"text", "prefix"}
_FOR_ALL = {"exact", "optional"}  # Without a name, these are for integers too.
_FOR_ANY = {"exact", "ignore", "optional"}


@dataclass(frozen=True)
class OutputRule:
    """Every test that is set must hold."""

    exact: bool = False
    atol: float | None = None
    rtol: float | None = None
    scaled: bool = False  # `atol` is for values of typical size, and shrinks where they are all smaller.
    cosine: float | None = None
    top_k: int | None = None
    tie: float | None = None  # For top_k: a class counts as among the best if it was within this of them.
    text: bool = False  # The strings of all the responses, joined, are equal.
    prefix: int | None = None  # The same, for their first characters.
    ignore: bool = False
    allow_nan: bool = False
    optional: bool = False  # The model need not give this output.
    scales: Scales | None = field(default=None, compare=False)  # Of the recorded values, for `scaled`.

    @property
    def tests(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.compare}
        return {key: value for key, value in values.items() if value is not None and value is not False}

    @property
    def joins_text(self) -> bool:
        return self.text or self.prefix is not None

    @property
    def is_blank(self) -> bool:
        return not self.tests.keys() - {"allow_nan", "tie", "optional"}

    def without_tests(self) -> "OutputRule":
        return OutputRule(allow_nan=self.allow_nan, optional=self.optional)

    def atol_shares(self, expected: Array) -> Array | float:
        """The share of `atol` that each value gets."""
        return self.scales.shares(expected) if self.scaled and self.scales else 1.0

    def suits(self, datatype: DataType) -> bool:
        keys = self.tests.keys() - _FOR_ANY
        return keys <= _FOR_STRINGS if datatype is DataType.BYTES else not keys & _FOR_STRINGS

    def __str__(self) -> str:
        return ",".join(key if value is True else f"{key}={value:g}" for key, value in self.tests.items())


def read_rule(tests: Mapping[str, Any], where: str) -> OutputRule:
    check_keys(tests, _KEYS, where)
    for key, value in tests.items():
        if key == "cosine" and not 0 < value <= 1:
            raise RepotoolError(
                f"{where} gives cosine = {value}.", "Write a number above 0 and up to 1, such as 0.999."
            )
        least = 1 if _KEYS[key] is int else 0
        if not least <= value < math.inf:
            raise RepotoolError(f"{where} gives {key} = {value}.", f"Write a finite number, {least} or more.")
    for key, needed in (("tie", "top_k"), ("scaled", "atol")):
        if tests.get(key) and needed not in tests:
            raise RepotoolError(f"{where} gives {key}, which does nothing without {needed}.", "Add it, or drop both.")
    return OutputRule(**tests)


def parse_rule_options(options: Sequence[str]) -> dict[str, OutputRule]:
    """Read `[OUTPUT:]KEY=VALUE,KEY` options. The rule that names no output is under the empty name."""
    rules = {}
    for option in options:
        name, _, text = option.rpartition(":")
        tests = {}
        for key, _, value in (part.strip().partition("=") for part in text.split(",")):
            try:
                tests[key.replace("-", "_")] = json.loads(re.sub(r"^\.", "0.", value) or "true")
            except ValueError:
                raise RepotoolError(
                    f"--compare {option!r} is not understood.", "Write, for example, logits:cosine=0.999,top_k=1."
                ) from None
        rules[name] = read_rule(tests, f"--compare {option!r}")
    return rules


def check_rules(rules: Mapping[str, OutputRule], outputs: Sequence[TensorSpec], where: str) -> None:
    types = {spec.name: spec.datatype for spec in outputs}
    for name, rule in rules.items():
        if name not in types:
            raise RepotoolError(f"{where} names {name!r}, which is no output.", did_you_mean(name, types))
        if not rule.suits(types[name]):
            raise RepotoolError(
                f"{where} gives {name!r} the comparison {rule}, and its type is {types[name]}.",
                "Strings take exact, text or prefix; numbers take exact, atol, rtol, cosine or top_k.",
            )


def applicable(options: Mapping[str, OutputRule], outputs: Sequence[TensorSpec]) -> dict[str, OutputRule]:
    """`--compare` for one model. A rule without a name is for each float or string output that it suits."""
    names = {spec.name for spec in outputs}
    named = {name: rule for name, rule in options.items() if name in names}
    check_rules(named, outputs, "--compare")
    general = options.get("")
    return {spec.name: general for spec in outputs if general and takes_general_rule(spec.datatype, general)} | named


def takes_general_rule(datatype: DataType, rule: OutputRule) -> bool:
    return rule.suits(datatype) and (datatype.is_float or datatype is DataType.BYTES or rule.tests.keys() <= _FOR_ALL)


def complete_rules(
    given: Mapping[str, OutputRule], expected: Mapping[str, Sequence[Array]], *, for_variant: bool = False
) -> dict[str, OutputRule]:
    """Those given, and one for each other output in `expected`."""
    rules = dict(given)
    for name, arrays in expected.items():
        rule = given.get(name, OutputRule())
        default = _variant_rule(name, arrays) if for_variant else _default_rule(arrays)
        default = replace(default, allow_nan=rule.allow_nan, optional=rule.optional)
        # The first files have the default tolerance without `scaled`.
        rule = default if rule.is_blank or replace(rule, scaled=True) == default else rule
        rules[name] = replace(rule, scales=Scales(arrays)) if rule.scaled else rule
    return rules


def has_values(arrays: Sequence[Array]) -> bool:
    return any(array.size and (array.dtype == object or not np.isnan(array).all()) for array in arrays)


def toothless_rules(rules: Mapping[str, OutputRule], expected: Mapping[str, Sequence[Array]]) -> Iterator[str]:
    """A sentence for each comparison that an answer with nothing right in it would pass."""
    for name, arrays in expected.items():
        rule = rules[name]
        if rule.ignore or arrays[0].dtype == object or not has_values(arrays):
            continue
        if not any(_can_fail(rule, np.atleast_1d(array)) for array in arrays if array.size):
            yield f"{name!r} is compared by {rule}, which a wholly wrong answer would pass"


def _can_fail(rule: OutputRule, array: Array) -> bool:
    values = np.nan_to_num(array.astype(np.float64), posinf=0.0, neginf=0.0)
    if rule.exact or (rule.cosine is not None and np.atleast_2d(values)[0].size > 1):  # One number has only a sign.
        return True
    if rule.top_k is not None and rule.top_k < values.shape[-1]:
        ranked = np.sort(np.nan_to_num(array.astype(np.float64)), axis=-1)
        if (ranked[..., -rule.top_k] > ranked[..., 0] + (rule.tie or 0.0)).any():
            return True
    if rule.atol is None and rule.rtol is None:
        return False
    # The wrong answer is all zeros or, in place of those, all ones.
    errors = np.abs(values) if values.any() else 1.0
    return bool(np.any(errors > (rule.atol or 0.0) * rule.atol_shares(array) + (rule.rtol or 0.0) * np.abs(values)))


def _default_rule(arrays: Sequence[Array]) -> OutputRule:
    relative = RELATIVE_TOLERANCE.get(DataType.from_dtype(arrays[0].dtype))
    if relative is None:
        return OutputRule(exact=True)
    return OutputRule(atol=round_up(relative * typical_size(arrays)), rtol=relative, scaled=True)


def _variant_rule(name: str, arrays: Sequence[Array]) -> OutputRule:
    """A quantized build moves every value. A cosine alone can stay high while a classifier's answers change."""
    if not DataType.from_dtype(arrays[0].dtype).is_float:
        return OutputRule(exact=True)
    slack = round_up(_VARIANT_TOLERANCE * typical_size(arrays))
    if any(array.shape[-1:] in ((), (1,)) for array in arrays):
        return OutputRule(atol=slack, rtol=_VARIANT_TOLERANCE)
    return (
        OutputRule(cosine=_VARIANT_COSINE, top_k=1, tie=slack)
        if _SCORES.search(name)
        else OutputRule(cosine=_VARIANT_COSINE)
    )


def round_up(value: float) -> float:
    """To two significant digits."""
    if not 0 < value < math.inf:
        return value
    nearest = float(f"{value:.1e}")
    return nearest if nearest >= value else float(f"{nearest + 10 ** (math.floor(math.log10(value)) - 1):.1e}")

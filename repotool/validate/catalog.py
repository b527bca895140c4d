"""Every rule by its code, and the reference page made from them."""

from repotool.errors import RepotoolError
from repotool.spelling import did_you_mean
from repotool.validate.rule import Rule
from repotool.validate.rules import (
    alternatives,
    backend,
    batching,
    ensemble_graph,
    ensemble_members,
    files,
    gpu_memory,
    instances,
    labels,
    language_models,
    layout,
    onnx,
    onnx_graph,
    pytorch,
    sequences,
    signatures,
    suppression,
    syntax,
    tensorrt,
    tensors,
    warmup,
)

# A rule belongs to the first of these modules that has it, so a module comes after those that it imports rules from.
_TOPICS = {
    "The config's text": (syntax, suppression),
    "Layout and versions": (layout, labels, alternatives),
    "Backends": (backend,),
    "Model files": (files,),
    "Tensors": (tensors,),
    "Batching": (batching,),
    "Warm-up and instances": (warmup, instances),
    "The config against the model's file": (signatures, onnx_graph, onnx, tensorrt, pytorch),
    "Sequences": (sequences,),
    "Ensembles": (ensemble_graph, ensemble_members),
    "Language models and GPU memory": (language_models, gpu_memory),
}


def _collect() -> dict[Rule, str]:
    topics: dict[Rule, str] = {}
    for topic, modules in _TOPICS.items():
        for rule in (value for module in modules for value in vars(module).values() if isinstance(value, Rule)):
            topics.setdefault(rule, topic)
    return topics


TOPIC_OF = _collect()
RULES = {rule.code: rule for rule in TOPIC_OF}


def find_rule(code: str, where: str = "") -> Rule:
    """`where` names the flag or the file that gave the code."""
    if (rule := RULES.get(code.strip().lower().replace("_", "-"))) is None:
        raise RepotoolError(f"{where}{': t' if where else 'T'}here is no rule '{code}'.", did_you_mean(code, RULES))
    return rule


def reference() -> str:
    """The text of docs/rules.md."""
    lines = [
        "# Rule reference",
        "",
        "<!-- Generated: repotool explain --markdown > docs/rules.md -->",
        "",
        "`repotool explain CODE` shows one of the rules that `repotool validate` checks.",
        "[validate.md](validate.md) explains the severities, and how to turn a rule off.",
        'Where the severity says "fix", `--fix` repairs the cases that leave no doubt.',
    ]
    for topic in _TOPICS:
        lines += ["", f"## {topic}", "", "| code | severity | fault | help |", "|---|---|---|---|"]
        lines += [
            f"| `{rule.code}` | {rule.severity}{', fix' if rule.fixable else ''} | {rule.fault} | {rule.help} |"
            for rule in TOPIC_OF
            if TOPIC_OF[rule] == topic
        ]
    return "\n".join(lines) + "\n"

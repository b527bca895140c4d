"""Model Analyzer's YAML file, translated into jobs for `analyze`. Every key is used, noted or refused."""

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from analyzer.commands.analyze_job import Job
from analyzer.fields import MOST_COMBINATIONS, read_choices
from analyzer.result import RESULTS_FOLDER
from analyzer.tuning.space import Narrowing
from perf.commands import perf_analyzer
from perf.commands.levels import parse_levels
from perf.endpoint import Protocol, Tls
from repotool.errors import RepotoolError
from repotool.files import open_text
from repotool.gpus import Device
from repotool.spelling import did_you_mean

_REASONS = {
    "analyze starts no container": """
        triton_docker_image triton_docker_mounts triton_docker_labels triton_docker_shm_size triton_docker_args""",
    "for a server with flags of your own, start it and give --target HOST:PORT": "triton_server_flags",
    "a server that analyze starts has the environment of your shell": "triton_server_environment",
    "--target triton starts the tritonserver on PATH": "triton_server_path triton_install_path",
    "it is for triton_launch_mode remote": "triton_http_endpoint triton_grpc_endpoint triton_metrics_url",
    "CUDA_VISIBLE_DEVICES chooses the GPUs": "gpus",
    "memory and GPU use are measured wherever they can be": """
        monitoring_interval duration_seconds collect_cpu_metrics always_report_gpu_metrics dcgm_disable""",
    "the study, the log and the reports have a fixed form, under --out": """
        checkpoint_directory output_model_repository_path override_output_model_repository triton_output_path plots
        skip_summary_reports skip_detailed_reports num_configs_per_model num_top_model_configs report_model_configs
        filename_model_inference filename_model_gpu filename_server_only
        inference_output_fields gpu_output_fields server_output_fields config_file""",
    "the load is not sent by perf_analyzer": """
        perf_analyzer_path perf_analyzer_timeout perf_analyzer_cpu_util perf_analyzer_max_auto_adjusts perf_output
        perf_output_path client_max_retries""",
    "analyze chooses the load at which it compares configs; --rate fixes it": """
        run_config_search_min_concurrency run_config_search_max_concurrency run_config_search_min_request_rate
        run_config_search_max_request_rate run_config_search_max_binary_search_steps request_rate_search_enable
        use_concurrency_formula concurrency_sweep_disable""",
    "--budget limits the search": """
        min_percentage_of_search_space max_percentage_of_search_space optuna_min_trials optuna_max_trials
        optuna_early_exit_threshold early_exit_enable""",
    "it bounds only values that the search chooses, and here it chooses none": """
        run_config_search_min_instance_count run_config_search_max_instance_count
        run_config_search_min_model_batch_size run_config_search_max_model_batch_size""",
    "each config has to be loaded": "reload_model_disable",
    "a language model is known by its inputs": "model_type",
    "each model is held to its own limits, and --share splits the traffic": "weighting",
    "the models that it calls are found in its code and its parameters": "bls_composing_models",
    "a model stays on the device that its config names": "cpu_only_composing_models",
}
_NOTED = {key: reason for reason, keys in _REASONS.items() for key in keys.split()}
_PARAMETERS = ("batch_sizes", "concurrency", "request_rate")
_SHARED = ("constraints", "objectives", "perf_analyzer_flags", "genai_perf_flags")
_OF_A_MODEL = (
    *(*_SHARED, "parameters", "model_config_parameters", "cpu_only", "weighting"),
    *("triton_server_flags", "triton_server_environment", "triton_docker_args"),
)
_TOGETHER = "run_config_profile_models_concurrently_enable"
_KEYS = (
    *(*_NOTED, *_PARAMETERS, *_SHARED, _TOGETHER, "model_repository", "profile_models", "ensemble_composing_models"),
    *("latency_budget", "min_throughput", "run_config_search_mode", "run_config_search_disable"),
    *("triton_launch_mode", "client_protocol", "export_path"),
)
_LIMITS = {
    "perf_latency": "slo_p99",
    "perf_latency_p99": "slo_p99",
    "perf_latency_p95": "slo_p95",
    **{f"time_to_first_token_{each}": f"slo_ttft_{each}" for each in ("p95", "p99")},
    **{f"inter_token_latency_{each}": f"slo_itl_{each}" for each in ("p95", "p99")},
}
_PROMPT_FLAGS = {
    "synthetic-input-tokens-mean": "prompt_tokens",
    "output-tokens-mean": "output_tokens",
    "tokenizer": "tokenizer",
}
_LOAD_FLAGS = {"--rate": "request_rate", "--concurrency": "concurrency"}
_TLS_FLAGS = ("--tls-ca", "--tls-cert", "--tls-key")
_ONLY_IN_PERF = ("request-intervals", "string-data", "string-length", "shared-memory")
# Those that `perf` has under the same name, and so does not translate.
_PLAIN_FLAGS = ("sequence-length", "metrics-url", "url", "protocol")


def read_jobs(path: Path, typed: Job) -> tuple[list[Job], list[str]]:
    """The analyses that the file asks for, and notes on what has no effect. What was `typed` overrides the file."""
    reader = _Reader(typed)
    try:
        jobs = reader.jobs(_mapping(_load(path, reader.notes), "The file", _KEYS))
    except RepotoolError as error:
        raise RepotoolError(f"{path}: {error.cause}", error.help) from error
    return jobs, [f"{path}: {note}" for note in dict.fromkeys(reader.notes)]


@dataclass
class _Reader:
    """Keys are taken out as they are used, so those that are left get a note."""

    typed: Job
    notes: list[str] = field(default_factory=list)

    def jobs(self, file: dict[str, Any]) -> list[Job]:
        typed, models = self.typed, _models(file.pop("profile_models", None), "profile_models")
        models = {name: models.get(name, {}) for name in typed.models} or models
        source = file.pop("model_repository", None)
        if not models or not (typed.source or source):
            raise RepotoolError(
                f"It has no {'model_repository' if models else 'profile_models'}.",
                "Add it, or give the repository and --model as flags. Saved results are drawn by `repotool report`.",
            )
        base = self._server(file, replace(typed, source=typed.source or str(source)))
        members = _models(file.pop("ensemble_composing_models", None), "ensemble_composing_models")
        shared = {key: file.pop(key, None) for key in (*_SHARED, *_PARAMETERS, "latency_budget", "min_throughput")}
        export = file.pop("export_path", None)
        groups = [list(models)] if file.pop(_TOGETHER, False) else [[name] for name in models]
        jobs, unused = [], dict(file)
        for names in groups:
            own, left = {name: models[name] for name in names}, dict(file)
            job = self._search(left, own | members, replace(base, models=names))
            unused = {key: value for key, value in unused.items() if key in left}
            if typed.out or export:
                folder = typed.out or Path(str(export), RESULTS_FOLDER)
                job = replace(job, out=folder if typed.out and len(groups) == 1 else folder / "+".join(names))
            jobs += self._loads(shared, own, job)
        for name, block in (models | members).items():
            self._note_unused(block, f"{name}: ")
        self._note_unused(unused, "")
        return jobs

    def _note_unused(self, block: Iterable[str], where: str) -> None:
        for key in block:
            self.notes.append(f"{where}{key} has no effect: {_NOTED.get(key, 'the ensemble sets the load')}.")

    def _server(self, file: dict[str, Any], job: Job) -> Job:
        mode = _one_of(file, "triton_launch_mode", "local", "remote", "docker", "c_api")
        named = _one_of(file, "client_protocol", "grpc", "http")
        job = replace(job, protocol=job.protocol or (Protocol(named) if named else None))
        if mode and job.target:
            self.notes.append("--target takes the place of triton_launch_mode.")
        elif mode == "remote":
            protocol = job.protocol or Protocol.GRPC
            default = f"localhost:{8001 if protocol is Protocol.GRPC else 8000}"
            target, metrics = str(file.pop(f"triton_{protocol}_endpoint", default)), file.pop("triton_metrics_url", "")
            return replace(job, target=target, protocol=protocol, metrics_url=job.metrics_url or str(metrics or ""))
        elif mode == "local":
            return replace(job, target="triton")
        elif mode:
            self.notes.append(
                f"triton_launch_mode {mode} is not offered, so the embedded server is used. See --target."
            )
        return job

    def _search(self, file: dict[str, Any], models: Mapping[str, dict[str, Any]], job: Job) -> Job:
        mode = _one_of(file, "run_config_search_mode", "brute", "quick", "optuna") or "brute"
        is_disabled = file.pop("run_config_search_disable", False)
        blocks = {name: block for name, each in models.items() if (block := each.pop("model_config_parameters", None))}
        choices = {name: read_choices(block, f"{name}: model_config_parameters") for name, block in blocks.items()}
        job = replace(job, search=job.search or ("exhaustive" if mode == "brute" else "guided"), choices=choices)
        if on_cpu := [name for name, each in models.items() if each.pop("cpu_only", False)]:
            if set(on_cpu) >= set(job.models):
                job = replace(job, device=job.device or Device.CPU)
            else:
                self.notes.append(f"{on_cpu[0]}: cpu_only has no effect: {_NOTED['cpu_only_composing_models']}.")
        if is_disabled or (choices and mode == "brute"):
            return replace(job, choices=choices or {job.models[0]: [()]})

        def bounds(noun: str, swept: str, most: int) -> range:
            """Where the file lists no configs and no bounds, a guided search keeps its own."""
            keys = [f"run_config_search_{end}_{noun}" for end in ("min", "max")]
            is_wanted = choices or job.search == "exhaustive" or file.keys() & keys
            if not is_wanted or any(swept in block for block in blocks.values()):
                return range(0)
            low, high = (_count(file.pop(key, default), key) for key, default in zip(keys, (1, most), strict=True))
            if low > high:
                raise RepotoolError(f"{keys[0]} is above {keys[1]}, which is {high}.", "Change one of them.")
            return range(low, high + 1)

        sizes = bounds("model_batch_size", "max_batch_size", 128)
        doubled = [size for power in range(16) if (size := sizes.start << power) in sizes]
        return replace(job, bounds=Narrowing(tuple(bounds("instance_count", "instance_group", 5)), (), tuple(doubled)))

    def _loads(self, shared: Mapping[str, Any], models: Mapping[str, dict[str, Any]], job: Job) -> list[Job]:
        """One job for each batch size and rate. A model's own block takes the place of the file's."""
        settings, loads, least, weights = dict[str, Any](), list[dict[str, list[float]]](), 0.0, dict[str, float]()
        for name, block in models.items():
            own = {key: block.pop(key, None) or shared[key] for key in _SHARED}
            least += self._limits(name, own["constraints"], shared, settings)
            for objective, weight in _objectives(own["objectives"]).items():
                weights[objective] = weights.get(objective, 0.0) + weight
            parameters = _mapping(block.pop("parameters", None), f"{name}: parameters", _PARAMETERS)
            inherited = _PARAMETERS[:1] if parameters.keys() & _PARAMETERS[1:] else _PARAMETERS
            parameters = {key: shared[key] for key in inherited} | parameters
            loads.append({key: _numbers(parameters.get(key), key) for key in _PARAMETERS})
            flags = _mapping(shared["perf_analyzer_flags"], "perf_analyzer_flags")
            flags |= _mapping(own["perf_analyzer_flags"], "perf_analyzer_flags")
            job = self._perf_flags(name, flags, loads[-1], settings, job)
            for key, value in _mapping(own["genai_perf_flags"], "genai_perf_flags").items():
                if key in _PROMPT_FLAGS:
                    settings[_PROMPT_FLAGS[key]] = str(value)
                else:
                    self.notes.append(f"genai_perf_flags: {key} has no effect: see --prompt-tokens and --extra.")
        if any(each != loads[0] for each in loads):
            raise RepotoolError("Models that run together have different parameters.", "Give them alike, and --share.")
        job = replace(job, settings=settings | dict(job.settings), least_throughput=least or None)
        sizes = [job.rows] if job.rows else [_count(each, "batch_sizes") for each in loads[0]["batch_sizes"] or [1]]
        rates = [job.rate] if job.rate is not None else [len(models) * each for each in loads[0]["request_rate"]]
        jobs = []
        for rows in sizes:
            for each in self._questions(replace(job, rows=rows), rates, loads[0]["concurrency"], weights):
                jobs.append(replace(each, subfolder=Path(f"batch-{rows}" if sizes[1:] else "", each.subfolder)))
        if job.apply and jobs[1:]:
            raise RepotoolError(
                "It asks for several loads, each with its own winner.", "With --apply, give -b and --rate."
            )
        return jobs

    def _questions(self, job: Job, rates: list[float], levels: list[float], weights: Mapping[str, float]) -> list[Job]:
        has_slo = any(key.startswith("slo_") for key in job.settings)
        wanted = max(weights, key=lambda each: (weights[each], "throughput" in each))
        if "throughput" not in wanted and not rates:
            if not job.least_throughput:
                raise RepotoolError(
                    f"The objective {wanted} is not supported without a load to hold it at.",
                    "Give request_rate or --rate: alone it finds the lowest p95, and with a limit the cheapest config.",
                )
            rates = [job.least_throughput / (job.rows or 1)]
        if rates or weights.keys() != {"perf_throughput"}:
            winner = "the cheapest config that carries the rate" if has_slo else "the lowest p95 at the rate"
            winner = winner if rates else "the highest throughput"
            self.notes.append(f"For the objectives ({', '.join(weights)}), the winner is {winner}.")
        if levels and (rates or has_slo or max(levels) < 2):
            reason = "a rate or a limit is judged on independent arrivals" if rates or has_slo else "1 fills no batch"
            self.notes.append(f"concurrency has no effect: {reason}.")
        elif levels:
            job = replace(job, concurrency=len(job.models) * _count(max(levels), "concurrency"))
            self.notes += [f"Configs are compared at the highest concurrency, {max(levels):g}."] if levels[1:] else []
        if has_slo and rates[1:]:
            self.notes.append(f"The limits are judged at the highest request rate, {max(rates):g}.")
            rates = [max(rates)]
        return [replace(job, rate=each, subfolder=Path(f"rate-{each:g}" if rates[1:] else "")) for each in rates] or [
            job
        ]

    def _limits(self, model: str, value: object, shared: Mapping[str, Any], settings: dict[str, Any]) -> float:
        """Adds them to `settings`, and returns the least throughput."""
        constraints, least = _mapping(value, "constraints"), 0.0
        if shared["latency_budget"]:
            constraints["perf_latency_p99"] = {"max": shared["latency_budget"]}
        if shared["min_throughput"]:
            constraints["perf_throughput"] = {"min": shared["min_throughput"]}
        for metric, bounds in constraints.items():
            for end, bound in _mapping(bounds, metric, ("min", "max")).items():
                number = _number(bound, metric)
                if metric in _LIMITS and end == "max":
                    settings.setdefault(_LIMITS[metric], []).append(f"{model}={number:f}ms")
                elif (metric, end) == ("gpu_used_memory", "max"):
                    earlier = float(settings.get("max_gpu_memory", "inf").removesuffix("MB"))
                    settings["max_gpu_memory"] = f"{min(number, earlier):f}MB"
                elif (metric, end) == ("perf_throughput", "min"):
                    least = number
                else:
                    raise RepotoolError(
                        f"The constraint {metric}: {end} is not supported.",
                        f"Use a min of perf_throughput, or a max of gpu_used_memory, {', '.join(_LIMITS)}.",
                    )
        return least

    def _perf_flags(
        self, model: str, flags: dict[str, Any], load: dict[str, list[float]], settings: dict[str, Any], job: Job
    ) -> Job:
        """Those of the load go into `load`, and those of the inputs into `settings`."""
        known = [*perf_analyzer.NAMES, *_PLAIN_FLAGS, "shape", "input-data", "batch-size", "http-header"]
        flags = _mapping(flags, "perf_analyzer_flags", known)
        shapes, files, headers = (_texts(flags.pop(key, None)) for key in ("shape", "input-data", "http-header"))
        if "batch-size" in flags:
            load["batch_sizes"] = _numbers(flags.pop("batch-size"), "batch-size")
        texts = {key: str(value) for key, value in flags.items() if value or key not in perf_analyzer.SWITCHES}
        ours = perf_analyzer.translate(texts).flags
        if refused := [key for key in _ONLY_IN_PERF if texts.get(key, "none") != "none"]:
            raise RepotoolError(
                f"perf_analyzer_flags: {refused[0]} is not supported by analyze.",
                "Leave it out, and check the winner with it in `repotool perf`. Strings may come from input-data.",
            )
        for flag, key in _LOAD_FLAGS.items():
            load[key] = parse_levels(text, key) if (text := ours.get(flag)) else load[key]
        files += [text] if (text := ours.get("--input-data")) else []
        for key, values in (("shapes", shapes), ("input_data", [f"{model}={each}" for each in files])):
            settings |= {key: [*settings.get(key, []), *values]} if values else {}
        for key, text in texts.items():
            if key == "request-distribution" and text != "poisson":
                self.notes.append(f"perf_analyzer_flags: {key} has no effect: arrivals are Poisson.")
            elif not key.startswith(("ssl-", "concurrency-", "request-rate-", "request-distribution", "data-")):
                self.notes.append(f"perf_analyzer_flags: {key} has no effect: analyze plans its own runs.")
        tls = Tls(*(Path(text) if (text := ours.get(flag)) else None for flag in _TLS_FLAGS))
        is_remote = ":" in (job.target or "")
        if (tls != Tls() or "ssl-grpc-use-ssl" in texts or headers) and not is_remote:
            self.notes.append("perf_analyzer_flags: TLS and headers have no effect on a server that analyze starts.")
        elif "ssl-grpc-use-ssl" in texts and "://" not in (job.target or ""):
            job = replace(job, target=f"grpcs://{job.target}")
        return replace(job, headers=job.headers or headers, tls=tls if is_remote and job.tls == Tls() else job.tls)


def _load(path: Path, notes: list[str]) -> object:
    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
            keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            for key, later in itertools.combinations(keys, 2):
                if key.value == later.value:
                    notes.append(f"line {key.start_mark.line + 1}: {key.value} has no effect: it is given again.")
            return super().construct_mapping(node, deep)

    try:
        with open_text(path) as file:
            return yaml.load(file.read(), Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise RepotoolError(f"It is not valid YAML: {' '.join(str(error).split())}", "Correct that line.") from error


def _mapping(value: object, where: str, keys: Sequence[str] = ()) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise RepotoolError(f"{where} is not a mapping.", "Write `KEY: VALUE` on each of its lines.")
    block = {str(key): each for key, each in (value or {}).items()}
    for key in block if keys else ():
        if key not in keys:
            raise RepotoolError(f"{where} has an unknown key '{key}'.", did_you_mean(key, keys))
    return block


def _models(value: object, where: str) -> dict[str, dict[str, Any]]:
    """Names between commas, a mapping of names to blocks, or a list of either."""
    models: dict[str, dict[str, Any]] = {}
    for item in value if isinstance(value, list) else [value]:
        named = item if isinstance(item, dict) else dict.fromkeys(_split(item))
        models |= {str(name): _mapping(block, f"{where}: {name}", _OF_A_MODEL) for name, block in named.items()}
    return models


def _objectives(value: object) -> dict[str, float]:
    named = value if isinstance(value, dict) else dict.fromkeys(_split(value) or ["perf_throughput"], 1)
    for name in map(str, named):
        if not name.startswith(("perf_", "gpu_", "cpu_", "time_to_first_token", "inter_token", "output_token")):
            raise RepotoolError(f"objectives names {name!r}, which is no metric.", "Use one such as perf_throughput.")
    weights = {
        name: _number(weight, f"objectives: {name}") for name, weight in named.items() or [("perf_throughput", 1)]
    }
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}


def _one_of(block: dict[str, Any], key: str, *choices: str) -> str | None:
    if (value := block.pop(key, None)) is not None and value not in choices:
        raise RepotoolError(f"{key} is {value!r}.", did_you_mean(str(value), choices))
    return value and str(value)


def _numbers(value: object, where: str) -> list[float]:
    """One number, several in a list or between commas, or a range."""
    if not isinstance(value, dict):
        return list(dict.fromkeys(_number(each, where) for each in _split(value)))
    ends = {"step": 1} | _mapping(value, where, ("start", "stop", "step"))
    start, stop, step = (_count(ends.get(key), f"{where}: {key}") for key in ("start", "stop", "step"))
    if not 0 < len(numbers := range(start, stop + 1, step)) <= MOST_COMBINATIONS:
        raise RepotoolError(f"{where} has {len(numbers):,} values.", "Give another start, stop or step.")
    return list(numbers)


def _number(value: object, where: str) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = 0.0
    if not 0 < number < math.inf:
        raise RepotoolError(f"{where} is {value!r}.", "Write a positive number.")
    return number


def _count(value: object, where: str) -> int:
    if (number := _number(value, where)) != int(number) or number >= 1 << 16:
        raise RepotoolError(f"{where} is {value!r}.", "Write a whole number under 65,536.")
    return int(number)


def _texts(value: object) -> list[str]:
    return [str(each) for each in (value if isinstance(value, list) else [value]) if each is not None]


def _split(value: object) -> list[str]:
    return [part.strip() for text in _texts(value) for part in text.split(",") if part.strip()]

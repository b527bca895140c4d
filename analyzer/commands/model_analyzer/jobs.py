"""Model Analyzer's YAML file, translated into jobs for `analyze`. Every key is used, noted or refused."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from analyzer.commands.analyze_job import Job
from analyzer.commands.model_analyzer.keys import (
    KEYS,
    LIMITS,
    LOAD_FLAGS,
    NOTED,
    ONLY_IN_PERF,
    PARAMETERS,
    PLAIN_FLAGS,
    PROMPT_FLAGS,
    SHARED,
    TLS_FLAGS,
    TOGETHER,
)
from analyzer.commands.model_analyzer.values import (
    load_yaml,
    read_count,
    read_mapping,
    read_models,
    read_number,
    read_numbers,
    read_objectives,
    read_texts,
    take_choice,
)
from analyzer.fields import read_choices
from analyzer.result import RESULTS_FOLDER
from analyzer.tuning.space import Narrowing
from perf.commands import perf_analyzer
from perf.commands.levels import parse_levels
from perf.endpoint import Protocol, Tls
from repotool.errors import RepotoolError
from repotool.gpus import Device


def read_jobs(path: Path, typed: Job) -> tuple[list[Job], list[str]]:
    """The analyses that the file asks for, and notes on what has no effect. What was `typed` overrides the file."""
    reader = _JobReader(typed)
    try:
        jobs = reader.jobs(read_mapping(load_yaml(path, reader.notes), "The file", KEYS))
    except RepotoolError as error:
        raise RepotoolError(f"{path}: {error.cause}", error.help) from error
    return jobs, [f"{path}: {note}" for note in dict.fromkeys(reader.notes)]


@dataclass
class _JobReader:
    """Keys are taken out as they are used, so those that are left get a note."""

    typed: Job
    notes: list[str] = field(default_factory=list)

    def jobs(self, file: dict[str, Any]) -> list[Job]:
        typed, models = self.typed, read_models(file.pop("profile_models", None), "profile_models")
        models = {name: models.get(name, {}) for name in typed.models} or models
        source = file.pop("model_repository", None)
        if not models or not (typed.source or source):
            raise RepotoolError(
                f"It has no {'model_repository' if models else 'profile_models'}.",
                "Add it, or give the repository and --model as flags. Saved results are drawn by `repotool report`.",
            )
        base = self._server(file, replace(typed, source=typed.source or str(source)))
        members = read_models(file.pop("ensemble_composing_models", None), "ensemble_composing_models")
        shared = {key: file.pop(key, None) for key in (*SHARED, *PARAMETERS, "latency_budget", "min_throughput")}
        export = file.pop("export_path", None)
        groups = [list(models)] if file.pop(TOGETHER, False) else [[name] for name in models]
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
            self.notes.append(f"{where}{key} has no effect: {NOTED.get(key, 'the ensemble sets the load')}.")

    def _server(self, file: dict[str, Any], job: Job) -> Job:
        mode = take_choice(file, "triton_launch_mode", "local", "remote", "docker", "c_api")
        named = take_choice(file, "client_protocol", "grpc", "http")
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
        mode = take_choice(file, "run_config_search_mode", "brute", "quick", "optuna") or "brute"
        is_disabled = file.pop("run_config_search_disable", False)
        blocks = {name: block for name, each in models.items() if (block := each.pop("model_config_parameters", None))}
        choices = {name: read_choices(block, f"{name}: model_config_parameters") for name, block in blocks.items()}
        job = replace(job, search=job.search or ("exhaustive" if mode == "brute" else "guided"), choices=choices)
        if on_cpu := [name for name, each in models.items() if each.pop("cpu_only", False)]:
            if set(on_cpu) >= set(job.models):
                job = replace(job, device=job.device or Device.CPU)
            else:
                self.notes.append(f"{on_cpu[0]}: cpu_only has no effect: {NOTED['cpu_only_composing_models']}.")
        if is_disabled or (choices and mode == "brute"):
            return replace(job, choices=choices or {job.models[0]: [()]})

        def bounds(noun: str, swept: str, most: int) -> range:
            """Where the file lists no configs and no bounds, a guided search keeps its own."""
            keys = [f"run_config_search_{end}_{noun}" for end in ("min", "max")]
            is_wanted = choices or job.search == "exhaustive" or file.keys() & keys
            if not is_wanted or any(swept in block for block in blocks.values()):
                return range(0)
            low, high = (read_count(file.pop(key, default), key) for key, default in zip(keys, (1, most), strict=True))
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
            own = {key: block.pop(key, None) or shared[key] for key in SHARED}
            least += self._limits(name, own["constraints"], shared, settings)
            for objective, weight in read_objectives(own["objectives"]).items():
                weights[objective] = weights.get(objective, 0.0) + weight
            parameters = read_mapping(block.pop("parameters", None), f"{name}: parameters", PARAMETERS)
            inherited = PARAMETERS[:1] if parameters.keys() & PARAMETERS[1:] else PARAMETERS
            parameters = {key: shared[key] for key in inherited} | parameters
            loads.append({key: read_numbers(parameters.get(key), key) for key in PARAMETERS})
            flags = read_mapping(shared["perf_analyzer_flags"], "perf_analyzer_flags")
            flags |= read_mapping(own["perf_analyzer_flags"], "perf_analyzer_flags")
            job = self._perf_flags(name, flags, loads[-1], settings, job)
            for key, value in read_mapping(own["genai_perf_flags"], "genai_perf_flags").items():
                if key in PROMPT_FLAGS:
                    settings[PROMPT_FLAGS[key]] = str(value)
                else:
                    self.notes.append(f"genai_perf_flags: {key} has no effect: see --prompt-tokens and --extra.")
        if any(each != loads[0] for each in loads):
            raise RepotoolError("Models that run together have different parameters.", "Give them alike, and --share.")
        job = replace(job, settings=settings | dict(job.settings), least_throughput=least or None)
        sizes = [job.rows] if job.rows else [read_count(each, "batch_sizes") for each in loads[0]["batch_sizes"] or [1]]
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
            job = replace(job, concurrency=len(job.models) * read_count(max(levels), "concurrency"))
            self.notes += [f"Configs are compared at the highest concurrency, {max(levels):g}."] if levels[1:] else []
        if has_slo and rates[1:]:
            self.notes.append(f"The limits are judged at the highest request rate, {max(rates):g}.")
            rates = [max(rates)]
        return [replace(job, rate=each, subfolder=Path(f"rate-{each:g}" if rates[1:] else "")) for each in rates] or [
            job
        ]

    def _limits(self, model: str, value: object, shared: Mapping[str, Any], settings: dict[str, Any]) -> float:
        """Adds them to `settings`, and returns the least throughput."""
        constraints, least = read_mapping(value, "constraints"), 0.0
        if shared["latency_budget"]:
            constraints["perf_latency_p99"] = {"max": shared["latency_budget"]}
        if shared["min_throughput"]:
            constraints["perf_throughput"] = {"min": shared["min_throughput"]}
        for metric, bounds in constraints.items():
            for end, bound in read_mapping(bounds, metric, ("min", "max")).items():
                number = read_number(bound, metric)
                if metric in LIMITS and end == "max":
                    settings.setdefault(LIMITS[metric], []).append(f"{model}={number:f}ms")
                elif (metric, end) == ("gpu_used_memory", "max"):
                    earlier = float(settings.get("max_gpu_memory", "inf").removesuffix("MB"))
                    settings["max_gpu_memory"] = f"{min(number, earlier):f}MB"
                elif (metric, end) == ("perf_throughput", "min"):
                    least = number
                else:
                    raise RepotoolError(
                        f"The constraint {metric}: {end} is not supported.",
                        f"Use a min of perf_throughput, or a max of gpu_used_memory, {', '.join(LIMITS)}.",
                    )
        return least

    def _perf_flags(
        self, model: str, flags: dict[str, Any], load: dict[str, list[float]], settings: dict[str, Any], job: Job
    ) -> Job:
        """Those of the load go into `load`, and those of the inputs into `settings`."""
        known = [*perf_analyzer.NAMES, *PLAIN_FLAGS, "shape", "input-data", "batch-size", "http-header"]
        flags = read_mapping(flags, "perf_analyzer_flags", known)
        shapes, files, headers = (read_texts(flags.pop(key, None)) for key in ("shape", "input-data", "http-header"))
        if "batch-size" in flags:
            load["batch_sizes"] = read_numbers(flags.pop("batch-size"), "batch-size")
        texts = {key: str(value) for key, value in flags.items() if value or key not in perf_analyzer.SWITCHES}
        ours = perf_analyzer.translate(texts).flags
        if refused := [key for key in ONLY_IN_PERF if texts.get(key, "none") != "none"]:
            raise RepotoolError(
                f"perf_analyzer_flags: {refused[0]} is not supported by analyze.",
                "Leave it out, and check the winner with it in `repotool perf`. Strings may come from input-data.",
            )
        for flag, key in LOAD_FLAGS.items():
            load[key] = parse_levels(text, key) if (text := ours.get(flag)) else load[key]
        files += [text] if (text := ours.get("--input-data")) else []
        for key, values in (("shapes", shapes), ("input_data", [f"{model}={each}" for each in files])):
            settings |= {key: [*settings.get(key, []), *values]} if values else {}
        for key, text in texts.items():
            if key == "request-distribution" and text != "poisson":
                self.notes.append(f"perf_analyzer_flags: {key} has no effect: arrivals are Poisson.")
            elif not key.startswith(("ssl-", "concurrency-", "request-rate-", "request-distribution", "data-")):
                self.notes.append(f"perf_analyzer_flags: {key} has no effect: analyze plans its own runs.")
        tls = Tls(*(Path(text) if (text := ours.get(flag)) else None for flag in TLS_FLAGS))
        is_remote = ":" in (job.target or "")
        if (tls != Tls() or "ssl-grpc-use-ssl" in texts or headers) and not is_remote:
            self.notes.append("perf_analyzer_flags: TLS and headers have no effect on a server that analyze starts.")
        elif "ssl-grpc-use-ssl" in texts and "://" not in (job.target or ""):
            job = replace(job, target=f"grpcs://{job.target}")
        return replace(job, headers=job.headers or headers, tls=tls if is_remote and job.tls == Tls() else job.tls)

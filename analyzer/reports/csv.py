"""A result's trials as CSV, one row for each model of each trial."""

from dataclasses import asdict

from analyzer.candidate import describe_fields
from analyzer.reports.content import token_figures, trial_state
from analyzer.result import Result, Trial
from repotool.output.spreadsheet import to_csv

_FIGURES = (
    "max_rate_rps",
    "throughput_rps",
    "p95_ms",
    "mean_batch_size",
    "gpu_memory_mib",
    "interpolated_rate_rps",
    "simulated_rate_rps",
)
_OF_A_POINT = (
    "p50_ms",
    "p95_ms",
    "p99_ms",
    "throughput_rps",
    "mean_batch_size",
    "queue_ms",
    "busy_share",
    "overloaded",
    "tied",
)


def render_csv(result: Result) -> str:
    return to_csv(
        [
            {
                "analysis": each.title,
                "trial": trial.number,
                "origin": trial.origin.value,
                "best": each.best is not None and each.best.trial == trial.number,
                **settings,
                **{key: getattr(trial, key) for key in _FIGURES},
                "state": trial_state(trial),
                "host_memory_mib": trial.host_memory_mib,
                **_in_sweep(each, trial),
                **_swept_fields(trial, str(settings["model"])),
            }
            for each in (result, *result.variants)
            for trial in each.trials
            for settings in _settings(each.model, trial)
        ]
    )


def _swept_fields(trial: Trial, model: str) -> dict[str, str]:
    fields = trial.settings[model].fields if model in trial.settings else ()
    return {"fields": describe_fields(fields)} if fields else {}


def _in_sweep(result: Result, trial: Trial) -> dict[str, object]:
    sweep = result.sweep
    point = (
        next((each for each in (*sweep.points, *sweep.baselines) if each.trial == trial.number), None)
        if sweep
        else None
    )
    return {
        "sweep_rate_rps": point and sweep and sweep.rate,
        **{f"sweep_{key}": getattr(point, key, None) for key in _OF_A_POINT},
    }


def _settings(analysed: str, trial: Trial) -> list[dict[str, object]]:
    if trial.limits:
        return [{"model": analysed, **asdict(trial.limits), **token_figures(trial)}]
    return [
        {
            "model": name,
            **{key: value for key, value in asdict(setting).items() if key != "fields"},
            "preferred": " ".join(map(str, setting.preferred)),
        }
        for name, setting in trial.settings.items()
    ]

"""A search from start to end: cost table, simulation, sweep, confirmation."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from analyzer.candidate import Candidate
from analyzer.question import Question
from analyzer.result import Origin
from analyzer.tuning.calibration import find_leaders
from analyzer.tuning.confirmation import Winner, confirm_winner
from analyzer.tuning.context import SearchContext, SearchOptions
from analyzer.tuning.estimator import Estimator
from analyzer.tuning.simulator import Simulator
from analyzer.tuning.sweep import Sweep, SweepPlan, plan_sweep
from analyzer.tuning.trials import Trials
from perf.meter import Load
from perf.rate_search import LatencyScale, measure_idle
from repotool.errors import RepotoolError

# Times the batches, where Triton forms them. An engine that batches by itself has no simulator.
SimulatorFactory = Callable[[Trials, LatencyScale], Simulator | None]


@dataclass(frozen=True)
class SearchOutcome:
    search: SearchContext
    sweep: Sweep | None  # None where no config could meet the SLO even when idle.
    winner: Winner | None
    resumed_trials: int


def run_search(
    question: Question, options: SearchOptions, trials: Trials, build_simulator: SimulatorFactory | None
) -> SearchOutcome:
    study = trials.study
    trials.refresh()
    resumed = len(list(trials))
    scale = _measure_idle(question, trials)
    simulator = build_simulator(trials, scale) if build_simulator else None
    search = SearchContext(question, options, trials, Estimator(trials, scale, simulator))

    plan = study.load("sweep_plan", SweepPlan)
    if plan is None and (leaders := find_leaders(search)):
        plan = study.save("sweep_plan", SweepPlan, plan_sweep(search, leaders))
    sweep = winner = None
    if plan:
        if simulator:
            simulator.request_ms = dict(plan.request_ms)
        sweep = Sweep(search, plan)
        sweep.run()
        winner = confirm_winner(search, sweep)
    study.finish()
    return SearchOutcome(search, sweep, winner, resumed)


def _measure_idle(question: Question, trials: Trials) -> LatencyScale:
    """On the user's config, but for a queue delay, which a lone request would wait out."""
    own = trials.space.own
    prompt = Candidate({name: replace(each, delay_us=0) for name, each in own.settings.items()}, own.limits)
    trials.observer.on_status("Timing a lone request")
    trials.register(own, Origin.OWN)
    try:
        memory = trials.harness.serve(prompt)
        idle = measure_idle(trials.harness.measure, Load(0.0, timeout=300.0))
    except RepotoolError as error:
        raise RepotoolError(f"The config as it stands could not be measured. {error.cause}", error.help) from error
    if not trials.runs(prompt):
        trials.add(prompt, Origin.GRID, idle, memory)
    return LatencyScale(question.objectives, idle)

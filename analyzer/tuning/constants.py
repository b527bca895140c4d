"""Every figure that steers the search. Those of a single rate search are in `perf.rate_search`."""

# Choosing
TIE = 0.03  # Configs that are nearer than this are not worth telling apart, so the simplest wins.
CONTENDER = 0.75  # A placement that is simulated within this share of the best may beat it when measured.
MOST_PLACEMENTS = 3  # That are measured. Each costs a reload and some runs.
MOST_TUNED_BUILDS = 2  # Beside the original.
SLOW_SPELL = 0.9  # The reported rate must hold in nine runs of ten, so at this quantile of the batch times.
WIDEST_HEADROOM = 0.5  # On a machine that swings by more, the confirming run finds the rate.

# The cost table
EVERY_SIZE_UP_TO = 32  # A GPU has fast sizes and cliffs anywhere. Above this, timing them all takes too long.
SURPRISE = 0.08  # A cost that is this far from what its neighbours suggest is a feature, and not noise.
TIMING_ROUNDS = 5  # As time allows. A GPU may capture a shape's graph only on its fourth use.
GATHERING_DELAY_US = 20_000  # Where a request can't have many rows, long enough for a burst to become one batch.
WAVES = 3  # Batches that each instance runs in a row, so that instances which take turns fall into step.
TRACED_REQUESTS = 1024  # Are followed through a pipeline, to see their lengths, for at most this long:
TRACING_S = 1.5
SHORT, LONG = 0.1, 0.95  # The quantiles of length that are timed beside the median.
LENGTH_BATCH = 4  # Requests. Enough for padding to show, and few enough to be quick.

# The grid
LARGEST_BATCH = 128
INSTANCE_COUNTS = (1, 2, 3, 4, 6, 8)
MOST_GPU_INSTANCES = 4  # Each holds a copy of the weights, and a card seldom overlaps more.
DELAY_SHARES = (0, 0.01, 0.04, 0.1, 0.2)  # Of the SLO.
LONG_DELAY_SHARES = (0.3, 0.4, 0.5, 0.6)  # These pay only to fill a fast size, or to keep a batch whole.
MOST_GRID_POINTS = 5000  # Hours of measuring.
OPTUNA_POINTS = 6  # Where the simulator is blind, this many of its proposals follow this many planned points.
MOST_CONCURRENCY = 512  # Of a closed loop, which keeps it under the usual limit on open files.

# The simulator
SIMULATED_REQUESTS = 8000  # Puts a limit within about TIE.
BRIEF = 0.25  # This share of them compares two configs on the same arrivals.
LIGHT_LOADS = (0.05, 0.1, 0.2, 0.3, 0.45, 0.65, 0.9)  # Of the limit. With a delay or fast sizes, latency peaks there.
LEAST_LOAD = 0.01  # Of the capacity. Requests then have the server to themselves, so a lower rate gains nothing.
IDLE_LOAD = 0.3  # Of a pipeline's lighter step. Below it, requests seldom meet there, and no setting matters.
LATENCY_MARGIN = 0.95  # There, headroom on the rate protects nothing, so latency itself keeps some.
FIRST_RUN_REQUESTS = 64  # Until a run has checked the table, a longer one could leave a backlog of minutes.

# Comparing builds in turns
TURN_S = 1.5  # Short, so that both sides of a pair meet the same machine.
TURN_LOAD = 0.8  # Of the limit: near enough to tell it, and seldom overloaded by a slow spell.
MOST_TURNS = 16

# Time. Each step ends by this share of the budget that starting the server left.
STEP_ENDS = {"cost table": 0.2, "calibration": 0.36, "sweep": 0.7, "confirmation": 1.0}
DEFAULT_BUDGET_S = 120.0
BUILDS_BUDGET_S = 480.0  # Of --variant auto: three analyses, the builds, and their turns.
BUILDS_END = 0.6  # After this share of that, no build is begun.
STREAM_BUDGET_S = 600.0  # A stream lasts seconds, so a percentile takes minutes.
SHORTEST_BUDGET_S = 10.0
CLOSING_S = 4.0  # For the reports, and stopping the server: Triton takes three seconds over a Python model.
MOST_RUNS_OF_A_POINT = 3  # A close contender is measured again, until one spoiled run can be outvoted.
CONFIRMATION_S = 15.0  # Less in a short budget, but at least as long as four verdicts take.
LIGHT_RUN = 0.3  # Of the reported rate: where the winner is also measured, since traffic is seldom at its peak.
POINT_S = 3.0  # A point of the sweep lasts this long, or as long as two verdicts take, where the budget has room.

"""The checkpoint planner's time for 200 random stages at 500 slots."""

import random
import time

import gputune as gt

rng = random.Random(0)
outputs = [rng.randint(10**6, 10**8) for _ in range(200)]
stages = [
    gt.Stage(rng.uniform(1e-4, 1e-3), rng.uniform(2e-4, 2e-3), size, size * rng.randint(1, 4)) for size in outputs
]
gt.plan_checkpoints(stages[:2], 0, 10**10, "c")  # builds the solver
for solver in ("c", "python"):
    start = time.perf_counter()
    plan = gt.plan_checkpoints(stages, 10**7, sum(stage.saved_bytes for stage in stages) // 4, solver)
    print(f"{solver}: {time.perf_counter() - start:.2f} s, for a plan of {len(plan.steps)} steps")

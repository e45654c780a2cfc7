import random

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern
from support import GRID, bowl, bowl_task

import gputune as gt
from gputune.search import forecasts
from gputune.search.gaussian import Posterior, Scales
from gputune.search.protocol import Kin, SearchTask, hashable
from gputune.search.shortlist import Shortlist
from gputune.search.transfer import Transfer

STRATEGIES = [gt.Evolutionary, gt.ReplayFunc, gt.ReplayTrace, Shortlist]
SPACES = {
    "small": gt.Space({"a": range(6), "b": range(6)}, [lambda c: c["a"] != c["b"]]),
    "variants": gt.Space.from_configs(
        [*({"kind": "x", "a": a} for a in range(25)), *({"kind": "y", "a": 0, "b": (b, b)} for b in range(5))]
    ),
    "huge": gt.Space({knob: range(10) for knob in "abcdefghijkl"}, [lambda c: c["a"] <= c["b"]]),
    "no knobs": gt.Space({}),
    "empty": gt.Space({"a": range(5)}, [lambda c: False]),
    "huge and empty": gt.Space({knob: range(10) for knob in "abcdefghijkl"}, [lambda c: False]),
}


@pytest.mark.long
@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_contract(strategy, space):
    """Valid and new configs, as many as asked for until the space is exhausted, and the same for the same seed."""

    def drive():
        searcher, task = strategy(), SearchTask("task", SPACES[space], random.Random(1), lambda c: 1 + c.get("a", 0))
        for _ in range(6):
            for config in searcher.ask(task, 7):
                assert task.is_new(config)
                seconds = None if config.get("a") == 3 else 1.0 + config.get("a", 0)
                task._taken.add(hashable(config))
                task._own.trials.append((config, seconds))
                searcher.tell(task, config, seconds)
        return task.history

    history = drive()
    assert len(history) == {"small": 30, "variants": 30, "huge": 42, "no knobs": 1}.get(space, 0)
    assert history == drive()


def test_replay_func_fills_rounds_up_to_the_budget():
    events = []
    gt.tune(bowl_task(), trials=20, batch_size=7, strategy="replay-func", callback=events.append)
    assert [event.size for event in events if event.kind == "round"] == [7, 7, 6]


@pytest.mark.parametrize("strategy", [gt.Evolutionary, gt.ReplayFunc, gt.ReplayTrace])
def test_post_processors_mend_and_reject(strategy):
    calls, steps = [], [lambda c: c | {"b": 6}, lambda c: c if c["a"] % 2 else None]
    result = gt.tune(bowl_task(calls=calls, retime=False), trials=50, strategy=strategy(post_processors=steps))
    assert sorted(calls) == [(a, 6) for a in range(1, 21, 2)] and result.stop_reason == "exhausted"
    assert (
        "proposed no config"
        in gt.tune(bowl_task(), strategy=strategy(post_processors=[lambda c: None])).tasks[0].dropped
    )


def test_a_users_mutator_breeds_from_the_best_trials():
    parents = []

    def jump(config, space, rng):
        parents.append(config)
        return dict.fromkeys(config, 0) if rng.random() < 0.5 else None

    task = gt.FunctionTask("sum", SPACES["huge"], lambda c: 1 + sum(c.values()))
    assert gt.tune(task, trials=48, strategy=gt.Evolutionary(mutators=[jump])).tasks[0].seconds == 1
    assert parents


def test_replay_trace_gives_each_variant_a_share():
    configs = [*({"kind": "many", "a": a} for a in range(950)), *({"kind": "few", "b": b} for b in range(50))]
    kinds = []
    gt.tune(
        gt.FunctionTask("t", gt.Space.from_configs(configs), lambda c: kinds.append(c["kind"]) or 1),
        trials=48,
        strategy="replay-trace",
    )
    assert 14 < kinds.count("few") < 34


def test_a_strategy_that_repeats_itself_cannot_loop_or_retry():
    class Stuck:
        def ask(self, task, count):
            return [{"a": 1.0, "b": 1}, {"a": 99, "b": 1}] * count

        def tell(self, task, config, seconds):
            told.append((config, seconds))

    calls, told = [], []
    result = gt.tune(bowl_task(calls=calls, retime=False), trials=100, strategy=Stuck())
    assert (
        calls == [(1, 1)] and result.stop_reason == "exhausted" and told == [({"a": 1, "b": 1}, bowl({"a": 1, "b": 1}))]
    )


def test_the_model_finds_an_optimum_and_avoids_failures():
    failures = []

    def measure(config):
        if config["c"] > 4:
            failures.append(config)
            raise RuntimeError("too large")
        return bowl(config) + abs(config["c"] - 2) / 4

    task = gt.FunctionTask("t", gt.Space(GRID | {"c": range(10)}), measure)
    assert gt.tune(task, trials=80).tasks[0].seconds < 1.05
    assert len(failures) < 25  # 40 at random


def test_a_warm_start_guides_the_first_round(tmp_path):
    gt.tune(bowl_task("elsewhere", device="other"), tmp_path / "old.h5", trials=64)
    for seed in range(3):
        result = gt.tune(bowl_task(scale=3), trials=4, warm_start=[tmp_path / "old.h5"], seed=seed)
        assert result.tasks[0].seconds < 3 * 1.1 and result.tasks[0].trials == 4


def test_tasks_of_one_run_learn_from_each_other(tmp_path):
    gt.tune(bowl_task("first"), tmp_path / "r.h5", trials=64)
    result = gt.tune([bowl_task("first"), bowl_task("second")], tmp_path / "r.h5", trials=68)
    assert result.tasks[1].trials == 4 and result.tasks[1].seconds < 1.1


def test_a_seed_fixes_the_sequence():
    runs = [[], [], []]
    for calls, seed in zip(runs, (1, 1, 2), strict=True):
        gt.tune([bowl_task("x", calls), bowl_task("y", calls, scale=2)], trials=56, seed=seed)
    assert runs[0] == runs[1] != runs[2]


def test_the_posterior_agrees_with_scikit_learns():
    rng = np.random.default_rng(0)
    x, y, asked, scales = rng.random((30, 3)), rng.random(30), rng.random((9, 3)), Scales(np.array([4.0, 9.0]), 2, 0.1)
    ours, stretch = Posterior(x, y, np.array([0, 0, 1]), scales), np.array([2, 2, 3])
    theirs = GaussianProcessRegressor(2 * Matern(nu=1.5), alpha=0.1, optimizer=None).fit(x * stretch, y)
    np.testing.assert_allclose(ours.predict(asked), theirs.predict(asked * stretch, return_std=True))
    np.testing.assert_allclose(ours.predict_jointly(asked)[1], theirs.predict(asked * stretch, return_cov=True)[1])


def test_many_tasks_share_one_forest_that_has_not_seen_them(monkeypatch):
    forests, fit = [], Transfer.__init__

    def counted(self, others, same_task, rng):
        forests.append(len(others))
        fit(self, others, same_task, rng)

    monkeypatch.setattr(forecasts, "MOST_TEACHERS", 3)
    monkeypatch.setattr(Transfer, "__init__", counted)
    kin, teachers = Kin(), forecasts.Teachers()
    tasks = [SearchTask(str(index), gt.Space(GRID), random.Random(index), _kin=kin) for index in range(20)]
    for index, task in enumerate(tasks):
        task._own.trials.extend((c, bowl(c)) for c in task.rng.sample(task.space.configs(), 30 + index))
        kin.members.append(task._own)
    for task in tasks:
        own = forecasts.Forecasts(task, teachers)
        own.catch_up(task)
        best, worst = own.on([{"a": 13, "b": 6}, {"a": 1, "b": 20}])[:, 0]
        assert best < worst
    assert forests == [3, 2, 2, 2]  # and each teacher has its own, of the other two

"""Measured trials correct the offline ranking, and the offline ranking opens a search on a GPU."""

import random
from dataclasses import asdict, replace

import pytest
from support import built_in, column

import gputune as gt
from benchmarks.gpu import estimates
from gputune.core.space import config_from_key, config_key
from gputune.store import hdf5
from gputune.store.record import Record, to_json
from gputune.store.table import Table

LAYER = gt.Dense((8, 96), (72, 96))


def measured(path, **changes):
    """Other layers, on a V100 where gemv is far slower than the model has it."""
    records = []
    for depth in (64, 128, 192):
        operator = built_in(gt.Dense((8, depth), (64, depth)))
        base = Record(to_json(operator.identity), "V100", "measured", operator.fingerprint, "cold", target="v100")
        base = replace(base, hardware=to_json(asdict(operator.target)), **changes)
        for variant in operator.variants.values():
            for config in random.Random(0).choices(variant.configs(), k=40):
                seconds = operator.estimate(config) * (20 if variant.name == "gemv" else 2)
                records.append(replace(base, config=config_key(config), seconds=seconds, id=len(records)))
    path.write_bytes(hdf5.encode(Table.of(records)))
    return [path]


def offline(*arguments, **keywords):
    return gt.tune(LAYER, *arguments, runner="offline", **keywords).tasks[0]


@pytest.mark.long
def test_measured_trials_of_other_layers_change_the_offline_winner(tmp_path):
    plain = offline(tmp_path / "mine.h5", 3)
    assert plain.config["variant"] == "gemv"
    corrected = offline(tmp_path / "mine.h5", 5, warm_start=measured(tmp_path / "v100.h5"))
    assert (corrected.config["variant"], corrected.evidence) == ("simt", "estimated")
    assert corrected.default_seconds == pytest.approx(plain.default_seconds, rel=0.05)


@pytest.mark.long
@pytest.mark.parametrize("changes", [{"target": "a100"}, {"cache": "warm"}, {"template": "gemv=0 simt=0"}])
def test_trials_of_another_gpu_cache_state_or_kernel_correct_nothing(tmp_path, changes):
    assert offline(None, 3, warm_start=measured(tmp_path / "v100.h5", **changes)) == offline(None, 3)


def test_the_table_of_estimates_shows_the_error_and_its_correction(tmp_path):
    rows = {row[2]: row[4:] for row in estimates.rows(*measured(tmp_path / "v100.h5"))}
    assert rows["gemv"][:2] == ("20.00", "1.00") and rows["simt"][:2] == ("2.00", "1.00")
    _, before, after, first_before, first_after = map(float, rows["all"])
    assert before < 0.3 < 0.8 < after and first_before < 0.5 < 0.8 < first_after


@pytest.mark.long
def test_a_search_on_a_gpu_opens_with_the_offline_leaders(standin, tmp_path):
    standin(replay_once=True)
    operator = built_in(gt.Dense((40, 264), (72, 264)))
    gt.tune(operator.workload, tmp_path / "r.h5", 5, runner="cuda")
    tried = sorted({operator.estimate(config_from_key(key)) for key in column(tmp_path / "r.h5", "config")})
    ranking = sorted(map(operator.estimate, operator.space().configs()))
    assert len(ranking) > 300 and set(ranking[:2]) <= set(tried)

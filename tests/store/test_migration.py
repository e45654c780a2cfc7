"""Records of release 0.1.0 are read as today's. test_records.py opens a sample of each format."""

import json
import re
import shutil
from dataclasses import replace

import pytest
from draws import VARIANTS
from support import ADD, DENSE, ROOT, built_in, column

import gputune as gt
from gputune.core.activation import ACTIVATIONS
from gputune.core.target import TARGETS
from gputune.store import hdf5, journal, migration
from gputune.store.file import read_records
from gputune.store.table import Table

RELEASED = ROOT / "tests/data/format1"
OLD_HASH = "acde4e8b20772c30"  # ADD's, in those files


def records_of(path):
    table = read_records(path)
    return [table.record(row) for row in range(len(table))]


def old_additions():
    additions = [one for one in records_of(RELEASED / "records.h5") if "broadcast_add" in one.workload]
    return [replace(one, template=OLD_HASH) for one in additions]


def translated(add):
    return f"elementwise={built_in(add).variants['elementwise'].fingerprint}"


def test_only_an_unchanged_kernels_hash_is_translated():
    stored, read = column(RELEASED / "records.h5", "template"), records_of(RELEASED / "records.h5")
    assert OLD_HASH in stored
    assert [one.template for one in read] == [translated(ADD) if one == OLD_HASH else one for one in stored]


@pytest.mark.parametrize("in_journal", [False, True])
def test_old_rows_in_a_newer_file_are_translated(tmp_path, in_journal):
    path, old = tmp_path / "r.h5", old_additions()
    path.write_bytes(hdf5.encode(Table.of([] if in_journal else old)))
    if in_journal:
        journal.append(tmp_path / "r.h5.journal", old, path)
    assert repr(records_of(path)) == repr([replace(one, template=translated(ADD)) for one in old])
    assert gt.tune(ADD, path, len(old), runner="offline").new_trials == 0


@pytest.mark.parametrize(
    "changes", [{"workload": "{"}, {"workload": "[1]"}, {"workload": '{"op":"broadcast_add"}'}, {"hardware": ""}]
)
def test_a_row_that_cannot_be_understood_is_read_as_it_is(tmp_path, changes):
    rows = [replace(one, **changes) for one in old_additions()]
    (tmp_path / "r.h5").write_bytes(hdf5.encode(Table.of(rows)))
    assert repr(records_of(tmp_path / "r.h5")) == repr(rows)


def test_a_changed_activation_restarts_only_its_own_records(monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "gelu", replace(ACTIVATIONS["gelu"], cuda="-v"))
    relu, gelu = (replace(ADD, activation=name) for name in ("relu", "gelu"))
    found = [migration.current_template(add.to_dict(), TARGETS["v100"], OLD_HASH) for add in (relu, gelu)]
    assert found == [translated(relu), OLD_HASH]


def test_carrying_records_over_happens_once_and_merges_cleanly(tmp_path, cli):
    records, other = (shutil.copy(RELEASED / "records.h5", tmp_path / name) for name in ("one.h5", "other.h5"))

    def shown():
        """Without the rates, which a format 1 file lacks until a run adds them."""
        return [
            line for line in cli("show", records, "--json")[1].splitlines() if not re.search('"(gflops|gbps)"', line)
        ]

    before, rows = shown(), len(column(records, "id"))
    for path in (records, records, other):
        assert gt.tune(gt.Task(ADD, 2, "add"), path, 3, runner="offline").new_trials == 0
    gt.merge([other], records)
    assert sum(kind != "names" for kind in column(records, "kind")) == rows + 3
    assert shown() == before and len(before) > 10
    rates = {task["name"]: task["gbps"] for task in json.loads(cli("show", records, "--json")[1])["tasks"]}
    assert rates["add"] > 0


@pytest.mark.parametrize(("op", "variant"), [pair for pair in VARIANTS if pair in migration.FINGERPRINTS])
def test_which_variants_are_as_released(op, variant):
    """A kernel that is changed on purpose leaves this list, and its users' trials start afresh."""
    assert migration.spread_fingerprint(op, variant) == migration.FINGERPRINTS[op, variant]


@pytest.mark.long
def test_released_records_resume_where_the_kernel_is_the_same_and_else_seed_the_search(tmp_path):
    path = shutil.copy(RELEASED / "records.h5", tmp_path)
    expected = [task["config"] for task in json.loads((RELEASED / "expected.json").read_text())["tasks"][:2]]
    add, dense = (gt.tune(workload, path, 3, runner="offline") for workload in (ADD, DENSE))
    assert (add.new_trials, dense.new_trials, add.tasks[0].config) == (0, 3, expected[0])
    assert expected[1] in [json.loads(config) for config in column(path, "config")[-3:]]

"""packaging/apex, the distribution that holds the name alone."""

import pytest

from support.machines import Machine, write

pytestmark = pytest.mark.slow


def test_it_owns_no_code_so_uninstalling_it_leaves_apexjit_whole(apex_name):
    assert [path.name for path in apex_name.iterdir()] == ["apex-0.1+apexjit.dist-info"]


def test_installing_it_satisfies_the_doctor(apex_name, tmp_path, monkeypatch):
    machine = Machine(tmp_path, monkeypatch)
    machine.ready_to_build()
    machine.apexjit()
    write(machine.site / "transformers-4.57.6.dist-info/RECORD")
    before = {finding.cause for finding in machine.check().findings}
    machine.environ["PYTHONPATH"] = str(apex_name)
    after = {finding.cause for finding in machine.check().findings}
    assert before == after | {"apex-name-missing"} != after

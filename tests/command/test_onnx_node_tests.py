"""ONNX's own tests, unedited and at their own tolerance: each passes or is refused by name."""

import re
from pathlib import Path

import onnx
import pytest

from tools import onnx_suite

UPDATE = "run `./dev exec python -m tools.onnx_suite`"
# Their expected values come from NumPy's generator.
RANDOM = re.compile(r"node/test_bernoulli")


@pytest.fixture(scope="module")
def absolute(command):
    return str(Path(command).resolve()) if "/" in command else command


@pytest.fixture(scope="module")
def verdicts(absolute):
    return onnx_suite.check(absolute)


def test_each_gets_a_verdict_and_none_is_wrong(verdicts):
    assert list(verdicts) == onnx_suite.all_tests()
    wrong = {test: reasons for test, (outcome, reasons) in verdicts.items() if outcome == "FAIL"}
    assert {test: reasons for test, reasons in wrong.items() if not RANDOM.match(test)} == {}


def test_enough_pass(verdicts):
    assert sum(test.startswith("node/") and one.outcome == "PASS" for test, one in verdicts.items()) >= 1400


def test_fusion_changes_no_verdict(absolute, verdicts):
    assert onnx_suite.check(absolute, "--no-fuse") == verdicts


def test_a_refusal_names_an_operator_or_a_type(verdicts):
    for test, (outcome, reasons) in verdicts.items():
        if outcome == "UNSUPPORTED":
            text = onnx.printer.to_text(onnx.load(onnx_suite.DATA / test / "model.onnx"))
            subjects = [reason.partition(":")[0].rpartition(".")[2] for reason in reasons]
            assert all(
                subject in text or subject in ("its type", "an initializer") for subject in subjects
            ), test


def test_the_list_of_refused_tests_is_current(verdicts):
    assert onnx_suite.list_of_refused(verdicts) == onnx_suite.REFUSED.read_text(), UPDATE


def test_the_table_of_operators_is_current(absolute, verdicts, tmp_path):
    table = onnx_suite.table_of_operators(absolute, verdicts, tmp_path)
    assert onnx_suite.docs_with(table) == onnx_suite.DOCS.read_text(), UPDATE

"""Requests in the shapes of public bug reports. Their verdicts are model-labelled."""

import pytest
from support.helpers import holds

from advisor_fsm import RepairError, check, repair


def test_each_visible_fault_gets_the_right_verdict(cases):
    assert len(cases) > 20
    for name, case in cases.items():
        refused = any(problem.severity == "error" for problem in check(case["request"]))
        assert refused == (case["api"] == "rejects" and case["visible_in_request"]), name


def test_each_history_fault_is_repaired_with_nothing_lost(cases):
    for name, case in cases.items():
        if any(problem.rule == "advisor-pair" for problem in check(case["request"])):
            with pytest.raises(RepairError, match="Use one of: claude-"):
                repair(case["request"])
            continue
        mended = repair(case["request"], case["api_error"])
        assert [p for p in check(mended.request, True) if p.severity == "error"] == [], name
        assert all(holds(mended.request, words) for words in case["must_keep"]), name
        assert mended.changes or case["api"] == "accepts", name
        assert repair(mended.request).changes == []

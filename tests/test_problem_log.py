"""A polled problem is logged when it begins and when it ends."""

import logging

from streamer.diagnostics.problem_log import ProblemLog


def test_a_problem_is_logged_once_for_each_occurrence(caplog):
    caplog.set_level(logging.INFO, logger=__name__)
    problem_log = ProblemLog(logging.getLogger(__name__), logging.ERROR, recovery_message="recovered")
    for problem in (None, "silent for 10 s", "silent for 11 s", None, None, "silent for 10 s"):
        problem_log.update(problem)
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("ERROR", "silent for 10 s"),
        ("INFO", "recovered"),
        ("ERROR", "silent for 10 s"),
    ]

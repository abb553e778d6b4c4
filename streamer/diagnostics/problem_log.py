"""Logs a condition that is polled once, when it begins, and not at every poll."""

import logging


class ProblemLog:
    """Tracks one problem. Its text may change while it lasts, without being logged again."""

    def __init__(self, logger: logging.Logger, level: int, recovery_message: str | None = None) -> None:
        """`recovery_message`, if given, is logged at INFO when the problem ends."""
        self._logger = logger
        self._level = level
        self._recovery_message = recovery_message
        self._is_active = False

    def update(self, problem: str | None) -> None:
        """Takes the current description of the problem, or None if there is none."""
        if problem and not self._is_active:
            self._logger.log(self._level, "%s", problem)
        elif not problem and self._is_active and self._recovery_message:
            self._logger.info("%s", self._recovery_message)
        self._is_active = bool(problem)

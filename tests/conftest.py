import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

pytest_plugins = ["tests.kafka_fixtures"]


_MARKERS_BY_FIXTURE = {
    "kafka": "kafka",
    "secure_broker": "kafka",
    "cloud": "kafka",
    "browser": "browser",
    "data": "slow",
}


@pytest.fixture(scope="session")
def data():
    """The directory of public data sets, which is kept outside the project."""
    directory = Path(os.environ.get("REAL_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not directory.is_dir():
        pytest.skip(f"no public data sets in {directory}; set REAL_DATA to their directory")
    return directory


def pytest_itemcollected(item):
    """Marks each test by the fixtures that it uses, so that `make test-unit` can deselect it."""
    for fixture_name in _MARKERS_BY_FIXTURE.keys() & getattr(item, "fixturenames", ()):
        item.add_marker(_MARKERS_BY_FIXTURE[fixture_name])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))


def _fail_if_skipped_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"nothing may skip in CI: {report.longrepr}"
    return report

import json
import re
import sys
import tomllib
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from streamer.cli import cli
from streamer.settings import SETTING_DECLARATIONS, Settings, get_variable_name
from streamer.web.exposition import render_exposition
from tests.tools import ROOT, find_compose_command, find_program, run_program
from tests.web.fakes import ALL_SERIES_SAMPLES, REPORT

pytestmark = pytest.mark.slow


DEPLOY = ROOT / "deploy"
RULES = DEPLOY / "prometheus/rules.yml"
UNIT_TESTS = sorted(DEPLOY.glob("prometheus/tests/*.yml"))
RUNBOOK_URL_TEMPLATE = '{{ query "config:streamer_runbook" | first | label "url" }}'
ALERTS = {
    rule["alert"]: rule
    for group in yaml.safe_load(RULES.read_text())["groups"]
    for rule in group["rules"]
    if "alert" in rule
}


def test_promtool_passes_the_configuration_and_the_rules():
    run_program(find_program("promtool"), "check", "config", DEPLOY / "prometheus/prometheus.yml")
    run_program(find_program("promtool"), "test", "rules", *UNIT_TESTS)


@pytest.mark.parametrize("name", ALERTS)
def test_an_alert_has_firing_and_non_firing_tests_and_a_runbook_entry(name):
    cases = [case for path in UNIT_TESTS for case in yaml.safe_load(path.read_text())["tests"]]
    expects_firing = [
        "exp_alerts" in check for case in cases for check in case["alert_rule_test"] if check["alertname"] == name
    ]
    assert True in expects_firing
    assert expects_firing.count(False) >= 2
    assert ALERTS[name]["annotations"]["runbook"] == f"{RUNBOOK_URL_TEMPLATE}#{name.lower()}"
    assert f"\n## {name}\n" in (ROOT / "docs/runbook.md").read_text()


def test_only_the_alerts_on_critical_incidents_are_critical():
    assert [name for name, rule in ALERTS.items() if rule["labels"]["severity"] == "critical"] == [
        "StreamerNoveltyDrift",
        "StreamerEmptyLists",
        "StreamerShortLists",
        "StreamerNoLists",
        "StreamerCriticalDrift",
    ]


def test_the_rules_name_only_series_and_alerts_that_exist():
    report = replace(REPORT, withheld={"diversity": None})
    exported = set(re.findall(r"^streamer_\w+", render_exposition(report, ALL_SERIES_SAMPLES).decode(), re.MULTILINE))
    assert set(re.findall(r"(?<!:)\bstreamer_\w+", RULES.read_text())) - exported == set()
    assert set(re.findall(r"Streamer\w+", (DEPLOY / "alertmanager/alertmanager.yml").read_text())) <= set(ALERTS)


def test_the_dashboard_is_current():
    """If this fails, run: python -m deploy.grafana.generate > deploy/grafana/dashboards/streamer.json"""
    generated = run_program(sys.executable, "-m", "deploy.grafana.generate")
    assert generated == (DEPLOY / "grafana/dashboards/streamer.json").read_text()


def test_stat_panels_use_instant_queries_and_are_not_green_without_data():
    panels = json.loads((DEPLOY / "grafana/dashboards/streamer.json").read_text())["panels"]
    stat_panels = [panel for panel in panels if panel["type"] == "stat"]
    assert {(target["instant"], target["range"]) for panel in stat_panels for target in panel["targets"]} == {
        (True, False)
    }
    assert {panel["fieldConfig"]["defaults"]["thresholds"]["steps"][0]["color"] for panel in stat_panels} == {"text"}


def test_the_prometheus_rule_resource_has_the_same_rules_and_the_release_label():
    resource = yaml.safe_load(run_program("sh", DEPLOY / "kubernetes/prometheus-rule.sh", "monitoring"))
    assert (resource["kind"], resource["metadata"]["labels"]) == ("PrometheusRule", {"release": "monitoring"})
    assert resource["spec"] == yaml.safe_load(RULES.read_text())


def test_compose_accepts_the_stack_which_is_pinned_and_on_loopback():
    services = json.loads(run_program(*find_compose_command(), "config", "--format", "json"))["services"]
    assert set(services) == {"kafka", "simulator", "streamer", "prometheus", "alertmanager", "grafana"}
    for service in services.values():
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}
        assert "build" in service or (re.search(r":v?\d+\.\d+\.\d+$", service["image"]) and service["healthcheck"])
    name, *arguments = services["simulator"]["command"]
    assert cli.commands[name].make_context(name, arguments).params["backlog"]


def test_compose_accepts_the_stack_without_kafka_and_the_simulator(tmp_path):
    stack = yaml.safe_load((ROOT / "docker-compose.yml").read_text())
    del stack["services"]["kafka"], stack["services"]["simulator"]
    path = tmp_path / "compose.yml"
    path.write_text(yaml.safe_dump(stack))
    assert "streamer" in run_program(
        *find_compose_command(), "--file", path, "--project-directory", ROOT, "config", "--services"
    )


def test_the_image_installs_every_extra_and_runs_modules_that_exist():
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert f"'.[{','.join(sorted(extras))}]'" in dockerfile
    (module,) = re.findall(r"python -m (streamer\S*)", dockerfile)
    assert '__name__ == "__main__"' in Path(find_spec(module).origin).read_text()


def test_every_environment_variable_in_the_manifests_is_a_setting():
    files = [ROOT / "docker-compose.yml", DEPLOY / "Dockerfile", DEPLOY / "kubernetes/streamer.yaml"]
    variables = {variable for path in files for variable in re.findall(r"STREAMER_\w+", path.read_text())}
    assert "STREAMER_GROUP" in variables
    assert variables <= set(map(get_variable_name, SETTING_DECLARATIONS))


def test_the_kubernetes_fleet_has_valid_settings_and_one_group():
    manifests = {
        manifest["kind"]: manifest for manifest in yaml.safe_load_all((DEPLOY / "kubernetes/fleet.yaml").read_text())
    }
    variables = manifests["ConfigMap"]["data"]
    settings = Settings.parse(**{name.removeprefix("STREAMER_").lower(): value for name, value in variables.items()})
    assert settings.fleet_dir.startswith("s3://") and settings.fleet_topic and settings.group
    pod = manifests["StatefulSet"]["spec"]["template"]["spec"]
    (container,), (volume,) = pod["containers"], pod["volumes"]
    assert "env" not in container and container["volumeMounts"][0]["name"] == volume["name"]


def test_each_kubernetes_replica_keeps_its_state_on_a_separate_volume():
    manifests = {
        manifest["kind"]: manifest for manifest in yaml.safe_load_all((DEPLOY / "kubernetes/streamer.yaml").read_text())
    }
    stateful_set = manifests["StatefulSet"]["spec"]
    (container,) = stateful_set["template"]["spec"]["containers"]
    (mount,), (claim,) = container["volumeMounts"], stateful_set["volumeClaimTemplates"]
    assert mount["name"] == claim["metadata"]["name"]
    assert f"STREAMER_STATE_DIR={mount['mountPath']}/" in (DEPLOY / "Dockerfile").read_text()
    probes = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")]
    assert probes == ["/healthz", "/healthz", "/readyz"]

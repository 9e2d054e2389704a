"""The alert rules against made-up series, one sample a minute, and the files that carry them."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
ALERTS = DEPLOY / "prometheus" / "alerts.yml"

PLAIN, DECODE = "spec_decode_plain_seconds_total", "spec_decode_decode_seconds_total"


def failing(code, failures):
    """Beside ten requests a minute that succeed."""
    return {
        f'request_failures_by_code_total,code="{code}"': failures,
        "request_failures_total": failures,
        'request_success_total,finished_reason="stop"': "0+10x30",
    }


LOADS = "model_load_failures_total"
CASES = {
    "full queue": (failing("overloaded", "0+2x30"), "RequestsAreFailing"),
    "rare failures": (failing("model_failed", "0+0.4x30"), None),
    "clients' mistakes": (failing("context_length_exceeded", "0+9x30"), None),
    "failed reload": ({LOADS: "0x24 1x5"}, "ModelFailsToLoad"),
    "failed first load": ({LOADS: "_x24 1x6"}, "ModelFailsToLoad"),
    "load that failed long ago": ({LOADS: "_x4 1x26"}, None),
    "losing": ({PLAIN: "0+24x30", DECODE: "0+30x30"}, "SpeculationIsLosing"),
    "paying": ({PLAIN: "0+60x30", DECODE: "0+30x30"}, None),
    "losing on little work": ({PLAIN: "0+0.5x30", DECODE: "0+1x30"}, None),
    "idle": ({PLAIN: "5x30", DECODE: "9x30"}, None),
    "growing queue": ({"num_requests_waiting": "0+1x30"}, "QueueIsGrowing"),
    "steady queue": ({"num_requests_waiting": "6x30"}, None),
    "burst that drains": ({"num_requests_waiting": "0x22 20 16 12 8 4 0 0 0"}, None),
    "restarting": ({"model_restarts_total": "0x24 1+1x5"}, "ModelKeepsRestarting"),
    "one restart": ({"model_restarts_total": "0x24 1x5"}, None),
}

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@needs_promtool
def test_promtool_passes_the_rules_and_the_scrape_config():
    promtool("check", "rules", "--lint-fatal", ALERTS)
    promtool("check", "config", "--syntax-only", ALERTS.with_name("prometheus.yml"))


@needs_promtool
@pytest.mark.parametrize("case", CASES)
def test_an_alert_fires_only_for_its_trouble(case, tmp_path):
    series, alert = CASES[case]
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing", model_name="m"})',
        "eval_time": "30m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    given = []
    for key, values in series.items():
        name, comma, label = key.partition(",")
        selector = f'foredraft_{name}{{model_name="m"{comma}{label}}}'
        given.append({"series": selector, "values": values})
    test = {"interval": "1m", "input_series": given, "promql_expr_test": [firing]}
    (tmp_path / "test.yml").write_text(yaml.dump({"rule_files": [str(ALERTS)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yml")


def test_the_compose_file_mounts_what_the_services_look_for():
    def read(path):
        return yaml.safe_load((DEPLOY / path).read_text())

    services = read("compose.yaml")["services"]
    mounts = dict(
        reversed(volume.split(":")[:2])
        for service in services.values()
        for volume in service["volumes"]
        if volume.startswith("./")
    )
    assert all((DEPLOY / source).is_dir() for source in mounts.values())
    assert (DEPLOY / services["foredraft"]["build"] / "Dockerfile").is_file()

    [provider] = read("grafana/provisioning/dashboards/foredraft.yml")["providers"]
    assert (DEPLOY / mounts[provider["options"]["path"]] / "foredraft.json").is_file()

    [job] = read(f"{mounts['/etc/prometheus']}/prometheus.yml")["scrape_configs"]
    [secret] = services["prometheus"]["secrets"]
    assert job["authorization"]["credentials_file"] == f"/run/secrets/{secret}"
    host = services["foredraft"]["environment"]["FOREDRAFT_ALLOWED_HOSTS"]
    assert job["static_configs"] == [{"targets": [f"{host}:8000"]}]

"""A real Prometheus on the daemon's metrics, with the alerts and the dashboard."""

import json
import math
import re
import shutil
import subprocess
from urllib.parse import urlencode

import yaml

from tests.deploy.tools import DEPLOY, fetch, output, run, running
from tests.e2e.server import free_port, wait_for
from tests.e2e.test_sparse import SPARSE
from tests.paths import ROOT

MONITORING = DEPLOY / "monitoring"
ALERTS = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]


def work(server):
    """Long enough to be sparse, and to be found in the cache."""
    server.ask("/v1/completions", prompt=[1] * 900, max_tokens=4, ignore_eos=True)


def test_promtool_accepts_the_metrics_and_the_manual_has_them(serve, model):
    server = serve(model, "--served-model-name", 'a "name"\\\n')
    work(server)
    text = server.get("/metrics").body.decode()
    # Its linter keeps colons for recording rules, but they are in vLLM's names.
    findings = run("promtool", "check", "metrics", input=text).stderr.splitlines()
    assert [line for line in findings if "should not contain ':'" not in line] == []
    output("promtool", "check", "metrics", input=re.sub(r"\b(vllm|skimd):", r"\1_", text))
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert [name for name in re.findall(r"# TYPE (\S+)", text) if f"`{name}" not in manual] == []


def test_each_alert_fires_in_its_trouble_and_none_without(tmp_path):
    output("promtool", "check", "config", MONITORING / "prometheus.yml")
    # Series of an hour, a sample a minute: in health, and in trouble.
    queue = "vllm:request_queue_time_seconds_bucket"
    cases = {
        "SkimdDown": [("up", "", "1x60", "0x60")],
        "SkimdStalled": [("skimd:engine_stalled_seconds", "", "1x60", "45x60")],
        "SkimdErrors": [("vllm:request_success_total", 'finished_reason="error"', "3x60", "0+1x60")],
        "SkimdQueueFull": [("skimd:http_responses_total", 'status="429"', "3x60", "0+1x60")],
        "SkimdCacheFull": [("vllm:num_preemptions_total", "", "3x60", "0+1x60")],
        "SkimdLongQueue": [
            (queue, 'le="10"', "0+9x60", "0+1x60"),
            (queue, 'le="20"', "0+9x60", "0+9x60"),
            (queue, 'le="+Inf"', "0+9x60", "0+9x60"),
        ],
    }
    assert list(cases) == [rule["alert"] for rule in ALERTS]

    def case(troubled):
        series = [
            {"series": f'{name}{{job="skimd",{labels}}}', "values": bad if alert == troubled else good}
            for alert, inputs in cases.items()
            for name, labels, good, bad in inputs
        ]
        firing = [{"labels": f'{{alertname="{troubled}"}}', "value": 1}] if troubled else []
        expression = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": series,
            "promql_expr_test": [{"expr": expression, "eval_time": "30m", "exp_samples": firing}],
        }

    tests = {"rule_files": [str(MONITORING / "alerts.yml")], "tests": list(map(case, [None, *cases]))}
    (tmp_path / "tests.yml").write_text(json.dumps(tests))
    output("promtool", "test", "rules", tmp_path / "tests.yml")


def test_prometheus_has_data_for_every_panel_and_alert(serve, model, tmp_path):
    server, address = serve(model, *SPARSE), f"127.0.0.1:{free_port()}"
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "200ms"
    (job,) = config["scrape_configs"]
    job["static_configs"] = [{"targets": [f"127.0.0.1:{server.port}"]}]
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    shutil.copy(MONITORING / "alerts.yml", tmp_path)

    def values(expression):
        expression = expression.replace("$__rate_interval", "1m").replace("$instance", ".*")
        reply = json.loads(fetch(f"http://{address}/api/v1/query?{urlencode({'query': expression})}"))
        return [float(series["value"][1]) for series in reply["data"]["result"]]

    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with running(
        "prometheus", *flags, cwd=tmp_path, stderr=subprocess.DEVNULL, ready_url=f"http://{address}/-/ready"
    ):
        wait_for(lambda: values('up{job="skimd"}') == [1], "the first scrape")
        work(server)
        work(server)
        wait_for(lambda: values("vllm:e2e_request_latency_seconds_count") == [2], "a scrape of the work")

        panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
        results = {
            (panel["title"], target["refId"]): values(target["expr"])
            for panel in panels
            for target in panel["targets"]
        }
        results |= {rule["alert"]: values(re.sub(r" (==|>) \d+$", "", rule["expr"])) for rule in ALERTS}
        assert [
            name for name, found in results.items() if not found or not all(map(math.isfinite, found))
        ] == []
        assert 0 < results["Share of blocks read", "A"][0] < 1
        assert 0 < results["Prefix cache hits", "A"][0] < 1
        assert 500 < results["Prompt length", "A"][0] <= 1000

"""No container runs in these tests. They check what can be checked, and run Compose's commands as plain processes."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from headrace.version import VERSION
from headrace_server.cli.serve import serve

ROOT = Path(__file__).parents[2]
NAMESPACES = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


def need(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"{', '.join(missing)} is not installed")


def compose_config(env):
    need("docker-compose")
    command = ["docker-compose", "--env-file", "/dev/null", "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, env={"PATH": os.environ["PATH"]} | env, capture_output=True, text=True)


@pytest.fixture
def secrets():
    return dict(line.split("=") for line in subprocess.check_output([ROOT / "deploy/secrets.sh"], text=True).split())


@pytest.fixture
def compose(secrets):
    done = compose_config(secrets | {"DEMO_EPOCHS": "1"})
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_compose_has_no_default_secret(secrets):
    assert len(set(secrets.values())) == 4
    for name in "RAY_AUTH_TOKEN", "GRAFANA_PASSWORD":
        assert "secrets.sh" in compose_config(secrets | {name: ""}).stderr


def test_compose_names_files_that_exist_and_publishes_on_loopback_only(compose):
    stages = re.findall(r"FROM \S+ AS (\w+)", (ROOT / "deploy/Dockerfile").read_text())
    for name, service in compose["services"].items():
        assert all(Path(each["source"]).exists() for each in service.get("volumes", []) if each["type"] == "bind")
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert "healthcheck" in service or name == "trainer"
        assert "image" in service or service["build"]["target"] in stages
    mounted = {each["target"]: Path(each["source"]) for each in compose["services"]["grafana"]["volumes"]}
    (provider,) = (ROOT / "deploy/grafana/provisioning/dashboards").iterdir()
    assert (mounted[yaml.safe_load(provider.read_text())["providers"][0]["options"]["path"]] / "headrace.json").exists()


def test_the_image_copies_files_that_exist_and_does_not_run_as_root():
    text, allowed = (ROOT / "deploy/Dockerfile").read_text(), (ROOT / ".dockerignore").read_text().split()
    copied = [path for line in re.findall(r"^COPY (.+) \S+$", text, re.MULTILINE) for path in line.split()]
    assert len(copied) > 5 and all((ROOT / path).exists() and f"!{path}" in allowed for path in copied)
    assert [re.findall(r"^USER (.+)", stage, re.MULTILINE) for stage in text.split("FROM base")[1:]] == [["10001"]] * 2


def test_the_manifests_agree_with_each_other_and_with_the_command(secrets):
    folder = ROOT / "deploy/kubernetes"
    names = yaml.safe_load((folder / "kustomization.yaml").read_text())["resources"]
    text = "\n---\n".join((folder / name).read_text() for name in names)
    objects = {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text)}
    assert {("PersistentVolumeClaim", name) for name in re.findall(r"claimName: ([\w-]+)", text)} < set(objects)
    assert set(re.findall(r"(?:key: |/secrets/)(\w+)", text)) < set(secrets)
    assert set(re.findall(r"image: (\S+)", text)) == {f"headrace:{VERSION}"}
    (container,) = objects["Deployment", "headrace"]["spec"]["template"]["spec"]["containers"]
    _, _, head, *flags = container["command"]
    assert ("RayCluster", head.removesuffix("-head-svc:6379")) in objects
    settings = serve.make_context("serve", flags).params
    opened = objects["NetworkPolicy", "headrace"]["spec"]["ingress"][1]["ports"]
    assert [range(each["port"], each.get("endPort", each["port"]) + 1) for each in opened][2] == settings[
        "feeder_ports"
    ]
    assert [each["containerPort"] for each in container["ports"]] == [settings["port"], settings["http_port"]]


def test_the_slurm_script_starts_each_role_on_its_node(tmp_path):
    """Slurm's and Ray's commands are stand-ins here, which only say how they were called."""
    for name, body in {"scontrol": "printf 'a\\nb\\nc\\n'", "srun": 'echo "$4 ${*:6}"', "ray": "true"}.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"SLURM_JOB_NODELIST": "[a-c]", "SLURM_SUBMIT_DIR": str(ROOT), "SLURM_CPUS_PER_TASK": "4"}
    env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    assert sorted(
        subprocess.check_output([ROOT / "deploy/slurm.sh", "--insecure"], env=env, text=True).splitlines()
    ) == [
        "--nodelist=a head",
        "--nodelist=b serve a:6379 --host=0.0.0.0 --insecure",
        "--nodelist=c worker a:6379 --num-cpus=4",
        "trainers connect to b:7070",
    ]


def test_the_commands_of_compose_train_a_model_on_five_hosts(compose, secrets, tmp_path):
    need("unshare", "ip", "prometheus", "promtool")
    if subprocess.run([*NAMESPACES, "ip", "link", "add", "switch", "type", "bridge"], capture_output=True).returncode:
        pytest.skip("this user cannot make network namespaces")

    def here(text):
        text = re.sub(r"(?<![\w/.])/(data|cache|run/secrets|etc/prometheus|prometheus)\b", rf"{tmp_path}/\1", text)
        return text.replace("/app/", f"{ROOT}/")

    for name in "data", "run/secrets":
        (tmp_path / name).mkdir(parents=True)
    for name, secret in compose["secrets"].items():
        (tmp_path / "run/secrets" / name).write_text(secrets[secret["environment"]])
    settings = Path(shutil.copytree(ROOT / "deploy/prometheus", tmp_path / "etc/prometheus")) / "prometheus.yml"
    settings.write_text(here(settings.read_text()))
    services = {
        name: {
            "command": ["prometheus"] * (name == "prometheus") + [here(part) for part in service.get("command") or []],
            "environment": {key: here(value) for key, value in service.get("environment", {}).items()},
            "check": service.get("healthcheck", {}).get("test", [])[1:],
        }
        for name, service in compose["services"].items()
    }
    (tmp_path / "services.json").write_text(json.dumps(services))
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    driver = [*NAMESPACES, sys.executable, Path(__file__).with_name("compose_as_processes.py"), tmp_path]
    done = subprocess.run(driver, env=env, capture_output=True, text=True, timeout=280)
    logs = {path.stem: path.read_text() for path in tmp_path.glob("*.log")}
    assert done.returncode == 0, (done.stderr, logs)
    assert "Padding:" in logs["trainer"] and "Reconnects: 0" in logs["trainer"]
    assert len(set(re.findall(r"is process \d+ on \S+ \((10\.77\.0\.\d)", logs["headrace"]))) == 3

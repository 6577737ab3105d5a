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
from tests.monitoring.support import run_command

ROOT = Path(__file__).parents[2]
TEAMS = "deploy/compose.teams.yml"
NAMESPACES = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


def need(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"{', '.join(missing)} is not installed")


def compose_config(env, *more_files):
    need("docker-compose")
    command = ["docker-compose", "--env-file", "/dev/null"]
    command += [*(f"--file={name}" for name in ("docker-compose.yml", *more_files)), "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, env={"PATH": os.environ["PATH"]} | env, capture_output=True, text=True)


@pytest.fixture
def secrets():
    return dict(line.split("=") for line in subprocess.check_output([ROOT / "deploy/secrets.sh"], text=True).split())


@pytest.fixture(params=[[], [TEAMS]], ids=["shared disk", "teams"])
def compose(secrets, request):
    done = compose_config(secrets | {"DEMO_EPOCHS": "1"}, *request.param)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_compose_has_no_default_secret(secrets):
    assert len(set(secrets.values())) == 5
    for name in "RAY_AUTH_TOKEN", "GRAFANA_PASSWORD", "S3_SECRET_KEY":
        assert "secrets.sh" in compose_config(secrets | {name: ""}, TEAMS).stderr


def test_compose_names_files_that_exist_and_publishes_on_loopback_only(compose):
    stages = re.findall(r"FROM \S+ AS (\w+)", (ROOT / "deploy/Dockerfile").read_text())
    for name, service in compose["services"].items():
        bound = {Path(each["source"]) for each in service.get("volumes", []) if each["type"] == "bind"}
        assert all(path.exists() for path in bound - {ROOT / "users"})  # the operator makes that one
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


@pytest.mark.parametrize("folder", ["kubernetes", "kubernetes-teams"])
def test_the_manifests_agree_with_each_other_and_with_the_command(secrets, folder):
    need("kustomize")
    text = subprocess.check_output(["kustomize", "build", ROOT / "deploy" / folder], text=True)
    objects = {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text)}
    claims = {name for kind, name in objects if kind == "PersistentVolumeClaim"}
    assert set(re.findall(r"claimName: ([\w-]+)", text)) == claims
    assert set(re.findall(r"(?:key: |/secrets/)(\w+)", text)) < set(secrets)
    assert set(re.findall(r"image: (\S+)", text + (ROOT / "deploy/kubernetes/cache-owner.yaml").read_text())) == {
        f"headrace:{VERSION}"
    }
    service = objects["Deployment", "headrace"]["spec"]
    (container,) = service["template"]["spec"]["containers"]
    _, _, head, *flags = container["command"]
    ray = objects["RayCluster", head.removesuffix("-head-svc:6379")]["spec"]
    settings = serve.make_context("serve", flags).params
    opened = objects["NetworkPolicy", "headrace"]["spec"]["ingress"][1]["ports"][2]
    assert range(opened["port"], opened["endPort"] + 1) == settings["feeder_ports"]
    assert [each["containerPort"] for each in container["ports"]] == [settings["port"], settings["http_port"]]
    assert ray["enableInTreeAutoscaling"] and "RAY_AUTH_TOKEN" in [
        each["name"] for each in ray["autoscalerOptions"]["env"]
    ]
    assert "fsGroup" not in text

    on_every_node = [settings[name] for name in ("tls_cert", "tls_key", "local_cache") if settings[name]]
    for group in service, ray["headGroupSpec"], *ray["workerGroupSpecs"]:
        pod = group["template"]["spec"]
        (own,), volumes = pod["containers"], {each["name"]: each for each in pod["volumes"]}
        mounts = {each["mountPath"]: volumes[each["name"]] for each in own["volumeMounts"]}
        needed = [*on_every_node, *settings["data_root"], *[settings["users"] or "/cache"] * (group is service)]
        assert {f"/{Path(path).parts[1]}" for path in needed} <= mounts.keys()
        assert own["envFrom"] == container["envFrom"] and all(len(volume) == 2 for volume in volumes.values())
        if claims:
            assert mounts["/data"]["persistentVolumeClaim"]["readOnly"]
        else:
            assert (
                int(mounts["/cache"]["emptyDir"]["sizeLimit"].removesuffix("G")) * 10**9 > settings["local_cache_size"]
            )
    if folder == "kubernetes-teams":
        assert not claims and settings["cache"].startswith("s3://") and settings["users"]
        assert settings["feeders"] == range(2, 17) and len(settings["feeder_ports"]) > 16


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


def test_the_commands_of_compose_train_a_model_on_separate_hosts(compose, secrets, tmp_path):
    need("unshare", "ip", "prometheus", "promtool", *["weed"] * (has_s3 := "s3" in compose["services"]))
    if subprocess.run([*NAMESPACES, "ip", "link", "add", "switch", "type", "bridge"], capture_output=True).returncode:
        pytest.skip("this user cannot make network namespaces")

    def here(text):
        text = re.sub(
            r"(?<![\w/.])/(data|cache|s3|users|run/secrets|etc/prometheus|prometheus)\b", rf"{tmp_path}/\1", text
        )
        return text.replace("/app/", f"{ROOT}/")

    for name in "data", "run/secrets", "s3", "users", "a-long-folder-for-temporary-files":
        (tmp_path / name).mkdir(parents=True)
    for name, secret in compose["secrets"].items():
        (tmp_path / "run/secrets" / name).write_text(secrets[secret["environment"]])
    entry = run_command(
        "token", "demo", "--data-root", tmp_path / "data", "--token-file", tmp_path / "run/secrets/token"
    )
    (tmp_path / "users/users.yaml").write_text(entry)
    settings = Path(shutil.copytree(ROOT / "deploy/prometheus", tmp_path / "etc/prometheus")) / "prometheus.yml"
    settings.write_text(here(settings.read_text()))
    programs = {"prometheus": ["prometheus"], "s3": ["weed"]}
    services = {
        name: {
            "command": programs.get(name, []) + [here(part) for part in service.get("command") or []],
            "environment": {key: here(value) for key, value in service.get("environment", {}).items()},
            "own_volumes": [here(each["target"]) for each in service.get("volumes", []) if "source" not in each],
            "check": service.get("healthcheck", {}).get("test", [])[1:],
        }
        for name, service in compose["services"].items()
    }
    (tmp_path / "services.json").write_text(json.dumps(services))
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    env |= {
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        "TMPDIR": str(tmp_path / "a-long-folder-for-temporary-files"),
    }
    driver = [*NAMESPACES, sys.executable, Path(__file__).with_name("compose_as_processes.py"), tmp_path]
    done = subprocess.run(driver, env=env, capture_output=True, text=True, timeout=280)
    logs = {path.stem: path.read_text() for path in tmp_path.glob("*.log")}
    assert done.returncode == 0, (done.stderr, logs)
    assert "Padding:" in logs["trainer"] and "Reconnects: 0" in logs["trainer"]
    worker = f"10.77.0.{3 + has_s3}"
    assert set(re.findall(r"is process \d+ on \S+ \((10\.77\.0\.\d)", logs["headrace"])) == {worker}
    assert ("headrace_s3_requests_total" in done.stdout, 'user="demo"' in done.stdout) == (has_s3, has_s3)
    assert any((tmp_path / "cache").iterdir()) != has_s3
    assert not has_s3 or any((tmp_path / "cache-of-ray-worker").iterdir())

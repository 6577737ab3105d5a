"""Runs Compose's services as plain processes, each on a host of its own in a network that leads nowhere.

The test starts this in fresh network, mount and process namespaces, so everything ends when it does.
Arguments: a folder, which holds services.json.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

folder = Path(sys.argv[1])
services = json.loads((folder / "services.json").read_text())
ORDER = [name for name in ("s3", "ray-head", "ray-worker", "headrace", "prometheus", "trainer") if name in services]
addresses = {name: f"10.77.0.{number}" for number, name in enumerate(ORDER, 2)}


def run(line):
    subprocess.run(line.split(), check=True)


def on(name, command):
    """Each host has a Ray folder of its own, and its volumes that have no name."""
    mounts = {"ray": "/tmp/ray"} | {Path(path).name: path for path in services[name]["own_volumes"]}
    lines = [
        f"mkdir -p {folder}/{each}-of-{name} {path}; mount --bind {folder}/{each}-of-{name} {path}"
        for each, path in mounts.items()
    ]
    own = ["sh", "-ec", "; ".join([*lines, 'exec "$@"']), "sh"]
    return {"args": ["ip", "netns", "exec", name, *own, *command], "env": os.environ | services[name]["environment"]}


(folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in addresses.items()))
(folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")  # it refuses at once, where a real one would time out
for name in "hosts", "resolv.conf":
    run(f"mount --bind {folder}/{name} /etc/{name}")
run("mount -t tmpfs none /run")
run("ip link add switch up type bridge")
for number, (name, address) in enumerate(addresses.items()):
    run(f"ip netns add {name}")
    run(f"ip link add link{number} up master switch type veth peer name eth0 netns {name}")
    for line in "link set lo up", "link set eth0 up", f"address add {address}/24 dev eth0":
        run(f"ip -n {name} {line}")
    run(f"ip -n {name} route add default dev eth0")  # Ray finds its own address by the default route

for name in ORDER:
    with (folder / f"{name}.log").open("w") as log:
        process = subprocess.Popen(**on(name, services[name]["command"]), stdout=log, stderr=log)
    deadline = time.monotonic() + 120
    check = services[name]["check"]
    while check and (answer := subprocess.run(**on(name, check), capture_output=True)).returncode:
        assert process.poll() is None and time.monotonic() < deadline, f"{name} is not healthy: {answer.stderr}"
        time.sleep(0.5)
assert process.wait(200) == 0, "the trainer failed"
query = ["promtool", "query", "instant", "http://127.0.0.1:9090", 'headrace_tokens_served_total{run="demo"} > 0']
deadline = time.monotonic() + 30
while b"demo" not in subprocess.run(**on("prometheus", query), capture_output=True).stdout:
    assert time.monotonic() < deadline, "Prometheus did not see the trainer's tokens"
    time.sleep(0.5)
query[-1] = "{__name__=~'headrace_(s3_requests_total|user_sent_bytes_total)'} > 0"
print(subprocess.check_output(**on("prometheus", query), text=True))

"""Lints and validates the Helm chart, then runs the real binary as the chart's pod would.

Usage: check_deploy.py BINARY
"""

import base64
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

import kubernetes_validate  # type: ignore[import-untyped]
import yaml

Json = dict[str, Any]

CHART = Path(__file__).resolve().parent.parent / "deploy" / "tengen"
KUBERNETES_VERSION = "1.33"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_BINARY_BYTES = 60_000_000
PATIENCE_SECONDS = 120
EVERYTHING: Json = {
    "gpus": 4,
    "hfToken": {"existingSecret": "hub"},
    "apiKey": {"value": "key"},
    "apiKeysFile": {"existingSecret": "team"},
    "cache": {"size": "100Gi", "storageClass": "fast"},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "autoscaling": {"enabled": True},
    "drain": {"timeout": 300},
    "extraArgs": ["--max-total-tokens", 4096],
    "extraEnv": [{"name": "LOG_LEVEL", "value": "debug"}],
    "extraVolumes": [{"name": "models", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "models", "mountPath": "/models"}],
    "podLabels": {"team": "search"},
    "serviceAccountName": "models",
    "priorityClassName": "serving",
    "topologySpreadConstraints": [
        {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
    ],
    "runtimeClassName": "nvidia",
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
}


def render(values: Json) -> dict[str, Json]:
    """The chart's objects by kind, linted and checked against Kubernetes' schemas."""
    text = json.dumps(values).encode()
    subprocess.run(["helm", "lint", "--strict", "--quiet", CHART, "-f", "-"], input=text, check=True)
    output = subprocess.check_output(["helm", "template", "chat", CHART, "-f", "-"], input=text)
    objects = {item["kind"]: item for item in yaml.safe_load_all(output) if item}
    for kind, item in objects.items():
        # That one is the Prometheus Operator's own kind, and has no schema here.
        if kind != "ServiceMonitor":
            kubernetes_validate.validate(item, KUBERNETES_VERSION, strict=True)
    return objects


def check_chart() -> None:
    assert set(render({})) == {"Deployment", "Service", "PodDisruptionBudget"}

    objects = render(EVERYTHING)
    assert {"Secret", "PersistentVolumeClaim", "ServiceMonitor", "HorizontalPodAutoscaler"} < set(objects)
    assert "replicas" not in objects["Deployment"]["spec"], "the autoscaler owns the count"
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    server = pod["containers"][0]
    assert server["resources"]["limits"]["nvidia.com/gpu"] == 4
    assert {"--num-shard=4", "--device=cuda", "--graceful-termination-timeout=300"} < set(server["args"])
    assert pod["terminationGracePeriodSeconds"] == 310
    assert server["image"].endswith("-cuda")
    selected = objects["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
    assert selected.items() <= objects["Service"]["metadata"]["labels"].items()
    assert objects["Deployment"]["spec"]["template"]["metadata"]["labels"]["team"] == "search"
    for field in ("serviceAccountName", "priorityClassName", "topologySpreadConstraints"):
        assert pod[field] == EVERYTHING[field]

    for setting, advice in [
        (r"resources.limits.nvidia\.com/gpu=1", "set `gpus`"),
        (r"resources.requests.nvidia\.com/gpu=1", "set `gpus`"),
        ("drain.delay=90", "drain.timeout"),
    ]:
        refusal = subprocess.run(
            ["helm", "template", CHART, "--set", setting], capture_output=True, text=True
        )
        assert refusal.returncode != 0 and advice in refusal.stderr, setting


class Pod:
    """Stands in for the kubelet: folders for volumes, and a process for each container."""

    def __init__(self, objects: dict[str, Json], binary: Path, root: Path) -> None:
        self.spec = objects["Deployment"]["spec"]["template"]["spec"]
        self.secrets = objects["Secret"]["data"]
        self.binary = binary
        self.root = root
        for volume in self.spec["volumes"]:
            (root / volume["name"]).mkdir()

    def start(self, container: Json) -> subprocess.Popen[bytes]:
        mounts = {mount["mountPath"]: str(self.root / mount["name"]) for mount in container["volumeMounts"]}
        environment = {name: value for name, value in os.environ.items() if name.startswith("SSL_")}
        environment |= {"HOME": "/nonexistent", "HOSTNAME": socket.gethostname(), "PORT": "80"}
        environment |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
        for variable in container["env"]:
            if "valueFrom" in variable:
                secret = self.secrets[variable["valueFrom"]["secretKeyRef"]["key"]]
                environment[variable["name"]] = base64.b64decode(secret).decode()
            else:
                value = variable["value"]
                folder, _, file = value.rpartition("/")
                in_mount = f"{mounts[folder]}/{file}" if folder in mounts else value
                environment[variable["name"]] = mounts.get(value, in_mount)

        command = [str(self.binary), *container["args"]]
        if os.geteuid() != 0:
            return subprocess.Popen(command, env=environment, cwd="/")
        user, group = (self.spec["securityContext"][field] for field in ("runAsUser", "fsGroup"))
        for folder in mounts.values():
            subprocess.run(["chown", "-hR", f"{user}:{group}", folder], check=True)
        return subprocess.Popen(command, env=environment, cwd="/", user=user, group=group, extra_groups=[])


def call(url: str, body: Json | None = None, key: str = "") -> tuple[int, bytes]:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(request, timeout=PATIENCE_SECONDS) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()
    except urllib.error.URLError:
        return 0, b""


def wait_for_status(url: str, status: int, server: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while call(url)[0] != status:
        assert server.poll() is None and time.monotonic() < deadline, f"{url} never gave {status}"
        time.sleep(0.05)


def check_pod(binary: Path, root: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    values = {"model": {"id": MODEL}, "apiKey": {"value": "key"}, "port": port, "drain": {"delay": 2}}
    pod = Pod(render(values | {"apiKeysFile": {"existingSecret": "team"}}), binary, root)
    (secret,) = (volume for volume in pod.spec["volumes"] if "secret" in volume)
    (root / secret["name"] / secret["secret"]["items"][0]["path"]).write_text("search:team-key\n")

    # A volume that an earlier pod has filled, which saves downloading the weights again.
    snapshot = Path(subprocess.check_output([binary, "download", "--model-id", MODEL], text=True).strip())
    shutil.copytree(snapshot.parents[1], root / "cache" / "hub" / snapshot.parents[1].name, symlinks=True)
    assert pod.start(pod.spec["initContainers"][0]).wait() == 0
    subprocess.run(["chmod", "-R", "a-w", root / "cache"], check=True)

    container = pod.spec["containers"][0]
    url = f"http://127.0.0.1:{port}"
    startup, readiness, liveness = (
        url + container[f"{probe}Probe"]["httpGet"]["path"] for probe in ("startup", "readiness", "liveness")
    )
    server = pod.start(container)
    try:
        wait_for_status(startup, 200, server)
        assert [call(page)[0] for page in (readiness, liveness, f"{url}/metrics")] == [200] * 3
        chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
        assert call(f"{url}/v1/chat/completions", chat)[0] == 401
        status, answer = call(f"{url}/v1/chat/completions", chat, "key")
        assert status == 200 and b"Paris" in answer, answer
        assert call(f"{url}/info", key="team-key")[0] == 200

        server.terminate()
        wait_for_status(readiness, 503, server)
        assert call(liveness)[0] == 200
        assert server.wait(pod.spec["terminationGracePeriodSeconds"]) == 0
        assert not list((root / "scratch").iterdir()), "the scratch folder was left behind"
    finally:
        server.kill()


def main() -> None:
    check_chart()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        root.chmod(0o755)
        binary = root / "tengen"
        subprocess.run(["install", "--strip", sys.argv[1], binary], check=True)
        size = binary.stat().st_size
        assert size < MAX_BINARY_BYTES, f"the stripped binary has {size} bytes"
        check_pod(binary, root)
    print(f"The chart is valid and its pod serves. The stripped binary has {size / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()

"""The patch for ONAP's chart, applied by the real kubectl to a file. There is no cluster."""

import re
import shlex
import shutil
import subprocess

import yaml

from testbed.collector import free_port
from tests.support import ROOT, need
from tests.ves.support import documented

# This has the shape of the chart's Deployment, with the strategy that Kubernetes fills in.
DEPLOYED = """
apiVersion: apps/v1
kind: Deployment
metadata: {name: onap-dcae-hv-ves-collector}
spec:
  replicas: 1
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 25%, maxUnavailable: 25%}}
  template:
    spec:
      containers:
        - {name: dcae-hv-ves-collector, image: pbtwist, volumeMounts: [{name: settings, mountPath: /app-config}]}
        - {name: filebeat, image: filebeat}
      volumes: [{name: settings, configMap: {name: settings}}]
"""


def test_the_manuals_patch_adds_the_volume_and_recreates_the_pod(tmp_path):
    need(shutil.which("kubectl"), "kubectl")
    (tmp_path / "deployed.yaml").write_text(DEPLOYED)
    applying, patching = map(shlex.split, documented("console", "kubectl", "from-hv-ves.md").splitlines())
    offline = ["--local", "--kubeconfig=/dev/null", f"--server=http://127.0.0.1:{free_port()}", "--output=yaml"]
    command = [
        "kubectl",
        "patch",
        *offline,
        "-f",
        tmp_path / "deployed.yaml",
        "--patch",
        (ROOT / patching[-1]).read_text(),
    ]
    patched = yaml.safe_load(subprocess.run(command, capture_output=True, check=True).stdout)["spec"]

    assert patched["strategy"] == {"type": "Recreate"}
    pod = patched["template"]["spec"]
    collector, _ = pod["containers"]
    volumes = {each["name"]: each for each in pod["volumes"]}
    mounted = {each["mountPath"]: volumes[each["name"]] for each in collector["volumeMounts"]}
    (folder,) = re.findall(r"PBTWIST_VOLUME:-(.*)}", (ROOT / "etc" / "hv-ves" / "entry.sh").read_text())
    claim = yaml.safe_load((ROOT / applying[-1]).read_text())
    assert (collector["image"], mounted.keys()) == ("pbtwist", {"/app-config", folder})
    assert mounted[folder]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert re.search(rf"^USER \d+:{pod['securityContext']['fsGroup']}$", (ROOT / "Dockerfile").read_text(), re.M)

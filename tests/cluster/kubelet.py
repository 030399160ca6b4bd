"""A stand-in for the scheduler and the kubelet, which would change this machine's settings.

It runs the image's program as a process for each pod, with the pod's arguments, variables, volumes,
account and probe, and with a new address each time. It makes no container.
"""

import base64
import contextlib
import itertools
import os
import threading
import time

import httpx
from plane import answers, run

PATCH = {"Content-Type": "application/merge-patch+json"}


class Pod:
    def __init__(self, kubelet, pod):
        plane, spec = kubelet.plane, pod["spec"]
        self.name, self.address = pod["metadata"]["name"], f"10.77.0.{next(kubelet.addresses)}"
        self.url, self.status = f"http://{self.address}:7483", None
        self.is_stopping, self.is_held = False, False
        run("ip", "address", "add", f"{self.address}/24", "dev", "pods")
        (container,) = spec["containers"]
        self.probe = self.url + container["readinessProbe"]["httpGet"]["path"]
        places = {"0.0.0.0": self.address, "$(POD_NAME)": self.name}
        volumes = {it["name"]: it for it in spec["volumes"]}
        env = {"PATH": os.environ["PATH"], "KEIKI_HOST": kubelet.host}
        for mount in container["volumeMounts"]:
            volume = volumes[mount["name"]]
            if "projected" in volume:
                token = plane.kubectl("create", "token", spec["serviceAccountName"]).strip()
                env["KUBECONFIG"] = str(plane.kubeconfig(self.name, token))
            elif "emptyDir" not in volume:
                places[mount["mountPath"]] = str(kubelet.mount(volume))

        def localise(text):
            for inside, outside in places.items():
                text = text.replace(inside, outside)
            return text

        env |= {
            it["name"]: localise(it["value"]) for it in container.get("env", []) if "value" in it
        }
        self.argv = [kubelet.program, *map(localise, container["args"])]
        self.start = lambda: plane.start(self.name, self.argv, env=env)
        self.process = self.start()

    def is_ready(self):
        # A node that is warming its templates listens, and does not answer.
        return answers(self.probe, timeout=60 if self.status == "True" else 1)


class Kubelet:
    def __init__(self, plane, program, host, furnish):
        """`furnish` is called with each new persistent volume."""
        self.plane, self.program, self.host, self.furnish = plane, program, host, furnish
        self.addresses, self.pods = itertools.count(2), {}
        plane.kubectl("create", "-f-", input="{kind: Node, apiVersion: v1, metadata: {name: host}}")
        threading.Thread(target=self.work, daemon=True).start()

    def ready(self, part):
        pods = [it for it in list(self.pods.values()) if part in it.name and it.status == "True"]
        return sorted((it for it in pods if not it.is_stopping), key=lambda it: it.name)

    def mount(self, volume):
        secret = volume.get("secret", {}).get("secretName")
        path = self.plane.work / (secret or volume["persistentVolumeClaim"]["claimName"])
        if not path.exists():
            path.mkdir()
            if secret:
                for name, data in self.plane.api.get(f"/secrets/{secret}").json()["data"].items():
                    (path / name).write_bytes(base64.b64decode(data))
            else:
                self.furnish(path)
                status, bound = f"/persistentvolumeclaims/{path.name}/status", {"phase": "Bound"}
                self.plane.api.patch(
                    status, json={"status": bound}, headers=PATCH
                ).raise_for_status()
        return path

    def work(self):
        while True:
            # The API server may be away.
            with contextlib.suppress(httpx.HTTPError):
                for pod in self.plane.api.get("/pods").raise_for_status().json()["items"]:
                    self.tend(pod)
            time.sleep(0.5)

    def tend(self, pod):
        api, meta = self.plane.api, pod["metadata"]
        path, uid = f"/pods/{meta['name']}", meta["uid"]
        if "nodeName" not in pod["spec"]:
            binding = {"metadata": {"name": meta["name"]}, "target": {"name": "host"}}
            api.post(f"{path}/binding", json=binding).raise_for_status()
        if uid not in self.pods:
            self.pods[uid] = Pod(self, pod)
        own = self.pods[uid]
        is_running = own.process.poll() is None
        if "deletionTimestamp" in meta:
            if not is_running:
                api.delete(path, params={"gracePeriodSeconds": 0}).raise_for_status()
            elif not own.is_stopping:
                own.process.terminate()
            own.is_stopping = True
        elif not is_running and not own.is_held:
            own.process = own.start()
        elif own.status != (now := str(is_running and own.is_ready())):
            conditions, addresses = [{"type": "Ready", "status": now}], [{"ip": own.address}]
            status = {"phase": "Running", "podIP": own.address, "podIPs": addresses}
            body = {"status": status | {"conditions": conditions}}
            api.patch(f"{path}/status", json=body, headers=PATCH).raise_for_status()
            own.status = now

"""A real control plane, on a bridge in this process's own network namespace."""

import json
import secrets
import ssl
import subprocess
import time

import httpx

ADDRESS = "10.77.0.1"
NAMESPACE = "sandboxes"
# No kubelet sends heartbeats here, so nothing may watch for them.
CONTROLLERS = (
    "deployment,disruption,endpointslice,garbagecollector,horizontalpodautoscaling,"
    "replicaset,serviceaccount,statefulset"
)


def run(*argv, **options):
    return subprocess.run(argv, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def until(check, what):
    """The limit only keeps a failure from hanging."""
    end = time.monotonic() + 900
    while not (found := check()):
        assert time.monotonic() < end, f"gave up waiting for {what}"
        time.sleep(0.3)
    return found


def answers(url, **options):
    try:
        return httpx.get(url, **options).is_success
    except httpx.TransportError:
        return False


class Plane:
    def __init__(self, work):
        self.work, self.url, token = work, f"https://{ADDRESS}:6443", secrets.token_hex()
        for line in "link set lo up", "link add pods up type bridge":
            run("ip", *line.split())
        run("ip", "address", "add", f"{ADDRESS}/24", "dev", "pods")
        certify = "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"
        for line in (
            "-subj /CN=ca -keyout ca-key.pem -out ca.pem -addext keyUsage=keyCertSign",
            "-subj /CN=api -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca-key.pem "
            f"-addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{ADDRESS}",
        ):
            run(*certify, *line.split(), cwd=work, stderr=subprocess.DEVNULL)
        (work / "tokens").write_text(f"{token},admin,1,system:masters\n")
        self.config = self.kubeconfig("admin", token)
        self.access = {
            "headers": {"Authorization": f"Bearer {token}"},
            "verify": ssl.create_default_context(cafile=work / "ca.pem"),
        }
        self.api = httpx.Client(base_url=f"{self.url}/api/v1/namespaces/{NAMESPACE}", **self.access)
        self.start("etcd", ["etcd", "--data-dir=etcd"])
        self.start_server()
        options = f"--kubeconfig={self.config} --controllers={CONTROLLERS} --secure-port=0"
        self.start("controllers", f"kube-controller-manager {options} --leader-elect=false".split())
        self.kubectl("create", "namespace", NAMESPACE)

    def start(self, name, argv, **options):
        with open(self.work / f"{name}.log", "a") as log:
            return subprocess.Popen(
                argv, cwd=self.work, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options
            )

    def start_server(self):
        line = f"""kube-apiserver --etcd-servers=http://127.0.0.1:2379 --authorization-mode=RBAC
            --advertise-address={ADDRESS} --service-cluster-ip-range=10.78.0.0/24 --allow-privileged
            --tls-cert-file=cert.pem --tls-private-key-file=key.pem --token-auth-file=tokens
            --service-account-issuer={self.url} --service-account-key-file=key.pem
            --service-account-signing-key-file=key.pem"""
        self.server = self.start("api", line.split())
        until(lambda: answers(f"{self.url}/readyz", **self.access), "the API server")

    def kubeconfig(self, name, token):
        cluster = {"server": self.url, "certificate-authority": str(self.work / "ca.pem")}
        context = {"cluster": "it", "user": "it", "namespace": NAMESPACE}
        parts = {"cluster": cluster, "user": {"token": token}, "context": context}
        config = {f"{kind}s": [{"name": "it", kind: it}] for kind, it in parts.items()}
        path = self.work / f"{name}.kubeconfig"
        path.write_text(json.dumps(config | {"current-context": "it"}))
        return path

    def kubectl(self, *args, **options):
        own = f"--kubeconfig={self.config}", f"--cache-dir={self.work}/kubectl"
        return run("kubectl", *own, *args, **options)

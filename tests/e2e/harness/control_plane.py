"""etcd, the API server, the scheduler and the controller manager."""

import json
import secrets

from tests.e2e.harness.api import Api, ApiError
from tests.e2e.harness.isolation import LOG_DIR, NODE_IP, RUN_DIR, SERVICE_IP, SERVICE_RANGE
from tests.e2e.harness.processes import Daemon, run
from tests.e2e.harness.programs import serves_dra

KEY = RUN_DIR / "server.key"
CERTIFICATE = RUN_DIR / "server.crt"
TOKENS = RUN_DIR / "tokens.csv"
AUDIT_POLICY = RUN_DIR / "audit-policy.json"
AUDIT_LOG = LOG_DIR / "agent-requests.log"
ADMIN_KUBECONFIG = RUN_DIR / "admin.kubeconfig"
AGENT_KUBECONFIG = RUN_DIR / "agent.kubeconfig"
AGENT_USER = "agent"

# Without the node lifecycle controller, a Node that has no kubelet stays schedulable.
CONTROLLERS = (
    *("daemonset", "deployment", "replicaset", "statefulset", "job", "garbagecollector"),
    *("namespace", "serviceaccount", "root-ca-cert-publisher"),
)


def feature_gates(version):
    return "--feature-gates=" + ("DRAConsumableCapacity=true" if serves_dra(version) else "")


def _write_kubeconfig(file, token):
    cluster = {"server": f"https://{SERVICE_IP}", "certificate-authority": str(CERTIFICATE)}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "e2e",
        "contexts": [{"name": "e2e", "context": {"cluster": "e2e", "user": "e2e"}}],
        "clusters": [{"name": "e2e", "cluster": cluster}],
        "users": [{"name": "e2e", "user": {"token": token}}],
    }
    file.write_text(json.dumps(kubeconfig))
    file.chmod(0o600)


def _write_credentials():
    """Write one self-signed key for every purpose, and return the admin's token."""
    run("openssl", "ecparam", "-genkey", "-noout", "-name", "prime256v1", "-out", KEY)
    names = f"subjectAltName=IP:{SERVICE_IP},IP:{NODE_IP},IP:127.0.0.1"
    usage = "keyUsage=digitalSignature,keyCertSign"
    options = ("-subj", "/CN=e2e", "-addext", names, "-addext", usage)
    run("openssl", "req", "-x509", "-key", KEY, "-out", CERTIFICATE, *options)
    admin, agent = secrets.token_hex(), secrets.token_hex()
    TOKENS.write_text(f"{admin},admin,admin,system:masters\n{agent},{AGENT_USER},{AGENT_USER}\n")
    _write_kubeconfig(ADMIN_KUBECONFIG, admin)
    _write_kubeconfig(AGENT_KUBECONFIG, agent)
    return admin


class ApiServer(Daemon):
    """The API server. It listens on the `kubernetes` Service's address, in place of kube-proxy."""

    def __init__(self, version):
        super().__init__(LOG_DIR / "kube-apiserver.log")
        self._version = version
        self.api = Api(CERTIFICATE, _write_credentials())
        rule = {"level": "Metadata", "users": [AGENT_USER], "omitStages": ["RequestReceived"]}
        policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]}
        AUDIT_POLICY.write_text(json.dumps(policy))

    def start(self):
        self.spawn(
            *("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--secure-port=443"),
            *(f"--tls-cert-file={CERTIFICATE}", f"--tls-private-key-file={KEY}"),
            *(f"--service-account-key-file={KEY}", f"--service-account-signing-key-file={KEY}"),
            "--service-account-issuer=https://kubernetes.default.svc",
            *(f"--token-auth-file={TOKENS}", "--authorization-mode=RBAC", "--allow-privileged"),
            *(f"--service-cluster-ip-range={SERVICE_RANGE}", f"--cert-dir={RUN_DIR}"),
            *(f"--audit-policy-file={AUDIT_POLICY}", f"--audit-log-path={AUDIT_LOG}"),
            "--kubelet-preferred-address-types=InternalIP",
            "--disable-admission-plugins=TaintNodesByCondition",
            feature_gates(self._version),
        )
        self.wait_until(self._ready, "the API server to be ready")

    def restart(self):
        self.kill()
        self.start()

    def _ready(self):
        try:
            return self.api.request("GET", "/readyz")
        except (OSError, ApiError):
            return False


def start_etcd():
    etcd = Daemon(LOG_DIR / "etcd.log")
    etcd.spawn("etcd", f"--data-dir={RUN_DIR}/etcd", "--unsafe-no-fsync", "--election-timeout=500")
    etcd.wait_for_log("serving client traffic")
    return etcd


def start_controllers(version, api):
    """Start the scheduler and the controller manager, and return both."""
    common = (
        *(f"--kubeconfig={ADMIN_KUBECONFIG}", "--leader-elect=false", "--secure-port=0"),
        *("--kube-api-qps=500", "--kube-api-burst=500", feature_gates(version)),
    )
    controllers = CONTROLLERS + (("resource-claim-controller",) if serves_dra(version) else ())
    scheduler = Daemon(LOG_DIR / "kube-scheduler.log")
    scheduler.spawn("kube-scheduler", *common)
    controller_manager = Daemon(LOG_DIR / "kube-controller-manager.log")
    controller_manager.spawn(
        *("kube-controller-manager", *common, f"--root-ca-file={CERTIFICATE}"),
        f"--controllers={','.join(controllers)}",
    )
    controller_manager.wait_until(
        lambda: api.get("ServiceAccount", "default") and api.get("ConfigMap", "kube-root-ca.crt"),
        "the default namespace to be usable",
    )
    return scheduler, controller_manager

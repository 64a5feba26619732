image:
  # No image is published. Build the Dockerfile, push it, and name it here.
  repository: numa-device-plugin
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The agent's config file. A change is reloaded without a restart.
config: {}
# Whole configs, by name, for the nodes labelled dra.numa/config=<name>. They replace `config`.
nodeConfigs: {}
# A made-up host to serve in place of the real devices, such as `reference`.
simulate: ""

# The kubelet's --root-dir.
kubeletDir: /var/lib/kubelet
# --root-dir does not move this folder, so it is set by itself.
devicePluginDir: /var/lib/kubelet/device-plugins
cdiDir: /var/run/cdi
nriSocket: /var/run/nri/nri.sock

# Metrics and probes. The agent uses the host's network, so this port must be free on each node.
httpPort: 9479
logFormat: text
# Let the agent label its Node with its devices' model, count and topology.
labelNode: false

deviceClasses:
  # Made only where the cluster serves resource.k8s.io/v1.
  enabled: true
  # Also make the classes of other DRA drivers. Uninstall those drivers first.
  compatibility: false
# Confine each agent's writes to its own node, where the cluster has ValidatingAdmissionPolicy.
admissionPolicy: true

imex:
  # Publish IMEX channels for multi-node NVLink. Needs DRA, and turns on labelNode.
  enabled: false
  resources:
    requests:
      cpu: 10m
      memory: 96Mi

# Both need the Prometheus Operator.
monitoring:
  podMonitor: false
  prometheusRule: false
  # Labels by which your Prometheus selects them.
  labels: {}

# No limits: while the agent is throttled, the kubelet admits no pod on that node.
resources:
  requests:
    cpu: 20m
    memory: 96Mi
priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
podAnnotations: {}

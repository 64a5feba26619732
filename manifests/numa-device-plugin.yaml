# The agent, for Kubernetes 1.29 and later.
# Rendered from chart/ by `python -m tests.e2e.harness.render`. Do not edit.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: numa-device-plugin
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: numa-device-plugin
    app.kubernetes.io/version: "0.1.0"
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: numa-device-plugin
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: numa-device-plugin
    app.kubernetes.io/version: "0.1.0"
data:
  config.yaml: |
    {}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: numa-device-plugin
  labels:
    app.kubernetes.io/name: numa-device-plugin
    app.kubernetes.io/version: "0.1.0"
rules:
  # Its own Node and that node's pods, by field selector.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: numa-device-plugin
  labels:
    app.kubernetes.io/name: numa-device-plugin
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: numa-device-plugin
subjects:
  - kind: ServiceAccount
    name: numa-device-plugin
    namespace: "kube-system"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: numa-device-plugin
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: numa-device-plugin
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: numa-device-plugin
      app.kubernetes.io/component: agent
      dra.numa/config: ""
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # When an old agent stops, the kubelet disconnects whichever agent then has its resources.
      maxSurge: 0
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: numa-device-plugin
        app.kubernetes.io/version: "0.1.0"
        app.kubernetes.io/component: agent
        dra.numa/config: ""
    spec:
      serviceAccountName: numa-device-plugin
      priorityClassName: "system-node-critical"
      # The agent finds the uplink in /proc/net, which shows the reader's own network.
      hostNetwork: true
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          image: "numa-device-plugin:0.1.0"
          imagePullPolicy: IfNotPresent
          # Variables, not flags, so that commands run through kubectl exec get them too.
          env:
            - name: NUMA_DEVICE_PLUGIN_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: NUMA_DEVICE_PLUGIN_CONFIG
              value: /etc/numa-device-plugin/config.yaml
            - name: NUMA_DEVICE_PLUGIN_HOST_ROOT
              value: /host
            - name: NUMA_DEVICE_PLUGIN_KUBELET_DIR
              value: "/var/lib/kubelet"
            - name: NUMA_DEVICE_PLUGIN_DEVICE_PLUGIN_DIR
              value: "/var/lib/kubelet/device-plugins"
            - name: NUMA_DEVICE_PLUGIN_CDI_DIR
              value: "/var/run/cdi"
            - name: NUMA_DEVICE_PLUGIN_NRI_SOCKET
              value: "/var/run/nri/nri.sock"
            - name: NUMA_DEVICE_PLUGIN_HTTP_ADDRESS
              value: ":9479"
            - name: NUMA_DEVICE_PLUGIN_LOG_FORMAT
              value: text
          ports:
            - name: http
              containerPort: 9479
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, because a restart takes the node's devices off offer for a moment.
          # Not httpGet, which would keep killing a sound agent whose port another program has.
          livenessProbe:
            exec:
              command:
                - bash
                - -c
                - |
                  exec 3<>/dev/tcp/127.0.0.1/9479 || exit 0
                  printf 'GET /healthz HTTP/1.0\r\n\r\n' >&3
                  ! grep -qx 'not ok' <&3
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests:
              cpu: 20m
              memory: 96Mi
          securityContext:
            # Nothing less may open the host's devices, which NVML and AMD's KFD files need.
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            # A folder, not a subPath, so that a changed config reaches the running agent.
            - name: config
              mountPath: /etc/numa-device-plugin
              readOnly: true
            - name: tmp
              mountPath: /tmp
            # HostToContainer shows later mounts: a driver's root, or a new pod's network.
            - name: host
              mountPath: /host
              readOnly: true
              mountPropagation: HostToContainer
            - name: kubelet
              mountPath: "/var/lib/kubelet"
              mountPropagation: HostToContainer
            - name: device-plugins
              mountPath: "/var/lib/kubelet/device-plugins"
              mountPropagation: HostToContainer
            - name: cdi
              mountPath: "/var/run/cdi"
              mountPropagation: HostToContainer
            - name: multus
              mountPath: "/var/run/k8s.cni.cncf.io/devinfo/dp"
              mountPropagation: HostToContainer
            - name: netns
              mountPath: "/var/run/netns"
              mountPropagation: HostToContainer
            - name: nri
              mountPath: "/var/run/nri"
              mountPropagation: HostToContainer
      volumes:
        - name: config
          configMap:
            name: numa-device-plugin
        - name: tmp
          emptyDir: {}
        - name: host
          hostPath:
            path: /
            type: Directory
        - name: kubelet
          hostPath:
            path: "/var/lib/kubelet"
            type: Directory
        - name: device-plugins
          hostPath:
            path: "/var/lib/kubelet/device-plugins"
            type: Directory
        - name: cdi
          hostPath:
            path: "/var/run/cdi"
            type: DirectoryOrCreate
        - name: multus
          hostPath:
            path: "/var/run/k8s.cni.cncf.io/devinfo/dp"
            type: DirectoryOrCreate
        - name: netns
          hostPath:
            path: "/var/run/netns"
            type: DirectoryOrCreate
        - name: nri
          hostPath:
            path: "/var/run/nri"
            type: DirectoryOrCreate

{{- if .Values.imex.enabled }}
{{- if not (include "numa.hasDra" .) }}
{{- fail "imex.enabled needs DRA (resource.k8s.io/v1, Kubernetes 1.34 or later). With helm template, pass --kube-version and --api-versions resource.k8s.io/v1." }}
{{- end }}
{{- $name := "numa-device-plugin-controller" }}
{{- include "numa.account" (list . $name) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "numa.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  # This role owns the controller's slices, so that they go when it is uninstalled.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [{{ $name }}]
    verbs: [get]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "numa.labels" . | nindent 4 }}
spec:
  # There is no leader election, so two must never run at once.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: numa-device-plugin
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        {{- include "numa.labels" . | nindent 8 }}
        app.kubernetes.io/component: controller
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      containers:
        - name: controller
          {{- include "numa.image" . | nindent 10 }}
          args: [controller, --owner, {{ $name }}]
          env:
            - name: NUMA_DEVICE_PLUGIN_LOG_FORMAT
              value: {{ .Values.logFormat }}
          {{- with .Values.imex.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{ include "numa.account" (list . "numa-device-plugin") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: numa-device-plugin
  labels:
    {{- include "numa.labels" . | nindent 4 }}
rules:
  # Its own Node and that node's pods, by field selector.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get, list, watch]
  {{- if include "numa.labelsNode" . }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  {{- end }}
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]

{{/* Names are fixed: a cluster has room for one driver called dra.numa. */}}

{{- define "numa.labels" -}}
app.kubernetes.io/name: numa-device-plugin
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "numa.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Not empty when the agent labels its Node. IMEX pools select nodes by those labels. */}}
{{- define "numa.labelsNode" -}}
{{ if or .Values.labelNode .Values.imex.enabled }}true{{ end }}
{{- end }}

{{/* Not empty where DRA is served. helm template claims every API it knows, so ask the version too. */}}
{{- define "numa.hasDra" -}}
{{ if and (.Capabilities.APIVersions.Has "resource.k8s.io/v1") (semverCompare ">=1.34.0-0" .Capabilities.KubeVersion.Version) }}true{{ end }}
{{- end }}

{{/* A ServiceAccount and its binding to the ClusterRole of the same name. Takes (list $ name). */}}
{{- define "numa.account" -}}
{{- $root := index . 0 }}
{{- $name := index . 1 -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels:
    {{- include "numa.labels" $root | nindent 4 }}
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "numa.labels" $root | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ $root.Release.Namespace | quote }}
{{- end }}

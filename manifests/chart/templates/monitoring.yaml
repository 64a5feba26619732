{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: numa-device-plugin
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "numa.labels" . | fromYaml) (.Values.monitoring.labels | default dict) | toYaml | nindent 4 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: numa-device-plugin
      app.kubernetes.io/component: agent
  podMetricsEndpoints:
    - port: http
      # A metric's pod, namespace and container name the device's holder, not the agent.
      honorLabels: true
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
{{- end }}
{{- if .Values.monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: numa-device-plugin
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "numa.labels" . | fromYaml) (.Values.monitoring.labels | default dict) | toYaml | nindent 4 }}
spec:
  {{- .Files.Get "alerts.yaml" | required "the chart has no alerts.yaml" | nindent 2 }}
{{- end }}

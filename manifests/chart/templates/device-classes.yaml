{{- if and .Values.deviceClasses.enabled (include "numa.hasDra" .) }}
{{- $types := dict }}
{{- range list "gaudi" "gpu" "nic" "cpu" "imex-channel" }}
{{- $_ := set $types (printf "%s.dra.numa" .) . }}
{{- end }}
{{- if .Values.deviceClasses.compatibility }}
{{- $types = merge $types (dict "gpu.nvidia.com" "gpu" "imex.nvidia.com" "imex-channel" "dra.cpu" "cpu" "dra.net" "nic") }}
{{- end }}
{{- range $name, $type := $types }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $name }}
  labels:
    {{- include "numa.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "dra.numa" &&
          device.attributes["dra.numa"].type == "{{ $type }}"
          {{- if eq $name "gpu.nvidia.com" }} &&
          device.attributes["dra.numa"].family == "nvidia" &&
          !device.attributes["dra.numa"].partition
          {{- end }}
{{- end }}
{{- end }}

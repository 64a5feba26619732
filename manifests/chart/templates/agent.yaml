{{- $kubeletDir := clean .Values.kubeletDir }}
{{- $hostFolders := dict
  $kubeletDir "kubelet"
  (clean .Values.devicePluginDir) "device-plugins"
  (clean .Values.cdiDir) "cdi"
  (dir .Values.nriSocket) "nri"
  "/var/run/netns" "netns"
  "/var/run/k8s.cni.cncf.io/devinfo/dp" "multus" }}
{{- $nodeConfigs := .Values.nodeConfigs | default dict }}
{{- range $group := prepend (keys $nodeConfigs | sortAlpha) "" }}
{{- $name := printf "numa-device-plugin-%s" $group | trimSuffix "-" }}
{{- $config := ternary (get $nodeConfigs $group) $.Values.config (ne $group "") | default dict | deepCopy }}
{{- if $.Values.imex.enabled }}
{{- $config = mergeOverwrite $config (dict "nvidia" (dict "imex" true)) }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "numa.labels" $ | nindent 4 }}
data:
  config.yaml: |
    {{- toYaml $config | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "numa.labels" $ | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: numa-device-plugin
      app.kubernetes.io/component: agent
      dra.numa/config: {{ $group | quote }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # When an old agent stops, the kubelet disconnects whichever agent then has its resources.
      maxSurge: 0
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        {{- include "numa.labels" $ | nindent 8 }}
        app.kubernetes.io/component: agent
        dra.numa/config: {{ $group | quote }}
      {{- with $.Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: numa-device-plugin
      priorityClassName: {{ $.Values.priorityClassName | quote }}
      # The agent finds the uplink in /proc/net, which shows the reader's own network.
      hostNetwork: true
      enableServiceLinks: false
      {{- with $.Values.nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if $nodeConfigs }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: dra.numa/config
                    {{- if $group }}
                    operator: In
                    values: [{{ $group | quote }}]
                    {{- else }}
                    operator: NotIn
                    values: {{ keys $nodeConfigs | sortAlpha | toJson }}
                    {{- end }}
      {{- end }}
      {{- with $.Values.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: agent
          {{- include "numa.image" $ | nindent 10 }}
          # Variables, not flags, so that commands run through kubectl exec get them too.
          env:
            - name: NUMA_DEVICE_PLUGIN_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: NUMA_DEVICE_PLUGIN_CONFIG
              value: /etc/numa-device-plugin/config.yaml
            {{- if $.Values.simulate }}
            - name: NUMA_DEVICE_PLUGIN_SIMULATE
              value: {{ $.Values.simulate | quote }}
            - name: NUMA_DEVICE_PLUGIN_HOST_ROOT
              value: {{ printf "%s/plugins/dra.numa/simulated" $kubeletDir | quote }}
            {{- else }}
            - name: NUMA_DEVICE_PLUGIN_HOST_ROOT
              value: /host
            {{- end }}
            - name: NUMA_DEVICE_PLUGIN_KUBELET_DIR
              value: {{ $kubeletDir | quote }}
            - name: NUMA_DEVICE_PLUGIN_DEVICE_PLUGIN_DIR
              value: {{ clean $.Values.devicePluginDir | quote }}
            - name: NUMA_DEVICE_PLUGIN_CDI_DIR
              value: {{ clean $.Values.cdiDir | quote }}
            - name: NUMA_DEVICE_PLUGIN_NRI_SOCKET
              value: {{ $.Values.nriSocket | quote }}
            - name: NUMA_DEVICE_PLUGIN_HTTP_ADDRESS
              value: ":{{ $.Values.httpPort }}"
            - name: NUMA_DEVICE_PLUGIN_LOG_FORMAT
              value: {{ $.Values.logFormat }}
            {{- if include "numa.labelsNode" $ }}
            - name: NUMA_DEVICE_PLUGIN_LABEL_NODE
              value: "true"
            {{- end }}
          ports:
            - name: http
              containerPort: {{ $.Values.httpPort }}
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
                  exec 3<>/dev/tcp/127.0.0.1/{{ $.Values.httpPort }} || exit 0
                  printf 'GET /healthz HTTP/1.0\r\n\r\n' >&3
                  ! grep -qx 'not ok' <&3
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          {{- with $.Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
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
            {{- range $path, $volume := $hostFolders }}
            - name: {{ $volume }}
              mountPath: {{ $path | quote }}
              mountPropagation: HostToContainer
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ $name }}
        - name: tmp
          emptyDir: {}
        - name: host
          hostPath:
            path: /
            type: Directory
        {{- range $path, $volume := $hostFolders }}
        - name: {{ $volume }}
          hostPath:
            path: {{ $path | quote }}
            type: {{ has $volume (list "kubelet" "device-plugins") | ternary "Directory" "DirectoryOrCreate" }}
        {{- end }}
{{- end }}

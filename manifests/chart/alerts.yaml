groups:
  - name: numa-device-plugin
    rules:
      - alert: NumaDeviceUnhealthy
        expr: numa_device_plugin_device_healthy == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} {{ $labels.device }} on {{ $labels.instance }} has a fault."
          description: "No new pod gets it. `numa-device-plugin status` on that node gives the reason."
      - alert: NumaDeviceUnhealthyInUse
        expr: >-
          numa_device_plugin_device_holder
          and on (instance, device) numa_device_plugin_device_healthy == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} holds the faulty device {{ $labels.device }}."
          description: "The job may have stalled. Delete the pod, so that its successor gets healthy devices."
      - alert: NumaContainerMisaligned
        expr: numa_device_plugin_container_misaligned == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The devices of {{ $labels.namespace }}/{{ $labels.pod }} are further apart than they need be."
          description: "It may run slowly. The pod's DevicesMisaligned event says what is apart."
      - alert: NumaDevicesFragmented
        expr: numa_device_plugin_fragmentation_ratio >= 0.5
        for: 6h
        labels:
          severity: info
        annotations:
          summary: "The free {{ $labels.resource }} on {{ $labels.instance }} are scattered over NUMA nodes."
          description: "A large pod would be misaligned or refused. Recreate the small pods to pack them."
      - alert: NumaDevicePluginNeedsAttention
        expr: numa_device_plugin_notices > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "The agent on {{ $labels.instance }} has {{ $value }} notices."
          description: "`numa-device-plugin doctor` on that node lists each with its fix."
      - alert: NumaDevicePluginRefusesPods
        expr: increase(numa_device_plugin_rpc_failures_total{method="Allocate"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The agent on {{ $labels.instance }} has refused a pod's devices."
          description: "That pod has failed for good. Its status and the agent's log give the reason."
      - alert: NumaDevicePluginSlow
        expr: >-
          histogram_quantile(0.9, rate(numa_device_plugin_rpc_duration_seconds_bucket[30m])) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.method }} takes over a second on {{ $labels.instance }}."
          description: "Pods start late. Check the agent's CPU share, the node's disk and the API server."
      - alert: NumaDevicePluginDown
        expr: up{job="numa-device-plugin"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer."
          description: "Running pods keep their devices, but new ones may get none. Read the agent's log."

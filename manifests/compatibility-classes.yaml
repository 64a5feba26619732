# Optional: the DeviceClasses of other DRA drivers. Needs 1.34.
# Rendered from chart/ by `python -m tests.e2e.harness.render`. Do not edit.
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: dra.cpu
  labels:
    app.kubernetes.io/name: numa-device-plugin
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "dra.numa" &&
          device.attributes["dra.numa"].type == "cpu"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: dra.net
  labels:
    app.kubernetes.io/name: numa-device-plugin
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "dra.numa" &&
          device.attributes["dra.numa"].type == "nic"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.nvidia.com
  labels:
    app.kubernetes.io/name: numa-device-plugin
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "dra.numa" &&
          device.attributes["dra.numa"].type == "gpu" &&
          device.attributes["dra.numa"].family == "nvidia" &&
          !device.attributes["dra.numa"].partition
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: imex.nvidia.com
  labels:
    app.kubernetes.io/name: numa-device-plugin
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "dra.numa" &&
          device.attributes["dra.numa"].type == "imex-channel"

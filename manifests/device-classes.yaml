# The DeviceClasses that claims name. Needs 1.34.
# Rendered from chart/ by `python -m tests.e2e.harness.render`. Do not edit.
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: cpu.dra.numa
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
  name: gaudi.dra.numa
  labels:
    app.kubernetes.io/name: numa-device-plugin
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "dra.numa" &&
          device.attributes["dra.numa"].type == "gaudi"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.dra.numa
  labels:
    app.kubernetes.io/name: numa-device-plugin
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "dra.numa" &&
          device.attributes["dra.numa"].type == "gpu"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: imex-channel.dra.numa
  labels:
    app.kubernetes.io/name: numa-device-plugin
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "dra.numa" &&
          device.attributes["dra.numa"].type == "imex-channel"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: nic.dra.numa
  labels:
    app.kubernetes.io/name: numa-device-plugin
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "dra.numa" &&
          device.attributes["dra.numa"].type == "nic"

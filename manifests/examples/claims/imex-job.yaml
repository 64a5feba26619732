# Four pods in one NVLink domain. Each has all the GPUs of its node, and they share one IMEX channel.
# Needs imex.yaml, and the nvidia-imex daemon on the nodes.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: imex-job-channel
spec:
  devices:
    requests:
      - name: channel
        exactly:
          deviceClassName: imex-channel.dra.numa
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: imex-job-gpus
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: gpu.dra.numa
            allocationMode: All
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: imex-job
spec:
  replicas: 4
  selector:
    matchLabels:
      app: imex-job
  template:
    metadata:
      labels:
        app: imex-job
    spec:
      resourceClaims:
        - name: channel
          resourceClaimName: imex-job-channel
        - name: gpus
          resourceClaimTemplateName: imex-job-gpus
      containers:
        - name: main
          image: busybox:1.36
          command: [sh, -c, "ls /dev/nvidia*; trap exit TERM; sleep 1d & wait"]
          resources:
            claims:
              - name: channel
              - name: gpus

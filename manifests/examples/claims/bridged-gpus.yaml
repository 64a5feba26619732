# Two GPUs that an NVLink bridge or an XGMI hive joins.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: bridged-gpus
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: gpu.dra.numa
            count: 2
      constraints:
        - matchAttribute: dra.numa/island
---
apiVersion: v1
kind: Pod
metadata:
  name: bridged-gpus
spec:
  restartPolicy: Never
  resourceClaims:
    - name: devices
      resourceClaimTemplateName: bridged-gpus
  containers:
    - name: main
      image: busybox:1.36
      command: [sh, -c, "ls /dev; trap exit TERM; sleep 1d & wait"]
      resources:
        claims:
          - name: devices

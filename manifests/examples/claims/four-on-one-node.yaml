# Four Gaudi cards of one NUMA node. `kubectl logs four-on-one-node` shows which.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: four-on-one-node
spec:
  spec:
    devices:
      requests:
        - name: cards
          exactly:
            deviceClassName: gaudi.dra.numa
            count: 4
      constraints:
        - matchAttribute: resource.kubernetes.io/numaNode
---
apiVersion: v1
kind: Pod
metadata:
  name: four-on-one-node
spec:
  restartPolicy: Never
  resourceClaims:
    - name: devices
      resourceClaimTemplateName: four-on-one-node
  containers:
    - name: main
      image: busybox:1.36
      command: [sh, -c, "env | grep VISIBLE; trap exit TERM; sleep 1d & wait"]
      resources:
        claims:
          - name: devices

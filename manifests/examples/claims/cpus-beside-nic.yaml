# An RDMA NIC and five exclusive CPUs of its NUMA node.
# Needs cpu.enabled, NRI, the gate DRAConsumableCapacity and compatibility-classes.yaml.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: cpus-beside-nic
spec:
  spec:
    devices:
      requests:
        - name: nic
          exactly:
            deviceClassName: dra.net
            selectors:
              - cel:
                  expression: device.attributes["dra.net"].rdma == true
        - name: cpus
          exactly:
            deviceClassName: dra.cpu
            capacity:
              requests:
                dra.cpu/cpu: "5"
      constraints:
        - matchAttribute: dra.net/numaNode
---
apiVersion: v1
kind: Pod
metadata:
  name: cpus-beside-nic
spec:
  restartPolicy: Never
  resourceClaims:
    - name: devices
      resourceClaimTemplateName: cpus-beside-nic
  containers:
    - name: main
      image: busybox:1.36
      command: [sh, -c, "grep Cpus_allowed_list /proc/1/status; trap exit TERM; sleep 1d & wait"]
      resources:
        claims:
          - name: devices
        # The scheduler does not count claimed CPUs against the node's.
        requests:
          cpu: 5

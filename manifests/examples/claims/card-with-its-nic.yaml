# A Gaudi card and the NIC on its PCIe switch.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: card-with-its-nic
spec:
  spec:
    devices:
      requests:
        - name: card
          exactly:
            deviceClassName: gaudi.dra.numa
        - name: nic
          exactly:
            deviceClassName: nic.dra.numa
      constraints:
        - matchAttribute: dra.numa/pcieSwitch
---
apiVersion: v1
kind: Pod
metadata:
  name: card-with-its-nic
spec:
  restartPolicy: Never
  resourceClaims:
    - name: devices
      resourceClaimTemplateName: card-with-its-nic
  containers:
    - name: main
      image: busybox:1.36
      command: [sh, -c, "env | grep -e VISIBLE -e PCIDEVICE; trap exit TERM; sleep 1d & wait"]
      resources:
        claims:
          - name: devices

# A NIC that moves into its pod as net1. Needs NRI, and a pool with moveIntoPod that names the address.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: nic-in-pod
spec:
  spec:
    devices:
      requests:
        - name: nic
          exactly:
            deviceClassName: nic.dra.numa
            selectors:
              - cel:
                  expression: device.attributes["dra.net"].pciAddress == "0000:e5:00.0"
      config:
        - opaque:
            driver: dra.numa # Or dra.net.
            parameters:
              interface:
                name: net1
                addresses: [10.7.0.2/24, "fd00:7::2/64"]
                mtu: 9000

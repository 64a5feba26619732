# A card and the RDMA NIC nearest to it. Ask for both in the same container to have them paired.
apiVersion: v1
kind: Pod
metadata:
  name: card-and-nic
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: busybox:1.36
      command:
        - sh
        - -c
        - |
          echo "HABANA_VISIBLE_DEVICES=$HABANA_VISIBLE_DEVICES"
          echo "PCIDEVICE_RDMA_NIC=$PCIDEVICE_RDMA_NIC"
          ls /dev/infiniband
          trap exit TERM; sleep 1d & wait
      securityContext:
        capabilities:
          add: [IPC_LOCK] # RDMA pins memory.
      resources:
        limits:
          habana.ai/gaudi: 1 # Or nvidia.com/gpu, amd.com/gpu, gpu.intel.com/xe.
          rdma/nic: 1

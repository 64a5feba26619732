# One worker on each of two nodes, with all eight cards. Put in your own image and launcher.
#
# Gaudi's RoCE ports are part of the cards, so no rdma/nic is requested: each card comes with its
# own verbs node. Bring the ports up on the hosts first. The vendor's runtime or hook must be
# installed there, because it is what puts the ports' interfaces into the container.
apiVersion: v1
kind: Service
metadata:
  name: gaudi-job
spec:
  clusterIP: None # Gives each worker the name gaudi-job-<index>.gaudi-job.
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: gaudi-job
---
apiVersion: batch/v1
kind: Job
metadata:
  name: gaudi-job
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      subdomain: gaudi-job
      restartPolicy: Never
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  batch.kubernetes.io/job-name: gaudi-job
      containers:
        - name: worker
          image: busybox:1.36
          command:
            - sh
            - -c
            - |
              echo "worker $JOB_COMPLETION_INDEX meets the others at $MASTER_ADDR:$MASTER_PORT"
              echo "HABANA_VISIBLE_DEVICES=$HABANA_VISIBLE_DEVICES"
              echo "HABANA_VISIBLE_MODULES=$HABANA_VISIBLE_MODULES"
          env:
            - name: MASTER_ADDR
              value: gaudi-job-0.gaudi-job
            - name: MASTER_PORT
              value: "29500"
          securityContext:
            capabilities:
              add: [IPC_LOCK] # RDMA pins memory.
          resources:
            limits:
              habana.ai/gaudi: 8
          volumeMounts:
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        # The processes of one worker talk through shared memory, and the default is only 64 MiB.
        - name: shared-memory
          emptyDir:
            medium: Memory

# Four Gaudi cards of one NUMA node. `kubectl logs four-gaudi` shows which.
apiVersion: v1
kind: Pod
metadata:
  name: four-gaudi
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
          ls /dev/accel
          trap exit TERM; sleep 1d & wait
      resources:
        limits:
          habana.ai/gaudi: 4

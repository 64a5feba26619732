# Merge these settings into the kubelet's config file, then restart the kubelet.
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# Refuse a container whose devices would span more NUMA nodes than their number needs.
topologyManagerPolicy: restricted
# Align each container by itself. With `pod`, all of a pod's containers share the NUMA nodes.
topologyManagerScope: container

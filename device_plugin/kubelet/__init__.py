"""The device-plugin face: one server per resource, registered with the kubelet."""

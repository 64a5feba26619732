apiVersion: v2
name: numa-device-plugin
description: One node agent that gives pods the best-connected accelerators, NICs and CPUs
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"

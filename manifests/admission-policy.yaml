# Confines each agent to its own node. Needs 1.30.
# Rendered from chart/ by `python -m tests.e2e.harness.render`. Do not edit.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: numa-device-plugin-own-slices
  labels:
    app.kubernetes.io/name: numa-device-plugin
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == "system:serviceaccount:kube-system:numa-device-plugin"
  variables:
    # RBAC cannot name "its own node", but a pod's token does.
    - name: ownNode
      expression: request.userInfo.extra[?"authentication.kubernetes.io/node-name"][0].orValue("")
    - name: slice
      expression: 'request.operation == "DELETE" ? oldObject : object'
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        resources: [resourceslices]
        operations: [CREATE, UPDATE, DELETE]
  validations:
    - expression: >-
        variables.slice.spec.driver == "dra.numa" &&
        variables.ownNode != "" &&
        variables.slice.spec.?nodeName.orValue("") == variables.ownNode
      message: the agent may write only the dra.numa slices of its own node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: numa-device-plugin-own-node
  labels:
    app.kubernetes.io/name: numa-device-plugin
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == "system:serviceaccount:kube-system:numa-device-plugin"
  variables:
    # RBAC cannot name "its own node", but a pod's token does.
    - name: ownNode
      expression: request.userInfo.extra[?"authentication.kubernetes.io/node-name"][0].orValue("")
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes]
        operations: [UPDATE]
  validations:
    - expression: object.metadata.name == variables.ownNode && object.spec == oldObject.spec
      message: the agent may change only the metadata of its own node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: numa-device-plugin-own-slices
  labels:
    app.kubernetes.io/name: numa-device-plugin
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: numa-device-plugin-own-slices
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: numa-device-plugin-own-node
  labels:
    app.kubernetes.io/name: numa-device-plugin
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: numa-device-plugin-own-node
  validationActions: [Deny]

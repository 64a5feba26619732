{{- if and .Values.admissionPolicy (.Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy") }}
{{- range $what := list "slices" "node" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: numa-device-plugin-own-{{ $what }}
  labels:
    {{- include "numa.labels" $ | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == "system:serviceaccount:{{ $.Release.Namespace }}:numa-device-plugin"
  variables:
    # RBAC cannot name "its own node", but a pod's token does.
    - name: ownNode
      expression: request.userInfo.extra[?"authentication.kubernetes.io/node-name"][0].orValue("")
  {{- if eq $what "slices" }}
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
  {{- else }}
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes]
        operations: [UPDATE]
  validations:
    - expression: object.metadata.name == variables.ownNode && object.spec == oldObject.spec
      message: the agent may change only the metadata of its own node
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: numa-device-plugin-own-{{ $what }}
  labels:
    {{- include "numa.labels" $ | nindent 4 }}
spec:
  policyName: numa-device-plugin-own-{{ $what }}
  validationActions: [Deny]
{{- end }}
{{- end }}

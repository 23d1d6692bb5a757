# Weir on Kubernetes 1.33 or later: see docs/kubernetes.md. Set the Deployment's image, and the groups in the ConfigMap.
apiVersion: v1
kind: Namespace
metadata: {name: weir-system}
---
# Some clusters, such as GKE's, admit a critical pod only to a namespace that has a quota for its priority class.
apiVersion: v1
kind: ResourceQuota
metadata: {name: weir, namespace: weir-system}
spec:
  hard: {pods: "100"}
  scopeSelector:
    matchExpressions: [{scopeName: PriorityClass, operator: In, values: [system-cluster-critical]}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: weir, namespace: weir-system}
data:
  weir.toml: |
    # A namespace that no group lists is a group of its own.
    # [groups.vision]
    # weight = 2
    # members = ["vision-dev", "vision-prod"]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: weir, namespace: weir-system}
---
# The controller fills in these two. They are made here so that it needs no right to create any.
apiVersion: v1
kind: Secret
metadata: {name: weir, namespace: weir-system}
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: {name: weir, namespace: weir-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: weir, namespace: weir-system}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [weir], verbs: [get, update]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [weir], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: weir, namespace: weir-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: weir}
subjects: [{kind: ServiceAccount, name: weir, namespace: weir-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: weir}
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [pods/eviction, events], verbs: [create]}
  - {apiGroups: [batch], resources: [jobs], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices, resourceclaimtemplates], verbs: [list, watch]}
  - apiGroups: [scheduling.k8s.io, scheduling.x-k8s.io, scheduling.volcano.sh, scheduling.run.ai]
    resources: [podgroups, workloads]
    verbs: [get]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [weir]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: weir}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: weir}
subjects: [{kind: ServiceAccount, name: weir, namespace: weir-system}]
---
apiVersion: v1
kind: Service
metadata: {name: weir, namespace: weir-system}
spec:
  selector: {app: weir}
  ports: [{port: 443, targetPort: webhook}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: weir, namespace: weir-system}
spec:
  replicas: 2
  selector: {matchLabels: {app: weir}}
  template:
    metadata: {labels: {app: weir}}
    spec:
      serviceAccountName: weir
      # While no replica runs, the namespaces that have opted in can make no pod.
      priorityClassName: system-cluster-critical
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: {app: weir}}}
      containers:
        - name: weir
          image: weir:0.1.0
          # The firewall of a private GKE cluster lets the API server reach pods only on ports 443 and 10250.
          args: [kube, --config, /etc/weir/weir.toml, --webhook, "0.0.0.0:10250"]
          ports: [{name: webhook, containerPort: 10250}]
          readinessProbe: {httpGet: {path: /healthz, port: webhook, scheme: HTTPS}}
          # Calls still reach a replica for a moment after it is told to stop, and each that failed would refuse a pod.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          resources: {requests: {cpu: 200m, memory: 256Mi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: config, mountPath: /etc/weir}
            - {name: state, mountPath: /var/lib/weir}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: weir}}
        - {name: state, emptyDir: {}}
        - {name: scratch, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: weir, namespace: weir-system}
spec: {maxUnavailable: 1, selector: {matchLabels: {app: weir}}}
---
# The API server applies the selectors, so other namespaces never depend on Weir. Nor does kube-system, even if
# it is labelled, as Weir cannot start without the pods there.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: weir}
webhooks:
  - name: gate.weir.invalid
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    clientConfig: {service: {name: weir, namespace: weir-system, path: /gate}}
    rules: [{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}]
    namespaceSelector:
      matchLabels: {weir/enabled: "true"}
      matchExpressions: [{key: kubernetes.io/metadata.name, operator: NotIn, values: [weir-system, kube-system]}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: weir}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], resources: [pods, pods/resize], operations: [CREATE, UPDATE]}]
    namespaceSelector:
      matchLabels: {weir/enabled: "true"}
      matchExpressions: [{key: kubernetes.io/metadata.name, operator: NotIn, values: [weir-system, kube-system]}]
  matchConditions:
    # A kubelet makes the mirrors of its static pods.
    - name: not-weir-or-a-kubelet
      expression: >-
        request.userInfo.username != 'system:serviceaccount:weir-system:weir'
        && !request.userInfo.username.startsWith('system:node:')
  variables:
    - name: waits
      expression: oldObject == null || oldObject.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'weir/quota')
    - name: marks
      expression: >-
        [oldObject, object].map(pod, [pod.metadata.?labels[?'weir/preemptible'].orValue('-'),
                                      pod.metadata.?annotations[?'weir/preemptible'].orValue('-')])
    - name: containers
      expression: "[oldObject, object].map(pod, pod.spec.containers + pod.spec.?initContainers.orValue([]))"
    - name: ofDaemonSet
      expression: >-
        [oldObject, object].map(pod, pod != null && pod.metadata.?ownerReferences.orValue([]).exists(owner,
          owner.kind == 'DaemonSet' && owner.?controller.orValue(false)))
  validations:
    # Only the DaemonSet controller and the cluster's administrators may update a DaemonSet's status.
    - expression: >-
        !variables.waits || variables.ofDaemonSet[0] || !variables.ofDaemonSet[1]
        || authorizer.group('apps').resource('daemonsets').subresource('status').namespace(request.namespace).check('update').allowed()
      message: a pod that claims to belong to a DaemonSet would pass Weir's queue; remove its ownerReferences
    - expression: "!variables.waits || object.spec.?nodeName.orValue('') == ''"
      message: a pod that names its node would pass Weir's queue; use a nodeSelector for kubernetes.io/hostname
    - expression: "!variables.waits || object.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'weir/quota')"
      message: only Weir lifts the gate weir/quota; the pod's events say why it waits
    - expression: variables.waits || variables.marks[0] == variables.marks[1]
      message: weir/preemptible cannot change once a pod has been let through
    - expression: >-
        variables.waits || request.?subResource.orValue('') != 'resize'
        || (object.spec.?resources == oldObject.spec.?resources && variables.containers[1].all(new,
          variables.containers[0].exists(old, old.name == new.name && ['cpu', 'memory'].all(name,
            !quantity(new.resources.?requests[?name].orValue('0')).isGreaterThan(quantity(old.resources.?requests[?name].orValue('0')))))))
      message: a pod that grows would pass Weir's queue; replace it with a larger one
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: weir}
spec: {policyName: weir, validationActions: [Deny]}

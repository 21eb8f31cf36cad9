# Routes by prefix and load to the pods of skimd.yaml, through the Gateway API inference extension, on which llm-d
# is built. It needs that extension's CRDs, a Gateway named inference-gateway, and its endpoint picker or llm-d's,
# run with --pool-name skimd behind a Service named skimd-epp. The picker reads vLLM's metrics, which skimd has.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: skimd
spec:
  selector:
    matchLabels: {app: skimd}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: skimd-epp
    port: {number: 9002}
    failureMode: FailOpen # Without the picker, any pod answers.
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: skimd
spec:
  parentRefs:
    - name: inference-gateway
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: skimd}
      timeouts:
        request: 0s # A stream may last long.

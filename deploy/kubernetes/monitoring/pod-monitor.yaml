# For the Prometheus Operator. A pod's annotations cannot carry the API key that /metrics requires.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ctrserve
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: { app.kubernetes.io/name: ctrserve }
  podMetricsEndpoints:
    - port: http
      authorization:
        credentials: { name: ctrserve, key: api-key }

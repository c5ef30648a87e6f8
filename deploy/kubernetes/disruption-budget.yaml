apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ctrserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: ctrserve }

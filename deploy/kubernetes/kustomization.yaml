# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [store.yaml, deployment.yaml, service.yaml, autoscaler.yaml, disruption-budget.yaml]
images:
  - name: ctrserve
    newName: registry.example.com/ctrserve # where you pushed the cpu target
    newTag: 0.2.0

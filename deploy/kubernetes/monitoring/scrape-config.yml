# For a Prometheus without the operator. Mount the secret `ctrserve` in it at /etc/ctrserve.
scrape_configs:
  - job_name: ctrserve
    authorization:
      credentials_file: /etc/ctrserve/api-key
    kubernetes_sd_configs:
      - role: pod
        namespaces: { own_namespace: true }
        selectors: [{ role: pod, label: app.kubernetes.io/name=ctrserve }]

apiVersion: 1
providers:
  - name: ctrserve
    type: file
    options: { path: /etc/grafana/provisioning/dashboards }

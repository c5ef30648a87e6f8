global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: ctrserve
    authorization:
      credentials_file: api-key # empty here; start.sh writes CTRSERVE_API_KEY to a copy
    static_configs:
      - targets: [replica-1:8000, replica-2:8000]
    # Found by name, so that it is no target, and never "down", while its profile is off.
    dns_sd_configs:
      - { names: [replica-gpu], type: A, port: 8000 }

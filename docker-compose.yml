# `docker compose up` makes a demo model and serves it from two replicas, with monitoring.
# docs/deploying.md has the ports, the profiles, and how to serve your own store.
name: ctrserve

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

x-settings: &settings
  CTRSERVE_STORE: /work/demo/store
  CTRSERVE_API_KEY: ${CTRSERVE_API_KEY:-}
  CTRSERVE_WORKERS: ${CTRSERVE_WORKERS:-1}
  CTRSERVE_DRAIN_SECONDS: "2" # the proxy needs half a second to notice

x-replica: &replica
  <<: *confined
  build: { context: ., target: cpu }
  environment: *settings
  volumes: [demo:/work:ro]
  depends_on:
    demo: { condition: service_completed_successfully }
  restart: unless-stopped
  stop_grace_period: 40s # the drain, CTRSERVE_SHUTDOWN_SECONDS (30), and a margin

services:
  demo:
    <<: *confined
    build: { context: ., target: train }
    command: [demo, --out, /work/demo]
    volumes: [demo:/work]
    network_mode: none

  replica-1: *replica
  replica-2: *replica

  proxy:
    <<: *confined
    image: haproxy:3.2-alpine
    command: [haproxy, -f, /etc/ctrserve/haproxy.cfg]
    volumes: [./deploy/haproxy:/etc/ctrserve:ro]
    ports: ["127.0.0.1:${PORT:-8000}:8000"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, http://127.0.0.1:8000/readyz]
      interval: 5s
    depends_on:
      replica-1: { condition: service_healthy }
      replica-2: { condition: service_healthy }
    restart: unless-stopped

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    entrypoint: [sh, /etc/prometheus/start.sh]
    command: [--storage.tsdb.path=/prometheus]
    environment:
      CTRSERVE_API_KEY: ${CTRSERVE_API_KEY:-}
    tmpfs: [/tmp]
    volumes: [./deploy/prometheus:/etc/prometheus:ro, prometheus:/prometheus]
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    restart: unless-stopped

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    environment:
      # Anyone who reaches the port may look, and there is no account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/ctrserve.json
      # It contacts no other host.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    volumes:
      - ./deploy/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - grafana:/var/lib/grafana
    tmpfs: [/tmp]
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    depends_on: [prometheus]
    restart: unless-stopped

  replica-gpu:
    <<: *replica
    profiles: [gpu]
    build: { context: ., target: cuda }
    environment:
      <<: *settings
      CTRSERVE_WORKERS: "0" # one for each CPU; they share one copy of the weights on each GPU
      CTRSERVE_CUDA_GRAPHS: ${CTRSERVE_CUDA_GRAPHS:-true}
    ports: ["127.0.0.1:${GPU_PORT:-8001}:8000"]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  loadtest:
    <<: *confined
    profiles: [loadtest]
    build: { context: ., target: cpu }
    command:
      - loadtest
      - http://proxy:8000/v1/models/demo/score
      - --data=/work/demo/clicks.csv
      - --rows=100
      - --slo-p99-ms=${SLO_P99_MS:-20}
      - --metrics=http://replica-1:8000/metrics
      - --metrics=http://replica-2:8000/metrics
    environment:
      CTRSERVE_API_KEY: ${CTRSERVE_API_KEY:-}
    volumes: [demo:/work:ro]
    healthcheck: { disable: true }
    depends_on:
      proxy: { condition: service_healthy }

volumes:
  demo:
  prometheus:
  grafana:

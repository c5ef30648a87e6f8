# Serve your own store in place of the demo's:
#   STORE=/path/to/store docker compose -f docker-compose.yml -f deploy/compose.store.yml up

x-store: &store
  type: bind
  source: ${STORE:?set STORE to the folder that `ctrserve export` publishes to}
  target: /models
  read_only: true
  bind: { create_host_path: false }

services:
  demo:
    profiles: [demo]
  replica-1:
    environment: { CTRSERVE_STORE: /models }
    volumes: [*store]
    depends_on: !reset {}
  replica-2:
    environment: { CTRSERVE_STORE: /models }
    volumes: [*store]
    depends_on: !reset {}
  replica-gpu:
    environment: { CTRSERVE_STORE: /models }
    volumes: [*store]
    depends_on: !reset {}

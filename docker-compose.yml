# A whole deployment on one machine. docs/deployment.md explains it.
#
#   (umask 077; deploy/secrets.sh > .env)
#   docker compose up --build --scale ray-worker=3
name: headrace

x-node: &node
  build: {context: ., dockerfile: deploy/Dockerfile, target: server}
  init: true
  restart: unless-stopped
  shm_size: 512m
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?run deploy/secrets.sh > .env first}
    HEADRACE_CACHE: /cache
  volumes: ["cache:/cache", "data:/data:ro"]

services:
  ray-head:
    <<: *node
    command: [/app/deploy/node.sh, head]
    healthcheck: &ray-health
      test: [CMD, ray, health-check, --address, "ray-head:6379"]
      interval: 10s
      timeout: 20s
      start_period: 60s

  ray-worker:
    <<: *node
    command: [/app/deploy/node.sh, worker, "ray-head:6379"]
    depends_on: {ray-head: {condition: service_healthy}}
    healthcheck: *ray-health

  headrace:
    <<: *node
    # --insecure: these containers share one machine's private network. Across machines, use TLS.
    command:
      - /app/deploy/node.sh
      - serve
      - ray-head:6379
      - --host=0.0.0.0
      - --insecure
      - --data-root=/data
      - --token-file=/run/secrets/token
      - --status-token-file=/run/secrets/status-token
      - --log-format=json
    depends_on: {ray-head: {condition: service_healthy}}
    secrets: [token, status-token]
    ports: ["127.0.0.1:7070:7070", "127.0.0.1:7071:7071"]
    stop_grace_period: 20s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:7071/readyz')"]
      interval: 5s
      start_period: 90s

  trainer:
    build: {context: ., dockerfile: deploy/Dockerfile, target: trainer}
    init: true
    # The example writes its own data. A real trainer needs no access to the files.
    command: [python, /app/examples/demo.py, "--server=headrace:7070", --folder=/data, "--epochs=${DEMO_EPOCHS:-100}"]
    environment: {HEADRACE_TOKEN_FILE: /run/secrets/token}
    volumes: ["data:/data"]
    secrets: [token]
    depends_on: {headrace: {condition: service_healthy}}

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    secrets: [status-token]
    # It has no published port: it has no password, and it knows the jobs' names.
    healthcheck:
      test: [CMD, promtool, query, instant, "http://127.0.0.1:9090", up]
      interval: 10s

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run deploy/secrets.sh > .env first}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/headrace.json
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on: {prometheus: {condition: service_healthy}}
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      start_period: 60s

secrets:
  token: {environment: HEADRACE_TOKEN}
  status-token: {environment: HEADRACE_STATUS_TOKEN}

volumes: {cache: {}, data: {}, prometheus: {}}

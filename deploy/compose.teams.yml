# Changes docker-compose.yml into a service for several teams: users, a cache in S3, and feeders that scale.
# docs/deployment.md explains it.
#
#   docker compose -f docker-compose.yml -f deploy/compose.teams.yml up --build --scale ray-worker=3
x-keys: &keys
  AWS_ACCESS_KEY_ID: headrace
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?run deploy/secrets.sh > .env first}

x-node: &node
  environment:
    <<: *keys
    AWS_ENDPOINT_URL: http://s3:8333
    HEADRACE_CACHE: s3://headrace/cache
  # A volume without a name is each container's own. It takes the place of the one that they share.
  volumes: [/cache]

services:
  # It stands in for your own object store.
  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    entrypoint: [weed]
    # Only the S3 port asks for a key, so the others stay on loopback.
    command:
      - server
      - -dir=/s3
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=256
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment: *keys
    volumes: ["s3:/s3"]
    healthcheck:
      # It also makes the bucket.
      test:
        - CMD
        - sh
        - -c
        - printf 's3.bucket.create -name headrace\ns3.bucket.list\n' | weed shell -master=127.0.0.1:9333 | grep 'headrace.*size'
      interval: 10s
      start_period: 60s

  ray-head: *node

  ray-worker: *node

  headrace:
    <<: *node
    command:
      - /app/deploy/node.sh
      - serve
      - ray-head:6379
      - --host=0.0.0.0
      - --insecure
      - --local-cache=/cache
      - --local-cache-size=20GB
      - --feeders=2:16
      - --users=/users/users.yaml
      - --status-token-file=/run/secrets/status-token
      - --log-format=json
    # The folder, as a mount of the file alone would miss an editor's new copy of it.
    volumes: [/cache, "./users:/users:ro"]
    depends_on: {s3: {condition: service_healthy}}

volumes: {s3: {}}

# A cluster on one machine. docs/deploying.md says how to make the three secrets, and how to grow it.

x-settings: &settings
  NORMLAB_DATABASE_URL: postgresql://normlab:${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in .env}@postgres:5432/normlab
  NORMLAB_BROKER_URL: redis://:${REDIS_PASSWORD:?set REDIS_PASSWORD in .env}@redis:6379/0
  NORMLAB_STORAGE_URL: ${NORMLAB_STORAGE_URL:-/files}
  # Passed on where they are set.
  NORMLAB_LEASE_SECONDS:
  NORMLAB_WORKER_CORES:
  NORMLAB_WORKER_MEMORY_BYTES:
  NORMLAB_WORKER_MAX_CPU_RUNS:
  NORMLAB_WORKER_BACKEND:
  NORMLAB_NODE_ADDRESS:
  NORMLAB_MAX_OUTPUT_BYTES:
  NORMLAB_CACHE_BYTES:
  NORMLAB_PREDICTION_HOURS:
  NORMLAB_LOG_LEVEL:
  NORMLAB_MAX_SPEC_BYTES:
  NORMLAB_MAX_LAYERS:
  NORMLAB_MAX_NESTING:
  NORMLAB_MAX_RUNS_PER_EXPERIMENT:
  NORMLAB_MAX_EXPERIMENT_BYTES:
  NORMLAB_MAX_EXPERIMENT_LAYERS:
  NORMLAB_MAX_PARAMETERS:
  NORMLAB_MAX_RUN_MEMORY_BYTES:
  NORMLAB_MAX_UPLOAD_BYTES:
  NORMLAB_MAX_UNPACKED_BYTES:
  NORMLAB_MAX_ARCHIVE_ENTRIES:
  NORMLAB_MAX_IMAGE_PIXELS:
  NORMLAB_MAX_SHEET_CELLS:
  NORMLAB_MAX_EVENTS_BYTES:
  NORMLAB_MAX_SERIES_PER_RUN:
  NORMLAB_MAX_POINTS_PER_SERIES:
  NORMLAB_MAX_STATISTICS_PER_RUN:
  NORMLAB_MAX_PREDICTION_CELLS:
  NORMLAB_MAX_QUEUED_PREDICTIONS:
  NORMLAB_MAX_DIRECT_PREDICTION_BYTES:
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_DEFAULT_REGION:
  AWS_ENDPOINT_URL:

x-service: &service
  environment: *settings
  volumes: [files:/files]
  init: true
  restart: unless-stopped
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-worker: &worker
  <<: *service
  # A stopping worker first saves its runs.
  stop_grace_period: 60s
  shm_size: 1gb
  healthcheck:
    test: [CMD, python, -m, normlab_workers.health]
    interval: 30s
    timeout: 20s
    start_period: 120s

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: normlab
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in .env}
    volumes: [database:/var/lib/postgresql/data]
    restart: unless-stopped
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, normlab]
      interval: 3s
      retries: 20

  # It holds only wake-ups, which are sent again, so it needs no volume.
  redis:
    image: redis:7
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?set REDIS_PASSWORD in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set REDIS_PASSWORD in .env}
    restart: unless-stopped
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 3s
      retries: 20

  migrate:
    <<: *service
    build: {context: ., target: api}
    command: [migrate]
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}

  api:
    <<: *service
    build: {context: ., target: api}
    command: [serve, --host, 0.0.0.0, --port, "8000", --workers, "0"]
    environment:
      <<: *settings
      NORMLAB_TOKEN: ${NORMLAB_TOKEN:?set NORMLAB_TOKEN in .env}
      NORMLAB_PROXY_USER_HEADER:
      NORMLAB_PROXY_ADDRESSES:
      NORMLAB_PROXY_ROLE:
      NORMLAB_PROXY_SECRET:
    ports: ["${NORMLAB_PUBLISH:-127.0.0.1:8000}:8000"]
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 10s
      start_period: 20s

  worker:
    <<: *worker
    build:
      context: .
      target: worker
      args: {TORCH_INDEX: "https://download.pytorch.org/whl/cpu"}
    command: [worker, --device, cpu]

  # It runs users' scripts, each as a user of its own. For that it keeps six of root's capabilities.
  script-worker:
    <<: *worker
    profiles: [scripts]
    build:
      context: .
      target: worker
      args: {TORCH_INDEX: "${SCRIPT_TORCH_INDEX-https://download.pytorch.org/whl/cpu}"}
    user: root
    entrypoint:
      - setpriv
      - --reuid=normlab
      - --regid=normlab
      - --init-groups
      - --inh-caps=+setuid,+setgid,+chown,+fowner,+dac_override,+kill
      - --ambient-caps=+setuid,+setgid,+chown,+fowner,+dac_override,+kill
      - normlab
    command: [worker]
    environment:
      <<: *settings
      HOME: /home/normlab
      NORMLAB_RUN_CODE: "1"
      NORMLAB_SCRIPT_DIR: /var/tmp/scripts
      NORMLAB_URL: http://api:8000
    volumes: [files:/files, scripts:/var/tmp]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      target: worker
      args: {TORCH_INDEX: "${GPU_TORCH_INDEX:-}"}
    command: [worker, --device, cuda]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  database:
  files:
  scripts:

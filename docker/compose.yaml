# A Ray head with workers. The head generates Ray's token in a volume that only these services mount.
# No port is published, and the network is internal.
name: fedmia

x-node: &node
  image: fedmia:${FEDMIA_IMAGE:-cpu}
  pull_policy: never
  environment:
    RAY_AUTH_MODE: token
  init: true
  shm_size: 2gb

services:
  head:
    <<: *node
    build:
      context: ..
      dockerfile: docker/${FEDMIA_IMAGE:-cpu}.Dockerfile
    # It scores the trials, so it takes no training.
    entrypoint: [sh, -c]
    command:
      - >-
        ray get-auth-token --generate >/dev/null &&
        exec ray start --block --head --port=6379 --num-cpus=0 --include-dashboard=false
    volumes:
      - token:/home/fedmia/.ray
      - ${FEDMIA_DATA:-data}:/data:ro
      - ${FEDMIA_RESULTS:-results}:/results
    healthcheck:
      test: [CMD, ray, health-check, --address=head:6379]
      interval: 10s
      start_period: 60s

  worker:
    <<: *node
    entrypoint: [ray, start, --block, --address=head:6379]
    volumes:
      - token:/home/fedmia/.ray:ro
    depends_on:
      head:
        condition: service_healthy
    restart: on-failure
    deploy:
      replicas: ${FEDMIA_WORKERS:-2}

networks:
  default:
    internal: true

volumes:
  data:
  results:
  token:

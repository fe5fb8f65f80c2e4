# Give with compose.yaml and FEDMIA_IMAGE=cuda: one worker that holds all of the host's GPUs.
services:
  worker:
    deploy:
      replicas: 1
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

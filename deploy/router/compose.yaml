# Two replicas behind vllm-router. See docs/deploy.md.
name: foredraft-replicas

x-key: &key
  FOREDRAFT_API_KEY: ${FOREDRAFT_API_KEY:?Set FOREDRAFT_API_KEY to a long random text}

x-replica: &replica
  build: ../..
  environment:
    <<: *key
    FOREDRAFT_MODELS: ${FOREDRAFT_MODELS:-smollm2-1.7b}
    FOREDRAFT_ALLOWED_HOSTS: replica-1,replica-2
  volumes:
    - models:/data
  # Longer than the server's 30 s drain.
  stop_grace_period: 100s
  restart: unless-stopped

services:
  # Replicas on one machine must not share cores: their threads would wait on each other.
  replica-1:
    <<: *replica
    cpuset: ${REPLICA_1_CPUS:?Set REPLICA_1_CPUS to the cores of the first replica, such as 0-3}
  replica-2:
    <<: *replica
    cpuset: ${REPLICA_2_CPUS:?Set REPLICA_2_CPUS to the cores of the second replica, such as 4-7}
  router:
    build: .
    command: ["--worker-urls", "http://replica-1:8000", "http://replica-2:8000"]
    environment: *key
    ports:
      - 127.0.0.1:8000:8000
    depends_on: [replica-1, replica-2]
    restart: unless-stopped

volumes:
  models:

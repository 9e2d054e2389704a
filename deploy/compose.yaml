# Foredraft on port 8000, Prometheus on 9090 and Grafana on 3000, all on this machine's loopback.
name: foredraft

services:
  foredraft:
    build: ..
    environment:
      FOREDRAFT_API_KEY: ${FOREDRAFT_API_KEY:?set it to one key of your choice}
      FOREDRAFT_MODELS: ${FOREDRAFT_MODELS:-smollm2-1.7b}
      # The name under which Prometheus calls it.
      FOREDRAFT_ALLOWED_HOSTS: foredraft
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["models:/data"]
    # Longer than 30 s for running requests and 60 s for the disk cache.
    stop_grace_period: 100s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    secrets: [foredraft_api_key]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to a password for the user admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/foredraft.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    restart: unless-stopped

secrets:
  foredraft_api_key:
    environment: FOREDRAFT_API_KEY

volumes:
  models:
  prometheus:
  grafana:

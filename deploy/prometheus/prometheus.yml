global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: foredraft
    # Leave this out for a server that has no key, or that runs with --open-metrics.
    authorization:
      credentials_file: /run/secrets/foredraft_api_key
    static_configs:
      - targets: ["foredraft:8000"]

apiVersion: 1

providers:
  - name: Foredraft
    type: file
    options:
      path: /etc/grafana/dashboards

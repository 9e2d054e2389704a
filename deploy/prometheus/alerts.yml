groups:
  - name: foredraft
    rules:
      - alert: SpeculationIsLosing
        # The second half keeps a few short requests from raising it.
        expr: |
          increase(foredraft_spec_decode_plain_seconds_total[15m])
            / increase(foredraft_spec_decode_decode_seconds_total[15m]) < 0.95
          and increase(foredraft_spec_decode_decode_seconds_total[15m]) > 30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} decodes at {{ $value | humanizePercentage }} of its plain speed"
          description: Set the schedule to measured, or choose another speculative mode.

      - alert: QueueIsGrowing
        # Longer than it was, and never empty meanwhile: a burst that drains does not count.
        expr: |
          delta(foredraft_num_requests_waiting[10m]) >= 3
          and min_over_time(foredraft_num_requests_waiting[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model_name }} arrive faster than they finish
          description: Raise parallel or ctx_size in the recipe, or add a replica.

      - alert: ModelKeepsRestarting
        expr: increase(foredraft_model_restarts_total[15m]) >= 3
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} keeps crashing or hanging"
          description: The server's log gives the cause of each restart.

      - alert: ServerIsDown
        expr: up{job="foredraft"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: The server has stopped, or it refuses Prometheus's key or Host.

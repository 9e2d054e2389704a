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

      - alert: RequestsAreFailing
        # A client's own mistakes do not count. The second half ignores a stray failure.
        expr: |
          sum without (code) (increase(foredraft_request_failures_by_code_total{code=~"overloaded|model_failed|model_load_failed|server_error"}[10m]))
            / (sum without (finished_reason) (increase(foredraft_request_success_total[10m]))
              + increase(foredraft_request_failures_total[10m])) > 0.05
          and sum without (code) (increase(foredraft_request_failures_by_code_total{code=~"overloaded|model_failed|model_load_failed|server_error"}[10m])) >= 3
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model_name }} fail"
          description: foredraft_request_failures_by_code_total and the server's log give the causes.

      - alert: ModelFailsToLoad
        # A model's series begins with its first load, and `increase` cannot see a first value.
        expr: |
          increase(foredraft_model_load_failures_total[15m]) > 0
          or (foredraft_model_load_failures_total > 0
            unless last_over_time(foredraft_model_load_failures_total[1h] offset 15m))
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} failed to load"
          description: The server's log and /v1/stats give the cause.

      - alert: ServerIsDown
        expr: up{job="foredraft"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: The server has stopped, or it refuses Prometheus's key or Host.

groups:
  - name: skimd
    rules:
      - alert: SkimdDown
        expr: up{job="skimd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Its log says why it exited."
      - alert: SkimdStalled
        expr: skimd:engine_stalled_seconds{job="skimd"} > 30
        labels: {severity: critical}
        annotations:
          summary: "A step on {{ $labels.instance }} does not end. Look for Xid errors in the kernel's log."
      - alert: SkimdErrors
        expr: increase(vllm:request_success_total{job="skimd", finished_reason="error"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Requests fail on {{ $labels.instance }}. Its log has the causes."
      - alert: SkimdQueueFull
        expr: rate(skimd:http_responses_total{job="skimd", status="429"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} turns requests away. Add a replica."
      - alert: SkimdCacheFull
        expr: rate(vllm:num_preemptions_total{job="skimd"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} redoes work for lack of KV cache. Add a replica, or lower --max-num-seqs."
      - alert: SkimdLongQueue
        expr: histogram_quantile(0.95, rate(vllm:request_queue_time_seconds_bucket{job="skimd"}[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait over 10 s on {{ $labels.instance }} before they start. Add a replica."

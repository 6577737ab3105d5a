# docs/runbook.md says what to do about each alert, and alerts.test.yml shows each one silent and firing.
groups:
  - name: headrace-runs
    rules:
      - alert: HeadraceTrainersStarved
        expr: |
          sum by (run) (rate(headrace_wait_seconds_total[5m]))
            / sum by (run) (rate(headrace_active_seconds_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The trainers of {{ $labels.run }} wait for data {{ $value | humanizePercentage }} of their time."
          runbook: docs/runbook.md#headracetrainersstarved

      - alert: HeadraceRankStarved
        expr: |
          max by (run, rank) (avg_over_time(headrace_rank_wait_ratio[5m])) > 0.1
            > on (run) group_left 1.5 * sum by (run) (rate(headrace_wait_seconds_total[5m]))
              / sum by (run) (rate(headrace_active_seconds_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.run }} waits for data far more than the others."
          runbook: docs/runbook.md#headracerankstarved

      - alert: HeadraceTrainerBlocked
        expr: max by (run) (headrace_rank_blocked_seconds) > 60
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A trainer of {{ $labels.run }} has had no data for {{ $value | humanizeDuration }}."
          runbook: docs/runbook.md#headracetrainerblocked

      # Only the rank furthest behind, so that a large world raises one alert.
      - alert: HeadraceRankBehind
        expr: topk by (run) (1, max by (run, rank) (headrace_rank_lag_seconds)) > 120
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.run }} is behind the others."
          runbook: docs/runbook.md#headracerankbehind

      - alert: HeadraceRankLost
        expr: max by (run) (headrace_lost_ranks) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has lost {{ $value }} of its ranks, and the others are still connected."
          runbook: docs/runbook.md#headraceranklost

      - alert: HeadraceRunStalled
        expr: |
          sum by (run) (increase(headrace_batches_served_total[15m])) == 0
            and on (run) headrace_trainers > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The trainers of {{ $labels.run }} are connected, and take no batches."
          runbook: docs/runbook.md#headracerunstalled

      - alert: HeadraceMuchPadding
        expr: |
          1 - sum by (run) (rate(headrace_tokens_served_total[15m]))
            / sum by (run) (rate(headrace_slots_served_total[15m])) > 0.3
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $value | humanizePercentage }} of what {{ $labels.run }} computes on is padding."
          runbook: docs/runbook.md#headracemuchpadding

      # Only a weighted mixture is promised at every step. The others come right at the end of an epoch.
      - alert: HeadraceMixtureOff
        expr: |
          max by (run, source) (abs(headrace_mixture_served_ratio - headrace_mixture_asked_ratio)) > 0.05
            and on (run) headrace_run_info{mix="weighted"}
            and on (run) headrace_trainers > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} is not served the share of {{ $labels.source }} that it asks for."
          runbook: docs/runbook.md#headracemixtureoff

      - alert: HeadraceOpeningStuck
        expr: |
          max by (run) (headrace_opening_seconds) > 900
            and on (run) changes(headrace_opening_progress_ratio[15m]) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} is being opened, and makes no progress."
          runbook: docs/runbook.md#headraceopeningstuck

  - name: headrace-server
    rules:
      - alert: HeadraceDown
        expr: up{job="headrace"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus cannot scrape the server at {{ $labels.instance }}."
          runbook: docs/runbook.md#headracedown

      - alert: HeadraceServerRestarting
        expr: changes(process_start_time_seconds{job="headrace"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The server at {{ $labels.instance }} started {{ $value }} times in 30 minutes."
          runbook: docs/runbook.md#headraceserverrestarting

      # A server that is started with `--feeders 0` never had any.
      - alert: HeadraceNoFeeders
        expr: headrace_feeders == 0 and max_over_time(headrace_feeders[1d]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The server at {{ $labels.instance }} has no feeder left, and serves all trainers itself."
          runbook: docs/runbook.md#headracenofeeders

      - alert: HeadraceFeedersRestarting
        expr: sum without (reason) (increase(headrace_feeder_restarts_total{reason!="moved"}[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The feeders of {{ $labels.instance }} keep dying or falling silent."
          runbook: docs/runbook.md#headracefeedersrestarting

      # A faulty job is its author's business, and they are told. These are the operator's.
      - alert: HeadraceCallsRefused
        expr: increase(headrace_refusals_total{reason=~"token|limit|cache|internal"}[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The server at {{ $labels.instance }} keeps refusing calls: {{ $labels.reason }}."
          runbook: docs/runbook.md#headracecallsrefused

      - alert: HeadraceCacheDiskFull
        expr: headrace_cache_free_bytes / headrace_cache_disk_bytes < 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The cache's disk at {{ $labels.instance }} has {{ $value | humanizePercentage }} free."
          runbook: docs/runbook.md#headracecachediskfull

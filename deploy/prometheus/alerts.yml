# Most alerts are findings of the status page that have lasted, and they carry the finding's `kind` and `severity`.
# docs/runbook.md says what to do about each, and alerts.test.yml shows each one silent and firing.
groups:
  - name: headrace-runs
    rules:
      - alert: HeadraceRankLost
        expr: max by (user, run, rank, kind, severity) (headrace_finding{kind=~"crashed|lost|left|silent"})
        for: 1m
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ with $labels.user }}{{ . }}/{{ end }}{{ $labels.run }} is gone: {{ $labels.kind }}."
          runbook: docs/runbook.md#headraceranklost

      - alert: HeadraceRankMissing
        expr: max by (user, run, rank, kind, severity) (headrace_finding{kind="missing"})
        for: 5m
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ with $labels.user }}{{ . }}/{{ end }}{{ $labels.run }} has not connected."
          runbook: docs/runbook.md#headracerankmissing

      - alert: HeadraceTrainerBlocked
        expr: max by (user, run, kind, severity) (headrace_finding{kind="blocked"})
        for: 2m
        annotations:
          summary: "A trainer of {{ with $labels.user }}{{ . }}/{{ end }}{{ $labels.run }} gets no data."
          runbook: docs/runbook.md#headracetrainerblocked

      # Before NCCL's default timeout of 10 minutes ends the ranks that only wait.
      - alert: HeadraceRunStalled
        expr: max by (user, run, rank, kind, severity) (headrace_finding{kind="stalled"})
        for: 5m
        annotations:
          summary: "{{ with $labels.rank }}Rank {{ . }}{{ else }}Every rank{{ end }} of {{ with $labels.user }}{{ . }}/{{ end }}{{ $labels.run }} is connected, and takes no batches."
          runbook: docs/runbook.md#headracerunstalled

      # The next three come and go near their thresholds, so a short gap does not start the wait anew.
      - alert: HeadraceTrainersStarved
        expr: max by (user, run, rank, kind, severity) (max_over_time(headrace_finding{kind="starved", rank=""}[1m]))
        for: 10m
        annotations:
          summary: "The trainers of {{ with $labels.user }}{{ . }}/{{ end }}{{ $labels.run }} wait for data."
          runbook: docs/runbook.md#headracetrainersstarved

      - alert: HeadraceRankStarved
        expr: max by (user, run, rank, kind, severity) (max_over_time(headrace_finding{kind="starved", rank!=""}[1m]))
        for: 10m
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ with $labels.user }}{{ . }}/{{ end }}{{ $labels.run }} waits for data, and most ranks do not."
          runbook: docs/runbook.md#headracerankstarved

      - alert: HeadraceRankBehind
        expr: max by (user, run, rank, kind, severity) (max_over_time(headrace_finding{kind="behind"}[1m]))
        for: 10m
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ with $labels.user }}{{ . }}/{{ end }}{{ $labels.run }} is slower than the others."
          runbook: docs/runbook.md#headracerankbehind

      - alert: HeadraceZeroRate
        expr: max by (user, run, rank, kind, severity) (headrace_finding{kind="zero_rate"})
        for: 5m
        annotations:
          summary: "The schedule of {{ with $labels.user }}{{ . }}/{{ end }}{{ $labels.run }} leaves its learning rate at 0."
          runbook: docs/runbook.md#headracezerorate

      - alert: HeadraceBrokenRows
        expr: max by (user, run, rank, kind, severity) (headrace_finding{kind="broken_rows"})
        for: 5m
        annotations:
          summary: "Over 1% of the rows of {{ with $labels.user }}{{ . }}/{{ end }}{{ $labels.run }} are broken."
          runbook: docs/runbook.md#headracebrokenrows

      - alert: HeadraceMuchPadding
        expr: max by (user, run, rank, kind, severity) (headrace_finding{kind="much_padding"})
        for: 30m
        annotations:
          summary: "Over 30% of what {{ with $labels.user }}{{ . }}/{{ end }}{{ $labels.run }} computes on is padding."
          runbook: docs/runbook.md#headracemuchpadding

      - alert: HeadraceMixtureOff
        expr: max by (user, run, rank, kind, severity) (headrace_finding{kind="mixture"})
        for: 30m
        annotations:
          summary: "{{ with $labels.user }}{{ . }}/{{ end }}{{ $labels.run }} is not served the mixture that it asks for."
          runbook: docs/runbook.md#headracemixtureoff

      - alert: HeadraceOpeningStuck
        expr: max by (user, run, rank, kind, severity) (headrace_finding{kind="opening_stuck"})
        for: 5m
        annotations:
          summary: "{{ with $labels.user }}{{ . }}/{{ end }}{{ $labels.run }} is being opened, and makes no progress."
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

      # A faulty job is its author's business, and they are told. These are the operator's.
      - alert: HeadraceCallsRefused
        expr: increase(headrace_refusals_total{reason=~"token|limit|cache|internal"}[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The server at {{ $labels.instance }} keeps refusing calls: {{ $labels.reason }}."
          runbook: docs/runbook.md#headracecallsrefused

      - alert: HeadraceNoFeeders
        expr: headrace_finding{kind="no_feeders"}
        for: 5m
        annotations:
          summary: "The server at {{ $labels.instance }} has no feeder left, and serves all trainers itself."
          runbook: docs/runbook.md#headracenofeeders

      - alert: HeadraceFeedersRestarting
        expr: headrace_finding{kind="feeders_restarting"}
        for: 1m
        annotations:
          summary: "The feeders of {{ $labels.instance }} keep dying or falling silent."
          runbook: docs/runbook.md#headracefeedersrestarting

      - alert: HeadraceCacheDiskFull
        expr: headrace_finding{kind="cache_disk"}
        for: 10m
        annotations:
          summary: "The cache's disk at {{ $labels.instance }} has less than 5% free."
          runbook: docs/runbook.md#headracecachediskfull

      - alert: HeadraceLocalCacheFailing
        expr: headrace_finding{kind="local_cache"}
        for: 20m
        annotations:
          summary: "A machine of {{ $labels.instance }} cannot write to its local cache."
          runbook: docs/runbook.md#headracelocalcachefailing

      - alert: HeadraceUsersFileBroken
        expr: headrace_finding{kind="users_file"}
        for: 2m
        annotations:
          summary: "The users file of {{ $labels.instance }} is faulty, so its changes are not in force."
          runbook: docs/runbook.md#headraceusersfilebroken

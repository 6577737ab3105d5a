# promtool test rules alerts.test.yml
# Each test has a case that must fire beside others that must not, and looks once before the alert is due.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: The finding `crashed` fires if it lasts, and not if it passes
    interval: 1m
    input_series:
      - {series: 'headrace_finding{user="ana", run="lm", kind="crashed", severity="critical", rank="1"}', values: 1x3}
      - {series: 'headrace_finding{user="ana", run="brief", kind="crashed", severity="critical", rank="1"}', values: 1 stale}
    alert_rule_test:
      - {alertname: HeadraceRankLost, eval_time: 0m, exp_alerts: []}
      - alertname: HeadraceRankLost
        eval_time: 1m
        exp_alerts:
          - exp_labels: {user: ana, run: lm, kind: crashed, severity: critical, rank: "1"}
            exp_annotations:
              summary: "Rank 1 of ana/lm is gone: crashed."
              runbook: docs/runbook.md#headraceranklost

  - name: The finding `missing` fires if it lasts, and not if it passes
    interval: 1m
    input_series:
      - {series: 'headrace_finding{user="ana", run="lm", kind="missing", severity="critical", rank="1"}', values: 1x7}
      - {series: 'headrace_finding{user="ana", run="brief", kind="missing", severity="critical", rank="1"}', values: 1x2 stale}
    alert_rule_test:
      - {alertname: HeadraceRankMissing, eval_time: 4m, exp_alerts: []}
      - alertname: HeadraceRankMissing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {user: ana, run: lm, kind: missing, severity: critical, rank: "1"}
            exp_annotations:
              summary: "Rank 1 of ana/lm has not connected."
              runbook: docs/runbook.md#headracerankmissing

  - name: The finding `blocked` fires if it lasts, and not if it passes
    interval: 1m
    input_series:
      - {series: 'headrace_finding{user="ana", run="lm", kind="blocked", severity="critical", rank="1"}', values: 1x4}
      - {series: 'headrace_finding{user="ana", run="brief", kind="blocked", severity="critical", rank="1"}', values: 1 stale}
    alert_rule_test:
      - {alertname: HeadraceTrainerBlocked, eval_time: 1m, exp_alerts: []}
      - alertname: HeadraceTrainerBlocked
        eval_time: 2m
        exp_alerts:
          - exp_labels: {user: ana, run: lm, kind: blocked, severity: critical}
            exp_annotations:
              summary: "A trainer of ana/lm gets no data."
              runbook: docs/runbook.md#headracetrainerblocked

  - name: The finding `stalled` fires if it lasts, and not if it passes
    interval: 1m
    input_series:
      - {series: 'headrace_finding{user="ana", run="lm", kind="stalled", severity="critical", rank="1"}', values: 1x12}
      - {series: 'headrace_finding{user="ana", run="brief", kind="stalled", severity="critical", rank="1"}', values: 1x3 stale}
    alert_rule_test:
      - {alertname: HeadraceRunStalled, eval_time: 4m, exp_alerts: []}
      - alertname: HeadraceRunStalled
        eval_time: 5m
        exp_alerts:
          - exp_labels: {user: ana, run: lm, kind: stalled, severity: critical, rank: "1"}
            exp_annotations:
              summary: "Rank 1 of ana/lm is connected, and takes no batches."
              runbook: docs/runbook.md#headracerunstalled

  - name: The finding `starved` fires if it lasts, and not if it passes
    interval: 1m
    input_series:
      - {series: 'headrace_finding{user="ana", run="lm", kind="starved", severity="warning"}', values: 1x12}
      - {series: 'headrace_finding{user="ana", run="brief", kind="starved", severity="warning"}', values: 1x7 stale}
    alert_rule_test:
      - {alertname: HeadraceTrainersStarved, eval_time: 9m, exp_alerts: []}
      - alertname: HeadraceTrainersStarved
        eval_time: 10m
        exp_alerts:
          - exp_labels: {user: ana, run: lm, kind: starved, severity: warning}
            exp_annotations:
              summary: "The trainers of ana/lm wait for data."
              runbook: docs/runbook.md#headracetrainersstarved

  - name: The finding `starved` of one rank fires if it lasts, and not if it passes
    interval: 1m
    input_series:
      - {series: 'headrace_finding{user="ana", run="lm", kind="starved", severity="warning", rank="1"}', values: 1x12}
      - {series: 'headrace_finding{user="ana", run="brief", kind="starved", severity="warning", rank="1"}', values: 1x7 stale}
    alert_rule_test:
      - {alertname: HeadraceRankStarved, eval_time: 9m, exp_alerts: []}
      - alertname: HeadraceRankStarved
        eval_time: 10m
        exp_alerts:
          - exp_labels: {user: ana, run: lm, kind: starved, severity: warning, rank: "1"}
            exp_annotations:
              summary: "Rank 1 of ana/lm waits for data, and most ranks do not."
              runbook: docs/runbook.md#headracerankstarved

  - name: The finding `behind` fires if it lasts, and not if it passes
    interval: 1m
    input_series:
      - {series: 'headrace_finding{user="ana", run="lm", kind="behind", severity="warning", rank="1"}', values: 1x12}
      - {series: 'headrace_finding{user="ana", run="brief", kind="behind", severity="warning", rank="1"}', values: 1x7 stale}
    alert_rule_test:
      - {alertname: HeadraceRankBehind, eval_time: 9m, exp_alerts: []}
      - alertname: HeadraceRankBehind
        eval_time: 10m
        exp_alerts:
          - exp_labels: {user: ana, run: lm, kind: behind, severity: warning, rank: "1"}
            exp_annotations:
              summary: "Rank 1 of ana/lm is slower than the others."
              runbook: docs/runbook.md#headracerankbehind

  - name: The finding `zero_rate` fires if it lasts, and not if it passes
    interval: 1m
    input_series:
      - {series: 'headrace_finding{user="ana", run="lm", kind="zero_rate", severity="warning"}', values: 1x7}
      - {series: 'headrace_finding{user="ana", run="brief", kind="zero_rate", severity="warning"}', values: 1x2 stale}
    alert_rule_test:
      - {alertname: HeadraceZeroRate, eval_time: 4m, exp_alerts: []}
      - alertname: HeadraceZeroRate
        eval_time: 5m
        exp_alerts:
          - exp_labels: {user: ana, run: lm, kind: zero_rate, severity: warning}
            exp_annotations:
              summary: "The schedule of ana/lm leaves its learning rate at 0."
              runbook: docs/runbook.md#headracezerorate

  - name: The finding `broken_rows` fires if it lasts, and not if it passes
    interval: 1m
    input_series:
      - {series: 'headrace_finding{user="ana", run="lm", kind="broken_rows", severity="warning"}', values: 1x7}
      - {series: 'headrace_finding{user="ana", run="brief", kind="broken_rows", severity="warning"}', values: 1x2 stale}
    alert_rule_test:
      - {alertname: HeadraceBrokenRows, eval_time: 4m, exp_alerts: []}
      - alertname: HeadraceBrokenRows
        eval_time: 5m
        exp_alerts:
          - exp_labels: {user: ana, run: lm, kind: broken_rows, severity: warning}
            exp_annotations:
              summary: "Over 1% of the rows of ana/lm are broken."
              runbook: docs/runbook.md#headracebrokenrows

  - name: The finding `much_padding` fires if it lasts, and not if it passes
    interval: 1m
    input_series:
      - {series: 'headrace_finding{user="ana", run="lm", kind="much_padding", severity="info"}', values: 1x32}
      - {series: 'headrace_finding{user="ana", run="brief", kind="much_padding", severity="info"}', values: 1x27 stale}
    alert_rule_test:
      - {alertname: HeadraceMuchPadding, eval_time: 29m, exp_alerts: []}
      - alertname: HeadraceMuchPadding
        eval_time: 30m
        exp_alerts:
          - exp_labels: {user: ana, run: lm, kind: much_padding, severity: info}
            exp_annotations:
              summary: "Over 30% of what ana/lm computes on is padding."
              runbook: docs/runbook.md#headracemuchpadding

  - name: The finding `mixture` fires if it lasts, and not if it passes
    interval: 1m
    input_series:
      - {series: 'headrace_finding{user="ana", run="lm", kind="mixture", severity="warning"}', values: 1x32}
      - {series: 'headrace_finding{user="ana", run="brief", kind="mixture", severity="warning"}', values: 1x27 stale}
    alert_rule_test:
      - {alertname: HeadraceMixtureOff, eval_time: 29m, exp_alerts: []}
      - alertname: HeadraceMixtureOff
        eval_time: 30m
        exp_alerts:
          - exp_labels: {user: ana, run: lm, kind: mixture, severity: warning}
            exp_annotations:
              summary: "ana/lm is not served the mixture that it asks for."
              runbook: docs/runbook.md#headracemixtureoff

  - name: The finding `opening_stuck` fires if it lasts, and not if it passes
    interval: 1m
    input_series:
      - {series: 'headrace_finding{user="ana", run="lm", kind="opening_stuck", severity="warning"}', values: 1x7}
      - {series: 'headrace_finding{user="ana", run="brief", kind="opening_stuck", severity="warning"}', values: 1x2 stale}
    alert_rule_test:
      - {alertname: HeadraceOpeningStuck, eval_time: 4m, exp_alerts: []}
      - alertname: HeadraceOpeningStuck
        eval_time: 5m
        exp_alerts:
          - exp_labels: {user: ana, run: lm, kind: opening_stuck, severity: warning}
            exp_annotations:
              summary: "ana/lm is being opened, and makes no progress."
              runbook: docs/runbook.md#headraceopeningstuck

  - name: A server that stays down fires, and one that restarts does not
    interval: 1m
    input_series:
      - {series: 'up{instance="down", job="headrace"}', values: 1 1 0x10}
      - {series: 'up{instance="back", job="headrace"}', values: 1 1 0 1x10}
    alert_rule_test:
      - {alertname: HeadraceDown, eval_time: 2m, exp_alerts: []}
      - alertname: HeadraceDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: down, job: headrace}
            exp_annotations:
              summary: "Prometheus cannot scrape the server at down."
              runbook: docs/runbook.md#headracedown

  - name: Three restarts fire, and one does not
    interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{instance="looping", job="headrace"}', values: 1x4 2x4 3x4 4x10}
      - {series: 'process_start_time_seconds{instance="upgraded", job="headrace"}', values: 1x4 2x20}
    alert_rule_test:
      - {alertname: HeadraceServerRestarting, eval_time: 12m, exp_alerts: []}
      - alertname: HeadraceServerRestarting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: looping, job: headrace}
            exp_annotations:
              summary: "The server at looping started 3 times in 30 minutes."
              runbook: docs/runbook.md#headraceserverrestarting

  - name: Lasting refusals fire, and one wrong token or faulty jobs do not
    interval: 1m
    input_series:
      - {series: 'headrace_refusals_total{instance="full", job="headrace", reason="limit"}', values: 0+5x30}
      - {series: 'headrace_refusals_total{instance="full", job="headrace", reason="job"}', values: 0+5x30}
      - {series: 'headrace_refusals_total{instance="full", job="headrace", reason="token"}', values: 0x10 1x20}
    alert_rule_test:
      - {alertname: HeadraceCallsRefused, eval_time: 10m, exp_alerts: []}
      - alertname: HeadraceCallsRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: full, job: headrace, reason: limit}
            exp_annotations:
              summary: "The server at full keeps refusing calls: limit."
              runbook: docs/runbook.md#headracecallsrefused

  - name: The finding `no_feeders` fires if it lasts, and not if it passes
    interval: 1m
    input_series:
      - {series: 'headrace_finding{instance="a", kind="no_feeders", severity="critical"}', values: 1x7}
      - {series: 'headrace_finding{instance="brief", kind="no_feeders", severity="critical"}', values: 1x2 stale}
    alert_rule_test:
      - {alertname: HeadraceNoFeeders, eval_time: 4m, exp_alerts: []}
      - alertname: HeadraceNoFeeders
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: a, kind: no_feeders, severity: critical}
            exp_annotations:
              summary: "The server at a has no feeder left, and serves all trainers itself."
              runbook: docs/runbook.md#headracenofeeders

  - name: The finding `feeders_restarting` fires if it lasts, and not if it passes
    interval: 1m
    input_series:
      - {series: 'headrace_finding{instance="a", kind="feeders_restarting", severity="warning"}', values: 1x3}
      - {series: 'headrace_finding{instance="brief", kind="feeders_restarting", severity="warning"}', values: 1 stale}
    alert_rule_test:
      - {alertname: HeadraceFeedersRestarting, eval_time: 0m, exp_alerts: []}
      - alertname: HeadraceFeedersRestarting
        eval_time: 1m
        exp_alerts:
          - exp_labels: {instance: a, kind: feeders_restarting, severity: warning}
            exp_annotations:
              summary: "The feeders of a keep dying or falling silent."
              runbook: docs/runbook.md#headracefeedersrestarting

  - name: The finding `cache_disk` fires if it lasts, and not if it passes
    interval: 1m
    input_series:
      - {series: 'headrace_finding{instance="a", kind="cache_disk", severity="warning"}', values: 1x12}
      - {series: 'headrace_finding{instance="brief", kind="cache_disk", severity="warning"}', values: 1x7 stale}
    alert_rule_test:
      - {alertname: HeadraceCacheDiskFull, eval_time: 9m, exp_alerts: []}
      - alertname: HeadraceCacheDiskFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: a, kind: cache_disk, severity: warning}
            exp_annotations:
              summary: "The cache's disk at a has less than 5% free."
              runbook: docs/runbook.md#headracecachediskfull

  - name: The finding `local_cache` fires if it lasts, and not if it passes
    interval: 1m
    input_series:
      - {series: 'headrace_finding{instance="a", kind="local_cache", severity="warning"}', values: 1x22}
      - {series: 'headrace_finding{instance="brief", kind="local_cache", severity="warning"}', values: 1x17 stale}
    alert_rule_test:
      - {alertname: HeadraceLocalCacheFailing, eval_time: 19m, exp_alerts: []}
      - alertname: HeadraceLocalCacheFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, kind: local_cache, severity: warning}
            exp_annotations:
              summary: "A machine of a cannot write to its local cache."
              runbook: docs/runbook.md#headracelocalcachefailing

  - name: The finding `users_file` fires if it lasts, and not if it passes
    interval: 1m
    input_series:
      - {series: 'headrace_finding{instance="a", kind="users_file", severity="warning"}', values: 1x4}
      - {series: 'headrace_finding{instance="brief", kind="users_file", severity="warning"}', values: 1 stale}
    alert_rule_test:
      - {alertname: HeadraceUsersFileBroken, eval_time: 1m, exp_alerts: []}
      - alertname: HeadraceUsersFileBroken
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: a, kind: users_file, severity: warning}
            exp_annotations:
              summary: "The users file of a is faulty, so its changes are not in force."
              runbook: docs/runbook.md#headraceusersfilebroken

# promtool test rules alerts.test.yml
# Each test has a case that must fire beside others that must not, and looks once before the alert is due.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: A run that waits for a fifth of its time fires, and one that waits for a hundredth, or has ended, does not
    interval: 1m
    input_series:
      - {series: 'headrace_wait_seconds_total{run="starved"}', values: 0+12x30}
      - {series: 'headrace_active_seconds_total{run="starved"}', values: 0+60x30}
      - {series: 'headrace_wait_seconds_total{run="fed"}', values: 0+0.6x30}
      - {series: 'headrace_active_seconds_total{run="fed"}', values: 0+60x30}
      - {series: 'headrace_wait_seconds_total{run="ended"}', values: 50x30}
      - {series: 'headrace_active_seconds_total{run="ended"}', values: 60x30}
    alert_rule_test:
      - {alertname: HeadraceTrainersStarved, eval_time: 5m, exp_alerts: []}
      - alertname: HeadraceTrainersStarved
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, run: starved}
            exp_annotations:
              summary: "The trainers of starved wait for data 20% of their time."
              runbook: docs/runbook.md#headracetrainersstarved

  - name: One starved rank of two is named, and ranks that all wait alike are not
    interval: 1m
    input_series:
      - {series: 'headrace_rank_wait_ratio{run="one", rank="0"}', values: 0x30}
      - {series: 'headrace_rank_wait_ratio{run="one", rank="1"}', values: 0.4x30}
      - {series: 'headrace_wait_seconds_total{run="one"}', values: 0+24x30}
      - {series: 'headrace_active_seconds_total{run="one"}', values: 0+120x30}
      - {series: 'headrace_rank_wait_ratio{run="all", rank="0"}', values: 0.4x30}
      - {series: 'headrace_rank_wait_ratio{run="all", rank="1"}', values: 0.4x30}
      - {series: 'headrace_wait_seconds_total{run="all"}', values: 0+48x30}
      - {series: 'headrace_active_seconds_total{run="all"}', values: 0+120x30}
    alert_rule_test:
      - {alertname: HeadraceRankStarved, eval_time: 5m, exp_alerts: []}
      - alertname: HeadraceRankStarved
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, run: one, rank: "1"}
            exp_annotations:
              summary: "Rank 1 of one waits for data far more than the others."
              runbook: docs/runbook.md#headracerankstarved

  - name: A wait that goes on fires, and short waits do not
    interval: 1m
    input_series:
      - {series: 'headrace_rank_blocked_seconds{run="stuck", rank="0"}', values: 0+60x10}
      - {series: 'headrace_rank_blocked_seconds{run="slow", rank="0"}', values: 20x10}
    alert_rule_test:
      - {alertname: HeadraceTrainerBlocked, eval_time: 1m, exp_alerts: []}
      - alertname: HeadraceTrainerBlocked
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, run: stuck}
            exp_annotations:
              summary: "A trainer of stuck has had no data for 4m 0s."
              runbook: docs/runbook.md#headracetrainerblocked

  - name: The rank furthest behind is named, and one that saves a checkpoint is not
    interval: 1m
    input_series:
      - {series: 'headrace_rank_lag_seconds{run="lm", rank="2"}', values: 0+30x20}
      - {series: 'headrace_rank_lag_seconds{run="lm", rank="3"}', values: 0+60x20}
      - {series: 'headrace_rank_lag_seconds{run="saving", rank="0"}', values: 0x10 60 120 180 240 300 0x5}
    alert_rule_test:
      - {alertname: HeadraceRankBehind, eval_time: 5m, exp_alerts: []}
      - alertname: HeadraceRankBehind
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, run: lm, rank: "3"}
            exp_annotations:
              summary: "Rank 3 of lm is behind the others."
              runbook: docs/runbook.md#headracerankbehind

  - name: A rank that stays away fires, and one that comes back does not
    interval: 1m
    input_series:
      - {series: 'headrace_lost_ranks{run="lm"}', values: 0 0 1x10}
      - {series: 'headrace_lost_ranks{run="back"}', values: 0 0 1 0x10}
    alert_rule_test:
      - {alertname: HeadraceRankLost, eval_time: 2m, exp_alerts: []}
      - alertname: HeadraceRankLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, run: lm}
            exp_annotations:
              summary: "lm has lost 1 of its ranks, and the others are still connected."
              runbook: docs/runbook.md#headraceranklost

  - name: Connected trainers that take nothing fire, and a run that goes on or has ended does not
    interval: 1m
    input_series:
      - {series: 'headrace_batches_served_total{run="hung"}', values: 0+10x5 50x40}
      - {series: 'headrace_trainers{run="hung"}', values: 8x46}
      - {series: 'headrace_batches_served_total{run="busy"}', values: 0+10x46}
      - {series: 'headrace_trainers{run="busy"}', values: 8x46}
      - {series: 'headrace_batches_served_total{run="ended"}', values: 50x46}
      - {series: 'headrace_trainers{run="ended"}', values: 0x46}
    alert_rule_test:
      - {alertname: HeadraceRunStalled, eval_time: 20m, exp_alerts: []}
      - alertname: HeadraceRunStalled
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, run: hung}
            exp_annotations:
              summary: "The trainers of hung are connected, and take no batches."
              runbook: docs/runbook.md#headracerunstalled

  - name: Half padding fires, and a little does not
    interval: 1m
    input_series:
      - {series: 'headrace_tokens_served_total{run="loose"}', values: 0+500x60}
      - {series: 'headrace_slots_served_total{run="loose"}', values: 0+1000x60}
      - {series: 'headrace_tokens_served_total{run="tight"}', values: 0+980x60}
      - {series: 'headrace_slots_served_total{run="tight"}', values: 0+1000x60}
    alert_rule_test:
      - {alertname: HeadraceMuchPadding, eval_time: 20m, exp_alerts: []}
      - alertname: HeadraceMuchPadding
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: info, run: loose}
            exp_annotations:
              summary: "50% of what loose computes on is padding."
              runbook: docs/runbook.md#headracemuchpadding

  - name: A weighted run that is off fires, and one that is close, or sequential, does not
    interval: 1m
    input_series:
      - {series: 'headrace_mixture_asked_ratio{run="off", source="code"}', values: 0.5x60}
      - {series: 'headrace_mixture_served_ratio{run="off", source="code"}', values: 0.4x60}
      - {series: 'headrace_run_info{run="off", mix="weighted"}', values: 1x60}
      - {series: 'headrace_trainers{run="off"}', values: 8x60}
      - {series: 'headrace_mixture_asked_ratio{run="close", source="code"}', values: 0.5x60}
      - {series: 'headrace_mixture_served_ratio{run="close", source="code"}', values: 0.49x60}
      - {series: 'headrace_run_info{run="close", mix="weighted"}', values: 1x60}
      - {series: 'headrace_trainers{run="close"}', values: 8x60}
      - {series: 'headrace_mixture_asked_ratio{run="turns", source="code"}', values: 0.5x60}
      - {series: 'headrace_mixture_served_ratio{run="turns", source="code"}', values: 1x60}
      - {series: 'headrace_run_info{run="turns", mix="sequential"}', values: 1x60}
      - {series: 'headrace_trainers{run="turns"}', values: 8x60}
    alert_rule_test:
      - {alertname: HeadraceMixtureOff, eval_time: 20m, exp_alerts: []}
      - alertname: HeadraceMixtureOff
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, run: "off", source: code}
            exp_annotations:
              summary: "off is not served the share of code that it asks for."
              runbook: docs/runbook.md#headracemixtureoff

  - name: An opening that stands still fires, and a long one that moves does not
    interval: 1m
    input_series:
      - {series: 'headrace_opening_seconds{run="stuck"}', values: 0+60x40}
      - {series: 'headrace_opening_progress_ratio{run="stuck"}', values: 0.5x40}
      - {series: 'headrace_opening_seconds{run="large"}', values: 0+60x40}
      - {series: 'headrace_opening_progress_ratio{run="large"}', values: 0+0.01x40}
    alert_rule_test:
      - {alertname: HeadraceOpeningStuck, eval_time: 15m, exp_alerts: []}
      - alertname: HeadraceOpeningStuck
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, run: stuck}
            exp_annotations:
              summary: "stuck is being opened, and makes no progress."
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

  - name: Losing all feeders fires, and never having any does not
    interval: 1m
    input_series:
      - {series: 'headrace_feeders{instance="lost", job="headrace"}', values: 2 2 0x20}
      - {series: 'headrace_feeders{instance="alone", job="headrace"}', values: 0x22}
      - {series: 'headrace_feeders{instance="well", job="headrace"}', values: 2x22}
    alert_rule_test:
      - {alertname: HeadraceNoFeeders, eval_time: 4m, exp_alerts: []}
      - alertname: HeadraceNoFeeders
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: lost, job: headrace}
            exp_annotations:
              summary: "The server at lost has no feeder left, and serves all trainers itself."
              runbook: docs/runbook.md#headracenofeeders

  - name: Feeders that keep dying fire, and those moved to new nodes do not
    interval: 1m
    input_series:
      - {series: 'headrace_feeder_restarts_total{instance="dying", job="headrace", reason="died"}', values: 0x15 1 2 2x5}
      - {series: 'headrace_feeder_restarts_total{instance="dying", job="headrace", reason="silent"}', values: 0x17 1 2x4}
      - {series: 'headrace_feeder_restarts_total{instance="growing", job="headrace", reason="moved"}', values: 0+1x22}
    alert_rule_test:
      - {alertname: HeadraceFeedersRestarting, eval_time: 16m, exp_alerts: []}
      - alertname: HeadraceFeedersRestarting
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, instance: dying, job: headrace}
            exp_annotations:
              summary: "The feeders of dying keep dying or falling silent."
              runbook: docs/runbook.md#headracefeedersrestarting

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

  - name: A disk with 2% free fires, and one with half free does not
    interval: 1m
    input_series:
      - {series: 'headrace_cache_free_bytes{instance="full", job="headrace"}', values: 20x20}
      - {series: 'headrace_cache_disk_bytes{instance="full", job="headrace"}', values: 1000x20}
      - {series: 'headrace_cache_free_bytes{instance="roomy", job="headrace"}', values: 500x20}
      - {series: 'headrace_cache_disk_bytes{instance="roomy", job="headrace"}', values: 1000x20}
    alert_rule_test:
      - {alertname: HeadraceCacheDiskFull, eval_time: 5m, exp_alerts: []}
      - alertname: HeadraceCacheDiskFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: full, job: headrace}
            exp_annotations:
              summary: "The cache's disk at full has 2% free."
              runbook: docs/runbook.md#headracecachediskfull

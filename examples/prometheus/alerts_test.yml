# promtool test rules alerts_test.yml
# Each case lists all the alerts that fire, so it also shows that the others stay quiet.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy cluster with a short outage raises nothing at any time
    interval: 1m
    input_series:
      - {series: 'up{job="consulhook-proxy"}', values: 1 1 0 1+0x120}
      - {series: 'up{job="consulhook-reap"}', values: 1 0+0x5 1+0x120}
      - {series: 'consulhook_proxy_logins_total{result="ok"}', values: 0+0x3 10+10x120}
      - {series: 'consulhook_proxy_logins_total{result="failed"}', values: 0+20x3 61+1x120}
      - {series: 'consulhook_proxy_login_duration_seconds_bucket{result="ok",le="3.645"}', values: 0+19x120}
      - {series: 'consulhook_proxy_login_duration_seconds_bucket{result="ok",le="10.935"}', values: 0+20x120}
      - {series: 'consulhook_proxy_login_duration_seconds_bucket{result="ok",le="+Inf"}', values: 0+20x120}
      # A restart sets the counters back to 0.
      - {series: 'consulhook_proxy_fallbacks_total{reason="signing-failed"}', values: 3+0x10 0+0x110}
      - {series: consulhook_proxy_hangups_total, values: 2+0x10 0+0x110}
      - {series: consulhook_proxy_oldest_owed_logout_age_seconds, values: 0+60x10 0+0x110}
      - {series: consulhook_proxy_problems, values: 0 2+0x3 1 0+0x115}
      - {series: consulhook_proxy_consul_outage, values: 0 1+0x3 0+0x116}
      # Renewed at once, through a file that was half written for a moment.
      - {series: consulhook_proxy_certificate_expiry_timestamp_seconds, values: 600000+0x5 7776000+0x115}
      - {series: consulhook_proxy_reload_failing, values: 0+0x4 1 0+0x115}
      - {series: 'consulhook_proxy_secrets_total{result="swapped"}', values: 0+100x120}
      - {series: 'consulhook_proxy_secrets_total{result="refused"}', values: 0+0x120}
      - {series: consulhook_reap_certificate_expiry_timestamp_seconds, values: 7776000+0x120}
      - {series: consulhook_reap_reload_failing, values: 0+0x120}
      - {series: 'consulhook_reap_items{kind="token",outcome="kept"}', values: 50+0x120}
      - {series: 'consulhook_reap_items{kind="token",outcome="deferred"}', values: 9+0x10 0+0x110}
      - {series: consulhook_reap_surplus_tokens, values: 1+0x7 0+0x113}
      - {series: consulhook_reap_last_success_timestamp_seconds, values: 0+0x3 240+60x117}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[2h])
        eval_time: 2h
        exp_samples: []

  - name: nothing is scraped
    interval: 1m
    promql_expr_test:
      - expr: &firing count by (alertname, instance, reason, kind) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="ConsulhookProxyNotScraped"}', value: 1}
          - {labels: '{alertname="ConsulhookReapDown"}', value: 1}

  - name: each proxy has a fault of its own
    interval: 1m
    input_series:
      - {series: 'up{job="consulhook-reap"}', values: 1+0x25}
      - {series: 'up{job="consulhook-proxy",instance="a"}', values: 1+0x22 0+0x2}
      - {series: 'consulhook_proxy_logins_total{instance="b",result="ok"}', values: 7+0x25}
      - {series: 'consulhook_proxy_logins_total{instance="b",result="failed"}', values: 0+5x25}
      - {series: 'consulhook_proxy_login_duration_seconds_bucket{instance="c",result="ok",le="3.645"}', values: 0+5x25}
      - {series: 'consulhook_proxy_login_duration_seconds_bucket{instance="c",result="ok",le="10.935"}', values: 0+10x25}
      - {series: 'consulhook_proxy_login_duration_seconds_bucket{instance="c",result="ok",le="+Inf"}', values: 0+10x25}
      - {series: 'consulhook_proxy_fallbacks_total{instance="d",reason="signing-failed"}', values: 0+0x20 1+0x4}
      - {series: 'consulhook_proxy_fallbacks_total{instance="e",reason="ledger-unwritable"}', values: 0+0x20 1+0x4}
      - {series: 'consulhook_proxy_hangups_total{instance="f"}', values: 0+0x20 1+0x4}
      - {series: 'consulhook_proxy_oldest_owed_logout_age_seconds{instance="g"}', values: 0+60x25}
      - {series: 'consulhook_proxy_problems{instance="h"}', values: 1+0x25}
      - {series: 'consulhook_proxy_consul_outage{instance="h"}', values: 0+0x25}
      - {series: 'consulhook_proxy_problems{instance="i"}', values: 2+0x25}
      - {series: 'consulhook_proxy_consul_outage{instance="i"}', values: 1+0x25}
      - {series: 'consulhook_proxy_certificate_expiry_timestamp_seconds{instance="j"}', values: 600000+0x25}
      - {series: 'consulhook_proxy_reload_failing{instance="k"}', values: 1+0x25}
      - {series: 'consulhook_proxy_secrets_total{instance="l",result="refused"}', values: 0+0x20 1+0x4}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="ConsulhookProxyDown",instance="a"}', value: 1}
          - {labels: '{alertname="ConsulhookProxyLoginsFailing",instance="b"}', value: 1}
          - {labels: '{alertname="ConsulhookProxyLoginsSlow",instance="c"}', value: 1}
          - {labels: '{alertname="ConsulhookProxyFallingBack",instance="d",reason="signing-failed"}', value: 1}
          - {labels: '{alertname="ConsulhookProxyCannotRecordTokens",instance="e",reason="ledger-unwritable"}', value: 1}
          - {labels: '{alertname="ConsulhookProxyNomadGaveUp",instance="f"}', value: 1}
          - {labels: '{alertname="ConsulhookProxyLogoutsStuck",instance="g"}', value: 1}
          - {labels: '{alertname="ConsulhookProxyUnhealthy",instance="h"}', value: 1}
          - {labels: '{alertname="ConsulhookProxyConsulOutage",instance="i"}', value: 1}
          - {labels: '{alertname="ConsulhookProxyCertificateExpiring",instance="j"}', value: 1}
          - {labels: '{alertname="ConsulhookProxyReloadFailing",instance="k"}', value: 1}
          - {labels: '{alertname="ConsulhookProxyRevokedSecretInUse",instance="l"}', value: 1}

  - name: an upgrade is left unfinished
    interval: 5m
    input_series:
      - {series: 'up{job="consulhook-proxy"}', values: 1+0x300}
      - {series: 'up{job="consulhook-reap"}', values: 1+0x300}
      - {series: 'consulhook_proxy_build_info{instance="a",version="1.0.0"}', values: 1+0x300}
      - {series: 'consulhook_proxy_build_info{instance="b",version="1.1.0"}', values: 1+0x300}
    promql_expr_test:
      - expr: *firing
        eval_time: 23h
        exp_samples: []
      - expr: *firing
        eval_time: 25h
        exp_samples:
          - {labels: '{alertname="ConsulhookProxyVersionsDiffer"}', value: 1}

  - name: each reaper has a fault of its own
    interval: 1m
    input_series:
      - {series: 'up{job="consulhook-proxy"}', values: 1+0x65}
      - {series: 'up{job="consulhook-reap",instance="a"}', values: 1+0x45 0+0x19}
      - {series: 'consulhook_reap_last_success_timestamp_seconds{instance="b"}', values: 0+0x65}
      - {series: 'consulhook_reap_items{instance="c",kind="token",outcome="dead"}', values: 4+0x65}
      # One that goes from "failed" to "deferred" is the same problem still.
      - {series: 'consulhook_reap_items{instance="c",kind="instance",outcome="failed"}', values: 1+0x30 0+0x34}
      - {series: 'consulhook_reap_items{instance="c",kind="instance",outcome="deferred"}', values: 0+0x30 1+0x34}
      - {series: 'consulhook_reap_surplus_tokens{instance="d"}', values: 6+0x65}
      - {series: 'consulhook_reap_certificate_expiry_timestamp_seconds{instance="e"}', values: 600000+0x65}
      - {series: 'consulhook_reap_reload_failing{instance="f"}', values: 1+0x65}
    promql_expr_test:
      - expr: *firing
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="ConsulhookReapDown",instance="a"}', value: 1}
          - {labels: '{alertname="ConsulhookReapNotSucceeding",instance="b"}', value: 1}
          - {labels: '{alertname="ConsulhookReapLeftovers",instance="c",kind="token"}', value: 1}
          - {labels: '{alertname="ConsulhookReapLeftovers",instance="c",kind="instance"}', value: 1}
          - {labels: '{alertname="ConsulhookReapSurplusTokens",instance="d"}', value: 1}
          - {labels: '{alertname="ConsulhookReapFilesNeedAttention",instance="e"}', value: 1}
          - {labels: '{alertname="ConsulhookReapFilesNeedAttention",instance="f"}', value: 1}

  - name: one timer works, one fails, and the machine of another is gone
    interval: 1h
    input_series:
      - {series: 'consulhook_keys_copied_timestamp_seconds{instance="a"}', values: 0+3600x9}
      - {series: 'consulhook_keys_copied_timestamp_seconds{instance="b"}', values: 0 3600+0x8}
      - {series: 'consulhook_keys_copied_timestamp_seconds{instance="c"}', values: 0 3600 stale}
    promql_expr_test:
      - expr: &stale count by (alertname, instance) (ALERTS{alertname=~"ConsulhookKeys.*",alertstate="firing"})
        eval_time: 7h
        exp_samples: []
      - expr: *stale
        eval_time: 8h
        exp_samples:
          - {labels: '{alertname="ConsulhookKeysNotRefreshed",instance="b"}', value: 1}
          - {labels: '{alertname="ConsulhookKeysNotRefreshed",instance="c"}', value: 1}

  # A test's clock starts at 0, so an earlier copy has a negative time: here 44 and 59 days before.
  - name: the alert for a machine that is gone lasts 60 days, and ends when its timer works again
    interval: 1h
    input_series:
      - {series: 'consulhook:keys_copied_timestamp_seconds:last{instance="gone"}', values: '-3801600'}
      - {series: 'consulhook:keys_copied_timestamp_seconds:last{instance="forgotten"}', values: '-5097600'}
      - {series: 'consulhook_keys_copied_timestamp_seconds{instance="mended"}', values: 0x47 172800}
    promql_expr_test:
      - expr: *stale
        eval_time: 7h
        exp_samples:
          - {labels: '{alertname="ConsulhookKeysNotRefreshed",instance="gone"}', value: 1}
          - {labels: '{alertname="ConsulhookKeysNotRefreshed",instance="forgotten"}', value: 1}
          - {labels: '{alertname="ConsulhookKeysNotRefreshed",instance="mended"}', value: 1}
      - expr: *stale
        eval_time: 50h
        exp_samples:
          - {labels: '{alertname="ConsulhookKeysNotRefreshed",instance="gone"}', value: 1}

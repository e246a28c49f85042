# Alert rules for `consulhook proxy` and `consulhook reap --watch`. Add this file to
# Prometheus's rule_files, and scrape the two commands under these job names:
#
#   scrape_configs:
#     - job_name: consulhook-proxy
#       static_configs: [{targets: ["127.0.0.1:9465"]}]   # one for each Nomad client
#     - job_name: consulhook-reap
#       static_configs: [{targets: ["127.0.0.1:9464"]}]   # one for each Consul datacenter
#
# If you run only one of the two, delete the other's group.

groups:
  - name: consulhook-proxy
    rules:
      - alert: ConsulhookProxyDown
        expr: up{job="consulhook-proxy"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The proxy at {{ $labels.instance }} does not answer.
          action: >-
            While it is down, Nomad on that node cannot reach Consul, and new allocations fail.
            Read `journalctl -u consulhook-proxy` there. If you cannot start it soon, drain the node.

      - alert: ConsulhookProxyNotScraped
        expr: absent(up{job="consulhook-proxy"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Prometheus has no target in the job consulhook-proxy.
          action: Scrape each proxy under that job name. Until then, no alert tells you when one is down.

      # An outage of Consul causes other problems too, so it has an alert of its own.
      - alert: ConsulhookProxyUnhealthy
        expr: consulhook_proxy_problems > 0 unless consulhook_proxy_consul_outage == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The proxy at {{ $labels.instance }} cannot do its job.
          action: Its /health page, or `consulhook status` on that node, names each problem and its cure.

      - alert: ConsulhookProxyConsulOutage
        expr: consulhook_proxy_consul_outage == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The Consul behind the proxy at {{ $labels.instance }} is unreachable, hung or without a leader.
          action: Check that node's Consul agent, and Consul's servers. Restarting the proxy does not help.

      # Lower the 7 days if your certificates are renewed later than that.
      - alert: ConsulhookProxyCertificateExpiring
        expr: consulhook_proxy_certificate_expiry_timestamp_seconds - time() < 7 * 24 * 60 * 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The certificate in {{ $labels.file }} at {{ $labels.instance }} has less than 7 days left.
          action: Write the new certificate and key over the old files. The proxy loads them without a restart.

      - alert: ConsulhookProxyReloadFailing
        expr: consulhook_proxy_reload_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The proxy at {{ $labels.instance }} cannot load {{ $labels.file }}.
          action: It goes on with the file's last good content, but may not start again. Its log says what is wrong with the file.

      - alert: ConsulhookProxyRevokedSecretInUse
        expr: increase(consulhook_proxy_secrets_total{result="refused"}[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Something at {{ $labels.instance }} still uses the secret of a deleted token.
          action: >-
            Either a workload has lost its access, or someone else holds its secret. `consulhook status` on that node
            shows the allocation. Replace that allocation.

      - alert: ConsulhookProxyVersionsDiffer
        expr: count(count by (version) (consulhook_proxy_build_info)) > 1
        for: 24h
        labels: {severity: info}
        annotations:
          summary: For a day, the proxies have run {{ $value }} different versions.
          action: >-
            `consulhook status --all` shows each node's version. A new package takes effect only when the proxy is restarted.

      - alert: ConsulhookProxyLoginsFailing
        expr: |
          rate(consulhook_proxy_logins_total{result="failed"}[5m])
            > ignoring (result) rate(consulhook_proxy_logins_total{result="ok"}[5m])
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Most logins to Consul fail at {{ $labels.instance }}.
          action: >-
            New allocations cannot start, and tokens cannot be replaced. Run `consulhook doctor` on that node.
            The proxy's log has Consul's answer.

      - alert: ConsulhookProxyLoginsSlow
        expr: histogram_quantile(0.9, rate(consulhook_proxy_login_duration_seconds_bucket{result="ok"}[10m])) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One login in ten takes over 5 seconds at {{ $labels.instance }}.
          action: Allocations start late. Check the load on Consul's servers, and that they can fetch Nomad's keys.

      - alert: ConsulhookProxyFallingBack
        expr: increase(consulhook_proxy_fallbacks_total{reason!="ledger-unwritable"}[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The proxy at {{ $labels.instance }} passed a request on as Nomad sent it ({{ $labels.reason }}).
          action: >-
            That workload may have a token that will not be replaced. Look the reason up in docs/proxy.md,
            under "Fallbacks". Fix it, and then replace the allocation that the proxy's log names.

      - alert: ConsulhookProxyCannotRecordTokens
        expr: increase(consulhook_proxy_fallbacks_total{reason="ledger-unwritable"}[30m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The proxy at {{ $labels.instance }} cannot write to its state folder.
          action: >-
            It cannot replace or clean up the tokens that it fails to record.
            Check the free space and the disk under /var/lib/consulhook, or under your --state-dir.

      - alert: ConsulhookProxyNomadGaveUp
        expr: increase(consulhook_proxy_hangups_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Nomad stopped waiting for a login at {{ $labels.instance }}.
          action: >-
            The allocation probably failed. Check that Nomad's consul block has timeout = "2m",
            or any time that is longer than the proxy's --retry-for.

      - alert: ConsulhookProxyLogoutsStuck
        expr: consulhook_proxy_oldest_owed_logout_age_seconds > 15 * 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The proxy at {{ $labels.instance }} has been unable to log a token out for over 15 minutes.
          action: >-
            The token is still valid, though nothing should use it. The proxy keeps trying, and its log says why it fails.
            Check that it reaches Consul, and that Consul has a leader.

  - name: consulhook-reap
    rules:
      - alert: ConsulhookReapDown
        expr: up{job="consulhook-reap"} == 0 or absent(up{job="consulhook-reap"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: reap does not answer, or Prometheus has no target in the job consulhook-reap.
          action: >-
            Nothing removes what a lost node leaves in Consul.
            Read `journalctl -u consulhook-reap`, or the log of its Nomad job.

      # The metric is 0 until the first pass succeeds, which `for` leaves time for.
      # Raise both times if --watch and --grace add up to more than 20 minutes.
      - alert: ConsulhookReapNotSucceeding
        expr: time() - consulhook_reap_last_success_timestamp_seconds > 30 * 60
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: reap at {{ $labels.instance }} has not completed a pass for over 30 minutes.
          action: Its log says why. Check that its two tokens are valid, and that Consul and every Nomad region answer.

      - alert: ConsulhookReapFilesNeedAttention
        expr: consulhook_reap_certificate_expiry_timestamp_seconds - time() < 7 * 24 * 60 * 60 or consulhook_reap_reload_failing == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: reap at {{ $labels.instance }} cannot load {{ $labels.file }}, or that certificate has less than 7 days left.
          action: Write a sound, new file over it. reap loads it without a restart, and its log says what is wrong with a file.

      - alert: ConsulhookReapLeftovers
        expr: sum without (outcome) (consulhook_reap_items{outcome=~"dead|deferred|failed"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: For an hour, Consul has held {{ $labels.kind }}s of dead allocations ({{ $value }} now).
          action: >-
            Read the report in reap's log. If they are "dead", reap is only reporting, so add --apply.
            If they are "deferred" or "failed", the report says why for each.

      - alert: ConsulhookReapSurplusTokens
        expr: consulhook_reap_surplus_tokens > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Nomad has leaked at least {{ $value }} tokens that reap cannot tell from those in use.
          action: >-
            The report in reap's log names their services and tasks. Put the proxy on every client,
            and then replace those allocations. reap can then remove the tokens; see "The surplus" in docs/reap.md.

  # This metric comes from node_exporter; see consulhook-copy-keys.service. Without it, the group is silent.
  - name: consulhook-copy-keys
    rules:
      # When the machine with the timer is gone, so is its metric, and logins break 15 to 45 days later.
      # This rule carries the last value on for 60 days, which a range alone cannot do past Prometheus's retention.
      - record: consulhook:keys_copied_timestamp_seconds:last
        expr: >-
          last_over_time(consulhook_keys_copied_timestamp_seconds[7d])
          or last_over_time(consulhook:keys_copied_timestamp_seconds:last[2d]) > time() - 60 * 24 * 60 * 60

      - alert: ConsulhookKeysNotRefreshed
        expr: time() - consulhook:keys_copied_timestamp_seconds:last > 6 * 60 * 60
        labels: {severity: warning}
        annotations:
          summary: For over 6 hours, {{ $labels.instance }} has not refreshed Nomad's keys in auth method {{ $labels.auth_method }}.
          action: >-
            Once Nomad signs with a key that Consul's copy lacks, no new workload can log in. On that machine, read
            `journalctl -u consulhook-copy-keys` and `systemctl list-timers`. If it is gone, install the timer on another,
            and silence this alert for the old one.

# promtool test rules alerts_test.yml
rule_files: [alerts.yml, ports.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'pbtwist_sender_last_seen_timestamp_seconds{source="192.0.2.1"}', values: 0+60x30}
      - {series: 'pbtwist_sender_last_seen_timestamp_seconds{source="192.0.2.2"}', values: 0+60x5 300x25}
      - {series: 'pbtwist_journal_pending_messages{sink="store"}', values: 0x5 100+100x25}
      - {series: 'pbtwist_journal_pending_messages{sink="kafka:busy"}', values: 5000x30}
      - {series: 'pbtwist_udp_kernel_drops_total{port="3333"}', values: 0x17 9x12}
      - {series: 'pbtwist_udp_dropped_total{reason="not_allowed"}', values: 0+1x30}
      - {series: 'pbtwist_messages_rejected_total{reason="malformed"}', values: _x17 1x12}
      - {series: pbtwist_store_up, values: 1x5 0x25}
      - {series: pbtwist_config_ok, values: 1x17 0x12}
      - {series: 'pbtwist_target_state{target="r1:6030",state="failed"}', values: _x5 1x5 stale}
      - {series: 'pbtwist_target_state{target="r1:6030",state="subscribed"}', values: _x11 1x18}
      - {series: 'pbtwist_target_state{target="r2:6030",state="streaming"}', values: 1x30}
      - {series: 'up{job="pbtwist-ports"}', values: 1x5 0x25}
    alert_rule_test:
      - {eval_time: 10m, alertname: PbtwistTargetFailed}
      - eval_time: 20m
        alertname: PbtwistTargetFailed
        exp_alerts:
          - exp_labels: {severity: warning, target: "r1:6030"}
            exp_annotations: {summary: "The gNMI target r1:6030 sends nothing; `pbtwist top` says why"}
      - {eval_time: 10m, alertname: PortsUnknown}
      - eval_time: 20m
        alertname: PortsUnknown
        exp_alerts:
          - exp_labels: {severity: warning, job: pbtwist-ports}
            exp_annotations: {summary: "The query about ports fails, so PortNearlyFull can't fire"}
      - {eval_time: 10m, alertname: PbtwistSenderSilent}
      - eval_time: 20m
        alertname: PbtwistSenderSilent
        exp_alerts:
          - exp_labels: {severity: warning, source: 192.0.2.2}
            exp_annotations: {summary: Nothing from 192.0.2.2 for over 10 minutes}
      - {eval_time: 10m, alertname: PbtwistBacklogGrowing}
      - eval_time: 20m
        alertname: PbtwistBacklogGrowing
        exp_alerts:
          - exp_labels: {severity: warning, sink: store}
            exp_annotations: {summary: The sink store is falling behind; messages wait in the journal}
      - {eval_time: 10m, alertname: PbtwistDroppingDatagrams}
      - eval_time: 20m
        alertname: PbtwistDroppingDatagrams
        exp_alerts:
          - exp_labels: {severity: critical, port: "3333"}
            exp_annotations: {summary: UDP datagrams are being lost}
      - eval_time: 20m
        alertname: PbtwistRejecting
        exp_alerts:
          - exp_labels: {severity: warning, reason: malformed}
            exp_annotations: {summary: Messages are being rejected as malformed; see `pbtwist rejects`}
      - {eval_time: 29m, alertname: PbtwistRejecting}
      - {eval_time: 10m, alertname: PbtwistDestinationAway}
      - eval_time: 20m
        alertname: PbtwistDestinationAway
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: The store or a Kafka route takes nothing; the log says why}
      - {eval_time: 10m, alertname: PbtwistReloadFailed}
      - eval_time: 20m
        alertname: PbtwistReloadFailed
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The settings on disk are bad, and the next start will fail"}

groups:
  - name: pbtwist
    rules:
      # A sender that was retired stops alerting after a day. One that moved to another collector never does.
      - alert: PbtwistSenderSilent
        expr: (time() - max by (source) (pbtwist_sender_last_seen_timestamp_seconds)) > 600 < 86400
        labels: {severity: warning}
        annotations:
          summary: "Nothing from {{ $labels.source }} for over 10 minutes"

      - alert: PbtwistBacklogGrowing
        expr: >-
          min_over_time(pbtwist_journal_pending_messages[5m]) > 0
          and min_over_time(pbtwist_journal_pending_messages[5m])
          > max_over_time(pbtwist_journal_pending_messages[5m] offset 6m)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The sink {{ $labels.sink }} is falling behind; messages wait in the journal"

      - alert: PbtwistDroppingDatagrams
        expr: >-
          increase(pbtwist_udp_kernel_drops_total[5m]) > 0
          or increase(pbtwist_udp_dropped_total{reason="journal_full"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "UDP datagrams are being lost"

      # A reason has no series until its first reject, which `increase` can't see.
      - alert: PbtwistRejecting
        expr: >-
          increase(pbtwist_messages_rejected_total[10m]) > 0
          or (pbtwist_messages_rejected_total > 0 unless pbtwist_messages_rejected_total offset 10m)
        labels: {severity: warning}
        annotations:
          summary: "Messages are being rejected as {{ $labels.reason }}; see `pbtwist rejects`"

      - alert: PbtwistDestinationAway
        expr: pbtwist_store_up == 0 or pbtwist_kafka_stalled == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The store or a Kafka route takes nothing; the log says why"

      # A target that is dialled again and again passes through these states, so they count as one.
      - alert: PbtwistTargetFailed
        expr: max without (state) (pbtwist_target_state{state=~"failed|connecting|subscribed"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The gNMI target {{ $labels.target }} sends nothing; `pbtwist top` says why"

      - alert: PbtwistReloadFailed
        expr: pbtwist_config_ok == 0
        labels: {severity: warning}
        annotations:
          summary: "The settings on disk are bad, and the next start will fail"

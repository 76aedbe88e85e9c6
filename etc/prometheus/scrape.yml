# A Prometheus configuration for pbtwist. Merge it into your own, or try it with: prometheus --config.file scrape.yml
global:
  scrape_interval: 1m
  scrape_timeout: 30s
  evaluation_interval: 1m

rule_files: [alerts.yml, ports.yml]

scrape_configs:
  # These are the collector's own metrics, which alerts.yml is about.
  - job_name: pbtwist
    static_configs: [{targets: ["127.0.0.1:6060"]}]

  # This is a query about what it has collected, which ports.yml is about. The names are those of `pbtwist demo`.
  - job_name: pbtwist-ports
    metrics_path: /analytics/prometheus
    params:
      table: [demo.Router.ports]
      last: [5m]
      select:
        - name AS router
        - port
        - RATE(in_octets) * 8 / LAST(speed_mbps) / 1e6 * 100 AS port_in_percent
        - RATE(out_octets) * 8 / LAST(speed_mbps) / 1e6 * 100 AS port_out_percent
    static_configs: [{targets: ["127.0.0.1:8081"]}]
    # For an API with tokens, name a copy of its `read_token_file`.
    # authorization: {credentials_file: pbtwist-read.token}
